"""A step on made-up data, and how far its result is from another's."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from onecard.engine.batches import cutter_for, make_batch
from onecard.engine.setup import Setup
from onecard.engine.step import Step
from onecard.engine.world import World
from onecard.memory.plan import Savings
from onecard.memory.statistics import norm_layers
from onecard.seeds import Seeds
from onecard.step_types import Batch, map_tensors
from onecard.tasks.base import Task


def random_batch(task: Task[Any]) -> Batch:
    """Noise of the task's shapes, so that no data are needed. Masks differ in density, as real ones do."""
    generator = torch.Generator().manual_seed(0)

    def sample() -> Any:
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
    """The same every time. No BatchNorm gain is left at 0, where it would hide a whole branch's gradient."""
    model, generator = setup.build_model(initialise=False), torch.Generator().manual_seed(0)
    for layer in norm_layers(model):
        if layer.affine:
            layer.weight.uniform_(0.5, 1, generator=generator)
    return model


@dataclass(frozen=True)
class Result:
    """Of one step, on the host."""

    loss: float
    gradients: dict[str, Tensor]
    buffers: dict[str, Tensor]


def result_of(step: Step, batch: Batch) -> Result:
    gradients: dict[str, Tensor] = {}

    def record(*_: Any) -> None:
        found = {name: each.grad for name, each in step.model.named_parameters() if each.grad is not None}
        gradients.update({name: gradient.to("cpu", copy=True) for name, gradient in found.items()})

    hooks = [update.optimizer.register_step_pre_hook(record) for update in step.updates]
    loss = step(batch)["loss"]
    for hook in hooks:
        hook.remove()
    buffers = {name: each.to("cpu", copy=True) for name, each in step.model.named_buffers() if each.is_floating_point()}
    return Result(loss, gradients, buffers)


def relative_error(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> float:
    """The L2 norm of the difference of all tensors together, over that of `expected`. A missing tensor is zeros."""
    zero = torch.zeros(())
    gap = sum(
        (actual.get(key, zero).double() - expected.get(key, zero)).square().sum().item() for key in actual | expected
    )
    norm = sum(tensor.double().square().sum().item() for tensor in expected.values())
    return (gap / norm if norm else gap) ** 0.5


def forced(savings: Savings, samples: int, bytes_ratio: float, width_ratio: float) -> Savings:
    """The savings that were chosen for one run, made to do the same in a smaller one.

    Args:
        samples: In the smaller run's largest replica, which is still cut if the other's was.
        bytes_ratio: Its activations' size over the other's, so that as large a share is parked.
        width_ratio: Its bytes for each number over the other's, so that the same convolutions are redone.
    """
    if (schedule := savings.schedule) is None:
        return savings
    schedule = replace(
        schedule,
        chunk=schedule.chunk and min(schedule.chunk, max(1, samples // 2)),
        rule=replace(schedule.rule, flops=schedule.rule.flops / width_ratio),
        room=schedule.room and int(schedule.room * bytes_ratio),
    )
    return replace(savings, schedule=schedule)
