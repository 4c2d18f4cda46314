"""`Trick`, a change to the model, the optimiser or the step of ordinary training, and the loop that runs one."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from onecard._torch import is_fake
from onecard.device.precision import Precision
from onecard.step.buffers import preserve_buffers
from onecard.trainer.batches import smallest_replica
from onecard.trainer.dropout import KeyedDropout, seeded
from onecard.trainer.recipe import updates_of
from onecard.trainer.replicas import spans_replicas
from onecard.trainer.step import enter_training
from onecard.trainer.task import Task
from onecard.trainer.task.types import Batch, Loss, Replica, Totals, freeze_other_params, merged


class Trick:
    """A way to save memory, for `onecard bench --trick`. This class is the plain step: override what yours changes.

    Each count, check and timing makes a new instance, and counting runs it on fake tensors, which have no values.
    """

    card: str | None = None  # the card that it means to fit, such as "4GB"
    overlap: float = 0  # the share of its copies to and from the host that run beside computing
    keyed_dropout: bool = False  # whether it draws the masks as onecard does, rather than from torch's generator

    def model(self, model: nn.Module) -> nn.Module:
        """Return the network to train: `model` changed in place, or a wrapper round it."""
        return model

    def optimizer(self, optimizer: Optimizer) -> Optimizer:
        """Return the optimiser to use: this one, or another. Only `step` and `zero_grad` are called on it."""
        return optimizer

    def step(self, batch: "SubBatch") -> None:
        """Leave the batch's gradient in `.grad`."""
        for group in batch.groups():
            self.backward(group)

    def backward(self, samples: "SubBatch") -> None:
        """Run one forward and backward pass, on the samples that BatchNorm sees at once."""
        with self.around(samples.model):
            samples.loss().backward()

    def around(self, model: nn.Module) -> AbstractContextManager[Any]:
        """Return a context for one forward and backward pass. A function given as `--trick` replaces this method."""
        return nullcontext()


@dataclass(frozen=True)
class SubBatch:
    """A batch or a part of one, with the network and the loss to train on it."""

    model: nn.Module
    function: Loss  # the task's loss
    replicas: list[Replica]
    totals: Totals
    task: Task[Any]
    precision: Precision
    joined: Callable[..., Mapping[str, Tensor]]  # the loss of several replicas in one pass
    losses: list[Tensor]  # that have been computed so far

    def __len__(self) -> int:
        return sum(len(replica.seeds) for replica in self.replicas)

    @property
    def device(self) -> torch.device:
        """Return the device that the network is on."""
        return self.totals["samples"].device

    def loss(self) -> Tensor:
        """Run the network on all these samples at once, under autocast, and return their share of the batch's loss."""
        inputs = self.precision.send(merged(self.replicas).inputs, self.device)
        with self.precision.autocast(self.device):
            if len(self.replicas) == 1 or self.task.loss_adds_over_samples:
                loss = self.function(self.model, inputs, self.totals)["loss"]
            else:
                loss = self.joined(self.model, inputs, self.totals, [len(each.seeds) for each in self.replicas])["loss"]
        self.losses.append(loss.detach())
        return loss

    def groups(self) -> Iterator["SubBatch"]:
        """Yield the parts of the batch that BatchNorm sees at once in the published step.

        As in that step, only the first part changes the running statistics.
        """
        for replicas in [self.replicas] if spans_replicas(self.task) else [[each] for each in self.replicas]:
            keeps_buffers = preserve_buffers(self.model) if replicas[0].index else nullcontext()
            with keeps_buffers, seeded(replicas[0].seeds[0], self.device):
                yield replace(self, replicas=replicas)

    def split(self, parts: int) -> list["SubBatch"]:
        """Cut these samples into `parts`, or into fewer where BatchNorm needs more samples in each.

        Each part keeps the whole batch's denominators, so their losses add up.
        """
        parts = max(1, min(parts, len(self) // smallest_replica(self.task)))
        if len(self.replicas) > 1:
            return [replace(self, replicas=self.replicas[part]) for part in _slices(len(self.replicas), parts)]
        (whole,) = self.replicas
        totals = {**self.totals, "replicas": parts * self.totals["replicas"]}  # for a loss that is averaged over them
        pieces = [
            Replica(whole.index, {key: each[part] for key, each in whole.inputs.items()}, whole.seeds[part])
            for part in _slices(len(self), parts)
        ]
        return [replace(self, replicas=[piece], totals=totals) for piece in pieces]


def _slices(count: int, parts: int) -> list[slice]:
    return [slice(*ends) for ends in pairwise(sorted({count * index // parts for index in range(parts + 1)}))]


class Around(Trick):
    """A trick made from a function that takes the model and returns a context for one pass."""

    def __init__(self, function: Callable[[nn.Module], AbstractContextManager[Any]]) -> None:
        self.function = function

    def around(self, model: nn.Module) -> AbstractContextManager[Any]:
        """Return the function's context."""
        return self.function(model)


class KeyedPlain(Trick):
    """The plain step with onecard's dropout masks, so that it can be compared with our plans. It saves no memory."""

    keyed_dropout = True

    def backward(self, samples: SubBatch) -> None:
        """Run forward and backward, with each dropout mask drawn from its sample's seed."""
        with KeyedDropout(samples.model, torch.tensor(merged(samples.replicas).seeds)).active():
            super().backward(samples)


class TrickStep:
    """A training step with a trick. The same loop is counted, checked and timed.

    `network` must already be on its device.
    """

    def __init__(self, task: Task[Any], network: nn.Module, precision: Precision, trick: Trick) -> None:
        self.task, self.network, self.precision, self.trick = task, network, precision, trick
        self.device = next(network.parameters()).device
        enter_training(task, network)
        self.model = trick.model(network)
        self.updates = updates_of(task, network)
        self.optimizers = [trick.optimizer(update.optimizer) for update in self.updates]

    def __call__(self, batch: Batch, before_update: Callable[[], object] = lambda: None, applies: bool = True) -> float:
        """Take a step, and return the sum of its losses.

        Args:
            before_update: Called when an update's gradients are ready, before its optimiser steps.
            applies: Whether the optimisers step at all.
        """
        losses: list[Tensor] = []
        totals = batch.totals_on(self.device, self.precision.dtype)
        for update, optimizer in zip(self.updates, self.optimizers, strict=True):
            samples = SubBatch(
                self.model,
                update.loss,
                batch.replicas,
                totals,
                self.task,
                self.precision,
                self.task.joined_loss,
                losses,
            )
            with (
                self.precision.rules(self.device),
                seeded(batch.replicas[0].seeds[0], self.device),
                freeze_other_params(self.network, update),
            ):
                self.trick.step(samples)
            before_update()
            if applies:
                optimizer.step()
            optimizer.zero_grad()
            self.network.zero_grad()
        return sum(0 if is_fake(each) else each.item() for each in losses)
