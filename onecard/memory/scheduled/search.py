"""Trying rules for redoing and parking, to find the quickest schedule within the card's and the host's budgets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

from onecard.memory.scheduled.graph import Capture
from onecard.memory.scheduled.placement import place
from onecard.memory.scheduled.segments import Cut, RedoRule, cut

_READS = (1.15, 2.2, 4.5)
_FLOPS = (0, 200, 700, 2000, 6000)  # a 3x3 convolution of 64 channels in half precision costs 576 a byte
_HALVINGS = 4


@dataclass(frozen=True)
class Strategy:
    """All that the runner needs to derive the same schedule again, for any chunk's shape."""

    chunk: int | None = None  # the most samples in a chunk; None for whole replicas
    rule: RedoRule = RedoRule()  # noqa: RUF009 (it is frozen)
    room: int | None = None  # bytes of the card for activations; None parks nothing
    longest_first: bool = False
    overlap: bool = True  # copies with computing


@dataclass(frozen=True)
class Outcome:
    """What a strategy needs for one group of chunks, in all of a step's updates."""

    strategy: Strategy
    card: int
    host: int
    moved: int
    flops: int
    seconds: float


def least_card(captures: Sequence[Capture]) -> int:
    """About the least room in which a chunk can run: that of its largest turn, with nothing else on the card."""
    rules = RedoRule(), RedoRule(_READS[0])
    return min(max(each.peak for captured in captures for each in cut(captured, rule).segments) for rule in rules)


@dataclass
class Search:
    captures: Sequence[Capture]  # one for each update
    chunks: int
    room: int
    host: int
    park: bool | None = None  # as the user set it

    def outcomes(self, blocks: Sequence[str] | None, flops: float | None) -> list[Outcome]:
        """Each rule's outcome within `room`, or as near to it as that rule gets.

        Args:
            blocks: The blocks to recompute, if the user named them.
            flops: The limit on redoing, if the user set it. Below 0 nothing is redone.
        """
        self._found: list[Outcome] = []
        named = tuple(blocks or ())
        if flops is None or flops < 0:
            keeps_all = self._fits_the_card(RedoRule(blocks=named))
            if keeps_all or flops is not None:
                return self._found
        ladder = (flops,) if flops is not None else _FLOPS if blocks is None else (0,)
        # With one chunk, nothing else is on the card during a short wait, so it is always worth holding.
        for reads, hold_near in product(_READS, (True, False) if self.chunks > 1 else (True,)):
            for limit in ladder:
                rule = RedoRule(reads, limit, hold_near, named)
                if self._fits_the_card(rule):
                    if flops is None:
                        self._redo_less(rule)
                    break  # redoing more could only be slower
        return self._found

    def _redo_less(self, rule: RedoRule) -> None:
        """Bisect for the fewest layers to apply a sufficient rule to."""
        too_few, enough = 0.0, 1.0
        for _ in range(_HALVINGS):
            middle = (too_few + enough) / 2
            too_few, enough = (
                (too_few, middle) if self._fits_the_card(replace(rule, depth=middle)) else (middle, enough)
            )

    def _fits_the_card(self, rule: RedoRule) -> bool:
        """Record a rule's outcome, and return whether it is within `room` without parking."""
        cuts = [cut(captured, rule) for captured in self.captures]
        room = {None: self.room, True: 0, False: None}[self.park]
        # The other two are tried only when the host is short: parking the least, and then nothing at all.
        for limit, longest_first in ((room, False), (room, True), (None, False)):
            outcome = self._record(cuts, Strategy(None, rule, limit, longest_first))
            if outcome.card > self.room and limit is not None:  # copies in flight may be what does not fit
                self._record(cuts, Strategy(None, rule, limit, longest_first, overlap=False))
            if outcome.host <= self.host or self.park:
                break
        return outcome.card <= self.room and not outcome.host

    def _record(self, cuts: Sequence[Cut], strategy: Strategy) -> Outcome:
        places = [place(each, self.chunks, strategy.room, strategy.longest_first, strategy.overlap) for each in cuts]
        host = max(each.host for each in places)
        outcome = Outcome(
            strategy if host else Strategy(None, strategy.rule),
            max(each.card for each in places),
            host,
            moved=sum(each.moved for each in places),
            flops=self.chunks * sum(each.flops for each in cuts),
            seconds=sum(each.seconds for each in places),
        )
        self._found.append(outcome)
        return outcome
