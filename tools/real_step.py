"""Take one real step on the CPU, on random inputs, and set the plan's count beside the growth of the process.

python -m tools.real_step psmnet_1gpu memory.card=8GB
"""

import sys
import time

import psutil

from onecard.bench.trial import random_batch
from onecard.capture.specs import CPU
from onecard.device.precision import Precision
from onecard.messages import gib
from onecard.step.optimizers import weight_bytes
from onecard.trainer.device import peak_memory
from onecard.trainer.planning import plan_run, require_room
from onecard.trainer.setup import prepare
from onecard.trainer.step import Step
from onecard.trainer.world import World


def main(config: str, *overrides: str) -> None:
    setup, precision = prepare(config, overrides, "plan"), Precision("fp32")
    model, batch = setup.build_model(initialise=False), random_batch(setup.task)
    plan = plan_run(setup, precision, CPU, World())
    require_room(plan, setup.config.memory.card, CPU, World())
    print(plan.describe(), flush=True)

    before = psutil.Process().memory_info().rss - weight_bytes(model)  # the count includes the weights
    began = time.perf_counter()
    loss = Step(setup.task, model, precision, plan.savings, World())(batch)["loss"]
    print(f"One step took {time.perf_counter() - began:.0f} s, with a loss of {loss:.4g}.")
    print(f"Counted for card and host: {gib(plan.train_peak + plan.host)}.")
    print(f"Measured growth of the process: {gib(peak_memory(CPU) - before)}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
