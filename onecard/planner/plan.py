"""What the search compares: a strategy applied to a graph, with its memory and its time.

>>> plan = Planner(graph, Options()).plan(Budget(card=2 * GIB, host=8 * GIB))
>>> plan.excess()  # beyond the host's budget and the card's
(0, 0)
"""

from dataclasses import dataclass
from functools import cached_property

from onecard.planner.allocator import FIXED, Reserved, reserved_for
from onecard.planner.budget import Budget, Idle
from onecard.planner.placement import Placement, Strategy, allocations
from onecard.planner.program import Instruction


@dataclass(frozen=True, eq=False)
class Plan:
    """A strategy applied to a graph, with the budget that it was made for."""

    strategy: Strategy
    placement: Placement
    budget: Budget
    samples: int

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
        return self.fixed + self.placement.predicted.card

    @property
    def host(self) -> int:
        """The peak in RAM, in bytes."""
        return self.placement.predicted.host + self.idle.size

    @property
    def seconds(self) -> float:
        """The card's estimated time, for the recorded work and what is predicted to follow."""
        return self.placement.predicted.seconds + self.idle.seconds

    @property
    def saves_nothing(self) -> bool:
        """Whether it neither cuts, recomputes nor offloads."""
        return not (
            self.placement.schedule.program.chunks
            or self.strategy.rule.max_read_ratio
            or self.placement.predicted.moved
        )

    @cached_property
    def reserved(self) -> Reserved:
        """What CUDA's allocator must hold for it."""
        events = [(FIXED, max(1, self.fixed + self.placement.schedule.program.unmoved)), *allocations(self.placement)]
        return reserved_for(events)

    def excess(self) -> tuple[int, int]:
        """Return by how much it misses the host's budget, and the card's."""
        beyond, limit = self.peak - max(self.budget.card or 0, self.budget.floor), self.budget.reserved
        if beyond > 0:  # which is worse than any waste, since only this refuses a call
            beyond += limit or 0
        elif limit is not None and self.peak > limit // 2:  # below that the waste cannot matter
            beyond = self.reserved.total - limit
        return max(0, self.host - self.budget.host), max(0, beyond)

    def largest_instruction(self) -> tuple[Instruction | None, int]:
        """Return the instruction that needs the most in the fullest turn, and its tensors' bytes."""
        turns = self.placement.turns
        _, index = turns.order[int(self.placement.usage[: turns.end + 1].argmax())]
        segments = self.placement.schedule.segments
        instructions = [instruction for instruction in segments[index].instructions if instruction.operator]
        instructions = instructions or [
            instruction
            for segment in segments[: index + 1]
            for instruction in segment.instructions
            if instruction.operator
        ]
        sizes = {
            instruction: instruction.new_bytes + sum({var.base: var.base.size for var in instruction.reads}.values())
            for instruction in instructions
        }
        return max(sizes.items(), key=lambda item: item[1], default=(None, 0))
