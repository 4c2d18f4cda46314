"""The shape and memory layout of a tensor, and of one chunk of it."""

import math
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
HALVES = (torch.float16, torch.bfloat16)
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # by a tensor's axes
is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]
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
        expected = 1
        for step, side in sorted(zip(self.stride, self.shape, strict=True)):
            if side > 1 and step != expected:
                return False
            expected *= side
        return self.offset == 0

    @cached_property
    def meta(self) -> Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device="meta")

    @property
    def key(self) -> tuple[Any, ...]:
        """All of it, in values that read the same in another process."""
        return self.shape, self.stride, self.offset, self.dtype, self.device

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=self.device)

    def with_dtype(self, dtype: torch.dtype) -> "TensorSpec":
        return spec(self.shape, self.stride, self.offset, dtype, self.device)

    def __repr__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


spec = lru_cache(2**17)(TensorSpec)


def spec_of(tensor: Tensor, offset: int = 0) -> TensorSpec:
    return spec(tensor.shape, tensor.stride(), offset, tensor.dtype, tensor.device)


def same_strides(shape: Sequence[int], first: Sequence[int], second: Sequence[int]) -> bool:
    return first == second or all(a == b or side == 1 for side, a, b in zip(shape, first, second, strict=True))


def restrided(tensor: Tensor, stride: Sequence[int]) -> Tensor:
    """Return the tensor with these strides. A kernel may choose others than were recorded, and then this copies."""
    if same_strides(tensor.shape, tensor.stride(), stride):
        return tensor
    return tensor.new_empty_strided(tensor.shape, stride).copy_(tensor)


def is_channels_last(tensor: Tensor) -> bool:
    return tensor.ndim in CHANNELS_LAST and tensor.is_contiguous(memory_format=CHANNELS_LAST[tensor.ndim])


def tensors_in(tree: Any) -> list[Tensor]:
    return [each for each in tree_leaves(tree) if isinstance(each, Tensor)]


class Cut(NamedTuple):
    """Where a tensor's samples are: `axis` is [any number, the samples, `inner`], flattened."""

    axis: int
    inner: int = 1

    def rows(self, whole: Tensor, samples: int, start: int, count: int) -> Tensor:
        """Return a view of some of the samples, in which the axis is unflattened into those three."""
        return whole.unflatten(self.axis, (-1, samples, self.inner)).narrow(self.axis + 1, start, count)

    def take(self, whole: Tensor, samples: int, start: int, count: int) -> Tensor:
        """Return some of the samples. It is a view unless the axis holds several runs of them."""
        if whole.shape[self.axis] == samples * self.inner:
            return whole.narrow(self.axis, start * self.inner, count * self.inner)
        return self.rows(whole, samples, start, count).flatten(self.axis, self.axis + 2)


@lru_cache(2**16)
def chunk_spec(whole: TensorSpec, cut: Cut, samples: int, count: int) -> TensorSpec:
    """Return the spec of `count` samples, in memory that is laid out as the whole's but has no room for the others."""
    block = whole.stride[cut.axis] * cut.inner * samples

    def closed_up(distance: int) -> int:
        return distance // block * (block // samples * count) + distance % block if block else distance

    shape = tuple(side // samples * count if axis == cut.axis else side for axis, side in enumerate(whole.shape))
    stride = tuple(map(closed_up, whole.stride))
    return spec(shape, stride, closed_up(whole.offset), whole.dtype, whole.device)


def cut_in_memory(view: TensorSpec, step: int, samples: int) -> Cut | None:
    """Find the axis of a view that runs over the samples, when those lie `step` elements apart in its memory.

    This one rule serves every view: no other axis, and not the offset, may lead from one sample into another.
    """
    block, found = step * samples, None
    reach = view.offset % block
    for axis, (side, stride) in enumerate(zip(view.shape, view.stride, strict=True)):
        if side == 1 or stride % block == 0:
            continue
        if found is None and step % stride == 0 and side * stride % block == 0:
            found = Cut(axis, step // stride)
            reach += step - stride
        else:
            reach += (side - 1) * stride
    return found if reach < step and view.numel else None
