"""Choosing the quickest way to run a step that keeps a whole run within the card's and the host's budgets."""

from dataclasses import dataclass, replace
from functools import partial

from onecard.config.schema import MemoryConfig
from onecard.memory.allocator import has_expandable_segments, reserved_for
from onecard.memory.blocks import cheapest_blocks, named_blocks
from onecard.memory.budgets import Budget
from onecard.memory.cards import TYPICAL, Card
from onecard.memory.dry_run import DryRun, Workload
from onecard.memory.inference import Inference, InferencePlanner
from onecard.memory.layout import wants_channels_last
from onecard.memory.options import Option, best_of, within_both_limits
from onecard.memory.precision import Precision
from onecard.memory.rates import Rates
from onecard.memory.rewriting import set_rewrites
from onecard.memory.savings import Savings
from onecard.memory.scheduled.refusal import Unschedulable
from onecard.memory.scheduling import Scheduler
from onecard.memory.work import Work
from onecard.messages import UserError, gib

_CLOSE_ENOUGH = 1.03  # when the least memory is asked for, this much more is accepted for a quicker step


@dataclass(frozen=True)
class Plan:
    """Sizes are in bytes. Work, seconds and `moved` are those of a whole step on one device."""

    precision: Precision
    card: Card
    savings: Savings
    budget: Budget
    weights: int
    gradients: int
    resting: int  # weights, buffers and optimiser state
    train_peak: int
    train_reserved: int
    validation: Inference  # of the largest batch
    host: int
    moved: int
    parameters: int
    work: Work
    seconds: float
    baseline: Work  # the plain step's, in the same precision and layout
    by_block: dict[str, int]  # one sample's activations in the plain step
    refusal: str | None  # why the scheduled step, or smaller chunks, could not be considered

    @property
    def reserved(self) -> int:
        return max(self.train_reserved, self.validation.reserved)

    @property
    def fits(self) -> bool:
        return self.budget.holds(max(self.train_peak, self.validation.peak), self.reserved)

    @property
    def flops_ratio(self) -> float:
        return self.work.flops / self.baseline.flops if self.baseline.flops else 1.0

    @property
    def baseline_seconds(self) -> float:
        return self.card.rates.seconds(self.baseline)

    @property
    def time_ratio(self) -> float:
        return self.seconds / self.baseline_seconds


def make_plan(
    workload: Workload, memory: MemoryConfig, precision: Precision, budget: Budget, card: Card = TYPICAL
) -> Plan:
    """If nothing fits, the plan is the one that comes nearest."""
    channels_last = wants_channels_last(memory.channels_last, workload.model, precision, card.precision.is_half)
    if channels_last and memory.channels_last == "auto":
        try:
            return _plan(workload, memory, precision, budget, card, channels_last=True)
        except (RuntimeError, ValueError, Unschedulable):  # a `view` may need channels first. Any other fault recurs.
            channels_last = False
    return _plan(workload, memory, precision, budget, card, channels_last)


def _plan(
    workload: Workload, memory: MemoryConfig, precision: Precision, budget: Budget, card: Card, channels_last: bool
) -> Plan:
    dry_run = DryRun(workload, precision, channels_last)
    chooser = _Chooser(dry_run, memory, card.rates)
    chosen = chooser.best(budget)
    if chosen.host > budget.host:
        raise UserError(
            f"memory.offload=all needs more than the {gib(budget.host)} that memory.host allows. Change one."
        )
    if budget.card is None:
        relaxed = Budget(int(_CLOSE_ENOUGH * chosen.peak), budget.host)
        chosen = best_of([chosen, chooser.best(relaxed)], relaxed)
    baseline, by_block = dry_run.plain()
    set_rewrites(dry_run.model, memory.rewrites)
    validator = InferencePlanner(
        dry_run.model, workload.infer, precision, budget, dry_run.resting, splits=workload.eval_splits
    )
    optimizers = dry_run.optimizers
    return Plan(
        precision,
        card,
        replace(chosen.savings, channels_last=channels_last),
        budget,
        weights=dry_run.weight_bytes,
        gradients=max(dry_run.gradient_bytes),
        resting=dry_run.resting,
        train_peak=chosen.peak,
        train_reserved=max(
            chosen.reserved, reserved_for(optimizers.events, budget.reserved, has_expandable_segments())
        ),
        validation=validator.plan(workload.eval_inputs),
        host=chosen.host,
        moved=round(chosen.moved),
        parameters=sum(parameter.numel() for parameter in workload.model.parameters()),
        work=chosen.work + optimizers.work,
        seconds=chosen.seconds + card.rates.seconds(baseline + optimizers.work) - card.rates.seconds(baseline),
        baseline=baseline + optimizers.work,
        by_block=by_block,
        refusal=chooser.scheduler.refusal,
    )


class _Chooser:
    """Between the eager and the scheduled step, as far as the settings leave a choice."""

    def __init__(self, dry_run: DryRun, memory: MemoryConfig, rates: Rates) -> None:
        self.dry_run, self.memory, self.rates = dry_run, memory, rates
        self.must_schedule = dry_run.workload.spans_replicas or memory.needs_schedule
        if memory.step == "eager" and self.must_schedule:
            raise UserError(
                "batch.norm=global, memory.chunk, memory.recompute_ops and memory.offload need the scheduled step. "
                "Leave memory.step at auto."
            )
        if memory.compile and self.must_schedule:
            raise UserError(
                "memory.compile applies to the eager step, and this run needs the scheduled one. Leave it out."
            )
        self.blocks = None if memory.recompute == "auto" else named_blocks(dry_run.model, memory.recompute)
        self.scheduler = Scheduler(dry_run, memory, self.blocks, rates)

    def best(self, budget: Budget) -> Option:
        """The eager step is enough whenever it fits as it is. It is also what a user who names blocks is asking for."""
        if self.must_schedule:
            return self.scheduler.option(budget)
        eager = within_both_limits(partial(self._eager, budget), budget)
        fits_as_it_is = not eager.savings.recompute and eager.fits(budget)
        if self.memory.step == "eager" or self.memory.compile or self.blocks is not None or fits_as_it_is:
            return eager
        try:
            return best_of([eager, self.scheduler.option(budget)], budget)
        except Unschedulable as error:
            self.scheduler.refusal = str(error)
            return eager

    def _eager(self, budget: Budget, limit: int) -> Option:
        dry_run, memory, blocks = self.dry_run, self.memory, self.blocks
        if blocks is None:
            blocks, count = cheapest_blocks(dry_run, memory.rewrites, limit, self.rates)
        else:
            count = dry_run.eager(blocks, memory.rewrites)
        work = count.work * (dry_run.workload.batch_size / dry_run.workload.largest_replica)
        reserved = reserved_for(count.events, budget.reserved, has_expandable_segments())
        savings = Savings(memory.rewrites, tuple(blocks), compile=memory.compile)
        return Option(savings, count.peak, reserved, work, self.rates.seconds(work))
