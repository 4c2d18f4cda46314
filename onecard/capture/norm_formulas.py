"""BatchNorm's parts as plain arithmetic, which Inductor can fuse with the operations around them.

Sums are taken in at least float32, and the mean is subtracted before anything is squared or scaled, so that nothing
cancels. `norm_kernels.py` has the same parts as PyTorch's own kernels, and describes their arguments.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from onecard.capture import norm


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _along_channels(vector: Tensor, x: Tensor) -> Tensor:
    return vector.to(torch.promote_types(x.dtype, torch.float32)).view(-1, *[1] * (x.ndim - 2))


def _centred(x: Tensor, mean: Tensor) -> Tensor:
    return _wide(x) - _along_channels(mean, x)


def _other_axes(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


def chunk_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and the biased variance."""
    variance, mean = torch.var_mean(_wide(x), _other_axes(x), correction=0)  # by Welford's method
    return mean, variance


def normalise(x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """Return (x - mean) * invstd * weight + bias."""
    y = _centred(x, mean) * _along_channels(invstd if weight is None else invstd * weight, x)
    return (y if bias is None else y + _along_channels(bias, x)).to(x.dtype)


def frozen_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, eps: float
) -> Tensor:
    """Normalise with the running statistics."""
    return normalise(x, mean, (_wide(variance) + eps).rsqrt(), weight, bias)


def gradient_sums(dy: Tensor, x: Tensor, mean: Tensor, invstd: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the sums of dy, of dy * (x - mean), and of dy * x_hat."""
    sum_dy_xmu = (_wide(dy) * _centred(x, mean)).sum(_other_axes(x))
    return _wide(dy).sum(_other_axes(x)), sum_dy_xmu, sum_dy_xmu * invstd


def input_gradient(
    dy: Tensor,
    x: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    count: int,
) -> Tensor:
    """Return the gradient of x, given those sums over all chunks."""
    offset, slope = sum_dy * (1 / count), invstd * invstd * sum_dy_xmu * (1 / count)
    inner = _wide(dy) - _along_channels(offset, x) - _centred(x, mean) * _along_channels(slope, x)
    return (inner * _along_channels(invstd if weight is None else invstd * weight, x)).to(x.dtype)


FORMULAS: dict[Any, Callable[..., Any]] = {
    norm.CHUNK_MOMENTS: chunk_moments,
    norm.STATISTICS: norm.PORTABLE[norm.STATISTICS],
    norm.NORMALISE: normalise,
    norm.FROZEN_NORM: frozen_norm,
    norm.GRADIENT_SUMS: gradient_sums,
    norm.INPUT_GRADIENT: input_gradient,
}
