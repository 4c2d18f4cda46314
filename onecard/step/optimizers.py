"""The optimisers' state: counting it, and moving it to the host while the forward and backward pass run."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from onecard._torch import OPTIMIZER_HOOK_STORES, FakeTensorMode
from onecard.device.budgets import pinned_if_possible
from onecard.planner.allocator import allocated
from onecard.planner.counter import Count, Counter


def state_tensors(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """Return an optimiser's state without the step counters, which stay where the optimiser put them."""
    return [
        each for state in optimizer.state.values() for each in state.values() if torch.is_tensor(each) and each.ndim
    ]


def move(tensors: Iterable[Tensor], device: torch.device) -> None:
    """Move tensors in place, so that all who hold one still do. Wait for the card before reading them on the host."""
    for tensor in tensors:
        is_leaving = device.type == "cpu" and tensor.is_cuda
        tensor.data = pinned_if_possible(tensor.data) if is_leaving else tensor.data.to(device, non_blocking=True)


def pack(tensors: Sequence[Tensor]) -> None:
    """Take tensors off the card and put them back, so that they lie side by side."""
    devices = [each.device for each in tensors]
    for tensor in tensors:
        tensor.data = tensor.data.cpu()
    for tensor, device in zip(tensors, devices, strict=True):
        tensor.data = tensor.data.to(device)


def pinned_bytes(sizes: Iterable[int]) -> int:
    """Return the pinned RAM for tensors of these sizes. PyTorch rounds each up to a power of two."""
    return sum(1 << (size - 1).bit_length() for size in sizes)


def count_optimizers(optimizers: Sequence[torch.optim.Optimizer], **settings: Any) -> tuple[list[int], Count]:
    """Step copies of the optimisers on fake tensors, with `settings` in place of those of their parameter groups.

    Returns:
        The bytes of each tensor of their state, and the count of a step with that state and the gradients.
    """
    with FakeTensorMode(allow_non_fake_inputs=True):
        twins = [_twin_of(optimizer, settings) for optimizer in optimizers]
        with Counter() as counter:
            for _ in range(2):  # the first step makes the state
                counter.restart()
                for twin in twins:
                    for parameter in (each for group in twin.param_groups for each in group["params"]):
                        parameter.grad = torch.empty_like(parameter) if parameter.requires_grad else None
                    twin.step()
                    twin.zero_grad()
    sizes = [allocated(each.nbytes) for twin in twins for each in state_tensors(twin)]
    return sizes, counter.count()


def _twin_of(optimizer: torch.optim.Optimizer, settings: dict[str, Any]) -> torch.optim.Optimizer:
    def fake(real: torch.Tensor) -> nn.Parameter:
        return nn.Parameter(torch.empty_strided(real.shape, real.stride(), dtype=real.dtype), real.requires_grad)

    groups = [group | settings | {"params": list(map(fake, group["params"]))} for group in optimizer.param_groups]
    twin = object.__new__(type(optimizer))
    twin.__setstate__(vars(optimizer) | {"state": defaultdict(dict), "param_groups": groups})
    vars(twin).pop("step", None)  # a scheduler's wrapper, which would step the original
    vars(twin).update({store: {} for store in OPTIMIZER_HOOK_STORES})
    return twin


def weight_bytes(model: nn.Module) -> int:
    """Return what the allocator gives a model's parameters and buffers."""
    return sum(allocated(tensor.nbytes) for tensor in [*model.parameters(), *model.buffers()])
