"""Describing a task's run to the planner. `onecard plan` and training both come through here."""

from dataclasses import replace
from functools import partial
from typing import Any

import psutil
import torch
from torch import nn

from onecard.engine.batches import cutter_for, make_batch
from onecard.engine.recipe import updates_of
from onecard.engine.step import enter_training, joined_losses, spans_replicas
from onecard.engine.world import World
from onecard.planner.budgets import Budget, card_budget, host_budget
from onecard.planner.cards import Card, card_for
from onecard.memory.dry_run import Workload
from onecard.engine.plan import Plan, make_plan
from onecard.capture.precision import Precision
from onecard.engine.report import remedy
from onecard.messages import UserError, gib
from onecard.seeds import Seeds
from onecard.step_types import tensors_in
from onecard.tasks.base import Task

_LARGEST_BATCH = 2**33  # bytes of inputs. The loader holds two.


def workload_of(task: Task[Any], model: nn.Module, processes: int = 1) -> Workload:
    cutter, example = cutter_for(task), task.example()
    validates, size = (
        task.config.train.validate,
        task.config.batch.size * sum(each.nbytes for each in tensors_in(example)),
    )
    if size > _LARGEST_BATCH:
        raise UserError(
            f"A batch takes {gib(size)}, beyond the limit of {gib(_LARGEST_BATCH)}. Lower batch.size or data.crop."
        )
    enter_training(task, model)
    return Workload(
        model,
        partial(updates_of, task),
        inputs=lambda size: task.collate([example] * size),
        totals=list(make_batch(task, {0: task.collate([example])}, [1], Seeds(0), World()).totals),
        batch_size=task.config.batch.size,
        largest_replica=cutter.largest_replica(),
        shares=cutter.replica_sizes(task.config.batch.size)[::processes],
        spans_replicas=spans_replicas(task),
        may_split=task.loss_adds_over_samples,
        infer=task.infer if validates else lambda model, inputs: None,
        eval_inputs=task.eval_inputs() if validates else {},
        joined=joined_losses(task),
        eval_splits=validates and task.eval_batch_size() > 1,
    )


def plan_run(
    task: Task[Any],
    model: nn.Module,
    precision: Precision,
    device: torch.device,
    world: World,
    card: Card | None = None,
) -> Plan:
    """One plan for all processes, within the smallest of their budgets. Call it before `model` is on the card."""
    memory = task.config.memory
    card = card or card_for(memory.card, device)  # first, since measuring it loads libraries onto it
    own = card_budget(memory.card, device, sharers=world.local_size if device.type == "cpu" else 1)
    host = host_budget(memory.host, world.local_size)
    if device.type == "cpu" and {memory.card.strip().lower(), memory.host, memory.offload} == {"auto"}:
        host = 0  # the card is all of the RAM already
    smallest: Budget = min(world.gather(own), key=lambda each: each.card or 0)
    budget = replace(smallest, host=min(world.gather(host)))
    return world.from_main(lambda: make_plan(workload_of(task, model, world.size), memory, precision, budget, card))


def require_room(plan: Plan, card: str, device: torch.device, world: World) -> None:
    """Refuse a run that would outgrow its card or this machine's RAM, before it starts."""
    if not plan.fits:
        raise UserError(f"This run does not fit memory.card={card}. {remedy(plan)}")
    on_card = max(plan.train_peak, plan.validation.peak) if device.type == "cpu" else 0
    needed, free = (plan.host + on_card) * world.local_size, psutil.virtual_memory().available
    for needed_there, free_there in world.gather((needed, free)):
        if needed_there > free_there:
            raise UserError(
                f"This plan needs {gib(needed_there)} of RAM, and {gib(free_there)} is free. Close other programs, "
                "or set a smaller memory.host, so that the plan recomputes more instead of offloading."
            )
