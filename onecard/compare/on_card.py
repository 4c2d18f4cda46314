"""One of `make gpu-check`'s checks: a plan's gradients, memory and time on the card at hand."""

import statistics
import time
from dataclasses import dataclass, replace
from typing import Any

import torch

from onecard.capture.precision import Precision
from onecard.compare.self_check import EVERY_SAVING, CardCheck
from onecard.compare.trial import random_batch, random_model
from onecard.engine.device import device_name, open_device
from onecard.engine.evaluation import validator_for
from onecard.engine.plan import Plan
from onecard.engine.planning import plan_run, require_room
from onecard.engine.savings import Savings
from onecard.engine.setup import Setup, prepare
from onecard.engine.step import Step
from onecard.engine.world import World
from onecard.messages import UserError, gib
from onecard.planner.allocator import has_expandable_segments
from onecard.planner.budgets import cap_allocator, card_budget, host_memory, pinned_if_possible
from onecard.planner.cards import card_for, native_precision
from onecard.planner.rates import wait_for
from onecard.runtime.out_of_memory import OutOfMemory
from onecard.step_types import map_tensors

_PRECISIONS = {"bf16": ["bf16", "fp16", "fp32"], "fp16": ["fp16", "fp32"], "fp32": ["fp32"]}  # by the card's own
_TIMED_STEPS = 2


@dataclass(frozen=True)
class Check:
    preset: str
    precision: str
    card: str | None  # None compares gradients only, under every saving at once
    device: str


def about_the_card(setting: str) -> dict[str, Any]:
    """Lines for the report, and the precisions and plans to check. A small card is planned for as it is, too."""
    device = open_device(setting, World())
    rates, free = card_for("auto", device).rates, card_budget("auto", device).card or 0
    cards = [size for size in ("4GB", "8GB") if (card_budget(size, device).card or 0) <= free] or ["auto"]
    about = {"card": device_name(device), "RAM": f"{gib(host_memory().available)} free"}
    if device.type == "cuda":
        free, whole = torch.cuda.mem_get_info(device)
        about["card"] += ", capability {}.{}, {} free of {}".format(
            *torch.cuda.get_device_capability(device), gib(free), gib(whole)
        )
        about["CUDA"] = f"{torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"
        about["expandable segments"] = "on" if has_expandable_segments() else "off"
        about["measured rates"] = (
            f"{rates.fp32 / 1e12:.1f} TFLOP/s in fp32 and {rates.half / 1e12:.1f} in half precision, "
            f"{rates.bandwidth / 1e9:.0f} GB/s, {rates.link / 1e9:.1f} GB/s from the host"
        )
    return about | {
        "is_cuda": device.type == "cuda",
        "cards": cards,
        "precisions": _PRECISIONS[native_precision(device).name],
    }


def run_check(check: Check) -> dict[str, Any]:
    """Its metrics, as far as it came. `fault` says what went wrong, and `note` why the rest was left out."""
    metrics: dict[str, Any] = {"fault": None}
    try:
        settings = [f"memory.precision={check.precision}", f"memory.card={check.card or 'auto'}"]
        setup, precision = prepare(check.preset, settings, "plan"), Precision(check.precision)
        device = open_device(check.device, World())
        if check.card is None:
            savings = Savings(schedules=(EVERY_SAVING,), channels_last=precision.is_half)
            return _gradients(setup, savings, precision, device)
        plan = plan_run(setup, precision, device, World())
        try:
            require_room(plan, check.card, device, World())
        except UserError as error:
            return metrics | {"note": f"left out: {str(error).partition('. ')[0]}"}
        cap_allocator(device, plan.budget.reserved)
        if plan.savings.schedules:
            metrics |= _gradients(setup, plan.savings, precision, device)
        metrics |= {
            "counted_bytes": max(plan.train_peak, plan.validation.peak),
            "simulated_bytes": plan.reserved,
            "estimated_step_seconds": plan.seconds,
        }
        metrics |= _steps(setup, plan, device)
    except Exception as error:  # which is what the report is for
        reason = "out of memory" if isinstance(error, OutOfMemory) else f"{type(error).__name__}: {error}"
        metrics["fault"] = reason.strip().splitlines()[0][:200].replace("|", "/")
    return metrics


def _gradients(setup: Setup, savings: Savings, precision: Precision, device: torch.device) -> dict[str, Any]:
    check = CardCheck(setup, precision, device)
    error = check.errors(savings, precision).get("gradient_error")
    return {
        "gradient_error": error and error.size,
        "tolerance": error and error.tolerance,
        "fault": check.fault(savings),
    }


def _steps(setup: Setup, plan: Plan, device: torch.device) -> dict[str, Any]:
    """At the published size, and then the largest validation batch beside the training state."""
    batch, on_cuda = random_batch(setup.task), device.type == "cuda"
    if on_cuda:
        pinned = [replace(each, inputs=map_tensors(pinned_if_possible, each.inputs)) for each in batch.replicas]
        batch = replace(batch, replicas=pinned)  # as the loader's are
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        torch.cuda.reset_accumulated_memory_stats(device)
    step, seconds = Step(setup.task, random_model(setup).to(device), plan.precision, plan.savings, World()), []
    for _ in range(1 + _TIMED_STEPS):  # the first traces, and makes the optimiser's state
        began = time.perf_counter()
        step(batch, rate_factor=0)  # noise would soon make the weights overflow
        wait_for(device)
        seconds.append(time.perf_counter() - began)
    validator_for(step, plan.budget, plan.resting).infer(setup.task.eval_inputs())
    metrics: dict[str, Any] = {"step_seconds": statistics.median(seconds[1:])}
    if on_cuda:
        counts = torch.cuda.memory_stats(device)
        metrics |= {
            "allocated_bytes": counts["allocated_bytes.all.peak"],
            "reserved_bytes": counts["reserved_bytes.all.peak"],
            "retries": counts["num_alloc_retries"],
        }
        if counts["num_ooms"]:  # cuDNN catches its own, and takes a kernel with less workspace
            metrics["note"] = f"ok, after {counts['num_ooms']} refused allocation(s)"
    return metrics
