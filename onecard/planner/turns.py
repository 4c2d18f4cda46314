"""The order of a program's turns, and when the copies between card and host run beside them.

A turn is one segment of one chunk. Phase by phase, each chunk takes its turns and then gives way to the next.
The chunk that ends a phase begins the next, since its values are the likeliest to be on the card still.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from onecard.planner.program import Program

_LEEWAY = 1.5  # where there is room, a copy is given this many times the seconds that it should take


class Turns:
    """The order in which a program's segments run for its chunks."""

    def __init__(self, program: Program) -> None:
        self.order: list[tuple[int, int]] = []  # (chunk, segment)
        self.shares: list[float] = []  # of a full chunk's work
        self.when: list[list[int]] = [[] for _ in program.slots]  # [segment][chunk] -> turn
        self.first: dict[int, int] = {}  # by a phase's first segment, its first turn
        self.last: dict[int, int] = {}
        is_reversed = False
        for (chunks, first), members in groupby(range(len(program.slots)), program.slots.__getitem__):
            segments = list(members)
            shares = list(enumerate(chunks.shares if chunks else (1,)))
            self.first[first] = len(self.order)
            for index in segments:
                self.when[index] = [0] * len(shares)
            for chunk, share in reversed(shares) if is_reversed else shares:
                for index in segments:
                    self.when[index][chunk] = len(self.order)
                    self.order.append((chunk, index))
                    self.shares.append(share / chunks.share if chunks else 1)
            self.last[first], is_reversed = len(self.order) - 1, is_reversed != bool(chunks)
        self.end = self.first[program.end]  # the first turn that is only predicted
        self.segments = np.array([index for _, index in self.order])
        # For each segment, how many full turns it takes, and one of them.
        self.repeats = np.bincount(self.segments, self.shares).tolist(), [each[0] for each in self.when]


class Copy(NamedTuple):
    """A copy between card and host, in the turns' time."""

    ready: int  # the turn before which it starts
    due: int  # the latest turn before which it must have ended
    size: int


def queued(
    copies: Sequence[Copy], seconds: Sequence[float], slack: Sequence[int], rate: float
) -> tuple[list[int], list[int], list[float]]:
    """Follow copies to the host, one after the other, beside turns of these `seconds`.

    A copy's source takes room on the card until computing has waited for it. That wait comes when the copy should be
    long over, or sooner if a turn's `slack` bytes are short. With time reversed, it is when to start a copy back.

    Returns:
        The turn before which each copy is waited for; and for each turn the bytes in flight and the seconds waited.
    """
    starting, last_due = defaultdict(list), defaultdict(lambda: -1)
    ranked = sorted(range(len(copies)), key=lambda index: copies[index][:2])
    for rank, index in enumerate(ranked):
        starting[copies[index].ready].append((rank, index))
        last_due[copies[index].due] = rank
    ends, in_flight, waited = [0] * len(copies), [], []
    queue: deque[tuple[int, int, float, float]] = deque()
    clock = done = surely_done = 0.0
    pending = 0
    for turn, (length, room) in enumerate(zip([*seconds, 0], [*slack, 0], strict=True)):
        for rank, index in starting.get(turn, ()):
            size = copies[index].size
            done = max(done, clock) + size / rate
            surely_done = max(surely_done, clock) + _LEEWAY * size / rate
            queue.append((rank, index, done, surely_done))
            pending += size
        before = clock
        while queue and (pending > room or queue[0][3] <= clock or queue[0][0] <= last_due[turn]):
            _, index, over, _ = queue.popleft()
            clock, ends[index], pending = max(clock, over), turn, pending - copies[index].size
        in_flight.append(pending)
        waited.append(clock - before)
        clock += length
    return ends, in_flight[:-1], waited
