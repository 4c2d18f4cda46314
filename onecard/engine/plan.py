"""Choosing the quickest way to run a task's step that keeps the whole run within the card's and the host's budgets."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

import torch

from onecard.capture.graph import Call
from onecard.capture.precision import Precision
from onecard.capture.specs import CPU
from onecard.config.schema import MemoryConfig
from onecard.engine.dry_run import Optimizers, Recorded, Workload, count_optimizers, record_update, weight_bytes
from onecard.engine.inference import Inference, InferenceRunner
from onecard.engine.rewriting import REWRITES, matches, set_rewrites
from onecard.engine.runners import ScheduledRunner, runs_ahead
from onecard.engine.savings import Room, Savings, may_run_eagerly, options_for
from onecard.engine.timing import longest_wait, update_seconds
from onecard.messages import UserError, gib
from onecard.planner.allocator import FIXED, Reserved, allocated, most_of, reserved_for
from onecard.planner.budgets import Budget
from onecard.planner.cards import TYPICAL, Card
from onecard.planner.fusion import shape_of
from onecard.planner.placement import Strategy
from onecard.planner.rates import COMPILE_SECONDS
from onecard.planner.search import Idle, Limits, Planner
from onecard.planner.work import Work, total
from onecard.runtime.backend import Backend
from onecard.runtime.blocks import named_blocks
from onecard.runtime.explanations import tiled_layers, why_it_does_not_fit
from onecard.runtime.idle import pinned_bytes
from onecard.runtime.layout import lay_out, wants_channels_last
from onecard.runtime.plans import planned
from onecard.step_types import Update

_USUAL_GAIN = 0.15  # the share of a step's time that fusing saves
_CLEARLY = 1.05  # the host's share of a scheduled step is the least sure part of its estimate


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
    reserved: int  # for training and validation together
    validation: Inference  # of the largest batch
    host: int
    moved: int
    parameters: int
    work: Work
    seconds: float
    baseline: Work  # the plain step's, in the same precision and layout
    by_block: dict[str, int]  # one sample's activations in the plain step
    bottleneck: str = ""  # in words, why it does not fit
    tiled: tuple[str, ...] = ()  # modules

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


class _Choice(NamedTuple):
    """For one update, on the whole batch."""

    strategy: Strategy | None  # None for the eager step
    peak: int
    reserved: Reserved
    work: Work
    seconds: float
    pool: int = 0  # host memory that the updates share
    idle: int = 0  # and that the optimisers' state takes
    moved: float = 0
    bottleneck: str = ""
    tiled: Sequence[str] = ()


def make_plan(
    workload: Workload,
    memory: MemoryConfig,
    precision: Precision,
    budget: Budget,
    card: Card = TYPICAL,
    device: torch.device = CPU,
) -> Plan:
    """If nothing fits, the plan is the one that comes nearest."""
    model = workload.model.to(device, precision.dtype)
    channels_last = wants_channels_last(memory.channels_last, model, precision, card.precision.is_half)
    if channels_last:
        lay_out(model, channels_last=True)
    try:
        return _RunPlanner(workload, memory, precision, budget, card).plan(channels_last)
    except (RuntimeError, ValueError):  # a `view` may need channels first. Any other fault recurs.
        if not channels_last or memory.channels_last != "auto":
            raise
    lay_out(model, channels_last=False)
    return _RunPlanner(workload, memory, precision, budget, card).plan(channels_last=False)


class _RunPlanner:
    def __init__(
        self, workload: Workload, memory: MemoryConfig, precision: Precision, budget: Budget, card: Card
    ) -> None:
        self.workload, self.memory, self.precision, self.budget, self.card = workload, memory, precision, budget, card
        model = self.model = workload.model
        model.zero_grad()
        fused = memory.compile is True or workload.fused_steps > 0
        self.options = replace(options_for(memory, workload.span is not None), rates=card.rates, fused=fused)
        self.blocks, self.updates = tuple(named_blocks(model, memory.recompute)), workload.updates(model)
        self.optimizers = count_optimizers([update.optimizer for update in self.updates])
        if workload.reserve is not None:  # the optimiser is not ours to count or to move
            self.optimizers = Optimizers([], self.optimizers.step._replace(peak=0, events=[]))
        self.weights = weight_bytes(model)
        self.resting = self.weights + sum(self.optimizers.state_sizes) + (workload.reserve or 0)
        self.floor = self.weights + self.optimizers.step.peak
        self.groups = workload.batch_size / sum(workload.group)  # that one device would run in a step

    def plan(self, channels_last: bool) -> Plan:
        workload, memory, budget, rates = self.workload, self.memory, self.budget, self.card.rates
        recorded = [self._record(update, memory.rewrites) for update in self.updates]
        compile_seconds = math.inf if memory.compile is True else self._compile_seconds(recorded)
        if self.options.fused and not compile_seconds:
            self.options = replace(self.options, fused=False)
            if any(each.earlier for each in recorded):
                recorded = [self._record(update, memory.rewrites) for update in self.updates]
        planners = [cache(partial(Planner, each.recording.graph, self.options)) for each in recorded]
        replaying = self._eager_with_replays(recorded)
        choices = replaying or list(map(self._choose, recorded, planners))
        if budget.card is None and len(choices) > 1:  # no update gains by needing less than another
            self.floor = max(self.floor, *(each.peak for each in choices))
            self.budget = replace(budget, card=self.floor)
            pairs = zip(choices, map(self._choose, recorded, planners), strict=True)
            choices = [min(pair, key=lambda each: (each.peak > self.floor, each.seconds)) for pair in pairs]
        host = max(each.pool for each in choices) + max(each.idle for each in choices)
        if host > budget.host and memory.offload == "all":
            raise UserError(
                f"memory.offload=all needs more than the {gib(budget.host)} that memory.host allows. Change one."
            )
        is_rewritten = memory.rewrites and matches(self.model, REWRITES)
        plain = [self._record(update, rewrites=False) for update in self.updates] if is_rewritten else recorded
        baseline, stepping = total([each.eager.work for each in plain]) * self.groups, self.optimizers.step
        set_rewrites(self.model, memory.rewrites)

        peak = max(self.floor, *(each.peak for each in choices))
        needs = [reserved_for([(FIXED, self.weights), *stepping.events]), *(each.reserved for each in choices)]
        reserved = max(each.total for each in needs)
        own = replace(
            budget, card=max(peak, budget.card or 0), reserved=budget.reserved and max(reserved, budget.reserved)
        )
        validator = InferenceRunner(self.model, workload.infer, self.precision, budget, self.resting, self.options)
        validation = validator.plan(workload.eval_inputs)
        need = most_of([*needs, validation.reserved])
        room = Room(own, memory.card, self.options, self.resting, sum(self.optimizers.state_sizes), need)
        schedules = tuple(each.strategy for each in choices) if any(each.strategy for each in choices) else ()
        return Plan(
            self.precision,
            self.card,
            Savings(bool(is_rewritten), self.blocks, schedules, compile_seconds, channels_last, room, bool(replaying)),
            budget,
            weights=self.weights,
            gradients=max(
                sum(allocated(p.nbytes) for p in each.parameters if p.requires_grad) for each in self.updates
            ),
            resting=self.resting,
            train_peak=peak,
            train_reserved=reserved,
            reserved=max(reserved, validation.reserved.total),
            validation=validation,
            host=host,
            moved=round(sum(each.moved for each in choices)),
            parameters=sum(parameter.numel() for parameter in self.model.parameters()),
            work=total([stepping.work, *(each.work for each in choices)]),
            seconds=sum(each.seconds for each in choices)
            + rates.seconds(baseline + stepping.work)
            - rates.seconds(baseline),
            baseline=baseline + stepping.work,
            by_block={
                name: sum(each.by_block.get(name, 0) for each in plain) // sum(workload.group)
                for each in plain
                for name in each.by_block
            },
            bottleneck=max(choices, key=lambda each: each.peak).bottleneck,
            tiled=tuple({name: None for each in choices for name in each.tiled}),
        )

    def _compile_seconds(self, recorded: list[Recorded]) -> float:
        """Return the time that the run may spend on compiling, or 0 if it is too short to repay that."""
        entries = (entry for each in recorded for entry in each.recording.graph.entries if isinstance(entry, Call))
        needed = COMPILE_SECONDS * len({entry.operator for entry in entries if shape_of(entry.operator)})
        step = sum(self.card.rates.seconds(each.eager.work) for each in recorded) * self.groups
        return 2 * needed if _USUAL_GAIN * step * self.workload.fused_steps > needed else 0

    def _record(self, update: Update, rewrites: bool, replays: bool = False) -> Recorded:
        set_rewrites(self.model, rewrites, replays)
        device = next(self.model.parameters()).device
        backend = Backend(device, self.options, self.budget, must_fit=False, compile_seconds=None)
        span = self.workload.span and replace(self.workload.span, processes=1)  # the others are not planning
        runner = ScheduledRunner(self.model, self.precision, backend, self.blocks, span, self.resting)
        has_gradients = len(self.workload.shares) > len(self.workload.group)
        return record_update(self.workload, update, runner, has_gradients)

    def _choose(self, recorded: Recorded, planner: Callable[[], Planner]) -> _Choice:
        """The eager step is taken whenever it fits, unless a fused one is clearly quicker."""
        eager = self._eager(recorded)
        if eager and not (self.options.fused and self.workload.reserve is None):
            return eager
        scheduled = self._scheduled(recorded, planner)
        is_quicker = eager and _CLEARLY * scheduled.seconds < eager.seconds
        fits = self.budget.holds(scheduled.peak, scheduled.reserved.total)
        return eager if eager and not (is_quicker and fits) else scheduled

    def _eager_with_replays(self, recorded: list[Recorded]) -> list[_Choice]:
        """For a step of so many small operations that recording them alone would take longer."""
        has_replays = self.memory.rewrites and matches(self.model, (each for each in REWRITES if each.replays))
        if not has_replays or not may_run_eagerly(self.memory) or all(map(self._eager, recorded)):
            return []
        choices = [self._eager(self._record(update, rewrites=True, replays=True)) for update in self.updates]
        recording = sum(each.operations for each in recorded) * self.card.rates.recording * self.groups
        fitting = list(filter(None, choices))
        return fitting if fitting == choices and sum(each.seconds for each in fitting) < recording else []

    def _eager(self, recorded: Recorded) -> _Choice | None:
        fixed, work = self.resting + recorded.gradients, recorded.eager.work * self.groups
        peak, is_only_choice = fixed + recorded.eager.peak, self.memory.recompute == "none"
        if not may_run_eagerly(self.memory) or self.workload.span:
            return None
        if not is_only_choice and peak > (self.budget.card or 0):
            return None
        reserved = reserved_for([(FIXED, fixed), *recorded.eager.events])
        choice = _Choice(None, peak, reserved, work, self.card.rates.seconds(work))
        return choice if is_only_choice or self.budget.holds(peak, reserved.total) else None

    def _scheduled(self, recorded: Recorded, planner: Callable[[], Planner]) -> _Choice:
        workload, budget, rates, fixed = self.workload, self.budget, self.card.rates, self.resting + recorded.gradients
        state = self.optimizers.state_sizes
        idle = Idle(sum(state), pinned_bytes(state), 2 * sum(state) / rates.link / self.groups)
        limits = Limits(budget.card, budget.reserved, budget.host, fixed, idle=idle, floor=self.floor)
        plan = planned(planner(), limits)
        plans, is_short = [*recorded.earlier, plan], budget.card is not None and plan.excess()[1] > 0
        work = total([each.placement.now.work for each in plans])
        on_card, recording = sum(each.placement.now.seconds for each in plans), recorded.operations * rates.recording
        launching = work.launches * rates.launch
        if workload.reserve is not None:  # the user's loop need not wait for the card
            seconds = max(on_card, recording + launching) * self.groups
        elif recorded.earlier:  # the code has waited for a value
            seconds = (recording + max(on_card, launching)) * self.groups
        else:
            wait = recording
            if runs_ahead(workload.span) and not plan.placement.schedule.program.sources:
                wait = min(wait, longest_wait(plan.placement, recorded.recording.graph, recording + launching))
            seconds = update_seconds(self.groups, recording, launching, on_card, wait)
        return _Choice(
            max(plans, key=lambda each: (each.strategy.rule.reads, each is plan)).strategy
            if workload.reserve
            else plan.strategy,
            max(each.fixed + each.placement.now.card for each in plans),
            plan.reserved,
            work * self.groups + Work(copied=2 * plan.idle.card),
            seconds + plan.idle.seconds * self.groups,
            max(each.placement.now.host for each in plans),
            plan.idle.host,
            sum(each.placement.now.moved for each in plans) * self.groups + 2 * plan.idle.card,
            why_it_does_not_fit(plan, recorded.recording, partial(planned, planner())) if is_short else "",
            [*recorded.tiled, *tiled_layers(plan, recorded.recording)],
        )
