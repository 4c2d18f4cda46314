"""The time model: a card's rates, and the seconds that counted work takes at them.

    card's time = arithmetic / its rate + traffic / bandwidth + a gap for each kernel + copies / the link's rate

unless the host takes longer to launch the kernels. docs/time.md gives the fit and its error.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import torch

from onecard.planner.work import Work

# The shares of a card's peak rates that training reaches, as `tools/fit_time_model.py` finds them.
ARITHMETIC_SHARE = 0.97
BANDWIDTH_SHARE = 0.95
# Assumed, since the published timings are of batches too large to show them.
KERNEL_GAP = 5e-6  # seconds in which a kernel starts and drains
COMPILE_SECONDS, LOAD_SECONDS = 1.0, 0.05  # for a fused step: the first time, and from the disk
_LAUNCHES_IN_A_RECORDING = 4  # that the host makes in the time in which it records one, as measured on the stand-in
COPY_DRAG = 0.1  # the share of a copy's time that overlapping does not hide
_COPY_KERNEL_SHARE = 0.9  # of the peak bandwidth, which a plain copy reaches


@dataclass(frozen=True)
class Rates:
    """A card's peaks, each second, as its maker states them."""

    fp32: float  # FLOPs
    half: float  # FLOPs, summed in fp32
    bandwidth: float  # bytes
    link: float  # bytes to or from pinned RAM
    recording: float = 100e-6  # the host's seconds for each operation that it records. `host.py` measures it.

    @property
    def launch(self) -> float:
        """The host's seconds for each kernel. They hide behind the kernels if those take longer."""
        return self.recording / _LAUNCHES_IN_A_RECORDING

    def seconds(self, work: Work) -> float:
        arithmetic = work.half_flops / self.half + work.full_flops / self.fp32
        on_card = arithmetic / ARITHMETIC_SHARE + work.traffic / self.bandwidth / BANDWIDTH_SHARE
        return max(on_card + work.launches * KERNEL_GAP + work.copied / self.link, work.launches * self.launch)


A_CPU = Rates(1e11, 1e11, 2e10, 1e10)  # assumed. Beside its arithmetic, copying is far cheaper than on a card.


@cache
def measured_rates(device: torch.device, half: torch.dtype | None, side: int = 4096) -> Rates:
    """From a matrix product and two copies, in about a second and 256 MiB. `half` is what its tensor cores take."""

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


def _seconds(call: Callable[[], object], device: torch.device, calls: int = 3, rounds: int = 3) -> float:
    """The best round's, since the first loads the kernel and wakes the card."""
    times = []
    for _ in range(rounds):
        began = time.perf_counter()
        for _ in range(calls):
            call()
        wait_for(device)
        times.append((time.perf_counter() - began) / calls)
    return min(times)


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
