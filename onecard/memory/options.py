"""A way to run a step with what it needs, and finding one that keeps within both of the card's limits."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from onecard.memory.budgets import Budget
from onecard.memory.savings import Savings
from onecard.memory.work import Work

_ATTEMPTS = 8
_LEAST_STEP = 0.01  # of the budget


@dataclass(frozen=True)
class Option:
    """Sizes are in bytes. `work`, `seconds` and `moved` are a whole batch's, without the optimisers' step."""

    savings: Savings
    peak: int
    reserved: int
    work: Work
    seconds: float
    host: int = 0
    moved: float = 0
    buffer: int = 0  # the part of `host` that is one buffer, which all updates share

    def excess(self, budget: Budget) -> tuple[int, int]:
        """The bytes by which it misses the host's budget, and the card's."""
        beyond_reserved = 0 if budget.reserved is None else self.reserved - budget.reserved
        return max(0, self.host - budget.host), max(0, self.peak - (budget.card or 0), beyond_reserved)

    def fits(self, budget: Budget) -> bool:
        return self.excess(budget) == (0, 0)


def best_of(options: Iterable[Option], budget: Budget) -> Option:
    """The quickest that fits, or else the one that comes nearest."""
    return min(options, key=lambda option: (*option.excess(budget), option.seconds))


def within_both_limits(find: Callable[[int], Option], budget: Budget) -> Option:
    """`find` keeps tensors within a limit if it can. That is lowered until workspace and waste fit too."""
    limit, found = budget.card or 0, []
    for attempt in range(_ATTEMPTS):
        found.append(option := find(limit))
        if option.peak > limit or budget.reserved is None or option.reserved <= budget.reserved:
            break
        # Waste does not shrink smoothly with the tensors, so the steps grow.
        limit = option.peak - max(option.reserved - budget.reserved, int(_LEAST_STEP * (attempt + 1) * limit))
    return best_of(found, budget)
