"""The shape and memory layout of a tensor."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor

from onecard._torch import tree_leaves, tree_map_only

CPU = torch.device("cpu")
HALVES = (torch.float16, torch.bfloat16)
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # by a tensor's axes
SMALL = 2**16  # bytes. Deferring or moving a tensor of this size saves nothing.


class TensorSpec:
    """All of a tensor but its data. Make one with `spec`, so that equal ones are one object and compare quickly."""

    def __init__(
        self, shape: Sequence[int], stride: Sequence[int], offset: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.shape, self.stride = tuple(shape), tuple(stride)
        self.offset, self.dtype, self.device = offset, dtype, device
        self.ndim, self.numel = len(shape), math.prod(shape)
        self.span = self.numel and 1 + sum((side - 1) * step for side, step in zip(shape, stride, strict=True))
        self.nbytes = self.span * dtype.itemsize

    @cached_property
    def is_dense(self) -> bool:
        """Whether it covers its memory from the start, with no gap and no overlap."""
        return self.span == self.numel and not (self.offset or self.may_overlap)

    @property
    def may_overlap(self) -> bool:
        """Whether two of its elements might have one address, as after `expand` or `unfold`."""
        reach = 0
        for step, side in sorted(zip(self.stride, self.shape, strict=True)):
            if side > 1 and step <= reach:
                return True
            reach += step * (side - 1)
        return False

    @cached_property
    def meta(self) -> Tensor:
        """A tensor of this layout on the meta device."""
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device="meta")

    @property
    def key(self) -> tuple[Any, ...]:
        """All of it, in values that read the same in another process."""
        return self.shape, self.stride, self.offset, self.dtype, self.device

    def empty(self, device: torch.device | None = None) -> Tensor:
        """Return new memory in this layout."""
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=device or self.device)

    def with_dtype(self, dtype: torch.dtype) -> "TensorSpec":
        """Return the same layout for another dtype."""
        return spec(self.shape, self.stride, self.offset, dtype, self.device)

    def __repr__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


spec = lru_cache(2**17)(TensorSpec)


def spec_of(tensor: Tensor, offset: int = 0) -> TensorSpec:
    """Return a tensor's spec. Its own offset is left out, unless that is given."""
    return spec(tensor.shape, tensor.stride(), offset, tensor.dtype, tensor.device)


def same_strides(shape: Sequence[int], first: Sequence[int], second: Sequence[int]) -> bool:
    """Return whether two layouts of a shape are the same. The strides of axes of length 1 do not matter."""
    return first == second or all(a == b or side == 1 for side, a, b in zip(shape, first, second, strict=True))


def restrided(tensor: Tensor, stride: Sequence[int]) -> Tensor:
    """Return the tensor with these strides. A kernel may choose others than were recorded, and then this copies."""
    if same_strides(tensor.shape, tensor.stride(), stride):
        return tensor
    return tensor.new_empty_strided(tensor.shape, stride).copy_(tensor)


def is_channels_last(tensor: Tensor) -> bool:
    """Return whether a map of four or five axes has its channels innermost."""
    return tensor.ndim in CHANNELS_LAST and tensor.is_contiguous(memory_format=CHANNELS_LAST[tensor.ndim])


def tensors_in(tree: Any) -> list[Tensor]:
    """Return the tensors in nested lists, tuples and dicts."""
    return [each for each in tree_leaves(tree) if isinstance(each, Tensor)]


@lru_cache(2**16)
def dense(like: TensorSpec) -> TensorSpec:
    """Return the spec that a copy of a tensor would have."""
    return like if like.is_dense else spec(like.shape, torch.empty_like(like.meta).stride(), 0, like.dtype, like.device)


@lru_cache(2**16)
def resized(like: TensorSpec, shape: tuple[int, ...]) -> TensorSpec:
    """Return a dense spec of another shape, with its axes in the same order in memory."""
    stride, step = [0] * like.ndim, 1
    for axis in sorted(range(like.ndim), key=lambda axis: (like.stride[axis], shape[axis] > 1, -axis)):
        stride[axis], step = step, step * max(1, shape[axis])
    return spec(shape, tuple(stride), 0, like.dtype, like.device)


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """Apply a function to every tensor in nested lists, tuples and dicts."""
    return tree_map_only(Tensor, function, tree)
