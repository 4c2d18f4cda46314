"""`onecard verify`: the savings that the plan chose, forced onto small inputs in float64, against the plain step."""

from argparse import Namespace
from typing import Any

import torch

from onecard.compare.network_task import NetworkTask, planned_call, setup_for, source_of
from onecard.compare.networks import errors_of, perturb_weights, step_of
from onecard.compare.normalisation import coupling_fault, normalisation_fault
from onecard.compare.plain import PlainRunner
from onecard.compare.trial import Result, random_batch, random_model, result_of, small_in_float64
from onecard.engine.batches import cutter_for
from onecard.engine.device import open_device, planned_precision
from onecard.engine.planning import plan_run
from onecard.engine.setup import Setup
from onecard.engine.step import Step
from onecard.engine.world import World
from onecard.memory.call import Settings
from onecard.bench.fakes import private_copy
from onecard.capture.precision import Precision
from onecard.engine.report import as_json, describe
from onecard.engine.savings import Savings
from onecard.planner.placement import Strategy
from onecard.memory.scheduled.refusal import Unschedulable
from onecard.planner.segments import RecomputeRule
from onecard.memory.wrapped import Wrapped
from onecard.messages import log, notice

TOLERANCE = 1e-9
FP64 = Precision("fp64")
_SAMPLES = 5  # in a replica of a network's check, so that its chunks differ in size
Comparison = tuple[dict[str, Any], Result, Result, Result]  # the plan; the plain step, ours, and accumulation


def run(args: Namespace) -> dict[str, Any]:
    setup = setup_for(source_of(args), args.overrides)
    device = open_device(setup.config.device, World())
    precision = planned_precision(setup.config.memory, device)
    compare = _of_a_network if isinstance(setup.task, NetworkTask) else _of_a_run
    plan, plain, ours, accumulated = compare(setup, precision, device)

    errors: dict[str, Any] = errors_of(ours, plain)
    agrees, others = all(error <= TOLERANCE for error in errors.values()), errors_of(accumulated, plain)
    errors |= {"accumulation_error": others["gradient_error"], "accumulation_buffer_error": others["buffer_error"]}
    log.info(
        f"{'Relative L2 error':<22}{'gradients':>12}{'buffers':>12}\n"
        f"{'  the planned step':<22}{errors['gradient_error']:>12.1e}{errors['buffer_error']:>12.1e}\n"
        f"{'  plain accumulation':<22}{errors['accumulation_error']:>12.1e}{errors['accumulation_buffer_error']:>12.1e}"
    )
    errors["plan"] = plan
    fault = None if isinstance(setup.task, NetworkTask) else normalisation_fault(setup, device)
    if agrees and not fault:
        log.info(f"The planned step is the plain step, to within {TOLERANCE:g}.")
        return errors
    differs = "The planned step differs from the plain step. memory.step=eager avoids most of the machinery."
    log.error(problem := fault or coupling_fault(setup, device) or differs)
    return errors | {"problems": [problem]}


def _of_a_run(setup: Setup, precision: Precision, device: torch.device) -> Comparison:
    plan = plan_run(setup.task, setup.build_model(initialise=False), precision, device, World())
    log.info(describe(plan))
    small = small_in_float64(setup)
    cutter = cutter_for(small.task)
    sizes = cutter.replica_sizes(cutter.batch.size)
    log.info(f"Checking in float64 on small inputs, as replicas of {sizes}.")
    # If the plan offloads anything, all that can be offloaded is.
    savings = plan.savings.scaled_down(cutter.largest_replica(), 0, FP64.width / precision.width)
    return as_json(plan), _step(small, device), _step(small, device, savings), _step(small, device, accumulate=True)


def _of_a_network(setup: Setup, precision: Precision, device: torch.device) -> Comparison:
    """Through `wrap` itself. Where the plain step fits, the chunks that a smaller card would need are checked."""
    assert isinstance(setup.task, NetworkTask)
    config, network, planned = setup.config, setup.task.network, planned_call(setup.task, precision, device)
    log.info(planned.text)
    replicas = min(config.batch.replicas, 2)
    samples = min(-(-config.batch.size // config.batch.replicas), _SAMPLES)
    model, inputs = perturb_weights(network.build()).to(device), network.inputs(replicas * samples, torch.float64, device)
    savings = planned.savings.scaled_down(samples, 0, FP64.width / precision.width)

    def wrapped_step(savings: Savings) -> Result:
        twin = private_copy(model)
        vars(twin)["forward"] = Wrapped(twin, Settings(config.memory, replicas, savings=savings))
        return step_of(twin, inputs)

    log.info(f"Checking in float64 on {replicas * samples} random samples.")
    if savings.schedules or savings.recompute or config.memory.step == "eager":
        ours = wrapped_step(savings)
    else:
        try:
            ours = wrapped_step(Savings(schedules=(Strategy(2, RecomputeRule(2.2, 700), room=0),)))
            log.info(
                "The plain step fits, so the check was of chunks, recomputing and offloading, as on a smaller card."
            )
        except Unschedulable as error:
            notice(f"The plain step fits, but a larger batch could not be cut into chunks. {error}")
            ours = wrapped_step(savings)
    plain = step_of(private_copy(model), inputs, replicas, as_replicas=True)
    return planned.as_json(), plain, ours, step_of(model, inputs, 2 * replicas if samples > 3 else replicas)


def _step(setup: Setup, device: torch.device, savings: Savings | None = None, accumulate: bool = False) -> Result:
    model = random_model(setup).to(device)
    step = Step(setup.task, model, FP64, savings or Savings(rewrites=False), World())
    if savings is None:
        step.run_with(PlainRunner(setup.task, model, FP64, accumulate))
    return result_of(step, random_batch(setup.task))
