"""Measuring the rates of the card at hand."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache

import torch

from onecard.planner.rates import Rates

_CALLS, _ROUNDS = 3, 3  # in a round, and in all
_COPY_KERNEL_SHARE = 0.9  # of the peak bandwidth, which a plain copy reaches


@cache
def measured_rates(device: torch.device, half: torch.dtype | None, side: int = 4096) -> Rates:
    """Time a matrix product and two copies, in about a second and 256 MiB. `half` is what its tensor cores take."""

    def product_rate(dtype: torch.dtype) -> float:
        matrix = torch.full((side, side), 1 / side, dtype=dtype, device=device)
        return 2 * side**3 / _seconds(lambda: matrix @ matrix, device)

    fp32 = product_rate(torch.float32)
    in_half = product_rate(half) if half else fp32
    host = torch.zeros(2 * side**2)  # larger than any card's cache
    if device.type == "cuda":
        with suppress(RuntimeError):  # a system that will not pin it has the rate of pageable memory
            host = host.pin_memory()
    source, copy = torch.zeros(2, len(host), device=device)
    bandwidth = 2 * source.nbytes / _seconds(lambda: copy.copy_(source), device) / _COPY_KERNEL_SHARE
    return Rates(fp32, in_half, bandwidth, host.nbytes / _seconds(lambda: copy.copy_(host, non_blocking=True), device))


def _seconds(call: Callable[[], object], device: torch.device) -> float:
    """Time a call. The best round counts, since the first loads the kernel and wakes the card."""

    def several() -> None:
        for _ in range(_CALLS):
            call()

    return min(timed(several, device) for _ in range(_ROUNDS)) / _CALLS


def timed(call: Callable[[], object], device: torch.device) -> float:
    """Return the seconds until the device has finished a call."""
    began = time.perf_counter()
    call()
    wait_for(device)
    return time.perf_counter() - began


def wait_for(device: torch.device) -> None:
    """Wait until a device has done all that it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
