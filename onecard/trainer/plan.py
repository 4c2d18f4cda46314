"""Planning a whole run: the driver chooses each update's way, and this adds the optimisers and validation to that."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from onecard.capture.specs import CPU
from onecard.device.cards import TYPICAL, Card
from onecard.device.precision import Precision
from onecard.messages import UserError, gib
from onecard.planner.allocator import allocated, most_of
from onecard.planner.budget import Budget, Idle
from onecard.planner.counter import Count
from onecard.planner.work import Work, total
from onecard.step.blocks import named_blocks
from onecard.step.driver import Driver
from onecard.step.estimates import Estimate
from onecard.step.explanations import Trace, tiled_layers
from onecard.step.fusing import Fusing
from onecard.step.layout import lay_out, wants_channels_last
from onecard.step.listing import listing_of
from onecard.step.optimizers import count_optimizers, state_of, weight_bytes
from onecard.step.rehearsal import Rehearsal
from onecard.step.settings import MemoryConfig
from onecard.trainer.inference import Inference
from onecard.trainer.savings import Savings
from onecard.trainer.workload import Workload


@dataclass(frozen=True)
class RunPlan:
    """Sizes are in bytes. Work, seconds and `moved` are those of a whole step on one device."""

    precision: Precision
    card: Card
    savings: Savings
    budget: Budget  # whose fixed bytes are the weights and the buffers
    weights: int
    state: int  # the optimisers', or the room that a wrapped network leaves
    gradients: int
    train_peak: int
    train_reserved: int
    reserved: int  # for training and validation together
    validation: Estimate  # of the largest batch
    host: int
    moved: int
    parameters: int
    work: Work
    seconds: float
    baseline: Work  # the plain step's, in the same precision and layout
    by_block: dict[str, int]  # one sample's activations in the plain step
    bottleneck: str = ""  # in words, why it does not fit
    tiled: tuple[str, ...] = ()  # modules
    listing: str = ""  # of the graphs after each stage, if that was asked for

    @property
    def fits(self) -> bool:
        """Whether training and validation are both within the budget."""
        return self.budget.holds(max(self.train_peak, self.validation.peak), self.reserved)

    @property
    def flops_ratio(self) -> float:
        """The arithmetic, over the plain step's."""
        return self.work.flops / self.baseline.flops if self.baseline.flops else 1.0

    @property
    def baseline_seconds(self) -> float:
        """The plain step's estimated time, with unlimited memory."""
        return self.card.rates.seconds(self.baseline)

    @property
    def time_ratio(self) -> float:
        """The estimated time, over the plain step's."""
        return self.seconds / self.baseline_seconds


def make_plan(
    workload: Workload,
    memory: MemoryConfig,
    precision: Precision,
    budget: Budget,
    card: Card = TYPICAL,
    device: torch.device = CPU,
    is_elsewhere: bool = False,
    explain: bool = False,
) -> RunPlan:
    """Return the quickest plan that fits, or else the one that comes nearest.

    Args:
        is_elsewhere: The run will be on `card`, and not on this machine.
        explain: Fill in the plan's `listing`.
    """
    model = workload.model.to(device, precision.dtype)
    channels_last = wants_channels_last(memory.channels_last, model, precision, card.precision.is_half)
    if channels_last:
        lay_out(model, channels_last=True)
    arguments = workload, memory, precision, budget, card, device, is_elsewhere
    try:
        return _RunPlanner(*arguments).plan(channels_last, explain)
    except (RuntimeError, ValueError):  # a `view` may need channels first. Any other fault recurs.
        if not channels_last or memory.channels_last != "auto":
            raise
    lay_out(model, channels_last=False)
    return _RunPlanner(*arguments).plan(False, explain)


@dataclass
class _RunPlanner:
    workload: Workload
    memory: MemoryConfig
    precision: Precision
    budget: Budget
    card: Card
    device: torch.device
    is_elsewhere: bool

    def __post_init__(self) -> None:
        workload, model = self.workload, self.workload.model
        model.zero_grad()
        self.fusing = Fusing.allowed_by(self.memory, self.device, self.card if self.is_elsewhere else None)
        blocks, self.updates = named_blocks(model, self.memory.recompute), workload.updates(model)
        self.blocks = () if self.memory.step == "eager" else tuple(blocks)
        optimizers = [each.optimizer for each in self.updates]
        self.weights, (self.state, self.stepping) = weight_bytes(model), count_optimizers(optimizers)
        if workload.reserve is not None:  # the optimiser is not ours to count or to move
            self.state, self.stepping, optimizers = workload.reserve, Count(work=self.stepping.work), []
        states, device = list(map(state_of, optimizers)), next(model.parameters()).device
        movable = sum(each.movable(device) for each in states)
        # What a step needs if the state is offloaded. Otherwise a plan has room for state and gradients anyway.
        self.in_pieces = self.stepping.peak - movable + max((each.in_flight(device) for each in states), default=0)
        self.budget = self.budget._replace(
            fixed=self.weights + self.state,
            floor=self.weights + self.in_pieces,
            idle=Idle(movable, 2 * movable / self.card.rates.link / workload.groups),
        )

    def plan(self, channels_last: bool, explain: bool) -> RunPlan:
        workload, memory, budget, rates, stepping = (
            self.workload,
            self.memory,
            self.budget,
            self.card.rates,
            self.stepping,
        )
        rehearsals = self._rehearse(memory.rewrites)
        was_fused, step_seconds = self.fusing.is_on, sum(rates.seconds(each.eager.work) for each in rehearsals)
        here = None if self.is_elsewhere else self.device
        self.fusing.grant(
            (each.pending.graph for each in rehearsals), step_seconds * workload.groups * workload.steps, here
        )
        if was_fused != self.fusing.is_on and any(each.earlier_plans for each in rehearsals):
            rehearsals = self._rehearse(memory.rewrites)
        chosen = self._choose(rehearsals)
        host = max(each.pool for each in chosen) + (offloaded := max(each.idle for each in chosen))
        if offloaded:
            stepping = Count(self.in_pieces, stepping.work, [("step", self.in_pieces)])
        if host > budget.host and memory.offload == "all":
            raise UserError(
                f"memory.offload=all needs more than the {gib(budget.host)} that memory.host allows. Change one."
            )

        is_rewritten = workload.task.apply_rewrites(workload.model, memory.rewrites)
        plain = self._rehearse(rewrites=False) if is_rewritten else rehearsals
        baseline, validation = total([each.eager.work for each in plain]) * workload.groups, self._validation(offloaded)
        peak = max(self.weights + stepping.peak, *(each.peak for each in chosen))
        needs = [stepping.reserved(self.weights), *(each.reserved for each in chosen)]
        reserved, schedules = max(each.total for each in needs), tuple(each.strategy for each in chosen)
        budget = budget._replace(fixed=self.weights, floor=0, idle=Idle())  # a run counts the state as it is
        savings = Savings(
            is_rewritten,
            channels_last,
            self.blocks,
            schedules if any(schedules) else (),
            self.fusing.granted,
            budget._replace(
                card=max(peak, budget.card or 0),
                reserved=budget.reserved and max(reserved, budget.reserved),
                floor=peak,
            ),
            most_of([*needs, validation.reserved]),
            rates,
            tuple(each.offloading for each in chosen),
        )
        traces = [trace for each in chosen for trace in each.traces]
        return RunPlan(
            self.precision,
            self.card,
            savings,
            budget,
            weights=self.weights,
            state=self.state,
            gradients=max(sum(allocated(p.nbytes) for p in u.parameters if p.requires_grad) for u in self.updates),
            train_peak=peak,
            train_reserved=reserved,
            reserved=max(reserved, validation.reserved.total),
            validation=validation,
            host=host,
            moved=round(sum(each.moved for each in chosen)),
            parameters=sum(parameter.numel() for parameter in workload.model.parameters()),
            work=total([stepping.work, *(each.work for each in chosen)]),
            seconds=sum(each.seconds for each in chosen)
            + rates.seconds(baseline + stepping.work)
            - rates.seconds(baseline),
            baseline=baseline + stepping.work,
            by_block={
                name: sum(each.by_block.get(name, 0) for each in plain) // sum(workload.group)
                for each in plain
                for name in each.by_block
            },
            bottleneck=max(chosen, key=lambda each: each.peak).bottleneck,
            tiled=tuple(tiled_layers(*traces)),
            listing=listing_of(traces or [Trace.of(each.pending, None) for each in rehearsals]) if explain else "",
        )

    def _driver(self, budget: Budget | None = None) -> Driver:
        workload, budget = self.workload, budget or self.budget
        kind = {"spans_replicas": workload.span is not None, "is_guest": workload.reserve is not None}
        return Driver(self.device, self.memory, budget, self.card.rates, self.fusing, **kind)  # type: ignore[arg-type]

    def _rehearse(self, rewrites: bool) -> list[Rehearsal]:
        self.workload.task.apply_rewrites(self.workload.model, rewrites)
        return [self.workload.rehearse(each, self._driver(), self.precision, self.blocks) for each in self.updates]

    def _choose(self, rehearsals: Sequence[Rehearsal]) -> list[Estimate]:
        chosen = list(map(self._driver().choose, rehearsals))
        if self.budget.card is not None or len(chosen) == 1:
            return chosen
        # When the least memory is asked for, no update gains by needing less than another.
        floor = max(self.budget.floor, *(each.peak for each in chosen))
        roomier = map(self._driver(self.budget._replace(card=floor, floor=floor)).choose, rehearsals)
        return [
            min(pair, key=lambda each: (each.peak > floor, each.seconds)) for pair in zip(chosen, roomier, strict=True)
        ]

    def _validation(self, offloaded: int) -> Estimate:
        workload, budget = self.workload, self.budget
        budget = Budget(budget.card, budget.host - offloaded, budget.reserved, budget.fixed - offloaded)
        if workload.eval_inputs is None:
            return Estimate(None, budget.fixed, Count().reserved(budget.fixed), Work(), 0)
        workload.task.apply_rewrites(workload.model, self.memory.rewrites)
        inference = Inference(workload.model, workload.task.infer, self.precision, self.memory, budget, self.card.rates)
        return inference.estimate(workload.eval_inputs)
