"""Checking the scheduled step on the user's own card, before it is trusted: a small step against the plain one.

The CPU's kernels are the ones that the tests run. On a card, copies run on other streams and BatchNorm has CUDA's own
kernels. If the result is wrong, those are given up one by one.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from onecard._torch import no_dispatch_modes
from onecard.capture.modes import recording
from onecard.capture.recorder import Session
from onecard.capture.specs import CPU
from onecard.device.cache import Entry
from onecard.device.cards import native_precision
from onecard.device.out_of_memory import OutOfMemory, is_out_of_memory
from onecard.device.precision import Precision
from onecard.messages import UserError, log, notice
from onecard.planner.budget import UNLIMITED
from onecard.planner.plan import Strategy
from onecard.planner.search import Options
from onecard.planner.segments import RecomputeRule
from onecard.step.backend import ScheduledBackend
from onecard.step.fusing import Fusing

EVERY_SAVING = Strategy(2, RecomputeRule(2.2, 700), room=0)
# By precision, the relative error that rounding explains even in a small network.
LEAST_TOLERANCE = {"fp64": 1e-8, "fp32": 1e-2, "fp16": 5e-2, "bf16": 1e-1}
Changes = dict[str, Any]  # to a strategy's fields
# What is given up if the step disagrees, in this order. None of it needs more memory.
_FALLBACKS: dict[str, Changes] = {
    "nothing": {},
    "copies that overlap with computing": {"overlap": False},
    "CUDA's own BatchNorm kernels": {"cuda_norm": False},
    "overlapping copies and CUDA's own BatchNorm kernels": {"overlap": False, "cuda_norm": False},
}


def checked_kernels(
    device: torch.device, find_fault: Callable[[Changes], str | None] | None = None, key: Any = ""
) -> Changes:
    """Return the changes to a strategy that make the scheduled step right on this device. A pass is kept on disk.

    Args:
        find_fault: Takes a small step with some changes, and says what is wrong with it, if anything. By default it
            is a step of a network of ours, since a wrapped model's Python must not run for a check.
        key: All that `find_fault` depends on, beside the device.

    Raises:
        UserError: No fallback agrees with the plain step.
    """
    record = Entry("checks", (torch.cuda.get_device_name(device), torch.backends.cudnn.version(), key))
    if (given_up := (record.read() or b"").decode()) not in _FALLBACKS:
        given_up = _first_that_agrees(find_fault or partial(_fault_in_our_network, device))
        log.info("A small step with these savings agrees with the plain step on this device.")
        record.write(given_up.encode())
        gc.collect()
        torch.cuda.empty_cache()  # so that the run starts, and is measured, as if there had been no check
        torch.cuda.reset_peak_memory_stats(device)
    if _FALLBACKS[given_up]:
        notice(f"On this card the step is right only without {given_up}, so it will be slower than planned.")
    return _FALLBACKS[given_up]


@contextmanager
def unseen_by_the_caller() -> Iterator[None]:
    """Run steps of our own inside the user's call, which may be under a mode, autocast or `torch.utils.checkpoint`."""
    own_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    full_precision = torch.autocast("cuda", enabled=False)
    with own_hooks, no_dispatch_modes(), torch.inference_mode(False), torch.enable_grad(), full_precision, CPU:
        yield


def _first_that_agrees(find_fault: Callable[[Changes], str | None]) -> str:
    faults = []
    for given_up, changes in _FALLBACKS.items():
        try:
            faults.append(find_fault(changes))
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise OutOfMemory(f"That was in the check that memory.self_check=false skips: {error}") from error
            faults.append(str(error).strip().partition("\n")[0])
        if faults[-1] is None:
            return given_up
    raise UserError(
        f"The scheduled step disagrees with the plain step on this card ({faults[0]}), so it is not used for training. "
        "Try memory.precision=fp32 or memory.step=eager, and please report it with the output of `make gpu-check`. "
        "memory.self_check=false skips this check."
    )


@unseen_by_the_caller()
def _fault_in_our_network(device: torch.device, changes: Changes) -> str | None:
    """Compare in the card's own precision, which tries its kernels, and in float32, which shows a small fault too.

    Each tensor is compared by itself, since some are thousands of times smaller than others.
    """
    options = Options(forced=replace(EVERY_SAVING, **changes))
    for precision in dict.fromkeys([Precision("fp32"), native_precision(device)]):
        session = Session(ScheduledBackend(device, options, UNLIMITED, Fusing()))
        for ours, plain in zip(*(_step(each, device, precision) for each in (session, None)), strict=True):
            if not (error := ((ours - plain).norm() / plain.norm()).item()) <= LEAST_TOLERANCE[precision.name]:
                return f"a result in {precision.name} is off by {error:.2g}"
    return None


def _step(session: Session | None, device: torch.device, precision: Precision) -> list[Tensor]:
    """Return the gradients and the running statistics of four convolutions, each with BatchNorm and SiLU."""
    noise = partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    x, target = noise(2, 5, 16, 64, 64).to(device)
    layers = [[noise(shape).to(device).requires_grad_() for shape in ([16, 16, 3, 3], 16, 16)] for _ in range(4)]
    statistics = [[x.new_zeros(16) for _ in range(2)] for _ in layers]
    with recording(session):
        with precision.autocast(device):
            for (kernel, gain, bias), (mean, variance) in zip(layers, statistics, strict=True):
                x = F.silu(F.batch_norm(F.conv2d(x, kernel, padding=1), mean, variance, gain, bias, training=True))
        gradients: Any = torch.autograd.grad((x - target).square().sum(), [each for layer in layers for each in layer])
    if session:
        session.finish(gradients)
        gradients = map(session.read, gradients)
    return [*gradients, *(each for own in statistics for each in own)]
