"""Checking that a task's loss is a share of the batch's: identical replicas must give the gradient of one."""

import torch
from torch import Tensor

from onecard.bench.comparison import relative_error, result_of
from onecard.bench.trial import random_batch, random_model, small_in_float64
from onecard.bench.trick import KeyedPlain, TrickStep
from onecard.data.seeds import Seeds
from onecard.device.precision import Precision
from onecard.trainer.batches import make_batch, smallest_replica
from onecard.trainer.replicas import spans_replicas
from onecard.trainer.setup import Setup
from onecard.trainer.task.types import Batch, merged
from onecard.trainer.world import World

REPLICAS = 4
_TOLERANCE = 1e-5  # a denominator may have an epsilon


def normalisation_fault(setup: Setup, device: torch.device) -> str | None:
    """Say how a task's loss is wrongly normalised, or return None if it is a share of the batch's."""
    least = max(smallest_replica(small_in_float64(setup).task), 1)
    small = small_in_float64(setup, {"batch.size": least, "batch.replicas": 1})
    task, (replica,) = small.task, random_batch(small.task).replicas

    def gradient(copies: int) -> dict[str, Tensor]:
        """Return the gradient of a batch of so many copies of the replica."""
        own = dict.fromkeys(range(copies), replica.inputs)
        totals = make_batch(task, own, [len(replica.seeds)] * copies, Seeds(0), World()).totals
        step = TrickStep(task, random_model(small).to(device), Precision("fp64"), KeyedPlain())
        found = result_of(step, Batch([replica], totals), applies=False).gradients
        return {name: each * copies for name, each in found.items()}

    alone, together = gradient(1), gradient(REPLICAS)
    if relative_error(together, alone) <= _TOLERANCE:
        return None
    times = relative_error(together, {}) / (relative_error(alone, {}) or 1)
    return (
        f"The loss is wrongly normalised: {REPLICAS} identical replicas give {times:.3g} times the gradient of "
        "one. Task.loss must return a replica's share, not its own mean: divide a sum by totals['samples'], "
        "or a mean by totals['replicas']. Or define sample_losses instead."
    )


@torch.no_grad()
def coupling_fault(setup: Setup, device: torch.device) -> str | None:
    """Say so if joining the replicas changes their samples' losses. The plain step joins them for a global norm."""
    task = (small := small_in_float64(setup)).task
    if not (task.has_a_dataset() and task.loss_adds_over_samples and spans_replicas(task)):
        return None
    model, batch = random_model(small).to(device).eval(), random_batch(task)
    totals = batch.totals_on(device, torch.float64)
    whole, *shares = (
        task.loss(model, Precision("fp64").send(each.inputs, device), totals)["loss"]
        for each in (merged(batch.replicas), *batch.replicas)
    )
    if torch.isclose(whole, torch.stack(shares).sum()):
        return None
    return (
        "A sample's loss depends on the other samples. It sees those of its replica only, even under "
        "batch.norm=global. Set batch.replicas=1 to let it see the whole batch."
    )
