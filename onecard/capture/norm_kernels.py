"""The parts of BatchNorm that a chunk computes by itself, in two sets of kernels that give the same results.

CUDA has a kernel for each part, made for SyncBatchNorm. The portable set builds them from the stock layer's, and
serves the CPU, and any card on which the first set fails its check. All but `x` and `dy` are [C], in at least float32.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from onecard._torch import suggest_memory_format


def vector_for(x: Tensor) -> Tensor:
    """Return an empty [C] tensor in at least float32."""
    return x.new_empty(x.shape[1], dtype=torch.promote_types(x.dtype, torch.float32))


def map_for(x: Tensor) -> Tensor:
    """Return an empty tensor in the layout that the stock layer gives its output."""
    return torch.empty_like(x, memory_format=suggest_memory_format(x))


def _laid_out_as(x: Tensor, tensor: Tensor) -> Tensor:
    """Return `tensor` in the dense layout of `x`.

    The kernels are quick only on dense tensors, and some read `dy` and `x` by the layout of one of them.
    """
    return tensor.contiguous(memory_format=torch.contiguous_format if x.is_contiguous() else suggest_memory_format(x))


def chunk_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and the biased variance."""
    # Given float32 running statistics, which are thrown away, the CPU returns float32 for half-precision input.
    return torch.batch_norm_update_stats(x, vector_for(x).zero_(), vector_for(x).zero_(), 0.0)


def pooled_moments(shares: Tensor | None, means: Tensor, variances: Tensor) -> tuple[Tensor, Tensor]:
    """Combine the moments of K parts, [K, C], given each part's share of the values, [K, 1], unless those are equal.

    Spreads are taken about the common mean (Chan, Golub and LeVeque), since E[x^2] - E[x]^2 cancels badly.
    """
    if shares is None:
        spread, common = torch.var_mean(means, 0, correction=0)
        return common, spread.add_(variances.mean(0))
    common = (shares * means).sum(0)
    gap = means - common
    return common.to(means.dtype), (shares * gap.square_().add_(variances)).sum(0).to(means.dtype)


def statistics(
    mean: Tensor, variance: Tensor, running: Sequence[Tensor], count: int, momentum: float, eps: float
) -> list[Tensor]:
    """Return 1 / sqrt(variance + eps), and the new running mean and variance if the old ones are given."""
    invstd = (variance.to(torch.promote_types(variance.dtype, torch.float32)) + eps).rsqrt_()
    moments = (mean, variance * (count / (count - 1) if count > 1 else torch.nan)) if running else ()
    return [invstd, *(old.lerp(new.to(old.dtype), momentum) for old, new in zip(running, moments, strict=True))]


def normalise(x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """Return (x - mean) * invstd * weight + bias."""
    gain = invstd if weight is None else invstd * weight
    shift = _like(invstd, bias)
    return torch.native_batch_norm(x, gain, shift, mean.to(invstd.dtype), torch.ones_like(invstd), False, 0.0, 0.0)[0]


def frozen_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, eps: float
) -> Tensor:
    """Run the stock layer in eval mode, so that recorded inference rounds as plain inference does."""
    return torch.batch_norm(x, weight, bias, mean, variance, False, 0.0, eps, torch.backends.cudnn.enabled)


def gradient_sums(dy: Tensor, x: Tensor, mean: Tensor, invstd: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the sums of dy, of dy * (x - mean), and of dy * x_hat, which is the weight's gradient."""
    _, sum_dy_x_hat, sum_dy = torch.ops.aten.native_batch_norm_backward(
        _laid_out_as(x, dy),
        _laid_out_as(x, x),
        invstd,
        None,
        None,
        mean.to(invstd.dtype),
        invstd,
        True,
        0.0,
        [False, True, True],
    )
    return sum_dy, sum_dy_x_hat / invstd, sum_dy_x_hat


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
    """Return weight * invstd * (dy - sum_dy / count - x_hat * invstd * sum_dy_xmu / count), for sums of all chunks."""
    gain = invstd if weight is None else invstd * weight
    factor = gain / -count
    rest = normalise(x, mean, invstd, factor * invstd * sum_dy_xmu, factor * sum_dy)
    return rest.addcmul_(dy, gain.view(-1, *[1] * (x.ndim - 2)))


def _like(vector: Tensor, other: Tensor | None) -> Tensor | None:
    return None if other is None else other.to(vector.dtype)


def _for_cuda(x: Tensor, tensor: Tensor) -> Tensor:
    """Lay `tensor` out as `x`, with four axes at most: not all of CUDA's kernels know a channels-last volume."""
    return _laid_out_as(x, tensor).flatten(2, 3) if x.ndim == 5 else _laid_out_as(x, tensor)


def _cuda_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    # The same kernel as batch_norm_stats, which would give 1 / sqrt(variance + eps) and so lose a small variance.
    return torch.batch_norm_update_stats(_for_cuda(x, x), None, None, 0.0)


def _cuda_normalise(x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    affine = _like(invstd, weight), _like(invstd, bias)
    return torch.batch_norm_elemt(_for_cuda(x, x), *affine, mean.to(invstd.dtype), invstd, 0.0).view(x.shape)


def _cuda_sums(dy: Tensor, x: Tensor, mean: Tensor, invstd: Tensor) -> tuple[Tensor, ...]:
    # The weight only gives the results their dtype.
    maps = _for_cuda(x, dy), _for_cuda(x, x)
    return torch.batch_norm_backward_reduce(*maps, mean.to(invstd.dtype), invstd, invstd, True, True, False)[:3]


def _cuda_input_gradient(
    dy: Tensor,
    x: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    count: int,
) -> Tensor:
    vectors = mean, invstd, _like(invstd, weight), sum_dy, sum_dy_xmu, _count_on(x.device, count)
    return torch.batch_norm_backward_elemt(_for_cuda(x, dy), _for_cuda(x, x), *vectors).view(x.shape)


@lru_cache(256)
def _count_on(device: torch.device, count: int) -> Tensor:
    return torch.full((1,), count, dtype=torch.int32, device=device)


ON_CUDA: dict[Callable[..., object], Callable[..., object]] = {
    chunk_moments: _cuda_moments,
    normalise: _cuda_normalise,
    gradient_sums: _cuda_sums,
    input_gradient: _cuda_input_gradient,
}
