"""What a task, the engine and the memory savings hand to one another in a step."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

# Collated samples: tensors whose first axis is the sample, or lists with an entry for each sample.
Inputs = dict[str, Any]
# A checkpoint, or a part of one: tensors and plain values.
State = dict[str, Any]
# Scalars that hold for the whole batch: `samples`, `replicas`, `epoch` (from 0), and whatever the task counts or draws.
Totals = Mapping[str, Tensor]
# One replica's share of each term, so that the shares add up to the step's. The term `loss` is minimised.
Loss = Callable[[nn.Module, Inputs, Totals], dict[str, Tensor]]
# A replica's loss -> the summed shares of consecutive replicas of these sizes, from one pass on them all.
Joined = Callable[[Loss, tuple[int, ...]], Loss]


@dataclass(frozen=True, eq=False)
class Forward:
    """Takes the place of a `Loss` when that is not ours to see. It returns outputs, whose gradients come later."""

    function: Loss  # which is given `shared` as its totals
    shared: Mapping[str, Tensor]  # examples of the arguments that are the same for every sample
    input_gradients: Sequence[str]  # the inputs that need one
    backward: bool
    passes: int = 1  # how many wait for their backward at once
    calls_the_module: bool = False  # and so its own hooks, rather than its `forward`

    def __call__(self, model: nn.Module, inputs: Inputs, shared: Totals) -> dict[str, Tensor]:
        return self.function(model, inputs, shared)


def stand_in_loss(outputs: Iterable[Tensor]) -> Tensor:
    """For counting and checking a `Forward`: every output counts, and each entry differently."""
    floats = [each.to(torch.promote_types(each.dtype, torch.float32)) for each in outputs if each.is_floating_point()]
    return sum(((each + 1).sin().mean() for each in floats), torch.zeros(()))


@dataclass(frozen=True)
class Update:
    """One optimiser step on the whole batch. Most systems have one; a GAN has several, in order."""

    optimizer: torch.optim.Optimizer
    loss: Loss
    name: str = ""

    @property
    def parameters(self) -> list[nn.Parameter]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]


@contextmanager
def learning_only(model: nn.Module, update: Update) -> Iterator[None]:
    """Spare the gradients of the parameters that `update` does not move."""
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
    """Consecutive replicas as one."""
    if len(replicas) == 1:
        return replicas[0]
    columns = {key: [each.inputs[key] for each in replicas] for key in replicas[0].inputs}
    inputs = {
        key: torch.cat(parts) if isinstance(parts[0], Tensor) else [entry for part in parts for entry in part]
        for key, parts in columns.items()
    }
    return Replica(replicas[0].index, inputs, [seed for each in replicas for seed in each.seeds])


# Adds the gradient of (a scale times the replicas' loss) to `.grad`, and returns their summed terms.
Runner = Callable[[Loss, Sequence[Replica], Totals, Tensor], dict[str, Tensor]]


@dataclass(frozen=True)
class Batch:
    """This process's replicas, in host memory, and the totals of the whole batch."""

    replicas: list[Replica]
    totals: dict[str, float]


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    return tree_map_only(Tensor, function, tree)


def tensors_in(tree: Any) -> list[Tensor]:
    return [each for each in tree_leaves(tree) if isinstance(each, Tensor)]
