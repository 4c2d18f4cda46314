"""Checking a scheduled plan on the user's own card: a small step with its savings, against the eager step.

A card computes in float32 at best, where rounding alone can move a gradient by percents. So the eager step is also
run on slightly changed inputs and weights, and how far that moves it sets the tolerance.
"""

import gc
import hashlib
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from onecard import __version__
from onecard.config.schema import MemoryConfig
from onecard.runtime.blocks import blocks_in
from onecard.planner.cards import TYPICAL
from onecard.runtime.out_of_memory import OutOfMemory, is_out_of_memory
from onecard.capture.precision import Precision
from onecard.engine.savings import Savings, runners_for
from onecard.memory.scheduled.sync_points import Alone
from onecard.messages import UserError, log, notice
from onecard.step_types import Joined, Replica, Update, freeze_other_params, map_tensors, merged

# What is given up if the plan disagrees, in this order. None of it needs more memory.
FALLBACKS: dict[str, dict[str, Any]] = {
    "nothing": {},
    "copies that overlap with computing": {"overlap": False},
    "CUDA's own BatchNorm kernels": {"cuda_norm": False},
    "overlapping copies and CUDA's own BatchNorm kernels": {"overlap": False, "cuda_norm": False},
}
# By precision: the relative change of inputs and weights, and the error that is tolerated in any case.
_ROUNDING = {"fp64": (1e-13, 1e-8), "fp32": (1e-5, 1e-2), "fp16": (1e-3, 5e-2), "bf16": (8e-3, 1e-1)}
_TIMES_THE_NOISE = 4

# In half precision rounding can turn a deep network's gradient altogether, and then only its norms still tell.
_PARTS = ("losses", "gradients", "gradients' norms", "buffers")
Result = list[dict[str, Tensor]]  # those parts, of one update after the other


class Error(NamedTuple):
    part: str
    size: float  # relative
    tolerance: float


@dataclass(frozen=True)
class Trial:
    """A small step. `model` is in its training modes, and is used up."""

    model: nn.Module
    updates: Callable[[nn.Module], list[Update]]
    replicas: Sequence[Replica]
    totals: dict[str, float]
    spans_replicas: bool = False  # BatchNorm
    joined: Joined | None = None


def is_due(savings: Savings, memory: MemoryConfig, device: torch.device) -> bool:
    """The CPU's kernels are the ones that the tests run."""
    return device.type == "cuda" and memory.self_check and bool(savings.schedules)


def checked(
    savings: Savings, trial: Callable[[], Trial], what: str, precision: Precision, device: torch.device
) -> Savings:
    """Return `savings`, less what does not work on this device. `what` describes the network, to remember it by.

    Raises:
        UserError: No fallback agrees with the eager step.
    """
    record = _record_for(savings, what, precision, device)
    with suppress(OSError, KeyError, ValueError):
        return _without(savings, record.read_text(encoding="utf-8"))
    try:
        given_up = _first_that_agrees(savings, comparison := Comparison(trial(), precision, device))
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise OutOfMemory(f"That was in the check that memory.self_check=false skips: {error}") from error
    log.info(f"A small step with these savings agrees with {comparison.reference}.")
    del comparison  # and its model
    with suppress(OSError):  # then it is checked again next time
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(given_up, encoding="utf-8")
    gc.collect()
    if device.type == "cuda":  # so that the run starts, and is measured, as if there had been no check
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    return _without(savings, given_up)


def _first_that_agrees(savings: Savings, comparison: "Comparison") -> str:
    faults = []
    for given_up, changes in FALLBACKS.items():
        faults.append(comparison.fault(savings.with_schedules(**changes)))
        if not faults[-1] and not comparison.has_compared_gradients:
            raise UserError(
                "The scheduled step cannot be checked on this card, since even the eager step's gradient is not finite "
                "on the small trial inputs. memory.self_check=false skips this check."
            )
        if not faults[-1]:
            return given_up
    raise UserError(
        f"The scheduled step disagrees with the eager step on this card ({faults[0]}), so it is not used for training. "
        "Try memory.precision=fp32 or memory.step=eager, and please report it with the output of `make gpu-check`. "
        "memory.self_check=false skips this check."
    )


def _without(savings: Savings, given_up: str) -> Savings:
    changes = FALLBACKS[given_up]
    if changes:
        notice(f"On this card the step is right only without {given_up}, so it will be slower than planned.")
    return savings.with_schedules(**changes)


def _record_for(savings: Savings, what: str, precision: Precision, device: torch.device) -> Path:
    """A file in PyTorch's cache, named after all that a pass depends on. What is free on the card is not."""
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    versions = __version__, torch.__version__, torch.backends.cudnn.version()
    general = savings.scaled_down(2**30, 0, 1).with_schedules(rates=TYPICAL.rates, for_copies=0)
    digest = hashlib.sha256(repr((card, versions, precision, general, what)).encode()).hexdigest()
    return Path(torch.hub.get_dir()).parent / "onecard" / f"self-check-{digest[:24]}.txt"


class Comparison:
    """In the run's precision, which tries its kernels, and in float32 too, which is fine enough to show a fault."""

    def __init__(self, trial: Trial, precision: Precision, device: torch.device) -> None:
        if trial.spans_replicas and not trial.joined:  # then only one replica has an eager form
            trial = replace(trial, replicas=trial.replicas[:1])
        self.trial, self.device = trial, device
        self.model = trial.model.to(device) if precision.as_given else trial.model.to(device, precision.dtype)
        self.updates = trial.updates(self.model)
        self.buffers = [each.clone() for each in self.model.buffers()]
        self.weights = [each.detach().to("cpu", copy=True) for each in self.model.parameters()]
        self.has_compared_gradients, self.reference = False, "the eager step on this device"
        self.precisions = [replace(precision, name="fp32")] * precision.is_half + [precision]
        self._expected: dict[Precision, tuple[Result, list[float]]] = {}

    def fault(self, savings: Savings) -> str | None:
        """In words, if there is one."""
        for precision in self.precisions:
            try:
                errors = self.errors(savings, precision)
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                return f"in {precision.name}: {str(error).strip().splitlines()[0]}"
            for part, size, tolerance in errors:
                if not size <= tolerance:
                    return (
                        f"the {part} in {precision.name} differ by {size:.2g}, where rounding explains {tolerance:.2g}"
                    )
        return None

    def errors(self, savings: Savings, precision: Precision) -> list[Error]:
        small = savings.scaled_down(len(self.trial.replicas[0].seeds), 0, precision.width / self.precisions[-1].width)
        if precision not in self._expected:
            change, least = _ROUNDING[precision.name]
            expected, moved = (self._reference(small, precision, each) for each in (0, change))
            noise = [relative_error(*pair) for pair in zip(moved, expected, strict=True)]
            self._expected[precision] = expected, [least + _TIMES_THE_NOISE * each for each in noise]
        expected, tolerances = self._expected[precision]
        sizes = (relative_error(*pair) for pair in zip(self._result(small, precision, 0), expected, strict=True))
        # Where the eager step itself overflows on made-up inputs, there is nothing to compare with.
        errors = [each for each in map(Error, cycle(_PARTS), sizes, tolerances) if math.isfinite(each.tolerance)]
        self.has_compared_gradients |= any(each.part == "gradients" for each in errors)
        return errors

    def _reference(self, small: Savings, precision: Precision, change: float) -> Result:
        eager = Savings(small.rewrites, tuple(blocks_in(self.model)), channels_last=small.channels_last)
        try:
            return self._result(eager, precision, change)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        # A task without small inputs may be too large for it. The plainest schedule then stands in.
        self.reference = "the plainest scheduled step. The eager step did not fit, so it could not be compared"
        return self._result(small.with_schedules(overlap=False, cuda_norm=False, room=0), precision, change)

    def _result(self, savings: Savings, precision: Precision, change: float) -> Result:
        trial, generator = self.trial, torch.Generator().manual_seed(0)

        def nudged(tensor: Tensor) -> Tensor:
            if not (change and tensor.is_floating_point()):
                return tensor
            return tensor * (1 + change * torch.randn(tensor.shape, generator=generator, dtype=precision.dtype))

        def changed(tensor: Tensor) -> Tensor:
            if not tensor.is_floating_point():
                return tensor
            copy = nudged(tensor).to(precision.dtype_for(tensor))
            return copy.pin_memory() if self.device.type == "cuda" else copy  # as the loader's are

        for parameter, value in zip(self.model.parameters(), self.weights, strict=True):
            parameter.detach().copy_(nudged(value))  # which also reaches a network whose inputs are integers
        replicas = [replace(each, inputs=map_tensors(changed, each.inputs)) for each in trial.replicas]
        sizes, in_one_pass = tuple(len(each.seeds) for each in replicas), trial.spans_replicas and not savings.schedules
        peers = Alone() if trial.spans_replicas and savings.schedules else None
        runners = runners_for(self.model, precision, savings, len(self.updates), peers, trial.joined)
        one = torch.ones((), dtype=precision.dtype, device=self.device)
        totals, result = {name: one * value for name, value in trial.totals.items()}, []
        for update, runner in zip(self.updates, runners, strict=True):
            self.model.zero_grad()
            for buffer, value in zip(self.model.buffers(), self.buffers, strict=True):
                buffer.copy_(value)
            loss = trial.joined(update.loss, sizes) if in_one_pass and trial.joined else update.loss
            with freeze_other_params(self.model, update):
                terms = runner(loss, [merged(replicas)] if in_one_pass else replicas, totals, one)
            gradients = {name: each.grad for name, each in self.model.named_parameters() if each.grad is not None}
            buffers = {name: each for name, each in self.model.named_buffers() if each.is_floating_point()}
            parts = {"loss": terms["loss"]}, gradients, {name: each.norm() for name, each in gradients.items()}, buffers
            result += map_tensors(lambda tensor: tensor.to("cpu", copy=True), parts)
        return result


def relative_error(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> float:
    """The L2 norm of the difference of all tensors together, over that of `expected`. A missing tensor is zeros."""
    zero = torch.zeros(())
    gap = sum(
        (actual.get(key, zero).double() - expected.get(key, zero).double()).square().sum().item()
        for key in actual | expected
    )
    norm = sum(tensor.double().square().sum().item() for tensor in expected.values())
    return (gap / norm if norm else gap) ** 0.5
