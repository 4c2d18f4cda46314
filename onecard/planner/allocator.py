"""A model of CUDA's caching allocator, which turns a step's allocations into the bytes that it must reserve.

The allocator has one pool for small requests and one for large ones. `device/reserving.py` gives the second a single
block before the step begins, with or without expandable segments. Each request then takes the smallest gap in that
block that holds it. If there is none, the allocator waits for the card, empties its cache and retries, which a plan
must never cause. So a step needs the highest address that it reaches, and not only the sum of its live tensors.

    >>> reserved_for([("a", 100 * MIB), ("b", 100 * MIB), ("a", 0), ("c", 200 * MIB)])

Here 300 MiB are alive at the end, but "c" does not fit the gap that "a" has left, so 400 MiB are reached.
"""

import random
from bisect import bisect_left, insort
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

MIB = 2**20
SMALL_REQUEST = MIB  # the largest in the small pool, as in c10/core/AllocatorConfig.h
_STEP = 512  # every request is rounded up to this
_CUBLAS = 18 * MIB  # its workspaces, for the forward and the backward thread
_SMALL_POOL_WASTE, _SMALL_POOL_SPARE = 1 / 8, 8 * MIB
# Where a tensor lands depends on every request before it, and cuDNN's are only estimated. So the step is replayed
# several times, with one request in so many made larger, and the most that was wasted is allowed for with a margin.
# A share of the largest request is added, since one tensor in an unlucky place can make that miss its gap.
_REPLAYS, _DISTURBED, _MARGIN, _SHARE_OF_THE_LARGEST = 3, 64, 1.25, 0.5

# (key, bytes) allocates, and (key, 0) frees.
Event = tuple[Hashable, int]
FIXED = "fixed"  # the key of all that is on the card before the step, as one request


class Reserved(NamedTuple):
    """The bytes that the allocator needs, and how many of those are for its small pool."""

    total: int = 0
    small: int = 0


def most_of(needs: Iterable[Reserved]) -> Reserved:
    """Return what serves each of these in turn. Neither pool gives memory back to the other."""
    large, small = map(max, zip(*((each.total - each.small, each.small) for each in needs), strict=True))
    return Reserved(large + small, small)


def allocated(size: int) -> int:
    """Return the bytes that the allocator hands out for a request."""
    return size + -size % _STEP


def reserved_for(events: Iterable[Event]) -> Reserved:
    """Return what the allocator must hold to serve these requests without a retry, with room to spare."""
    large: list[Event] = []
    sizes: dict[Hashable, int] = {}
    live, peak = [0, 0], [0, 0]  # of the large and of the small pool
    for key, size in events:
        change = sizes.setdefault(key, allocated(size)) if size else -sizes.pop(key)
        is_small = abs(change) <= SMALL_REQUEST
        live[is_small] += change
        peak[is_small] = max(peak[is_small], live[is_small])
        if not is_small:
            large.append((key, max(0, change)))
    waste = max(_highest_address(large, random.Random(seed)) for seed in range(_REPLAYS)) - peak[False]
    spare = int(_MARGIN * waste + _SHARE_OF_THE_LARGEST * max((size for key, size in large if key != FIXED), default=0))
    small = int(peak[True] * (1 + _SMALL_POOL_WASTE)) + _SMALL_POOL_SPARE
    return Reserved(_CUBLAS + peak[False] + spare + small, small)


def _highest_address(events: Sequence[Event], rng: random.Random) -> int:
    """Serve the requests by best fit. A gap is split when it is given out, and a freed block joins its neighbours."""
    gaps: list[tuple[int, int]] = []  # (size, start), in order
    gap_from: dict[int, int] = {}  # start -> end
    gap_until: dict[int, int] = {}  # end -> start
    blocks: dict[Hashable, tuple[int, int]] = {}  # (start, end)
    top = highest = 0  # all from `top` on is free

    def add_gap(start: int, end: int) -> None:
        gap_from[start], gap_until[end] = end, start
        insort(gaps, (end - start, start))

    def take_gap(start: int) -> int:
        end = gap_from.pop(start)
        del gap_until[end], gaps[bisect_left(gaps, (end - start, start))]
        return end

    for key, size in events:
        if size:
            size += MIB * (rng.random() * _DISTURBED < 1)
            if (place := bisect_left(gaps, (size, 0))) == len(gaps):
                start, top = top, top + size
                highest = max(highest, top)
            elif (end := take_gap(start := gaps[place][1])) > start + size:
                add_gap(start + size, end)
            blocks[key] = start, start + size
            continue
        start, end = blocks.pop(key)
        if end in gap_from:
            end = take_gap(end)
        if start in gap_until:
            take_gap(start := gap_until[start])
        if end == top:
            top = start
        else:
            add_gap(start, end)
    return highest
