"""Explicit dtypes where half precision is too coarse, or where CPU and CUDA autocast would disagree."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F


def at_least_fp32(x: Tensor) -> Tensor:
    """Half precision becomes float32; float64 stays float64."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def bilinear(x: Tensor, size: Sequence[int], align_corners: bool) -> Tensor:
    """Resize the last two axes in at least float32, and return the dtype of `x`.

    The backward pass of an enlargement sums many terms, which half precision would lose.
    """
    return F.interpolate(at_least_fp32(x), tuple(size), mode="bilinear", align_corners=align_corners).to(x.dtype)
