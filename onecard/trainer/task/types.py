"""What a task, the engine and the memory savings hand to one another in a step."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from onecard.capture.specs import map_tensors as map_tensors
from onecard.capture.specs import tensors_in as tensors_in
from onecard.data.images import Array

# Collated samples: tensors whose first axis is the sample, or lists with an entry for each sample.
Inputs = dict[str, Any]
# A checkpoint, or a part of one: tensors and plain values.
State = dict[str, Any]
# Scalars that hold for the whole batch: `samples`, `replicas`, `epoch` (from 0), and whatever the task counts or draws.
Totals = Mapping[str, Tensor]
Terms = dict[str, Tensor]  # a loss, under the key `loss`, and any other scalars to log
# One replica's share of each term, so that the shares add up to the step's. The term `loss` is minimised.
Loss = Callable[[nn.Module, Inputs, Totals], Terms]
# A replica's loss -> the summed shares of consecutive replicas of these sizes, from one pass on them all.
Joined = Callable[[Loss, tuple[int, ...]], Loss]
# Runs `Task.infer` on the device, without autograd, and returns its result on the host in at least float32.
Infer = Callable[[Inputs], Any]
Direction = Literal["min", "max"]  # in which a metric is better
Best = tuple[str, Direction]
Pictures = dict[str, Array]  # 8-bit RGB, by name or caption


@dataclass(frozen=True)
class Update:
    """One optimiser step on the whole batch. Most systems have one; a GAN has several, in order."""

    optimizer: torch.optim.Optimizer
    loss: Loss
    name: str = ""

    @property
    def parameters(self) -> list[nn.Parameter]:
        """Return the parameters of all the optimiser's groups."""
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]


@contextmanager
def freeze_other_params(model: nn.Module, update: Update) -> Iterator[None]:
    """Turn gradients off, for the duration, for the parameters that `update` does not move."""
    own = set(update.parameters)
    others = [parameter for parameter in model.parameters() if parameter.requires_grad and parameter not in own]
    for parameter in others:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in others:
            parameter.requires_grad_(True)


@dataclass(frozen=True)
class Replica:
    """What one GPU of the published run was given."""

    index: int
    inputs: Inputs
    seeds: list[int]  # one for each sample, from which its dropout masks follow


def merged(replicas: Sequence[Replica]) -> Replica:
    """Join consecutive replicas into one."""
    if len(replicas) == 1:
        return replicas[0]
    columns = {key: [each.inputs[key] for each in replicas] for key in replicas[0].inputs}
    inputs = {
        key: torch.cat(parts) if isinstance(parts[0], Tensor) else [entry for part in parts for entry in part]
        for key, parts in columns.items()
    }
    return Replica(replicas[0].index, inputs, [seed for each in replicas for seed in each.seeds])


@dataclass(frozen=True)
class Batch:
    """This process's replicas, in host memory, and the totals of the whole batch."""

    replicas: list[Replica]
    totals: dict[str, float]

    def totals_on(self, device: torch.device, dtype: torch.dtype) -> Totals:
        """Return the totals as tensors, as a loss is given them."""
        return {name: torch.full((), value, dtype=dtype, device=device) for name, value in self.totals.items()}
