"""Preparing CUDA's caching allocator, so that a step finds its memory as `planner/allocator.py` has simulated it.

Left alone, the allocator asks the driver for a segment whenever no cached one is large enough. Near its cap it must
then wait for the card, give segments back and retry, in every step. One large segment that is taken beforehand is
split and merged without the driver.
"""

import os
from collections.abc import Iterable
from contextlib import suppress

import torch
from torch import Tensor

from onecard.device.budgets import uses_windows_driver, within_reach
from onecard.planner.allocator import MIB, SMALL_REQUEST, Reserved, allocated

_PAGE = 20 * MIB  # of an expandable segment
_MOST_SPARE = 0.25  # of what a plan needs. The rest of a large card is left to others.
_NEARLY_ALL = 0.9  # of the cap
_COPIES_OF_A_WEIGHT = 5  # itself, its gradient, Adam's two moments, and a temporary in the optimiser's step


def use_expandable_segments() -> None:
    """Ask for them, before CUDA's first allocation. A step that outgrows its block is then slowed, and not stopped.

    The setting is ignored on Windows, and has crashed under WSL.
    """
    if not (uses_windows_driver() or torch.cuda.is_initialized() or "PYTORCH_CUDA_ALLOC_CONF" in os.environ):
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")


def allocator_retries(device: torch.device) -> int:
    """Return how often the allocator has had to empty its cache."""
    return torch.cuda.memory_stats_as_nested_dict(device)["num_alloc_retries"] if device.type == "cuda" else 0


def in_use(device: torch.device, when: str = "current") -> int:
    """Return the bytes that the allocator has handed out, now or at their `"peak"`."""
    return (
        torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"][when] if device.type == "cuda" else 0
    )


def within_cap(device: torch.device) -> int:
    """Return the most that the allocator can have, under its cap and beside other programs."""
    cap = torch.cuda.get_per_process_memory_fraction(device) * torch.cuda.mem_get_info(device)[1]
    return min(int(cap), within_reach(device))


def reserve(
    device: torch.device, need: Reserved, parameters: Iterable[Tensor] = (), for_other_streams: int = 0
) -> None:
    """Leave one free block in the allocator's cache, in place of all that it held, as large as a plan needs.

    Args:
        parameters: Those that are trained. A plan counts them as one large block, but many lie in the small pool.
        for_other_streams: The bytes to leave below the cap.
    """
    if device.type != "cuda":
        return
    small_weights = sum(allocated(each.nbytes) for each in parameters if each.nbytes <= SMALL_REQUEST)
    cap, large = within_cap(device) - for_other_streams, need.total - need.small
    small = max(need.small + _COPIES_OF_A_WEIGHT * small_weights, _held(device, "small_pool"))
    wanted = int(min(large * (1 + _MOST_SPARE), cap - small - max(0, cap - small - large) / 4))
    torch.cuda.empty_cache()
    if wanted <= _held(device, "large_pool") + 2 * _PAGE:
        return
    peak = in_use(device, "peak")
    with suppress(torch.OutOfMemoryError):  # another program was quicker. The step will show if that matters.
        torch.empty((wanted - _held(device, "large_pool")) // _PAGE * _PAGE, dtype=torch.uint8, device=device)
    if in_use(device, "peak") > peak:  # the block is no tensor of the run's
        torch.cuda.reset_peak_memory_stats(device)
        _raise_peak(device, peak)


def take_gaps(device: torch.device, sizes: list[int]) -> list[Tensor] | None:
    """Allocate so many bytes each. Return None if that fails, or takes the last of the cap from the small pool."""
    before = _held(device, "all")
    with suppress(torch.OutOfMemoryError):
        gaps = [torch.empty(size, dtype=torch.uint8, device=device) for size in sizes]
        if (held := _held(device, "all")) <= before or held < _NEARLY_ALL * within_cap(device):
            return gaps
        del gaps
        torch.cuda.empty_cache()
    return None


class PeakMeter:
    """Measures how far the allocator's bytes rise from now on. The user's own peak is put back afterwards."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.peak, self.start = device, in_use(device, "peak"), in_use(device)
        torch.cuda.reset_peak_memory_stats(device)

    def stop(self) -> int:
        """Return the rise."""
        rise = in_use(self.device, "peak") - self.start
        _raise_peak(self.device, self.peak)
        return rise


def _raise_peak(device: torch.device, peak: int) -> None:
    """Make the allocator's statistics show this peak, by taking that much for a moment, in pieces that fit its gaps."""
    pieces = []
    with suppress(torch.OutOfMemoryError):
        while in_use(device, "peak") < peak:
            pieces.append(torch.empty(min(peak - in_use(device), _PAGE), dtype=torch.uint8, device=device))


def start_cublas(device: torch.device) -> None:
    """Have cuBLAS take its workspaces now. It keeps them for good, so later they would split the block."""
    if device.type == "cuda":
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cuda", enabled=False):
            x = torch.ones(16, 16, device=device, requires_grad=True)
            torch.autograd.grad(torch.addmm(x[0], x, x).sum(), x)


def _held(device: torch.device, pool: str) -> int:
    return torch.cuda.memory_stats_as_nested_dict(device)["reserved_bytes"][pool]["current"]
