"""Deciding where each wait is spent, on the card or on the host, and what that needs of both.

Time is counted in turns: segment s runs for chunk k of K in turn s * K + k. A parked value still takes room
on the card in the turn after it first leaves, while it is copied out, and in the turn before it is needed;
unless copies do not overlap with computing, which takes less room and more time.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from torch import fx

from onecard.memory.scheduled.segments import Cut, Wait, turn_peak

COPY_BYTES_PER_SECOND = 12e9  # PCIe 3.0 x16, from pinned memory
_SECONDS_PER_CALL = 10e-6  # of Python and the launch, which hide behind the kernels if those take longer
_COPY_DRAG = 0.1  # the share of a copy's time that overlapping does not hide


@dataclass(frozen=True)
class Placement:
    """For all the chunks of a group together. Sizes are in bytes."""

    parked: frozenset[Wait]
    offsets: dict[fx.Node, int]  # of each parked value, within one chunk's part of the host buffer
    card: int
    host: int
    moved: int
    seconds: float


def place(plan: Cut, chunks: int, room: int | None, longest_first: bool = False, overlap: bool = True) -> Placement:
    """Start with everything parked, and give the card to one wait after another while `room` allows.

    The shortest waits come first, which saves the most copying for each byte of the card. The longest first
    saves the most host memory instead. If `room` is less than the least that is possible, that least is used;
    if it is None, nothing is parked.
    """
    card = _Card(plan, chunks, overlap)
    for wait in plan.waits:
        held, leaving, returning = _idle_copies(wait.end - wait.start, chunks, overlap)
        worth_parking = room is not None and wait.size > 0 and (leaving + returning).sum() < held.sum()
        card.add(wait, parked=worth_parking)
    limit = max(room or 0, card.usage.max())
    for wait in sorted(card.parked, key=lambda wait: (wait.end - wait.start, -wait.size), reverse=longest_first):
        card.try_to_hold(wait, limit)

    card.free_dropped(plan)
    parked = card.parked
    stays = [Wait(value, each[0].size, each[0].start, each[-1].end) for value, each in card.by_value.items() if each]
    offsets, host = _lay_out(stays)
    copied = [0] * len(plan.segments)
    for wait in parked:
        copied[wait.end] += wait.size
    for stay in stays:  # a value is written once, however often it is read back
        copied[stay.start] += stay.size
    hidden, drag = (1, _COPY_DRAG) if overlap else (0, 1)
    seconds = sum(
        max(segment.work.seconds, len(segment.ops) * _SECONDS_PER_CALL, hidden * copy) + drag * copy
        for segment, copy in zip(plan.segments, np.divide(copied, COPY_BYTES_PER_SECOND).tolist(), strict=True)
    )
    return Placement(
        frozenset(parked), offsets, int(card.usage.max()), chunks * host, chunks * sum(copied), chunks * seconds
    )


class _Card:
    """The bytes in use in every turn, and the waits that are parked. A value's waits must be added in order."""

    def __init__(self, plan: Cut, chunks: int, overlap: bool) -> None:
        self.chunks, self.overlap = chunks, overlap
        self.usage = np.repeat(np.array([segment.peak for segment in plan.segments], np.int64), chunks)
        self.by_value: dict[fx.Node, list[Wait]] = defaultdict(list)

    @property
    def parked(self) -> list[Wait]:
        return [wait for waits in self.by_value.values() for wait in waits]

    def add(self, wait: Wait, parked: bool) -> None:
        self._charge(wait, parked, not self.by_value[wait.value], +1)
        if parked:
            self.by_value[wait.value].append(wait)

    def try_to_hold(self, wait: Wait, limit: int) -> None:
        waits = self.by_value[wait.value]
        writes = wait is waits[0]
        heirs = waits[1:2] if writes else []  # the next parked wait would have to write the value instead
        span = self.usage[wait.start * self.chunks : (max(each.end for each in [wait, *heirs]) + 1) * self.chunks]
        before = span.copy()
        self._charge(wait, True, writes, -1)
        self._charge(wait, False, False, +1)
        for heir in heirs:
            self._charge(heir, True, False, -1)
            self._charge(heir, True, True, +1)
        if span.max() <= limit:
            waits.remove(wait)
        else:
            span[:] = before

    def free_dropped(self, plan: Cut) -> None:
        """A value that is parked again still has its copy on the host, so it dies at its last use in the turn."""
        dropped = defaultdict(set)
        for waits in self.by_value.values():
            for wait in waits[1:]:
                dropped[wait.start].add(wait.value)
        for index, values in dropped.items():
            segment = plan.segments[index]
            peak = turn_peak(segment, plan.captured, set(segment.departures) - values)
            self.usage[index * self.chunks : (index + 1) * self.chunks] -= segment.peak - peak

    def _charge(self, wait: Wait, parked: bool, writes: bool, sign: int) -> None:
        held, leaving, returning = _idle_copies(wait.end - wait.start, self.chunks, self.overlap)
        copies = (leaving + returning if writes else returning) if parked else held
        self.usage[wait.start * self.chunks : (wait.end + 1) * self.chunks] += sign * wait.size * copies


@lru_cache(maxsize=1024)
def _idle_copies(length: int, chunks: int, overlap: bool) -> tuple[NDArray[np.int64], ...]:
    """For each turn of a wait: how many chunks are between their turns, have just had it, and are about to have it."""
    turn = np.arange((length + 1) * chunks)

    def begun(first: int) -> NDArray[np.int64]:
        """How many chunks have reached something that chunk k does in turn `first + k`."""
        return np.clip(turn - first + 1, 0, chunks)

    back = length * chunks
    return begun(1) - begun(back), overlap * (begun(1) - begun(2)), overlap * (begun(back - 1) - begun(back))


def _lay_out(stays: list[Wait]) -> tuple[dict[fx.Node, int], int]:
    """Offsets in one buffer, first fit and longest stay first, and the buffer's size."""
    offsets: dict[fx.Node, int] = {}
    placed: list[tuple[int, int, Wait]] = []
    for stay in sorted(stays, key=lambda stay: (stay.start - stay.end, -stay.size)):
        offset = 0
        for begin, end in sorted((a, b) for a, b, other in placed if other.start < stay.end and stay.start < other.end):
            if offset + stay.size <= begin:
                break
            offset = max(offset, end)
        offsets[stay.value] = offset
        placed.append((offset, offset + stay.size, stay))
    return offsets, max((end for _, end, _ in placed), default=0)
