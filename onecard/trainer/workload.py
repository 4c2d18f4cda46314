"""A run as far as memory and time are concerned, and a rehearsal of its step.

It has a task and a network of its own, so the run's objects see nothing of the rehearsal.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from onecard.data.seeds import Seeds, kept_generators
from onecard.device.precision import Precision
from onecard.messages import UserError, gib
from onecard.step.driver import Driver
from onecard.step.rehearsal import Rehearsal
from onecard.trainer.batches import cutter_for, make_batch
from onecard.trainer.recipe import updates_of
from onecard.trainer.replicas import global_norm_of
from onecard.trainer.runners import GlobalNorm, Runner, runs_ahead
from onecard.trainer.setup import Setup
from onecard.trainer.step import enter_training
from onecard.trainer.task import Task
from onecard.trainer.task.types import Inputs, Replica, Update, freeze_other_params, tensors_in
from onecard.trainer.world import World

_LARGEST_BATCH = 2**33  # bytes of inputs. The loader holds two.


@dataclass(frozen=True)
class Workload:
    """What the planner needs to know of a run."""

    task: Task[Any]
    model: nn.Module  # in training mode. Planning uses it up.
    updates: Callable[[nn.Module], list[Update]]
    inputs: Callable[[int], Inputs]  # of a replica with that many samples
    totals: dict[str, float]
    group: Sequence[int]  # the sizes of the replicas that are recorded together
    has_gradients: bool  # whether some groups add to the gradients of earlier ones
    span: GlobalNorm | None
    eval_inputs: Inputs | None
    steps: float = math.inf  # in the run
    reserve: int | None = None  # for a wrapped model: the bytes of its inputs, and those left for its optimiser

    @property
    def groups(self) -> float:
        """Return how many groups of replicas one device would run in a step."""
        return self.task.config.batch.size / sum(self.group)

    def rehearse(self, update: Update, driver: Driver, precision: Precision, blocks: Sequence[str]) -> Rehearsal:
        """Record one group's forward and backward pass without computing it."""
        model, device = self.model, driver.device
        for parameter in update.parameters if self.has_gradients else ():
            parameter.grad = torch.empty_like(parameter) if parameter.requires_grad else None
        group = [Replica(index, self.inputs(size), [0] * size) for index, size in enumerate(self.group)]
        one = torch.ones((), dtype=precision.dtype, device=device)
        totals = {name: one * value for name, value in self.totals.items()}
        runner = Runner(model, precision, driver, blocks, self.span)
        rehearsal, session = driver.rehearsal(self.groups, runs_ahead(self.span))
        with kept_generators(), precision.rules(device), freeze_other_params(model, update):
            terms = runner.passes(session, update.loss, group, totals, one, rehearsal.watching(model))
        rehearsal.end(session, terms, [each.nbytes for replica in group for each in tensors_in(replica.inputs)])
        model.zero_grad()
        return rehearsal


def workload_of(setup: Setup, processes: int = 1) -> Workload:
    """Return the workload of the busiest process."""
    task, twin = setup.task, setup.changed({})
    cutter, example, span = cutter_for(task), task.example(), global_norm_of(twin.task)
    if (size := task.config.batch.size * sum(each.nbytes for each in tensors_in(example))) > _LARGEST_BATCH:
        raise UserError(
            f"A batch takes {gib(size)}, beyond the limit of {gib(_LARGEST_BATCH)}. Lower batch.size or data.crop."
        )
    enter_training(twin.task, model := twin.build_model(initialise=False))
    shares = cutter.replica_sizes(task.config.batch.size)[::processes]
    return Workload(
        twin.task,
        model,
        lambda model: updates_of(twin.task, model),
        inputs=lambda size: task.collate([example] * size),
        totals=make_batch(twin.task, {0: task.collate([example])}, [1], Seeds(0), World()).totals,
        group=shares if span else [cutter.largest_replica()],
        has_gradients=len(shares) > 1 and not span,
        span=span,
        eval_inputs=task.eval_inputs() if task.config.train.validate else None,
    )


def length_of(task: Task[Any]) -> tuple[int | None, float | None]:
    """Return the most steps that a run takes, and the images in all its validations. Either is None if unknown.

    They are for the data at hand, or else for the benchmark's.
    """
    config, train = task.config, task.config.train
    samples, images = task.published_counts() or (0, None)
    if config.data.is_sample or task.has_a_dataset() or config.data.folder.is_dir():
        with suppress(UserError):  # which training will report. A plan needs no data.
            samples, images = len(task.train_set()), task.validated_images()
    if not samples:
        return train.max_steps, None
    per_epoch = len(cutter_for(task).batch_sizes(int(min(samples, config.data.limit or samples))))
    images = min(images, config.data.val_limit or images) if images and train.validate else None
    steps = train.steps(per_epoch)
    validations = -(-steps // train.steps_between_validations(per_epoch))
    return steps, images and validations * images
