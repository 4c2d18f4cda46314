"""Describing a task's run to the planner. `onecard plan` and training both come through here."""

import gc
from dataclasses import replace

import torch

from onecard.data.seeds import seeded_generators
from onecard.device.budgets import card_budget, host_budget, host_memory
from onecard.device.cards import Card, card_for
from onecard.device.precision import Precision
from onecard.messages import UserError, gib
from onecard.planner.budget import Budget
from onecard.step.settings import MemoryConfig
from onecard.trainer.forecast import length_of
from onecard.trainer.plan import RunPlan, make_plan
from onecard.trainer.report import remedy
from onecard.trainer.setup import Setup
from onecard.trainer.workload import workload_of
from onecard.trainer.world import World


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
    world: World,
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
            if (
                memory.compile == "auto"
                and (is_elsewhere or device.type == "cuda")
                and (length := length_of(setup.task))
            ):
                workload = replace(workload, steps=length.steps)
            return make_plan(workload, memory, precision, budget, card, device, is_elsewhere, explain)

    found = world.from_main(plan)
    gc.collect()  # the planner's network
    return found


def require_room(plan: RunPlan, card: str, device: torch.device, world: World) -> None:
    """Refuse a run that would outgrow its card or this machine's RAM, before it starts."""
    if not plan.fits:
        raise UserError(f"This run does not fit memory.card={card}. {remedy(plan)}")
    on_card = max(plan.train_peak, plan.validation.peak) if device.type == "cpu" else 0
    needed, free = (max(plan.host, plan.validation.pool) + on_card) * world.local_size, host_memory().available
    for needed_there, free_there in world.gather((needed, free)):
        if needed_there > free_there:
            raise UserError(
                f"This plan needs {gib(needed_there)} of RAM, and {gib(free_there)} is free. Close other programs, "
                "or set a smaller memory.host, so that the plan recomputes more instead of offloading."
            )
