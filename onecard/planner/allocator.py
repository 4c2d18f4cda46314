"""A model of CUDA's caching allocator, which turns a step's allocations into the bytes that it must reserve.

The sizes are those of `c10/core/AllocatorConfig.h`.
"""

import os
import sys
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Hashable, Iterable

import torch

from onecard.planner.budgets import uses_windows_driver

MIB = 2**20
_STEP = 512  # every request is rounded up to this
_SMALL = MIB  # requests up to this have a pool of their own
_SMALL_SEGMENT, _LARGE_SEGMENT = 2 * MIB, 20 * MIB  # also the pages of expandable segments
_OWN_SEGMENT = 10 * MIB  # requests from this on get one of their own size
_CUBLAS = 9 * MIB  # its workspace, which the forward and the backward thread each keep
_APART = 2**50  # between segments' addresses, so that their blocks never merge

# (key, bytes) allocates, and (key, 0) frees.
Event = tuple[Hashable, int]


def allocated(size: int) -> int:
    return size + -size % _STEP


def curb_fragmentation() -> None:
    """Must precede CUDA's first allocation. The setting is ignored on Windows and has crashed under WSL."""
    if has_expandable_segments() and "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")


def has_expandable_segments() -> bool:
    """Whether a run on this machine would. In somebody else's process it may be too late to ask for them."""
    setting = os.environ.get("PYTORCH_CUDA_ALLOC_CONF", os.environ.get("PYTORCH_ALLOC_CONF"))
    is_on = (
        not torch.cuda.is_initialized() if setting is None else "expandable_segments:True" in setting.replace(" ", "")
    )
    return is_on and not uses_windows_driver()


def reserved_for(events: Iterable[Event], cap: int | None, expandable: bool) -> int:
    """The most bytes that the allocator holds and cannot give back: its segments or pages with a block in use."""
    allocator = _Allocator(cap or sys.maxsize, expandable)
    for thread in ("forward", "backward"):
        allocator.allocate(thread, _CUBLAS)
    for key, size in events:
        if size:
            allocator.allocate(key, allocated(size))
        else:
            allocator.free(key)
    return allocator.peak


class _Allocator:
    """Best fit among the cached blocks, which are split when given out and merged when freed."""

    def __init__(self, cap: int, expandable: bool) -> None:
        self.cap, self.expandable = cap, expandable
        self.pools: tuple[list[tuple[int, int]], ...] = ([], [])  # free (size, address), large and small
        self.free_from: dict[int, int] = {}  # address -> size
        self.free_until: dict[int, int] = {}  # end -> address
        self.blocks: dict[Hashable, tuple[int, int, bool]] = {}
        self.segments: dict[int, int] = {}  # address -> size
        self.users: Counter[int] = Counter()  # of each segment, or of each page in which a block begins or ends
        self.next_address = self.busy = self.peak = 0
        for is_small in (False, True) if expandable else ():
            self._add_segment(_APART // 2, is_small)

    def allocate(self, key: Hashable, size: int) -> None:
        is_small = size <= _SMALL
        pool = self.pools[is_small]
        if not pool or pool[-1][0] < size:
            self._grow(size, is_small)
        found, address = pool[bisect_left(pool, (size, 0))]
        self._take(address, is_small)
        if found - size > (0 if is_small or self.expandable else _SMALL):
            self._give(address + size, found - size, is_small)
        else:
            size = found
        self.blocks[key] = address, size, is_small
        self._use(address, size, is_small, +1)
        self.peak = max(self.peak, self.busy)

    def free(self, key: Hashable) -> None:
        address, size, is_small = self.blocks.pop(key)
        self._use(address, size, is_small, -1)
        if address + size in self.free_from:
            size += self._take(address + size, is_small)
        if address in self.free_until:
            address = self.free_until[address]
            size += self._take(address, is_small)
        self._give(address, size, is_small)

    def _use(self, address: int, size: int, is_small: bool, sign: int) -> None:
        base = address - address % _APART
        if self.expandable:
            unit = _SMALL_SEGMENT if is_small else _LARGE_SEGMENT
            first, last = (address - base) // unit, (address - base + size - 1) // unit
            self.busy += sign * unit * max(0, last - first - 1)
            shared = {base + first, base + last}
        else:
            unit, shared = self.segments[base], {base}
        for each in shared:
            self.busy += sign * unit * (self.users[each] == (sign < 0))
            self.users[each] += sign

    def _grow(self, size: int, is_small: bool) -> None:
        usual = _SMALL_SEGMENT if is_small else _LARGE_SEGMENT
        wanted = usual if size < _OWN_SEGMENT else size + -size % _SMALL_SEGMENT
        if sum(self.segments.values()) + wanted > self.cap:  # it empties its cache, and tries again
            for address in [address for address in self.segments if not self.users[address]]:
                self._take(address, self.segments.pop(address) == _SMALL_SEGMENT)
        self._add_segment(wanted, is_small)

    def _add_segment(self, size: int, is_small: bool) -> None:
        self.next_address += _APART
        self.segments[self.next_address] = size
        self._give(self.next_address, size, is_small)

    def _give(self, address: int, size: int, is_small: bool) -> None:
        self.free_from[address], self.free_until[address + size] = size, address
        insort(self.pools[is_small], (size, address))

    def _take(self, address: int, is_small: bool) -> int:
        size, pool = self.free_from.pop(address), self.pools[is_small]
        del self.free_until[address + size], pool[bisect_left(pool, (size, address))]
        return size
