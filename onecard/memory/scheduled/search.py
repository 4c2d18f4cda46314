"""Trying rules for redoing and parking, to find the quickest schedule within the card's and the host's budgets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from onecard.memory.scheduled.graph import Capture
from onecard.memory.scheduled.placement import place
from onecard.memory.scheduled.segments import RedoRule, cut

_READS = (1.15, 2.2, 4.5)
_FLOPS = (0, 200, 700, 2000, 6000)  # a 3x3 convolution of 64 channels in half precision costs 576 a byte


@dataclass(frozen=True)
class Strategy:
    """All that the runner needs to derive the same schedule again, for any chunk's shape."""

    chunk: int | None = None  # the most samples in a chunk; None for whole replicas
    rule: RedoRule = RedoRule()  # noqa: RUF009 (it is frozen)
    room: int | None = None  # bytes of the card for activations; None parks nothing
    longest_first: bool = False


@dataclass(frozen=True)
class Outcome:
    """What a strategy needs for one group of chunks, in all of a step's updates."""

    strategy: Strategy
    card: int
    host: int
    moved: int
    flops: int
    seconds: float


def outcomes(
    captures: Sequence[Capture], chunk: int, chunks: int, room: int, host: int, blocks: Sequence[str] | None
) -> Iterator[Outcome]:
    """Every rule's outcome within `room`, or as near to it as that rule gets.

    Args:
        captures: One for each update.
        blocks: The blocks to recompute, if the user named them; then no other convolution is redone.
    """
    flops, named = (_FLOPS, ()) if blocks is None else ((0,), tuple(blocks))
    rules = [RedoRule(blocks=named), *(RedoRule(*values, named) for values in product(_READS, flops, (True, False)))]
    for rule in rules:
        cuts = [cut(captured, rule) for captured in captures]
        # The other two are tried only when the host is short: parking the least, and then nothing at all.
        for limit, longest_first in ((room, False), (room, True), (None, False)):
            places = [place(each, chunks, limit, longest_first) for each in cuts]
            card, needed = max(each.card for each in places), max(each.host for each in places)
            yield Outcome(
                Strategy(chunk, rule, limit if needed else None, longest_first),
                card,
                needed,
                moved=sum(each.moved for each in places),
                flops=chunks * sum(each.flops for each in cuts),
                seconds=sum(each.seconds for each in places),
            )
            if needed <= host:
                break
        if rule is rules[0] and card <= room and not needed:
            return  # everything can simply be kept
