"""`onecard verify`: check the plan's savings against the plain step, on small inputs in float64."""

from argparse import Namespace
from collections.abc import Iterable
from typing import Any

import torch

from onecard.bench.comparison import FP64, TOLERANCE, Comparison, Planned, Result, errors_of
from onecard.bench.network_task import NetworkTask, plan_call, setup_for, source_of
from onecard.bench.networks import perturb_weights, step_of
from onecard.bench.normalisation import coupling_fault, normalisation_fault
from onecard.bench.peers import Accumulation
from onecard.bench.trial import small_in_float64
from onecard.bench.trick import KeyedPlain
from onecard.messages import log
from onecard.step.guest import Guest
from onecard.step.self_check import EVERY_SAVING
from onecard.step.wrapping import attach
from onecard.trainer.batches import cutter_for
from onecard.trainer.device import open_device, planned_precision
from onecard.trainer.plan import RunPlan
from onecard.trainer.planning import plan_run
from onecard.trainer.setup import Setup

_SAMPLES = 5  # in a replica of a network's check, so that its chunks differ in size


class _KeyedAccumulation(Accumulation, KeyedPlain):
    pass


def run(args: Namespace) -> dict[str, Any]:
    """Print and return the errors of the planned step and, for contrast, those of gradient accumulation.

    The result has the key `problems` if the planned step differs or the loss is wrongly normalised.
    """
    setup = setup_for(source_of(args), args.overrides)
    device = open_device(setup.config.device)
    precision = planned_precision(setup.config.memory, device)
    is_a_task = not isinstance(setup.task, NetworkTask)
    plan = plan_run(setup, precision, device) if is_a_task else plan_call(setup, precision, device)
    log.info(plan.describe())
    plain, ours, accumulated = (_of_a_run if is_a_task else _of_a_network)(setup, plan, device)

    errors: dict[str, Any] = errors_of(ours, plain)
    agrees = all(error <= TOLERANCE for error in errors.values())
    others = errors_of(accumulated, plain)
    errors |= {"accumulation_error": others["gradient_error"], "accumulation_buffer_error": others["buffer_error"]}
    log.info(
        f"{'Relative L2 error':<22}{'gradients':>12}{'buffers':>12}\n"
        f"{'  the planned step':<22}{errors['gradient_error']:>12.1e}{errors['buffer_error']:>12.1e}\n"
        f"{'  plain accumulation':<22}{errors['accumulation_error']:>12.1e}{errors['accumulation_buffer_error']:>12.1e}"
    )
    errors["plan"] = plan.as_json()
    fault = normalisation_fault(setup, device) if is_a_task else None
    if agrees and not fault:
        log.info(f"The planned step is the plain step, to within {TOLERANCE:g}.")
        return errors
    differs = "The planned step differs from the plain step. Set memory.step=eager to train with ordinary autograd."
    log.error(problem := fault or coupling_fault(setup, device) or differs)
    return errors | {"problems": [problem]}


def _of_a_run(setup: Setup, plan: RunPlan, device: torch.device) -> Iterable[Result]:
    """Return the results of a config's plain step, of the planned one, and of accumulation."""
    comparison = Comparison(small := small_in_float64(setup), device)
    sizes = cutter_for(small.task).replica_sizes(small.config.batch.size)
    log.info(f"Checking in float64 on small inputs, as replicas of {sizes}.")
    savings = comparison.scaled_down(plan.savings, plan.precision)
    return map(comparison.result, (KeyedPlain(), Planned(savings), _KeyedAccumulation(2)))


def _of_a_network(setup: Setup, plan: RunPlan, device: torch.device) -> Iterable[Result]:
    """Return the same three results for a `--model` network. The planned step goes through `wrap`.

    If the plain step fits, the savings that a smaller card would need are checked.
    """
    assert isinstance(setup.task, NetworkTask)
    config, network = setup.config, setup.task.network
    replicas = min(config.batch.replicas, 2)
    samples = min(-(-config.batch.size // config.batch.replicas), _SAMPLES)
    inputs = network.inputs(replicas * samples, torch.float64, device)
    strategy = plan.savings.scaled_down(samples, 0, FP64.width / plan.precision.width).schedule_for(0)
    log.info(f"Checking in float64 on {replicas * samples} random samples, for which the plan is made again.")
    if strategy is None:
        log.info("The plain step fits. The check uses chunks, recomputing and offloading, as a smaller card would.")
    guest = Guest(config.memory, replicas, forced=strategy or EVERY_SAVING)
    plain, ours, accumulating = (perturb_weights(network.build()).to(device) for _ in range(3))
    return (
        step_of(plain, inputs, replicas, as_replicas=True),
        step_of(attach(ours, guest), inputs),
        step_of(accumulating, inputs, 2 * replicas if samples > 3 else replicas),
    )
