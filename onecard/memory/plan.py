"""Choosing the cheapest savings that keep a whole run within a budget."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from onecard.config.schema import MemoryConfig
from onecard.memory.precision import Precision
from onecard.memory.rehearsal import BlockCost, Count, Rehearsal, Workload
from onecard.messages import UserError, some
from onecard.models.marks import blocks_of


@dataclass(frozen=True)
class Savings:
    """How a step is run. None of it changes the result."""

    rewrites: bool = True
    recompute: tuple[str, ...] = ()


@dataclass(frozen=True)
class Plan:
    """Savings, and what they were counted to need. Sizes are in bytes, and FLOPs are a whole step's."""

    precision: Precision
    savings: Savings
    budget: int | None  # None asks for the least
    resting: int  # weights, buffers and optimiser state
    train_peak: int
    val_peak: int
    parameters: int
    flops: int
    flops_ratio: float  # to the plain step
    host: int = 0
    moved: int = 0

    @property
    def fits(self) -> bool:
        return self.budget is None or max(self.train_peak, self.val_peak) <= self.budget


def make_plan(workload: Workload, memory: MemoryConfig, precision: Precision, budget: int | None) -> Plan:
    """If nothing fits, the plan is the one that comes nearest."""
    rehearsal = Rehearsal(workload, precision)
    if memory.recompute == "auto":
        recompute, count = _cheapest_blocks(rehearsal, memory.rewrites, budget)
    else:
        recompute = _named_blocks(list(blocks_of(workload.model)), memory.recompute)
        count = rehearsal.eager(recompute, memory.rewrites)
    plain = rehearsal.eager((), rewrites=False)
    return Plan(
        precision,
        Savings(memory.rewrites, tuple(recompute)),
        budget,
        resting=rehearsal.resting,
        train_peak=count.peak,
        val_peak=rehearsal.validation_peak(memory.rewrites),
        parameters=sum(parameter.numel() for parameter in workload.model.parameters()),
        flops=count.work.flops * workload.batch_size // workload.largest_replica,
        flops_ratio=count.work.flops / plain.work.flops if plain.work.flops else 1.0,
    )


def _cheapest_blocks(rehearsal: Rehearsal, rewrites: bool, budget: int | None) -> tuple[list[str], Count]:
    """Take blocks by bytes freed per second until the step fits, then give back those that are not needed.

    A block's figures only guide the search: every answer is a count of the whole step.
    """
    count, costs = rehearsal.profile(rewrites)
    waiting = sorted((name for name in costs if costs[name].kept > 0), key=lambda name: _price(costs[name]))
    limit = budget or 0
    chosen: list[str] = []
    while count.peak > limit and waiting:
        excess = count.peak - limit
        while excess > 0 and waiting:
            chosen.append(waiting.pop(0))
            excess -= costs[chosen[-1]].kept
        count = rehearsal.eager(chosen, rewrites)

    slack, fewer = limit - count.peak, list(chosen)
    for name in sorted(chosen, key=lambda name: -costs[name].seconds):
        if costs[name].kept <= slack:
            slack -= costs[name].kept
            fewer.remove(name)
    if fewer != chosen and (recount := rehearsal.eager(fewer, rewrites)).peak <= limit:
        chosen, count = fewer, recount
    return [name for name in costs if name in chosen], count


def _price(cost: BlockCost) -> float:
    return cost.seconds / cost.kept


def _named_blocks(blocks: list[str], setting: str | list[str]) -> list[str]:
    if isinstance(setting, str):
        return blocks if setting == "all" else []
    for pattern in setting:
        if not any(fnmatchcase(name, pattern) for name in blocks):
            raise UserError(f"{pattern} in memory.recompute matches no block. The blocks are {some(blocks, 60)}.")
    return [name for name in blocks if any(fnmatchcase(name, pattern) for pattern in setting)]
