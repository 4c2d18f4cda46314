"""Describing a task's run to the planner. `onecard plan` and training both come through here."""

from typing import Any

import torch
from torch import nn

from onecard.engine.batches import cutter_for, make_batch
from onecard.engine.step import enter_training
from onecard.engine.world import World
from onecard.memory.cards import tensor_budget
from onecard.memory.plan import Plan, make_plan
from onecard.memory.precision import Precision
from onecard.memory.rehearsal import Workload
from onecard.seeds import Seeds
from onecard.tasks.base import Task


def workload_of(task: Task[Any], model: nn.Module, processes: int = 1) -> Workload:
    cutter, example = cutter_for(task), task.example()
    enter_training(task, model)
    return Workload(
        model,
        task.updates,
        inputs=lambda size: task.collate([example] * size),
        totals=list(make_batch(task, {0: task.collate([example])}, [1], Seeds(0), World()).totals),
        batch_size=task.config.batch.size,
        largest_replica=cutter.largest_replica(),
        shares=cutter.replica_sizes(task.config.batch.size)[::processes],
        infer=task.infer,
        eval_inputs=task.collate([task.eval_example()] * task.eval_batch_size()),
    )


def plan_run(task: Task[Any], model: nn.Module, precision: Precision, device: torch.device, world: World) -> Plan:
    """One plan for all processes, within the smallest of their budgets. Call it before `model` is on the card."""
    memory = task.config.memory
    budget = tensor_budget(memory.card, device, sharers=world.local_size if device.type == "cpu" else 1)
    if budget is not None:
        budget = min(world.gather(budget))
    return world.from_main(lambda: make_plan(workload_of(task, model, world.size), memory, precision, budget))
