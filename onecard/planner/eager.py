"""What a recorded call would need if it ran eagerly, and whether offloading its saved tensors would make that fit.

>>> footprint = Footprint(peak=6 * GIB)
>>> footprint.add(graph_needs(graph))
>>> footprint.offloading(room=2 * GIB, host=8 * GIB, rates=A_CARD)
Offloading(excess=..., headroom=..., ...)
"""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import accumulate
from operator import add
from typing import NamedTuple

from onecard.capture.graph import Graph, Source
from onecard.planner.costs import cost
from onecard.planner.rates import COPY_DRAG, Rates
from onecard.planner.work import Work, total

_PYTHON_HOLDS = 1.5  # times what the graph shows, since a variable often outlives its last use
_FOR_GAPS = 1 / 8  # of the room. Tensors that leave in the order in which they came make more gaps than usual.
_SURELY_FITS = 6  # times its size, in which a tensor finds a gap


class Needs(NamedTuple):
    """Of the eager step. Sizes are in bytes."""

    working: int = 0  # the most that is in use at once, without what only waits for backward
    operation: int = 0  # the most that one operation reads, makes and has as workspace
    tensor: int = 0  # the largest
    forward: Work = Work()
    backward: Work = Work()
    by_size: Counter[int] = Counter()  # the bytes that the forward pass makes, by each tensor's power of two  # noqa: RUF012


class Offloading(NamedTuple):
    """The eager step with some of its saved tensors in RAM. Sizes are in bytes."""

    excess: int = 0  # that are expected to go there
    headroom: int = 0  # that the others leave free on the card
    smallest: int = 0  # of the tensors that may go
    largest: int = 0  # of all tensors, if it may not find a gap
    seconds: float = 0
    waits: float = 0  # those of the seconds that the copies add


def graph_needs(graph: Graph) -> Needs:
    """Count the operations of a graph that have not run before, in the order in which they were recorded."""
    bases: list[int] = []  # for each value, the one whose memory it is in
    sizes: list[int] = []
    spans: dict[Hashable, list[int]] = {}  # the first and the last entry that need a value in a pass, and its size
    works, largest, by_size = ([Work()], [Work()]), 0, Counter[int]()
    for place, entry in enumerate(graph.entries):
        if isinstance(entry, Source):
            bases.append(len(bases))
            sizes.append(entry.spec.nbytes * (entry.weight is None))
            continue
        operator, role, first = entry.operator, entry.role, len(bases)
        for like in operator.outputs:
            bases.append(bases[entry.inputs[0]] if operator.is_view or operator.is_in_place else len(bases))
            sizes.append(like.nbytes if like else 0)
        if role.is_replayed or operator.is_view:
            continue
        used, (work, workspace, _) = {*(bases[each] for each in entry.inputs), *bases[first:]}, cost(operator, None)
        for base in used:  # what a forward pass reads and has not made, Python has held all along
            start = place if base >= first or role.is_backward else 0
            by_size[2 ** sizes[base].bit_length() // 2] += sizes[base] * (base >= first and role.learns)
            spans.setdefault((base, role.is_backward), [start, place, sizes[base]])[1] = place
        works[role.is_backward].append(work)
        largest = max(largest, workspace + sum(sizes[each] for each in used))
    changes = [0] * (len(graph.entries) + 1)
    for start, stop, size in spans.values():
        changes[start] += size
        changes[stop + 1] -= size
    return Needs(
        max(largest, *accumulate(changes)),
        largest,
        max((size for *_, size in spans.values()), default=0),
        total(works[False]),
        total(works[True]),
        by_size,
    )


@dataclass
class Footprint:
    """A call, with its backward pass. Sizes are in bytes, beside what was on the card before.

    Attributes:
        peak: Of the eager step.
        kept: What cannot be offloaded for all of the call: the gradients, and tensors that the loop keeps.
        rise: How far the loss and the backward pass raise the peak, after the call has returned.
        can_retry: Whether such a call can be taken again, so that a bolder guess at its needs costs nothing.
    """

    peak: int = 0
    kept: int = 0
    rise: int = 0
    can_retry: bool = False
    needs: Needs = Needs()  # noqa: RUF009 (it is immutable)

    def add(self, more: Needs) -> None:
        """Count another of the call's graphs."""
        sizes, sums = map(max, self.needs[:3], more[:3]), map(add, self.needs[3:], more[3:])
        self.needs = Needs._make([*sizes, *sums])

    def offloading(
        self, room: int, host: int, rates: Rates, scale: float = 1, bound: float = 1, others: int = 0
    ) -> Offloading | None:
        """Price the eager step with offloading. Return None if it may not fit.

        Args:
            room: The bytes that it may take of the card.
            scale: How many times as large the call is expected to be, and `bound` how many at most.
            others: The bytes that other calls save for the same backward pass, in that room.
        """
        needs, headroom = self.needs, max(self.needs.operation, self.rise, int(_FOR_GAPS * room))
        if (most := bound * self.peak + others) > room:
            working = max(_PYTHON_HOLDS * needs.working, self.rise) + self.kept
            if bound * working > room or most + headroom - room > host:
                return None
        headroom, own = int(max(1, scale) * headroom), int(scale * (self.peak - self.rise))
        excess = max(0, own + others + headroom - room) if scale * self.peak + others > room else 0
        passes = [rates.seconds(work * scale) for work in (needs.forward, needs.backward)]
        copying = min(own, excess) / rates.link
        waits = sum(max(0, copying - each) + COPY_DRAG * copying for each in passes)
        # Each copy costs the host time, so small tensors stay if the larger ones are more than enough.
        share = (1 + min(1, max(0, most + headroom - room) / max(1, most))) / 2
        sizes = sorted(needs.by_size)
        below = accumulate(needs.by_size[size] for size in sizes)
        smallest = next(
            (size for size, part in zip(sizes, below, strict=True) if part > (1 - share) * needs.by_size.total()), 0
        )
        # The larger ones may not be those that are saved, so the bound is low where a call cannot be taken again.
        smallest = min(int(min(1, scale) * smallest), room // (256 if self.can_retry else 1024))
        largest = int(scale * needs.tensor) * (_SURELY_FITS * needs.tensor > headroom)
        return Offloading(excess, headroom, smallest, largest, sum(passes) + waits, waits)
