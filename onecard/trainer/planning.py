"""Planning a whole run: the driver chooses each update's way, and this adds the optimisers and validation to that."""

import gc
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from onecard.capture.specs import CPU
from onecard.data.seeds import seeded_generators
from onecard.device.budgets import card_budget, host_budget, host_memory
from onecard.device.cards import TYPICAL, Card, card_for
from onecard.device.precision import Precision
from onecard.messages import UserError, gib
from onecard.planner.allocator import allocated, most_of
from onecard.planner.budget import Budget, Idle
from onecard.planner.counter import CountedRun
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
from onecard.trainer.plan import RunPlan
from onecard.trainer.savings import Savings
from onecard.trainer.setup import Setup
from onecard.trainer.workload import Workload, length_of, workload_of
from onecard.trainer.world import SINGLE_PROCESS, World


def budget_for(memory: MemoryConfig, device: torch.device, world: World) -> Budget:
    """Return the smallest of the processes' budgets."""
    own = card_budget(memory.card, device, sharers=world.local_size if device.type == "cpu" else 1)
    host = host_budget(memory.host, world.local_size)
    if device.type == "cpu" and {memory.card.strip().lower(), memory.host, memory.offload} == {"auto"}:
        host = 0  # the card is all of the RAM already
    smallest: Budget = min(world.gather(own), key=lambda each: each.card or 0)
    return smallest._replace(host=min(world.gather(host)))


def plan_run(
    setup: Setup,
    precision: Precision,
    device: torch.device,
    world: World = SINGLE_PROCESS,
    card: Card | None = None,
    is_elsewhere: bool = False,
    explain: bool = False,
) -> RunPlan:
    """Make one plan for all processes. Call it before the run's network is on the card."""
    memory = setup.config.memory
    card = card or card_for(memory.card, device)  # first, since measuring it loads libraries onto it
    budget = budget_for(memory, device, world)

    def plan() -> RunPlan:
        with seeded_generators(0):
            workload = workload_of(setup, world.size)
            if memory.compile == "auto" and (is_elsewhere or device.type == "cuda"):  # a long run may pay for fusing
                steps, _ = length_of(setup.task)
                workload = replace(workload, steps=steps or math.inf)
            return RunPlanner(workload, memory, precision, budget, card, device, is_elsewhere).plan(explain)

    found = world.from_main(plan)
    gc.collect()  # the planner's network
    return found


def require_room(plan: RunPlan, card: str, device: torch.device, world: World) -> None:
    """Refuse a run that would outgrow its card or this machine's RAM, before it starts."""
    if not plan.fits:
        raise UserError(f"This run does not fit memory.card={card}. {plan.remedy()}")
    on_card = max(plan.train_peak, plan.validation.peak) if device.type == "cpu" else 0
    needed = (max(plan.host, plan.validation.pool) + on_card) * world.local_size
    free = host_memory().available
    for needed_there, free_there in world.gather((needed, free)):
        if needed_there > free_there:
            raise UserError(
                f"This plan needs {gib(needed_there)} of RAM, and {gib(free_there)} is free. Close other programs, "
                "or set a smaller memory.host, so that the plan recomputes more instead of offloading."
            )


@dataclass
class RunPlanner:
    """Plans a workload within a budget.

    Attributes:
        is_elsewhere: The run will be on `card`, and not on this machine.
    """

    workload: Workload
    memory: MemoryConfig
    precision: Precision
    budget: Budget
    card: Card = TYPICAL
    device: torch.device = CPU
    is_elsewhere: bool = False

    def plan(self, explain: bool = False) -> RunPlan:
        """Return the quickest plan that fits, or else the one that comes nearest. `explain` fills in its `listing`."""
        model = self.workload.model.to(self.device, self.precision.dtype)
        setting = self.memory.channels_last
        if wants_channels_last(setting, model, self.precision, self.card.precision.is_half):
            lay_out(model, channels_last=True)
            try:
                return self._plan(explain, channels_last=True)
            except (RuntimeError, ValueError):  # a `view` may need channels first. Any other fault recurs.
                if setting != "auto":
                    raise
            lay_out(model, channels_last=False)
        return self._plan(explain, channels_last=False)

    def _plan(self, explain: bool, channels_last: bool) -> RunPlan:
        workload = self.workload
        memory = self.memory
        model = self.workload.model
        rates = self.card.rates
        model.zero_grad()
        self.fusing = Fusing.allowed_by(memory, self.device, self.card if self.is_elsewhere else None)
        blocks, self.updates = named_blocks(model, memory.recompute), workload.updates(model)
        self.blocks = () if memory.step == "eager" else tuple(blocks)

        # The weights and the optimisers take their part of the budget first.
        optimizers = [each.optimizer for each in self.updates]
        weights, (state, stepping) = weight_bytes(model), count_optimizers(optimizers)
        if workload.reserve is not None:  # the optimiser is not ours to count or to move
            state, stepping, optimizers = workload.reserve, CountedRun(work=stepping.work), []
        states, device = list(map(state_of, optimizers)), next(model.parameters()).device
        movable = sum(each.movable(device) for each in states)
        # What a step needs if the state is offloaded. Otherwise a plan has room for state and gradients anyway.
        in_pieces = stepping.peak - movable + max((each.in_flight(device) for each in states), default=0)
        idle = Idle(movable, 2 * movable / rates.link / workload.groups)
        budget = self.budget._replace(fixed=weights + state, floor=weights + in_pieces, idle=idle)

        # Each update is rehearsed, and the driver chooses its way.
        rehearsals = self._rehearse(budget, memory.rewrites)
        was_fused = self.fusing.is_on
        step_seconds = sum(rates.seconds(each.eager.work) for each in rehearsals)
        run_seconds = step_seconds * workload.groups * workload.steps
        here = None if self.is_elsewhere else self.device
        self.fusing.grant((each.pending.graph for each in rehearsals), run_seconds, here)
        if was_fused != self.fusing.is_on and any(each.earlier_plans for each in rehearsals):
            rehearsals = self._rehearse(budget, memory.rewrites)
        chosen = self._choose(budget, rehearsals)
        host = max(each.pool for each in chosen) + (offloaded := max(each.idle for each in chosen))
        if offloaded:
            stepping = CountedRun(in_pieces, stepping.work, [("step", in_pieces)])
        if host > budget.host and memory.offload == "all":
            raise UserError(
                f"memory.offload=all needs more than the {gib(budget.host)} that memory.host allows. Change one."
            )

        # The plain step, for comparison, and validation
        is_rewritten = workload.task.apply_rewrites(model, memory.rewrites)
        plain = self._rehearse(budget, rewrites=False) if is_rewritten else rehearsals
        baseline = total([each.eager.work for each in plain]) * workload.groups
        validation = self._validation(
            self.budget._replace(fixed=weights + state - offloaded, host=budget.host - offloaded)
        )

        peak = max(weights + stepping.peak, *(each.peak for each in chosen))
        needs = [stepping.reserved(weights), *(each.reserved for each in chosen)]
        reserved = max(each.total for each in needs)
        schedules = tuple(each.strategy for each in chosen)
        budget = self.budget._replace(fixed=weights)  # a run counts the state as it is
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
            weights=weights,
            state=state,
            gradients=max(sum(allocated(p.nbytes) for p in u.parameters if p.requires_grad) for u in self.updates),
            train_peak=peak,
            train_reserved=reserved,
            reserved=max(reserved, validation.reserved.total),
            validation=validation,
            host=host,
            moved=round(sum(each.moved for each in chosen)),
            parameters=sum(parameter.numel() for parameter in model.parameters()),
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
            is_wrapped=workload.reserve is not None,
            bottleneck=max(chosen, key=lambda each: each.peak).bottleneck,
            tiled=tuple(tiled_layers(*traces)),
            listing=listing_of(traces or [Trace.of(each.pending, None) for each in rehearsals]) if explain else "",
        )

    def _driver(self, budget: Budget) -> Driver:
        spans, is_guest = self.workload.span is not None, self.workload.reserve is not None
        return Driver(
            self.device, self.memory, budget, self.card.rates, self.fusing, spans_replicas=spans, is_guest=is_guest
        )

    def _rehearse(self, budget: Budget, rewrites: bool) -> list[Rehearsal]:
        workload = self.workload
        workload.task.apply_rewrites(workload.model, rewrites)
        return [workload.rehearse(each, self._driver(budget), self.precision, self.blocks) for each in self.updates]

    def _choose(self, budget: Budget, rehearsals: Sequence[Rehearsal]) -> list[Estimate]:
        chosen = list(map(self._driver(budget).choose, rehearsals))
        if budget.card is not None or len(chosen) == 1:
            return chosen
        # When the least memory is asked for, no update gains by needing less than another.
        floor = max(budget.floor, *(each.peak for each in chosen))
        roomier = map(self._driver(budget._replace(card=floor, floor=floor)).choose, rehearsals)
        return [
            min(pair, key=lambda each: (each.peak > floor, each.seconds)) for pair in zip(chosen, roomier, strict=True)
        ]

    def _validation(self, budget: Budget) -> Estimate:
        workload = self.workload
        if workload.eval_inputs is None:
            return Estimate(None, budget.fixed, CountedRun().reserved(budget.fixed), Work(), 0)
        workload.task.apply_rewrites(workload.model, self.memory.rewrites)
        inference = Inference(workload.model, workload.task.infer, self.precision, self.memory, budget, self.card.rates)
        return inference.estimate(workload.eval_inputs)
