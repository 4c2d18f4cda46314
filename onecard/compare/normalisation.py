"""Checking that a task's loss is a share of the batch's: identical replicas must give the gradient of one."""

import torch
from torch import Tensor

from onecard.compare.plain import PlainRunner
from onecard.compare.trial import random_batch, random_model, scaled_down
from onecard.engine.batches import make_batch, smallest_replica
from onecard.engine.setup import Setup
from onecard.engine.step import enter_training
from onecard.engine.world import World
from onecard.memory.precision import Precision
from onecard.memory.self_check import relative_error
from onecard.seeds import Seeds
from onecard.step_types import Update

REPLICAS = 4
_TOLERANCE = 1e-5  # a denominator may have an epsilon


def normalisation_fault(setup: Setup, device: torch.device) -> str | None:
    """In words, if there is one."""
    small = scaled_down(setup).changed({"memory.precision": "fp64"})
    small = small.changed({"batch.size": max(smallest_replica(small.task), 1), "batch.replicas": 1})
    task, model = small.task, random_model(small).to(device)
    (replica,) = random_batch(task).replicas
    enter_training(task, model)

    def gradient(update: Update, copies: int) -> dict[str, Tensor]:
        """Of so many copies of the replica, each of which adds the same."""
        own = dict.fromkeys(range(copies), replica.inputs)
        totals = make_batch(task, own, [len(replica.seeds)] * copies, Seeds(0), World()).totals
        one = torch.ones((), dtype=torch.float64, device=device)
        model.zero_grad()
        runner = PlainRunner(task, model, Precision("fp64"))
        runner(update.loss, [replica], {name: one * value for name, value in totals.items()}, one * copies)
        return {str(index): each.grad for index, each in enumerate(update.parameters) if each.grad is not None}

    for update in task.updates(model):
        alone, together = gradient(update, 1), gradient(update, REPLICAS)
        if not relative_error(together, alone) <= _TOLERANCE:
            times = relative_error(together, {}) / (relative_error(alone, {}) or 1)
            return (
                f"The loss is wrongly normalised: {REPLICAS} identical replicas give {times:.3g} times the gradient of "
                "one. Task.loss must return a replica's share, not its own mean: divide a sum by totals['samples'], "
                "or a mean by totals['replicas']. Or define sample_losses instead."
            )
    return None
