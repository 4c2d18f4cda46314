"""`onecard verify`: the savings that the plan chose, forced onto small inputs in float64, against the plain step."""

from argparse import Namespace
from typing import Any

import torch

from onecard.compare.plain import PlainRunner
from onecard.compare.trial import Result, random_batch, random_model, result_of
from onecard.engine.batches import cutter_for
from onecard.engine.device import open_device, planned_precision
from onecard.engine.planning import plan_run
from onecard.engine.setup import Setup, prepare
from onecard.engine.step import Step
from onecard.engine.world import World
from onecard.memory.precision import Precision
from onecard.memory.report import as_json, describe
from onecard.memory.savings import Savings
from onecard.memory.self_check import relative_error
from onecard.messages import log

TOLERANCE = 1e-9
FP64 = Precision("fp64")


def run(args: Namespace) -> dict[str, Any]:
    setup, world = prepare(args.config, args.overrides, "plan"), World()
    device = open_device(setup.config.device, world)
    precision = planned_precision(setup.config.memory, device)
    plan = plan_run(setup.task, setup.build_model(initialise=False), precision, device, world)
    log.info(describe(plan))

    small = setup.changed({**setup.task.verify_settings, "memory.precision": "fp64"})
    cutter, crop = cutter_for(small.task), small.config.data.crop
    sizes = cutter.replica_sizes(cutter.batch.size)
    log.info(f"Checking in float64 on random {crop[0]}x{crop[1]} inputs, as replicas of {sizes}.")
    # If the plan parks anything, all that can be parked is.
    savings = plan.savings.scaled_down(cutter.largest_replica(), 0, FP64.width / precision.width)
    plain = _step(small, device)
    ours, accumulated = _step(small, device, savings), _step(small, device, accumulate=True)

    errors: dict[str, Any] = {
        "loss_error": abs(ours.loss - plain.loss) / abs(plain.loss or 1),
        "gradient_error": relative_error(ours.gradients, plain.gradients),
        "buffer_error": relative_error(ours.buffers, plain.buffers),
    }
    agrees = all(error <= TOLERANCE for error in errors.values())
    errors["accumulation_error"] = relative_error(accumulated.gradients, plain.gradients)
    errors["accumulation_buffer_error"] = relative_error(accumulated.buffers, plain.buffers)
    log.info(
        f"{'Relative L2 error':<22}{'gradients':>12}{'buffers':>12}\n"
        f"{'  the planned step':<22}{errors['gradient_error']:>12.1e}{errors['buffer_error']:>12.1e}\n"
        f"{'  plain accumulation':<22}{errors['accumulation_error']:>12.1e}{errors['accumulation_buffer_error']:>12.1e}"
    )
    errors["plan"] = as_json(plan)
    if agrees:
        log.info(f"The planned step is the plain step, to within {TOLERANCE:g}.")
        return errors
    problem = "The planned step differs from the plain step. memory.step=eager avoids most of the machinery."
    log.error(problem)
    return errors | {"problems": [problem]}


def _step(setup: Setup, device: torch.device, savings: Savings | None = None, accumulate: bool = False) -> Result:
    model = random_model(setup).to(device)
    step = Step(setup.task, model, FP64, savings or Savings(rewrites=False), World())
    if savings is None:
        step.run_with(PlainRunner(setup.task, model, FP64, accumulate))
    return result_of(step, random_batch(setup.task))
