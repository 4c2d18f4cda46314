"""`onecard plan`: will the run fit, and how. It needs no GPU and no data."""

from argparse import Namespace
from typing import Any

import torch

from onecard.engine.batches import cutter_for
from onecard.engine.device import choose_precision, open_device
from onecard.engine.planning import plan_run
from onecard.engine.setup import prepare
from onecard.engine.world import World
from onecard.memory.precision import Precision
from onecard.memory.report import as_json, breakdown, describe
from onecard.messages import UserError, log, notice
from onecard.tasks.base import Task


def run(args: Namespace) -> dict[str, Any]:
    setup = prepare(args.config, args.overrides, "plan")
    config, world = setup.config, World()
    named_card = config.memory.card.strip().lower() != "auto"
    try:
        device = open_device(config.device, world)
    except UserError as error:
        if not named_card or config.device != "auto":
            raise
        notice(str(error))  # a named card can be planned for all the same
        device = torch.device("cpu")

    precisions = [choose_precision(config.memory.precision, device, world)]
    if device.type == "cpu" and config.memory.precision == "auto" and named_card:
        precisions.append(Precision("bf16"))  # fp16 takes the same memory
    where = "" if named_card or device.type == "cuda" else " (no GPU: this machine's free RAM; try memory.card=8GB)"
    log.info(
        f"{setup.layers.name}: batch {config.batch.size} in {config.batch.replicas} replica(s), "
        f"crop {config.data.crop[0]}x{config.data.crop[1]}, memory.card={config.memory.card}{where}"
    )
    if departures := setup.layers.departures():
        notice(f"This departs from the published setup: {', '.join(departures)}.")

    model = setup.build_model(initialise=False)
    steps, reports = _steps(setup.task), {}
    for precision in precisions:
        plan = plan_run(setup.task, model, precision, device, world)
        log.info(f"\n{describe(plan)}\n{breakdown(plan, steps)}")
        reports[precision.name] = as_json(plan)
    # The top level is the plan that training would use on this machine.
    return reports[precisions[0].name] | {"precisions": reports}


def _steps(task: Task[Any]) -> int | None:
    """The most that the run takes, if the size of its data is known without reading any."""
    train, samples = task.config.train, task.published_samples.get(task.config.data.name)
    lengths = [train.max_steps, samples and train.epochs * len(cutter_for(task).batch_sizes(samples))]
    return min(filter(None, lengths), default=None)
