"""Trying rules for recomputing and offloading, to find the quickest schedule within both budgets."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from onecard.memory.scheduled.graph import Capture
from onecard.memory.scheduled.placement import Placement, Strategy, place
from onecard.memory.scheduled.segments import Cut, RecomputeRule

# What is tried for each field of a rule or a strategy, in this order.
CHOICES: Mapping[str, Sequence[Any]] = {
    "reads": (0, 1.15, 2.2, 4.5),
    "flops": (0, 140, 300, 700, 2000, 6000),  # a 3x3 convolution of 64 channels in half precision costs 576 a byte
    "hold_near": (True, False),
    "offload_idle": (False, True),
    "depth": tuple(eighths / 8 for eighths in range(8, 0, -1)),
    "for_copies": (0, 0.1, 0.2),
    "longest_first": (False, True),
    "hoist": (True, False),
}
_ROUNDS = 3


@dataclass(frozen=True)
class Outcome:
    """What a strategy needs for one group of chunks in one update."""

    strategy: Strategy
    placement: Placement
    card: int  # less what offloading the idle frees
    host: int
    seconds: float


@dataclass(frozen=True)
class Idle:
    """What `offload_idle` gains and costs for one group."""

    card: int = 0
    host: int = 0
    seconds: float = 0


def least_card(captured: Capture, cut: Callable[[Capture, RecomputeRule], Cut]) -> int:
    """About the least room in which a chunk can run: that of its largest turn, with nothing else on the card."""
    return min(
        max(each.peak for each in cut(captured, RecomputeRule(reads)).segments) for reads in CHOICES["reads"][:2]
    )


@dataclass
class Search:
    """Changes one field at a time, and keeps whatever comes nearer to fitting or, once it fits, is quicker."""

    captured: Capture
    chunks: int
    room: int
    host: int
    idle: Idle
    cut: Callable[[Capture, RecomputeRule], Cut]  # which remembers its results
    offload: bool | None = None  # as the user set it

    def best(self, start: Strategy, choices: Mapping[str, Sequence[Any]]) -> Outcome:
        found = {start: self._outcome(start)}
        best = start
        for _ in range(_ROUNDS):
            before = best
            for name, values in choices.items():
                starts = [best] * self._matters(name, found[best])
                if starts and name == "flops":  # convolutions may pay only where little else is recomputed
                    starts.append(_with(best, "reads", min(filter(None, choices["reads"]))))
                for strategy in [_with(each, name, value) for each in starts for value in values]:
                    if strategy not in found:
                        found[strategy] = self._outcome(strategy)
                best = min(found, key=lambda each: self._cost(found[each]))
            if best == before:
                break
        if found[best].host > self.host and self.offload is None:  # then what comes nearest offloads nothing
            return replace(self, offload=False).best(start, choices)
        return found[best]

    def _matters(self, name: str, best: Outcome) -> bool:
        is_short = self._cost(best)[:2] > (0, 0)
        if name in ("flops", "hold_near", "depth"):
            return best.strategy.rule.reads > 0
        return {
            "offload_idle": self.idle.card > 0,
            "for_copies": best.placement.host > 0,
            "longest_first": best.host > self.host,
            "hoist": self.chunks > 1 and is_short,
        }.get(name, True)

    def _cost(self, outcome: Outcome) -> tuple[float, float, float]:
        return max(0, outcome.host - self.host), max(0, outcome.card - self.room), outcome.seconds

    def _outcome(self, strategy: Strategy) -> Outcome:
        idle = self.idle if strategy.offload_idle else Idle()
        cuts = [
            self.cut(self.captured.hoisting if strategy.hoist and self.chunks > 1 else self.captured, strategy.rule)
        ]
        strategy = replace(strategy, room={None: max(0, self.room + idle.card), True: 0, False: None}[self.offload])
        placement = place(cuts * self.chunks, strategy)
        if not placement.host:
            strategy = replace(strategy, room=None)
        return Outcome(
            strategy,
            placement,
            placement.card - idle.card,
            placement.host + idle.host,
            placement.seconds + idle.seconds,
        )


def _with(strategy: Strategy, name: str, value: Any) -> Strategy:
    if hasattr(strategy.rule, name):
        return replace(strategy, rule=replace(strategy.rule, **{name: value}))
    return replace(strategy, **{name: value})
