"""Checking a scheduled plan on the user's own card: a small step with its savings, against the plain step."""

import gc
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from onecard.cache import Entry
from onecard.capture.precision import Precision
from onecard.capture.specs import CPU
from onecard.compare.comparison import Comparison, Error, Planned
from onecard.compare.network_task import setup_for
from onecard.compare.networks import Network
from onecard.compare.trial import samples_at_once, scaled_down
from onecard.config.schema import MemoryConfig
from onecard.engine.savings import Savings
from onecard.engine.setup import Setup
from onecard.engine.step import joined_losses
from onecard.messages import UserError, log, notice
from onecard.planner.cards import native_precision
from onecard.planner.placement import Strategy
from onecard.planner.search import Options
from onecard.planner.segments import RecomputeRule
from onecard.runtime.out_of_memory import OutOfMemory, is_out_of_memory

EVERY_SAVING = Strategy(2, RecomputeRule(2.2, 700), room=0)
# What is given up if the plan disagrees, in this order. None of it needs more memory.
FALLBACKS: dict[str, dict[str, Any]] = {
    "nothing": {},
    "copies that overlap with computing": {"overlap": False},
    "CUDA's own BatchNorm kernels": {"cuda_norm": False},
    "overlapping copies and CUDA's own BatchNorm kernels": {"overlap": False, "cuda_norm": False},
}


def is_due(savings: Savings, memory: MemoryConfig, device: torch.device) -> bool:
    """The CPU's kernels are the ones that the tests run."""
    return device.type == "cuda" and memory.self_check and bool(savings.schedules)


def checked_options(options: Options, device: torch.device) -> Options:
    """For a wrapped model, whose Python must not run for a check. A small network of ours stands in for it."""
    setup = setup_for(Network("onecard.compare.networks:trial_network", ((5, 3, 64, 64),)), ())
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False), CPU:
        (strategy,) = checked(Savings(schedules=(EVERY_SAVING,)), setup, native_precision(device), device).schedules
    assert strategy is not None
    return replace(options, overlap=strategy.overlap, cuda_norm=strategy.cuda_norm)


def checked(savings: Savings, setup: Setup, precision: Precision, device: torch.device) -> Savings:
    """Return `savings`, less what does not work on this device.

    Fused steps run as their parts here. Each kernel is checked when it is compiled, at the size for which it is.

    Raises:
        UserError: No fallback agrees with the plain step.
    """
    config = setup.config
    record = _record_for(savings, repr((config.task, config.model, config.batch.norm)), precision, device)
    with suppress(KeyError):
        return _without(savings, (record.read() or b"").decode())
    try:
        given_up = _first_that_agrees(
            replace(savings, compile_seconds=None), check := CardCheck(setup, precision, device)
        )
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise OutOfMemory(f"That was in the check that memory.self_check=false skips: {error}") from error
    log.info("A small step with these savings agrees with the plain step on this device.")
    del check  # and its results
    record.write(given_up.encode())
    gc.collect()
    if device.type == "cuda":  # so that the run starts, and is measured, as if there had been no check
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    return _without(savings, given_up)


def _first_that_agrees(savings: Savings, check: "CardCheck") -> str:
    faults = []
    for given_up, changes in FALLBACKS.items():
        faults.append(check.fault(savings.with_schedules(**changes)))
        if not faults[-1] and not check.has_compared_gradients:
            raise UserError(
                "The scheduled step cannot be checked on this card, since even the plain step's gradient is not finite "
                "on the small trial inputs. memory.self_check=false skips this check."
            )
        if not faults[-1]:
            return given_up
    raise UserError(
        f"The scheduled step disagrees with the plain step on this card ({faults[0]}), so it is not used for training. "
        "Try memory.precision=fp32 or memory.step=eager, and please report it with the output of `make gpu-check`. "
        "memory.self_check=false skips this check."
    )


def _without(savings: Savings, given_up: str) -> Savings:
    changes = FALLBACKS[given_up]
    if changes:
        notice(f"On this card the step is right only without {given_up}, so it will be slower than planned.")
    return savings.with_schedules(**changes)


def _record_for(savings: Savings, what: str, precision: Precision, device: torch.device) -> Entry:
    """Named after all that a pass depends on. What is free on the card is not."""
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    general = savings.scaled_down(2**30, 0, 1).with_schedules(for_copies=0)
    return Entry("checks", (card, torch.backends.cudnn.version(), precision, general, what))


class CardCheck:
    """In the run's precision, which tries its kernels, and in float32 too, which is fine enough to show a fault."""

    def __init__(self, setup: Setup, precision: Precision, device: torch.device) -> None:
        small = scaled_down(setup)
        if not joined_losses(small.task):  # then the plain step has no BatchNorm over several replicas
            small = small.changed({"batch.norm": "replica"} if small.config.batch.norm == "global" else {})
        self.comparison = Comparison(small, device)
        self.precisions = [replace(precision, name="fp32")] * precision.is_half + [precision]
        self.has_compared_gradients = False

    def errors(self, savings: Savings, precision: Precision) -> dict[str, Error]:
        samples = samples_at_once(self.comparison.setup.task)
        small = savings.scaled_down(samples, 0, precision.width / self.precisions[-1].width)
        errors = self.comparison.errors(Planned(small), precision)
        self.has_compared_gradients |= "gradient_error" in errors
        return errors

    def fault(self, savings: Savings) -> str | None:
        """In words, if there is one."""
        for precision in self.precisions:
            try:
                errors = self.errors(savings, precision)
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                return f"in {precision.name}: {str(error).strip().splitlines()[0]}"
            for name, (size, tolerance) in errors.items():
                if not size <= tolerance:
                    what = f"the {name.replace('_', ' ')} in {precision.name}"
                    return f"{what} is {size:.2g}, where rounding explains {tolerance:.2g}"
        return None
