"""How many bytes a run may take of the card and of RAM, and holding CUDA's allocator to that."""

import platform
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
import psutil
import torch

from onecard.device.cards import GIB, named_card, parse_gigabytes
from onecard.messages import notice_once
from onecard.planner.budget import Budget

# By the size on the box in GB. The allocator gets the lowest total that such cards report, less 0.5 GiB for the CUDA
# context. Tensors get nine tenths of that, and the rest is for workspace and fragmentation.
_SIZES = (0, 4, 6, 8, 11, 12)
_FOR_THE_ALLOCATOR = (-0.5, 3.1, 5.1, 7.1, 10.0, 11.1)
_FOR_TENSORS = (-0.45, 2.8, 4.6, 6.4, 9.0, 10.0)
USABLE = 0.9
_LOADED_LATER = GIB // 4  # CUDA loads cuDNN's and cuBLAS's kernels at their first use, outside the allocator
_HOST_RESERVE = 2 * GIB  # for each process's batches and loader workers
_PINNED_ELSEWHERE = GIB  # batches, and the driver's own
_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


class HostMemory(NamedTuple):
    """In bytes."""

    total: int
    available: int


def card_budget(setting: str, device: torch.device, sharers: int = 1, resident: int = 0) -> Budget:
    """Return what `memory.card` allows.

    Args:
        sharers: The processes among which free memory is split.
        resident: The bytes that the run has on the card already, which count as free.
    """
    word = setting.strip().lower()
    if word == "min":
        return Budget(None)
    if word == "auto" and device.type != "cuda":
        return Budget(int(USABLE * host_memory().available / sharers))
    if word == "auto":
        free = max(0, within_reach(device) - torch.cuda.memory_allocated(device) + resident) // sharers
        return Budget(int(USABLE * free), reserved=free)
    card = named_card(setting)
    size = card.gigabytes if card else parse_gigabytes(setting, "memory.card", "auto, min")
    beyond = max(1, size / _SIZES[-1])  # larger cards keep the last ratio
    tensors, reserved = (
        int(max(0, np.interp(size, _SIZES, gib)) * beyond * GIB) for gib in (_FOR_TENSORS, _FOR_THE_ALLOCATOR)
    )
    return Budget(tensors, reserved=reserved)


def host_budget(setting: str, sharers: int = 1) -> int:
    """Return the bytes that each of this machine's `sharers` processes may offload to RAM."""
    if setting.strip().lower() == "auto":
        wanted = host_memory().available // sharers - _HOST_RESERVE
    else:
        wanted = int(parse_gigabytes(setting, "memory.host", "auto") * GIB / sharers)
    if uses_windows_driver():  # which pins half of the RAM at most
        wanted = min(wanted, host_memory().total // 2 // sharers - _PINNED_ELSEWHERE)
    return max(0, wanted)


def host_memory() -> HostMemory:
    """Return this process's RAM: the machine's, or the lower limit of its container or SLURM job."""
    machine = psutil.virtual_memory()
    limits = [HostMemory(machine.total, machine.available), *_cgroup_limits()]
    return HostMemory(min(limit.total for limit in limits), min(limit.available for limit in limits))


def _cgroup_limits() -> Iterator[HostMemory]:
    """Yield the limits of this process's control group and of all above it, under cgroups v2 and v1."""
    for line in _OWN_CGROUPS.read_text(encoding="utf-8").splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            root, files, prefix = _CGROUPS, ("memory.max", "memory.current"), ""
        elif "memory" in controllers.split(","):
            root = _CGROUPS / "memory"
            files = ("memory.limit_in_bytes", "memory.usage_in_bytes")
            prefix = "total_"
        else:
            continue
        group = PurePosixPath(path.lstrip("/"))
        for folder in (root / level for level in (group, *group.parents)):
            with suppress(OSError, ValueError):  # a level that a container cannot see, or whose limit is "max"
                limit, used = (int((folder / file).read_text(encoding="utf-8")) for file in files)
                stats = dict(map(str.split, (folder / "memory.stat").read_text(encoding="utf-8").splitlines()))
                cached = sum(int(stats.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
                yield HostMemory(limit, max(0, limit - used + cached))  # the kernel frees cached files first


def pinned_if_possible(tensor: torch.Tensor) -> torch.Tensor:
    """Return a copy in pinned RAM, or in pageable RAM if the system refuses. Under WSL some machines pin only 0.5 GB.

    A copy from the card is only started: wait for the card before reading it on the host.
    """
    try:
        if tensor.is_cuda:
            return torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor, non_blocking=True)
        return tensor.pin_memory()
    except RuntimeError:
        notice_once("The system would pin no more RAM, so copies to the card are slower than planned.")
        return tensor.cpu()


def uses_windows_driver() -> bool:
    """Return whether this is Windows or WSL, whose driver has its own limits on memory."""
    return sys.platform == "win32" or "microsoft" in platform.release().lower()


def cap_allocator(
    device: torch.device, limit: int | None = None, choose: Callable[[float, float], float] = lambda new, old: new
) -> None:
    """Make the allocator raise beyond `limit`, or beyond what the card has free. `choose` may keep the present cap.

    Windows's driver would otherwise spill into RAM and crawl, and no tighter plan would ever be tried.
    """
    if device.type == "cuda":
        share = max(0, min(within_reach(device), limit or sys.maxsize)) / torch.cuda.mem_get_info(device)[1]
        present = torch.cuda.get_per_process_memory_fraction(device)
        torch.cuda.set_per_process_memory_fraction(min(1.0, choose(share, present)), device)


@contextmanager
def capped(device: torch.device) -> Iterator[None]:
    """Cap the allocator at what the card has free, unless it is lower. Put it back, unless it has been set since."""
    before = torch.cuda.get_per_process_memory_fraction(device)
    cap_allocator(device, choose=min)
    ours = torch.cuda.get_per_process_memory_fraction(device)
    yield
    if torch.cuda.get_per_process_memory_fraction(device) == ours:
        torch.cuda.set_per_process_memory_fraction(before, device)


def within_reach(device: torch.device) -> int:
    """Return the bytes that the allocator has, and those that it could still get."""
    return torch.cuda.memory_reserved(device) + torch.cuda.mem_get_info(device)[0] - _LOADED_LATER
