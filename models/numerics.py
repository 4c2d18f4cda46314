"""Explicit dtypes where half precision is too coarse, or where autocast would widen a large map for nothing."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def at_least_fp32(x: Tensor) -> Tensor:
    """Cast half precision to float32, and leave float64 as it is."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def bilinear(x: Tensor, size: Sequence[int], align_corners: bool) -> Tensor:
    """Resize the last two axes, in the dtype of `x`."""
    with torch.autocast(x.device.type, enabled=False):
        if x.itemsize == 2 and x.requires_grad:
            return _HalfBilinear.apply(x, tuple(size), align_corners)
        return F.interpolate(x, tuple(size), mode="bilinear", align_corners=align_corners)


class _HalfBilinear(torch.autograd.Function):
    """Only its backward pass needs float32: CUDA sums that by atomic adds, which in half precision lose small terms."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, size: tuple[int, int], align_corners: bool) -> Tensor:
        ctx.arguments = size, x.shape, align_corners
        return F.interpolate(x, size, mode="bilinear", align_corners=align_corners)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return (
            torch.ops.aten.upsample_bilinear2d_backward(gradient.float(), *ctx.arguments).to(gradient.dtype),
            None,
            None,
        )
