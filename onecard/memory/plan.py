"""Choosing the quickest way to run a step that keeps a whole run within the card's and the host's budgets."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import nn

from onecard.config.schema import MemoryConfig
from onecard.memory.blocks import cheapest_blocks, named_blocks
from onecard.memory.chunks import chunk_sizes
from onecard.memory.counter import allocated
from onecard.memory.eager import EagerRunner
from onecard.memory.precision import Precision
from onecard.memory.rehearsal import Rehearsal, Workload
from onecard.memory.scheduled.graph import Capture, Unschedulable
from onecard.memory.scheduled.runner import Peers, ScheduledRunner
from onecard.memory.scheduled.search import Search, Strategy
from onecard.messages import UserError, gib
from onecard.models.marks import set_rewrites
from onecard.step_types import Runner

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
    compile: bool = False  # the blocks, in the eager step


def runner_for(model: nn.Module, precision: Precision, savings: Savings, peers: Peers | None = None) -> Runner:
    """With `peers`, BatchNorm spans all their replicas, which only the scheduled step can do."""
    set_rewrites(model, savings.rewrites)
    if peers or savings.schedule:
        return ScheduledRunner(model, precision, savings.schedule or Strategy(), peers)
    return EagerRunner(model, precision, savings.recompute, savings.compile)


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
    weights: int
    gradients: int
    resting: int  # weights, buffers and optimiser state
    train_peak: int
    val_peak: int
    val_bands: int
    host: int
    moved: int
    parameters: int
    flops: int
    flops_ratio: float  # to the plain step
    seconds: float  # of a step on one device, as the planner estimates it
    by_block: dict[str, int]  # one sample's activations in the plain step

    @property
    def fits(self) -> bool:
        return self.budget.card is None or max(self.train_peak, self.val_peak) <= self.budget.card


def make_plan(workload: Workload, memory: MemoryConfig, precision: Precision, budget: Budget) -> Plan:
    """If nothing fits, the plan is the one that comes nearest."""
    rehearsal = Rehearsal(workload, precision)
    options = [option for option in _options(rehearsal, memory, budget) if option.host <= budget.host]
    if not options:
        raise UserError(f"memory.park=all needs more than the {gib(budget.host)} that memory.host allows. Change one.")
    least = min(option.peak for option in options)
    limit = least * _CLOSE_ENOUGH if budget.card is None else max(budget.card, least)
    chosen = min((option for option in options if option.peak <= limit), key=lambda option: option.seconds)
    plain, by_block = rehearsal.plain()
    val_bands, val_peak = rehearsal.validation(memory.rewrites, budget.card)
    return Plan(
        precision,
        chosen.savings,
        budget,
        weights=rehearsal.weight_bytes,
        gradients=rehearsal.gradient_bytes,
        resting=rehearsal.resting,
        train_peak=chosen.peak,
        val_peak=val_peak,
        val_bands=val_bands,
        host=chosen.host,
        moved=round(chosen.moved * workload.batch_size),
        parameters=sum(parameter.numel() for parameter in workload.model.parameters()),
        flops=round(chosen.flops * workload.batch_size),
        flops_ratio=chosen.flops / plain if plain else 1.0,
        seconds=chosen.seconds * workload.batch_size,
        by_block=by_block,
    )


def _options(rehearsal: Rehearsal, memory: MemoryConfig, budget: Budget) -> Iterator[Option]:
    """The eager step is enough whenever it fits as it is. It is also what a user who names blocks is asking for."""
    by_hand = memory.chunk is not None or isinstance(memory.redo, int) or memory.park == "all"
    must_schedule = rehearsal.workload.spans_replicas or by_hand
    if memory.step == "eager" and must_schedule:
        raise UserError(
            "batch.norm=global, memory.chunk, memory.redo and memory.park need the scheduled step. "
            "Leave memory.step at auto."
        )
    if memory.compile and (must_schedule or memory.step == "scheduled"):
        raise UserError("memory.compile applies to the eager step, and this run needs the scheduled one. Leave it out.")
    blocks = None if memory.recompute == "auto" else named_blocks(rehearsal.model, memory.recompute)
    if must_schedule or memory.step == "scheduled":
        yield from _scheduled(rehearsal, memory, budget, blocks)
        return

    eager = _eager(rehearsal, memory, budget, blocks)
    yield eager
    fits_as_it_is = not eager.savings.recompute and eager.peak <= (budget.card or 0)
    if memory.step == "auto" and not memory.compile and blocks is None and not fits_as_it_is:
        try:
            yield from _scheduled(rehearsal, memory, budget, blocks, is_tight=eager.peak > (budget.card or 0))
        except Unschedulable:
            return  # the eager plan stands; memory.step=scheduled shows the reason


def _eager(rehearsal: Rehearsal, memory: MemoryConfig, budget: Budget, blocks: list[str] | None) -> Option:
    if blocks is None:
        blocks, count = cheapest_blocks(rehearsal, memory.rewrites, budget.card)
    else:
        count = rehearsal.eager(blocks, memory.rewrites)
    samples = rehearsal.workload.largest_replica
    savings = Savings(memory.rewrites, tuple(blocks), compile=memory.compile)
    return Option(savings, count.peak, count.work.flops / samples, count.work.seconds / samples)


def _scheduled(
    rehearsal: Rehearsal, memory: MemoryConfig, budget: Budget, blocks: list[str] | None, is_tight: bool = False
) -> Iterator[Option]:
    """In ever smaller chunks, until one fits. `is_tight` says that recomputing every block was not enough."""
    workload = rehearsal.workload
    replica = workload.largest_replica
    group = workload.shares if workload.spans_replicas else [replica]
    for chunk in chunk_sizes(rehearsal, memory, budget.card, is_tight):
        chunks = sum(-(-size // chunk) for size in group)  # each is counted at the full size
        captures = rehearsal.captures(chunk, memory.rewrites)
        fixed = rehearsal.resting + rehearsal.gradient_bytes + max(_meeting_bytes(each, chunks) for each in captures)
        room = max(0, max(budget.card or 0, rehearsal.update_peak) - fixed)
        search = Search(captures, chunks, room, budget.host, {"auto": None, "none": False, "all": True}[memory.park])
        found = search.outcomes(blocks, memory.redo if isinstance(memory.redo, int) else {"none": -1}.get(memory.redo))
        for outcome in found:
            yield Option(
                Savings(memory.rewrites, schedule=replace(outcome.strategy, chunk=chunk if chunk < replica else None)),
                peak=max(fixed + outcome.card, rehearsal.update_peak),
                flops=outcome.flops / (chunk * chunks),
                seconds=outcome.seconds / (chunk * chunks),
                host=outcome.host,
                moved=outcome.moved / (chunk * chunks),
            )
        if any(outcome.card <= room and outcome.host <= budget.host for outcome in found):
            return


def _meeting_bytes(captured: Capture, chunks: int) -> int:
    """Every meeting's result, and all chunks' parts of one, with the float64 copies that combine them."""
    sizes = [allocated(meeting.shape[0] * meeting.shape[1] * meeting.dtype.itemsize) for meeting in captured.meetings]
    return sum(sizes) + 6 * chunks * max(sizes, default=0)
