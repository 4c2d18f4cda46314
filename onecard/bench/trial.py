"""A step on made-up data."""

import copy
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from onecard.data.seeds import Seeds
from onecard.step.buffers import norm_layers
from onecard.trainer.batches import cutter_for, make_batch, smallest_replica
from onecard.trainer.replicas import spans_replicas
from onecard.trainer.setup import Setup
from onecard.trainer.task import Task
from onecard.trainer.task.types import Batch, map_tensors
from onecard.trainer.world import World

_TRIAL_REPLICAS, _TRIAL_SAMPLES = 3, 4  # at most, for a task that names no small inputs


def random_batch(task: Task[Any]) -> Batch:
    """Return a batch of noise, so that no data are needed. Masks differ in density, as real ones do."""
    generator, numbers = torch.Generator().manual_seed(0), count()

    def sample() -> Any:
        if task.has_a_dataset() and type(task).example is Task.example:  # whose loss may not take noise
            return task.train_set().sample(next(numbers) % len(task.train_set()), Seeds(0))
        density = 0.2 + 0.6 * torch.rand((), generator=generator)

        def noise(like: Tensor) -> Tensor:
            if like.is_floating_point():
                return torch.randn(like.shape, generator=generator)
            return (torch.rand(like.shape, generator=generator) < density).to(like.dtype)

        return map_tensors(noise, task.example())

    sizes = cutter_for(task).replica_sizes(task.config.batch.size)
    own = {index: task.collate([sample() for _ in range(size)]) for index, size in enumerate(sizes)}
    return make_batch(task, own, sizes, Seeds(0), World())


@torch.no_grad()
def random_model(setup: Setup) -> nn.Module:
    """Build the same network every time. No BatchNorm gain is left at 0, where it would hide a branch's gradient."""
    model, generator = setup.build_model(initialise=False), torch.Generator().manual_seed(0)
    for layer in norm_layers(model):
        if layer.affine:
            layer.weight.uniform_(0.5, 1, generator=generator)
    return model


def samples_at_once(task: Task[Any]) -> int:
    """Return the most samples that BatchNorm sees together."""
    return task.config.batch.size if spans_replicas(task) else cutter_for(task).largest_replica()


def scaled_down(setup: Setup) -> Setup:
    """Return the set-up with the smallest batch and crop that still show every saving."""
    if setup.task.verify_settings:
        return setup.changed(dict(setup.task.verify_settings))
    replicas = min(setup.config.batch.replicas, _TRIAL_REPLICAS)
    samples = min(cutter_for(setup.task).largest_replica(), max(_TRIAL_SAMPLES, smallest_replica(setup.task)))
    return setup.changed({"batch.size": replicas * samples, "batch.replicas": replicas})


def small_in_float64(setup: Setup, changes: dict[str, Any] | None = None) -> Setup:
    """Return the set-up scaled down and in float64, also for the task's own tensors, such as its classes' weights."""
    small = scaled_down(setup).changed({"memory.precision": "fp64"} | (changes or {}))
    for name, value in vars(small.task).items():
        if isinstance(value, nn.Module) or (isinstance(value, Tensor) and value.is_floating_point()):
            vars(small.task)[name] = copy.deepcopy(value).double()
    return small
