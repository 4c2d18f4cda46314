"""Choosing the quickest way to run a step that keeps a whole run within the card's and the host's budgets."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from onecard.config.schema import MemoryConfig
from onecard.memory.blocks import cheapest_blocks, named_blocks
from onecard.memory.counter import allocated
from onecard.memory.precision import Precision
from onecard.memory.rehearsal import Rehearsal, Workload
from onecard.memory.scheduled.graph import Capture, Unschedulable
from onecard.memory.scheduled.search import Strategy, outcomes
from onecard.memory.scheduled.separable import require_separable
from onecard.messages import UserError

_CLOSE_ENOUGH = 1.03  # when the least memory is asked for, this much more is accepted for a quicker step


@dataclass(frozen=True)
class Budget:
    """In bytes."""

    card: int | None  # None asks for the least
    host: int


@dataclass(frozen=True)
class Savings:
    """How a step is run. None of it changes the result."""

    rewrites: bool = True
    recompute: tuple[str, ...] = ()  # blocks, in the eager step
    schedule: Strategy | None = None  # None is the eager step


@dataclass(frozen=True)
class Option:
    """Savings, and what they were counted to need: bytes, and the FLOPs and estimated seconds of one sample."""

    savings: Savings
    peak: int
    flops: float
    seconds: float
    host: int = 0
    moved: float = 0


@dataclass(frozen=True)
class Plan:
    """Sizes are in bytes. `flops` and `moved` are a whole step's."""

    precision: Precision
    savings: Savings
    budget: Budget
    resting: int  # weights, buffers and optimiser state
    train_peak: int
    val_peak: int
    host: int
    moved: int
    parameters: int
    flops: int
    flops_ratio: float  # to the plain step

    @property
    def fits(self) -> bool:
        return self.budget.card is None or max(self.train_peak, self.val_peak) <= self.budget.card


def make_plan(workload: Workload, memory: MemoryConfig, precision: Precision, budget: Budget) -> Plan:
    """If nothing fits, the plan is the one that comes nearest."""
    rehearsal = Rehearsal(workload, precision)
    options = [option for option in _options(rehearsal, memory, budget) if option.host <= budget.host]
    least = min(option.peak for option in options)
    limit = least * _CLOSE_ENOUGH if budget.card is None else max(budget.card, least)
    chosen = min((option for option in options if option.peak <= limit), key=lambda option: option.seconds)
    plain = rehearsal.plain_flops()
    return Plan(
        precision,
        chosen.savings,
        budget,
        resting=rehearsal.resting,
        train_peak=chosen.peak,
        val_peak=rehearsal.validation_peak(memory.rewrites),
        host=chosen.host,
        moved=round(chosen.moved * workload.batch_size),
        parameters=sum(parameter.numel() for parameter in workload.model.parameters()),
        flops=round(chosen.flops * workload.batch_size),
        flops_ratio=chosen.flops / plain if plain else 1.0,
    )


def _options(rehearsal: Rehearsal, memory: MemoryConfig, budget: Budget) -> Iterator[Option]:
    """The eager step is enough whenever it fits as it is. It is also what a user who names blocks is asking for."""
    must_schedule = rehearsal.workload.spans_replicas or memory.chunk is not None
    if memory.step == "eager" and must_schedule:
        raise UserError("batch.norm=global and memory.chunk need the scheduled step. Leave memory.step at auto.")
    blocks = None if memory.recompute == "auto" else named_blocks(rehearsal.model, memory.recompute)
    if must_schedule or memory.step == "scheduled":
        yield from _scheduled(rehearsal, memory, budget, blocks)
        return

    eager = _eager(rehearsal, memory, budget, blocks)
    yield eager
    fits_as_it_is = not eager.savings.recompute and eager.peak <= (budget.card or 0)
    if memory.step == "auto" and blocks is None and not fits_as_it_is:
        try:
            yield from _scheduled(rehearsal, memory, budget, blocks)
        except Unschedulable:
            return  # the eager plan stands; memory.step=scheduled shows the reason


def _eager(rehearsal: Rehearsal, memory: MemoryConfig, budget: Budget, blocks: list[str] | None) -> Option:
    if blocks is None:
        blocks, count = cheapest_blocks(rehearsal, memory.rewrites, budget.card)
    else:
        count = rehearsal.eager(blocks, memory.rewrites)
    samples = rehearsal.workload.largest_replica
    savings = Savings(memory.rewrites, tuple(blocks))
    return Option(savings, count.peak, count.work.flops / samples, count.work.seconds / samples)


def _scheduled(
    rehearsal: Rehearsal, memory: MemoryConfig, budget: Budget, blocks: list[str] | None
) -> Iterator[Option]:
    """Whole replicas first, then chunks a quarter as large, for as long as nothing fits."""
    workload = rehearsal.workload
    replica = workload.largest_replica
    group = workload.shares if workload.spans_replicas else [replica]
    whole = rehearsal.captures(replica, memory.rewrites)
    chunk = min(memory.chunk or replica, replica)
    while True:
        if chunk < replica:
            _require_chunks_allowed(whole, workload)
        captures = whole if chunk == replica else rehearsal.captures(chunk, memory.rewrites)
        chunks = sum(-(-size // chunk) for size in group)  # each is counted at the full size
        fixed = rehearsal.resting + rehearsal.gradient_bytes + max(_meeting_bytes(each, chunks) for each in captures)
        room = max(0, max(budget.card or 0, rehearsal.update_peak) - fixed)
        fitted = False
        for outcome in outcomes(captures, chunk, chunks, room, budget.host, blocks):
            strategy = outcome.strategy if chunk < replica else replace(outcome.strategy, chunk=None)
            fitted |= outcome.card <= room and outcome.host <= budget.host
            yield Option(
                Savings(memory.rewrites, schedule=strategy),
                peak=max(fixed + outcome.card, rehearsal.update_peak),
                flops=outcome.flops / (chunk * chunks),
                seconds=outcome.seconds / (chunk * chunks),
                host=outcome.host,
                moved=outcome.moved / (chunk * chunks),
            )
        if fitted or memory.chunk or chunk == 1 or chunk * 16 <= replica or not workload.may_split:
            return
        chunk = -(-chunk // 4)


def _require_chunks_allowed(whole: list[Capture], workload: Workload) -> None:
    for captured in whole:
        require_separable(captured, workload.largest_replica)
    if not workload.may_split:
        raise Unschedulable("this task's loss on less than a whole replica", "Leave memory.chunk unset.")


def _meeting_bytes(captured: Capture, chunks: int) -> int:
    """Every meeting's result, and all chunks' parts of one, with the float64 copies that combine them."""
    sizes = [allocated(meeting.shape[0] * meeting.shape[1] * meeting.dtype.itemsize) for meeting in captured.meetings]
    return sum(sizes) + 6 * chunks * max(sizes, default=0)
