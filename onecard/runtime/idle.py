"""Offloading what an update's passes do not touch: the optimisers' state."""

from collections.abc import Iterable

import torch
from torch import Tensor

from onecard.planner.budgets import pinned_if_possible
from onecard.planner.rates import wait_for


def state_tensors(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """Without the step counters, which stay where the optimiser put them."""
    return [
        each for state in optimizer.state.values() for each in state.values() if torch.is_tensor(each) and each.ndim
    ]


def move(tensors: Iterable[Tensor], device: torch.device) -> None:
    """In place, so that all who hold a tensor still do. What goes to the host lands in pinned memory."""
    sources = set()
    for tensor in tensors:
        sources.add(tensor.device)
        if device.type == "cpu" and tensor.is_cuda:
            tensor.data = pinned_if_possible(torch.empty_like(tensor, device=device)).copy_(tensor.data, True)
        else:
            tensor.data = tensor.data.to(device, non_blocking=True)
    for source in sources - {device}:
        wait_for(source)  # before the host may read them


def pinned_bytes(sizes: Iterable[int]) -> int:
    """PyTorch rounds each pinned tensor up to a power of two."""
    return sum(1 << (size - 1).bit_length() for size in sizes)
