"""Describing a task's run to the planner. `onecard plan` and training both come through here."""

import gc
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from onecard.capture.precision import Precision
from onecard.config.schema import MemoryConfig
from onecard.engine.batches import cutter_for, make_batch
from onecard.engine.dry_run import Workload
from onecard.engine.forecast import length_of
from onecard.engine.plan import Plan, make_plan
from onecard.engine.recipe import updates_of
from onecard.engine.report import remedy
from onecard.engine.setup import Setup
from onecard.engine.step import enter_training, span_of
from onecard.engine.world import World
from onecard.messages import UserError, gib
from onecard.planner.budgets import Budget, card_budget, host_budget, host_memory
from onecard.planner.cards import Card, card_for
from onecard.runtime.compilation import CannotCompile, say_unfused
from onecard.runtime.inductor import why_not
from onecard.seeds import Seeds, seeded_generators
from onecard.step_types import tensors_in

_LARGEST_BATCH = 2**33  # bytes of inputs. The loader holds two.


def workload_of(setup: Setup, processes: int = 1) -> Workload:
    """With a task and a network of its own, so that planning leaves no trace in those that will train."""
    task, twin = setup.task, setup.changed({})
    cutter, example, validates = cutter_for(task), task.example(), task.config.train.validate
    if (size := task.config.batch.size * sum(each.nbytes for each in tensors_in(example))) > _LARGEST_BATCH:
        raise UserError(
            f"A batch takes {gib(size)}, beyond the limit of {gib(_LARGEST_BATCH)}. Lower batch.size or data.crop."
        )
    enter_training(twin.task, model := twin.build_model(initialise=False))
    return Workload(
        model,
        partial(updates_of, twin.task),
        inputs=lambda size: task.collate([example] * size),
        totals=make_batch(twin.task, {0: task.collate([example])}, [1], Seeds(0), World()).totals,
        batch_size=task.config.batch.size,
        largest_replica=cutter.largest_replica(),
        shares=cutter.replica_sizes(task.config.batch.size)[::processes],
        span=span_of(twin.task),
        infer=twin.task.infer if validates else lambda model, inputs: None,
        eval_inputs=task.eval_inputs() if validates else {},
    )


def budget_for(memory: MemoryConfig, device: torch.device, world: World) -> Budget:
    """The smallest of the processes' budgets."""
    own = card_budget(memory.card, device, sharers=world.local_size if device.type == "cpu" else 1)
    host = host_budget(memory.host, world.local_size)
    if device.type == "cpu" and {memory.card.strip().lower(), memory.host, memory.offload} == {"auto"}:
        host = 0  # the card is all of the RAM already
    smallest: Budget = min(world.gather(own), key=lambda each: each.card or 0)
    return replace(smallest, host=min(world.gather(host)))


def may_fuse(memory: MemoryConfig, device: torch.device, card: Card, is_elsewhere: bool) -> bool:
    """Return whether `memory.compile=auto` may choose to fuse.

    Raises:
        CannotCompile: It is `true`, and this machine cannot.
    """
    is_open = memory.compile == "auto" and memory.step != "eager" and memory.recompute == "auto"
    if is_elsewhere:
        return is_open and card.precision.name == "bf16"  # which the cards that Triton supports have
    if memory.compile is True and (reason := why_not(device)):
        raise CannotCompile(reason)
    if is_open and device.type == "cuda" and (reason := why_not(device)):
        say_unfused(reason)
        return False
    return is_open and device.type == "cuda"


def plan_run(
    setup: Setup,
    precision: Precision,
    device: torch.device,
    world: World,
    card: Card | None = None,
    budget: Budget | None = None,
    is_elsewhere: bool = False,
) -> Plan:
    """Make one plan for all processes. Unless a budget is given, call it before the run's network is on the card.

    Args:
        is_elsewhere: The run will be on `card`, and not on this machine.
    """
    memory = setup.config.memory
    card = card or card_for(memory.card, device)  # first, since measuring it loads libraries onto it
    budget = budget or budget_for(memory, device, world)

    def plan() -> Plan:
        with seeded_generators(0):
            workload = workload_of(setup, world.size)
            if may_fuse(memory, device, card, is_elsewhere):
                workload = replace(
                    workload, fused_steps=length.steps if (length := length_of(setup.task)) else math.inf
                )
            return make_plan(workload, memory, precision, budget, card, device)

    found = world.from_main(plan)
    gc.collect()  # the planner's network
    return found


def tighter_plans(setup: Setup, plan: Plan, device: torch.device) -> Iterator[Plan]:
    """Plan for a fifth less memory each time, in the layout that the run has. Each process does so by itself."""
    setup = setup.changed({"memory.channels_last": plan.savings.channels_last})
    while True:
        budget = plan.budget.tighter(plan.train_peak, plan.train_reserved)
        tighter = plan_run(setup, plan.precision, device, World(), plan.card, budget)
        if tighter.train_peak >= plan.train_peak:
            return
        yield (plan := tighter)


def require_room(plan: Plan, card: str, device: torch.device, world: World) -> None:
    """Refuse a run that would outgrow its card or this machine's RAM, before it starts."""
    if not plan.fits:
        raise UserError(f"This run does not fit memory.card={card}. {remedy(plan)}")
    on_card = max(plan.train_peak, plan.validation.peak) if device.type == "cpu" else 0
    needed, free = (max(plan.host, plan.validation.host) + on_card) * world.local_size, host_memory().available
    for needed_there, free_there in world.gather((needed, free)):
        if needed_there > free_there:
            raise UserError(
                f"This plan needs {gib(needed_there)} of RAM, and {gib(free_there)} is free. Close other programs, "
                "or set a smaller memory.host, so that the plan recomputes more instead of offloading."
            )
