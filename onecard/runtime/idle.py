"""Offloading what an update's passes do not touch: the optimisers' state."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from onecard.planner.budgets import pinned_if_possible


def state_tensors(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """Without the step counters, which stay where the optimiser put them."""
    return [
        each for state in optimizer.state.values() for each in state.values() if torch.is_tensor(each) and each.ndim
    ]


def move(tensors: Iterable[Tensor], device: torch.device) -> None:
    """In place, so that all who hold a tensor still do. Wait for the card before reading them on the host."""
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
    """PyTorch rounds each pinned tensor up to a power of two."""
    return sum(1 << (size - 1).bit_length() for size in sizes)
