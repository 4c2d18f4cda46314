"""What a chunk does for BatchNorm by itself, in two sets of kernels that compute the same.

CUDA has a kernel for each part, made for SyncBatchNorm. The portable set builds them from the stock layer's, and
serves the CPU, and any card on which the first set fails its check. All but `x` and `dy` are [C], in at least float32.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from onecard.memory.work import CHANNELS_LAST, is_channels_last


def vector_for(x: Tensor) -> Tensor:
    return x.new_empty(x.shape[1], dtype=torch.promote_types(x.dtype, torch.float32))


def laid_out_as(x: Tensor, tensor: Tensor) -> Tensor:
    """The kernels are quick only on dense tensors, and some read `dy` and `x` by the layout of one of them."""
    return tensor.contiguous(memory_format=CHANNELS_LAST[x.ndim] if is_channels_last(x) else torch.contiguous_format)


def chunk_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance."""
    # Given float32 running statistics, which are thrown away, the CPU returns float32 for half-precision input.
    return torch.batch_norm_update_stats(x, vector_for(x).zero_(), vector_for(x).zero_(), 0.0)


def normalise(x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    gain = invstd if weight is None else invstd * weight
    return torch.native_batch_norm(x, gain, bias, mean, torch.ones_like(mean), False, 0.0, 0.0)[0]


def chunk_sums(dy: Tensor, x: Tensor, mean: Tensor, invstd: Tensor) -> tuple[Tensor, Tensor]:
    """The sums of dy and of dy * x_hat."""
    # They are the gradients of the bias and the weight, which do not depend on the weight's value.
    _, sum_dy_x_hat, sum_dy = torch.ops.aten.native_batch_norm_backward(
        dy, x, invstd, None, None, mean, invstd, True, 0.0, [False, True, True]
    )
    return sum_dy, sum_dy_x_hat


def input_gradient(
    dy: Tensor,
    x: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    offset: Tensor,
    slope: Tensor,
    one: Tensor,
) -> Tensor:
    """dx = weight * invstd * (dy - offset - x_hat * invstd * slope).

    `offset` and `slope` are all chunks' means of dy and dy * (x - mean). CUDA's kernel takes sums and their count,
    for which `one` stands.
    """
    gain = invstd if weight is None else invstd * weight
    rest = normalise(x, mean, invstd, -gain * invstd * slope, -gain * offset)
    return rest.addcmul_(dy, gain.view(-1, *[1] * (x.ndim - 2)))


def _for_cuda(x: Tensor, tensor: Tensor) -> Tensor:
    """Laid out as `x`, and with four axes at most, since not all of the kernels know a channels-last volume."""
    return laid_out_as(x, tensor).flatten(2, 3) if x.ndim == 5 else laid_out_as(x, tensor)


def _cuda_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    # The same kernel as batch_norm_stats, which would give 1 / sqrt(variance + eps) and so lose a small variance.
    return torch.batch_norm_update_stats(_for_cuda(x, x), None, None, 0.0)


def _cuda_normalise(x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    return torch.batch_norm_elemt(_for_cuda(x, x), weight, bias, mean, invstd, 0.0).view(x.shape)


def _cuda_sums(dy: Tensor, x: Tensor, mean: Tensor, invstd: Tensor) -> tuple[Tensor, Tensor]:
    # The weight only gives the results their dtype.
    found = torch.batch_norm_backward_reduce(_for_cuda(x, dy), _for_cuda(x, x), mean, invstd, invstd, True, True, True)
    return found[3], found[2]


def _cuda_input_gradient(dy: Tensor, x: Tensor, *vectors: Tensor) -> Tensor:
    return torch.batch_norm_backward_elemt(_for_cuda(x, dy), _for_cuda(x, x), *vectors).view(x.shape)


ON_CUDA: dict[Callable[..., object], Callable[..., object]] = {
    chunk_moments: _cuda_moments,
    normalise: _cuda_normalise,
    chunk_sums: _cuda_sums,
    input_gradient: _cuda_input_gradient,
}
