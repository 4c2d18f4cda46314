"""One of `make gpu-check`'s checks: a plan's gradients, memory and time on the card at hand."""

import os
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import nn

from onecard.bench.counting import count_trick
from onecard.bench.measuring import measured_peaks, reason_for
from onecard.bench.network_task import NetworkTask, plan_call, setup_for
from onecard.bench.networks import Network
from onecard.bench.peers import Compile
from onecard.bench.self_check import CardCheck
from onecard.bench.tables import Metrics
from onecard.bench.trial import random_batch, random_model
from onecard.bench.trick import Trick, TrickStep
from onecard.device.budgets import cap_allocator, card_budget, host_memory, pinned_if_possible
from onecard.device.cards import card_for, native_precision
from onecard.device.measuring import timed
from onecard.device.precision import Precision
from onecard.device.reserving import allocator_retries
from onecard.messages import UserError, gib
from onecard.runtime.compilation import CannotCompile
from onecard.step.guest import Guest
from onecard.step.layout import lay_out
from onecard.step.self_check import EVERY_SAVING
from onecard.step.wrapping import attach
from onecard.trainer.device import device_name, old_objects_frozen, open_device
from onecard.trainer.evaluation import validator_for
from onecard.trainer.planning import plan_run, require_room
from onecard.trainer.savings import Savings
from onecard.trainer.setup import Setup
from onecard.trainer.step import Step
from onecard.trainer.task.types import Batch, map_tensors
from onecard.trainer.world import World

_PRECISIONS = {"bf16": ["bf16", "fp16", "fp32"], "fp16": ["fp16", "fp32"], "fp32": ["fp32"]}  # by the card's own
_TIMED_STEPS = 5
RIVALS: dict[str, Callable[[], Trick]] = {"plain": Trick, "torch.compile": partial(Compile, 1.0)}
UNFUSED, FUSED, DEFAULT = "unfused", "fused", "default"
# Our ways, by their `memory` keys. Left to itself, the driver might find offloading quicker than fusing.
_WAYS: dict[str, dict[str, object]] = {UNFUSED: {"compile": False}, FUSED: {"compile": True, "step": "scheduled"}}
Clock = Callable[[Callable[[], object], torch.device], dict[str, float]]  # takes a few steps, and gives their metrics
RESNET, _RESNET = "resnet50", Network("timm:resnet50", ((256, 3, 224, 224),))


@dataclass(frozen=True)
class Check:
    """What one row of the report checks: a preset, in one precision, run in one way."""

    preset: str
    precision: str
    card: str | None  # None compares gradients only, under every saving at once
    device: str
    way: str = UNFUSED  # or FUSED, DEFAULT, or one of the rivals, which have no card
    rates: str = ""  # the name of a card whose rates are planned for. By default they are measured.
    expandable: bool = True  # whether the allocator uses expandable segments, where the system has them


def about_the_card(setting: str) -> Metrics:
    """Return the report's lines about the card that `device=setting` names, and what to check on it.

    The key `precisions` lists those that the card supports, and `cards` the sizes to plan for. A card with less than 4
    GB free gets a plan for what it has.
    """
    device = open_device(setting)
    rates = card_for("auto", device).rates
    free = card_budget("auto", device).card or 0
    cards = [size for size in ("4GB", "8GB") if (card_budget(size, device).card or 0) <= free] or ["auto"]
    about = {"card": device_name(device), "RAM": f"{gib(host_memory().available)} free"}
    if device.type == "cuda":
        free, whole = torch.cuda.mem_get_info(device)
        about["card"] += ", capability {}.{}, {} free of {}".format(
            *torch.cuda.get_device_capability(device), gib(free), gib(whole)
        )
        about["CUDA"] = f"{torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"
        about["expandable segments"] = "on" if _has_expandable_segments() else "off"
        about["measured rates"] = (
            f"{rates.fp32 / 1e12:.1f} TFLOP/s in fp32 and {rates.half / 1e12:.1f} in half precision, "
            f"{rates.bandwidth / 1e9:.0f} GB/s, {rates.link / 1e9:.1f} GB/s from the host"
        )
    return about | {
        "is_cuda": device.type == "cuda",
        "cards": cards,
        "precisions": _PRECISIONS[native_precision(device).name],
    }


def _has_expandable_segments() -> bool:
    return any(each["is_expandable"] for each in torch.cuda.memory_snapshot())


def wall_clock(step: Callable[[], object], device: torch.device) -> dict[str, float]:
    """Time a few steps, and return the median."""
    return {"step_seconds": statistics.median(timed(step, device) for _ in range(_TIMED_STEPS))}


def run_check(check: Check, clock: Clock = wall_clock, has_values: bool = True) -> Metrics:
    """Run a check, and return the metrics that it reached.

    Among them, `fault` says what went wrong, and `note` why the rest was left out.

    Args:
        clock: Times the steps. The stand-in card gives its own, which simulates the time.
        has_values: Whether the card really computes, so that a plan's gradients can be compared.
    """
    metrics: Metrics = {"fault": None}
    if not check.expandable:
        os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:False"
    try:
        card = "-".join(filter(None, [check.rates, check.card])) or "auto"
        settings = {"precision": check.precision, "card": card, "self_check": has_values, **_WAYS.get(check.way, {})}
        settings |= {"channels_last": check.precision != "fp32"} if check.preset == RESNET else {}
        source = _RESNET if check.preset == RESNET else check.preset
        setup = setup_for(source, [f"memory.{key}={value}" for key, value in settings.items()])
        precision, device = Precision(check.precision), open_device(check.device)
        if check.way in RIVALS:
            _rival(setup, RIVALS[check.way](), precision, device, clock, metrics)
        elif check.card:
            _ours(setup, precision, device, clock, metrics)
        else:
            strategy = replace(EVERY_SAVING, fused=check.way == FUSED)
            savings = Savings(channels_last=precision.is_half, schedules=(strategy,))
            metrics |= _gradients(setup, savings, precision, device)
    except CannotCompile as error:
        metrics["note"] = f"left out: {error.reason}"
    except Exception as error:  # which is what the report is for
        metrics["note" if check.way in RIVALS else "fault"] = reason_for(error)
    return metrics


def _gradients(setup: Setup, savings: Savings, precision: Precision, device: torch.device) -> Metrics:
    """Compare a small step under `savings` with the plain step, and return the error and any fault."""
    check = CardCheck(setup, precision, device)
    error = check.errors(savings, precision).get("gradient_error")
    return {
        "gradient_error": error and error.size,
        "tolerance": error and error.tolerance,
        "fault": check.fault(savings),
    }


def _rival(
    setup: Setup, trick: Trick, precision: Precision, device: torch.device, clock: Clock, metrics: Metrics
) -> None:
    """Count and measure a step with `trick`, which may use the whole card, and add the figures to `metrics`."""
    count = count_trick(setup, trick, precision, card_for(setup.config.memory.card, device))
    metrics |= {"counted_bytes": count.peak, "simulated_bytes": count.reserved, "estimated_step_seconds": count.seconds}
    if not card_budget("auto", device).holds(count.peak, count.reserved):
        metrics["note"] = "left out: it does not fit this card"
        return
    lay_out(model := random_model(setup), count.savings.channels_last)
    metrics |= _measured(_step_with(trick, setup, model.to(device), precision), setup, device, clock)


def _ours(setup: Setup, precision: Precision, device: torch.device, clock: Clock, metrics: Metrics) -> None:
    """Plan and measure our step, and add the figures to `metrics`.

    A preset runs as in `train`, followed by its largest validation batch. ResNet-50 runs under `wrap`.
    """
    memory, is_wrapped = setup.config.memory, isinstance(setup.task, NetworkTask)
    plan = plan_call(setup, precision, device) if is_wrapped else plan_run(setup, precision, device)
    try:
        require_room(plan, memory.card, device, World())
    except UserError as error:
        metrics["note"] = "left out: " + str(error).partition(". ")[0]
        return
    cap_allocator(device, plan.budget.reserved)
    if plan.savings.schedules and memory.self_check and not is_wrapped:  # as before training
        metrics |= _gradients(setup, replace(plan.savings, compile_seconds=None), precision, device)
    metrics |= {
        "counted_bytes": max(plan.train_peak, plan.validation.peak),
        "simulated_bytes": plan.reserved,
        "budget_bytes": plan.budget.reserved,
        "offloaded_bytes": max(plan.host, plan.validation.pool),
        "estimated_step_seconds": plan.seconds,
    }
    model = random_model(setup).to(device)
    if is_wrapped:
        model = attach(model, Guest(memory))
        metrics |= _measured(_step_with(Trick(), setup, model, precision), setup, device, clock)
        return
    step = Step(setup.task, model, precision, plan.savings, World())
    validate = partial(validator_for(step, plan.budget).infer, setup.task.eval_inputs())
    metrics |= _measured(partial(step, rate_factor=0), setup, device, clock, validate)


def _step_with(trick: Trick, setup: Setup, model: nn.Module, precision: Precision) -> TrickStep:
    step = TrickStep(setup.task, model, precision, trick)
    for group in (group for update in step.updates for group in update.optimizer.param_groups):
        group["lr"] = 0.0  # noise would soon make the weights overflow
    return step


def _measured(
    step: Callable[[Batch], object],
    setup: Setup,
    device: torch.device,
    clock: Clock,
    then: Callable[[], object] = lambda: None,
) -> Metrics:
    """Time steps at the published size, call `then`, and return the times and the allocator's figures.

    Two steps come first and are left out, since they plan, compile and make the optimiser's state.
    """
    batch, on_cuda = random_batch(setup.task), device.type == "cuda"
    if on_cuda:
        pinned = [replace(each, inputs=map_tensors(pinned_if_possible, each.inputs)) for each in batch.replicas]
        batch = replace(batch, replicas=pinned)  # as the loader's are
    take_step = partial(step, batch)
    metrics: Metrics = {"first_step_seconds": timed(take_step, device)}
    timed(take_step, device)
    retries = allocator_retries(device)
    if on_cuda:
        torch.cuda.reset_peak_memory_stats(device)
    with old_objects_frozen():
        metrics |= clock(take_step, device)
    then()
    if on_cuda:
        refusals = torch.cuda.memory_stats(device)["num_ooms"]
        metrics.update(retries=allocator_retries(device) - retries, refusals=refusals)
        metrics["expandable"] = _has_expandable_segments()  # asking for them may have had no effect
        if refusals:  # cuDNN catches its own, and takes a kernel with less workspace
            metrics["note"] = f"ok, after {refusals} refused allocation(s)"
    return metrics | measured_peaks(device)
