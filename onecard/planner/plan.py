"""What the search compares: a strategy applied to a graph, with its memory and its time.

>>> plan = Planner(graph, Options()).plan(Budget(card=2 * GIB, host=8 * GIB))
>>> plan.fits, plan.excess()  # beyond the host's budget and the card's
(True, (0, 0))
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from onecard.capture.graph import Call, Graph
from onecard.planner.allocator import FIXED, Event, Reserved, reserved_for
from onecard.planner.budget import Budget, Idle
from onecard.planner.program import Instruction, Program, Var
from onecard.planner.segments import RecomputeRule, SegmentSchedule, allocations_of
from onecard.planner.turns import Turns
from onecard.planner.work import Work

Piece = tuple[Var, int]  # a value, and one of its chunks. A whole value has chunk 0 only.
# Of the reserved limit. Below that the allocator is not simulated: the most waste seen is 1.2 times the tensors.
_NEAR_THE_LIMIT = 0.4


@dataclass(frozen=True)
class Strategy:
    """The choices from which a plan follows, for a graph of any size."""

    chunk: int | None = None  # the most samples in a chunk; None for all
    rule: RecomputeRule = RecomputeRule()  # noqa: RUF009 (it is frozen)
    room: int | None = None  # bytes of the card, beyond which values are offloaded; None offloads nothing
    longest_first: bool = False  # which saves host memory instead of copies
    overlap: bool = True  # copies with computing
    for_copies: float = 0  # the share of the room that is kept for copies in flight
    offload_idle: bool = False  # the optimisers' state, while the passes run
    cuda_norm: bool = True  # CUDA's own BatchNorm kernels, on a card
    fused: bool = False  # pointwise operations and sums, by Inductor
    grid: tuple[int, ...] = ()  # the tiles along each of three spatial axes, from the last


class TransferSchedule:
    """What the executor does around each turn, for the pieces listed under the turn's number."""

    def __init__(self) -> None:
        ByTurn = defaultdict[int, list[Piece]]
        self.written = ByTurn(list)  # before it: wait for the copy out, and free it
        self.fetched = ByTurn(list)  # before it: start the copy back
        self.needed = ByTurn(list)  # before it: wait for that copy
        self.released = ByTurn(list)  # before it: free the host's copy
        self.offloaded = ByTurn(list)  # after it: start the copy to the host
        self.dropped = ByTurn(list)  # after it: free a piece that the host still has


class Usage(NamedTuple):
    """What some turns need of the card and the host, what they copy between the two, and how long they take."""

    card: int  # the peak, in bytes
    host: int
    moved: int
    work: Work
    seconds: float


@dataclass(frozen=True, eq=False)
class Plan:
    """A strategy applied to a graph: what runs in each turn, where each value waits, and when it is copied."""

    strategy: Strategy
    budget: Budget  # that it was made for
    schedule: SegmentSchedule
    turns: Turns
    transfers: TransferSchedule
    kept: dict[Piece, bool]  # what outlives the recorded work, and whether it is then on the host
    now: Usage  # of the recorded work
    predicted: Usage  # with what is to follow
    turn_bytes: NDArray[np.int64]  # on the card, in each turn
    turn_seconds: list[float]

    @property
    def program(self) -> Program:
        """The instructions, before any is recomputed or fused."""
        return self.schedule.program

    @property
    def idle(self) -> Idle:
        """What offloading the optimiser's state frees and costs in this plan."""
        return self.budget.idle if self.strategy.offload_idle else Idle()

    @property
    def fixed(self) -> int:
        """The bytes on the card that are not in the graph."""
        return self.budget.fixed - self.idle.size

    @property
    def peak(self) -> int:
        """On the card, in the recorded work and in what is predicted to follow."""
        return self.fixed + self.predicted.card

    @property
    def host(self) -> int:
        """The peak in RAM, in bytes."""
        return self.predicted.host + self.idle.size

    @property
    def seconds(self) -> float:
        """The card's estimated time, for the recorded work and what is predicted to follow."""
        return self.predicted.seconds + self.idle.seconds

    @property
    def keeps_all(self) -> bool:
        """Whether it neither recomputes nor offloads."""
        return not (self.strategy.rule.max_read_ratio or self.predicted.moved)

    @property
    def saves_nothing(self) -> bool:
        """Whether it keeps all, and is not cut either."""
        return self.keeps_all and not self.program.chunks

    @cached_property
    def reserved(self) -> Reserved:
        """What CUDA's allocator must hold for it."""
        return reserved_for([(FIXED, max(1, self.fixed + self.program.unmoved)), *self.allocations()])

    @property
    def fits(self) -> bool:
        """Whether it is within the budgets of the host and of the card."""
        return not any(self.excess())

    def excess(self) -> tuple[int, int]:
        """Return by how much it misses the host's budget, and the card's."""
        beyond, limit = self.peak - self.budget.limit, self.budget.reserved
        if beyond > 0:  # which is worse than any waste, since only this refuses a call
            beyond += limit or 0
        elif limit is not None and self.peak > _NEAR_THE_LIMIT * limit:
            beyond = self.reserved.total - limit
        return max(0, self.host - self.budget.host), max(0, beyond)

    def largest_instruction(self) -> tuple[Instruction | None, int]:
        """Return the instruction that needs the most in the fullest turn, and its tensors' bytes."""
        index = self.turns.segments[self.turn_bytes[: self.turns.end + 1].argmax()]
        calls = [[each for each in segment.instructions if each.operator] for segment in self.schedule.segments]
        sizes = {
            call: call.new_bytes + sum(base.size for base in {var.base for var in call.reads})
            for call in calls[index] or chain(*calls[:index])
        }
        return max(sizes.items(), key=lambda item: item[1], default=(None, 0))

    def entries_needed(self, graph: Graph) -> NDArray[np.int64]:
        """Return, for each recorded turn, how many of the graph's entries it and the turns before it depend on."""
        sizes = [len(each.operator.outputs) if isinstance(each, Call) else 1 for each in graph.entries]
        entry_of = np.repeat(np.arange(len(sizes)), sizes).tolist()
        last = [
            max(
                (
                    max(instruction.entry, -1 if var.number is None else entry_of[var.number])
                    for instruction in segment.instructions
                    for var in instruction.reads + instruction.makes
                ),
                default=-1,
            )
            for segment in self.schedule.segments
        ]
        return np.maximum.accumulate(1 + np.array(last)[self.turns.segments[: self.turns.end]])

    def allocations(self) -> Iterator[Event]:
        """List all that it asks of the allocator, in order, without running it."""
        segments, transfers = self.schedule.segments, self.transfers
        within = [list(allocations_of(segment)) for segment in segments]
        live: set[Piece] = set()
        for var in self.program.sources:
            on_card = [chunk for chunk, is_away in enumerate(var.stored.on_host if var.stored else ()) if not is_away]
            yield from (((var, chunk), var.size) for chunk in on_card if var.size)
        for turn, (chunk, index) in enumerate(self.turns.order):
            yield from ((piece, 0) for piece in transfers.written.get(turn, ()))
            yield from ((piece, piece[0].size) for piece in transfers.fetched.get(turn, ()))
            for instruction in segments[index].instructions:
                totals = [(var, 0) for var in instruction.totals if var.size and (var, 0) not in live]
                live.update(totals)
                yield from ((piece, piece[0].size) for piece in totals)
            yield from (((key, chunk), size) for key, size in within[index])
            yield from ((piece, 0) for piece in transfers.dropped.get(turn, ()))
            if turn == self.turns.last[first := self.program.slots[index].first]:
                yield from (((var, 0), 0) for var in self.schedule.released.get(first, ()) if var.size)
