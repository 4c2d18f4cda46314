"""How many bytes a run may take of the card and of RAM, and holding CUDA's allocator to that."""

import platform
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import psutil
import torch

from onecard.planner.cards import GIB, named_card, parse_gigabytes

# By the size on the box in GB. The allocator gets the lowest total that such cards report, less 0.5 GiB for the CUDA
# context. Tensors get nine tenths of that, and the rest is for workspace and fragmentation.
_SIZES = (0, 4, 6, 8, 11, 12)
_FOR_THE_ALLOCATOR = (-0.5, 3.1, 5.1, 7.1, 10.0, 11.1)
_FOR_TENSORS = (-0.45, 2.8, 4.6, 6.4, 9.0, 10.0)
USABLE = 0.9
_LOADED_LATER = GIB // 4  # CUDA loads cuDNN's and cuBLAS's kernels at their first use, outside the allocator
_HOST_RESERVE = 2 * GIB  # for each process's batches and loader workers
_PINNED_ELSEWHERE = GIB  # batches, and the driver's own


@dataclass(frozen=True)
class Budget:
    """In bytes."""

    card: int | None  # for tensors. None asks for the least.
    host: int = 0  # for what is offloaded
    reserved: int | None = None  # for tensors with workspace and the allocator's waste. None is no limit.

    def holds(self, tensors: int, reserved: int) -> bool:
        return self.card is None or (tensors <= self.card and (self.reserved is None or reserved <= self.reserved))

    def tighter(self, tensors: int, reserved: int) -> "Budget":
        """A fifth less than a plan that ran out of memory was counted to need."""
        return replace(self, card=int(0.8 * tensors), reserved=self.reserved and int(0.8 * reserved))


def card_budget(setting: str, device: torch.device, sharers: int = 1, resident: int = 0) -> Budget:
    """What `memory.card` allows. What is free is split among `sharers`, and includes the run's own `resident` bytes."""
    word = setting.strip().lower()
    if word == "min":
        return Budget(None)
    if word == "auto" and device.type != "cuda":
        return Budget(int(USABLE * psutil.virtual_memory().available / sharers))
    if word == "auto":
        free = max(0, _within_reach(device) - torch.cuda.memory_allocated(device) + resident) // sharers
        return Budget(int(USABLE * free), reserved=free)
    card = named_card(setting)
    size = card.gigabytes if card else parse_gigabytes(setting, "memory.card", "auto, min")
    beyond = max(1, size / _SIZES[-1])  # larger cards keep the last ratio
    tensors, reserved = (
        int(max(0, np.interp(size, _SIZES, gib)) * beyond * GIB) for gib in (_FOR_TENSORS, _FOR_THE_ALLOCATOR)
    )
    return Budget(tensors, reserved=reserved)


def host_budget(setting: str, sharers: int = 1) -> int:
    """The bytes that each of this machine's `sharers` processes may offload to RAM."""
    if setting.strip().lower() == "auto":
        wanted = psutil.virtual_memory().available // sharers - _HOST_RESERVE
    else:
        wanted = int(parse_gigabytes(setting, "memory.host", "auto") * GIB / sharers)
    if uses_windows_driver():  # which pins half of the RAM at most
        wanted = min(wanted, psutil.virtual_memory().total // 2 // sharers - _PINNED_ELSEWHERE)
    return max(0, wanted)


def uses_windows_driver() -> bool:
    return sys.platform == "win32" or "microsoft" in platform.release().lower()


def cap_allocator(
    device: torch.device, limit: int | None = None, choose: Callable[[float, float], float] = lambda new, old: new
) -> None:
    """Make the allocator raise beyond `limit`, or beyond what the card has free. `choose` may keep the present cap.

    Windows's driver would otherwise spill into RAM and crawl, and no tighter plan would ever be tried.
    """
    if device.type == "cuda":
        share = max(0, min(_within_reach(device), limit or sys.maxsize)) / torch.cuda.mem_get_info(device)[1]
        present = torch.cuda.get_per_process_memory_fraction(device)
        torch.cuda.set_per_process_memory_fraction(min(1.0, choose(share, present)), device)


def _within_reach(device: torch.device) -> int:
    """What the allocator has, and what it could still get."""
    return torch.cuda.memory_reserved(device) + torch.cuda.mem_get_info(device)[0] - _LOADED_LATER
