"""BatchNorm in three parts: what a chunk knows, a meeting of all chunks, and what each then finishes.

    forward    chunk_moments -> meet -> normalise
    backward   chunk_sums    -> meet -> input_gradient

`moments` is [3, C]: the count, mean and biased variance. `sums` is [2, C]: the sums of dy and of dy * x_hat.
Both are at least float32. The parts are operators so that a trace shows each as one node, and they use only
kernels that the CPU and CUDA both have.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from onecard.models.norm import BiasedBatchNorm2d


def _table(x: Tensor, rows: int) -> Tensor:
    return x.new_empty(rows, x.shape[1], dtype=torch.promote_types(x.dtype, torch.float32))


def chunk_moments(x: Tensor) -> Tensor:
    # Given float32 running statistics, which are thrown away, this returns float32 for half-precision input.
    running = _table(x, 2).zero_()
    mean, variance = torch.batch_norm_update_stats(x, running[0], running[1], 0.0)
    return torch.stack([torch.full_like(mean, x.numel() // x.shape[1]), mean, variance])


def normalise(x: Tensor, moments: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return torch.native_batch_norm(x, weight, bias, moments[1], moments[2], False, 0.0, eps)[0]


def chunk_sums(dy: Tensor, x: Tensor, moments: Tensor, eps: float) -> Tensor:
    mean, invstd = moments[1], (moments[2] + eps).rsqrt()
    # The two sums are the gradients of the weight and the bias, which do not depend on the weight's value.
    _, sum_dy_x_hat, sum_dy = torch.ops.aten.native_batch_norm_backward(
        dy, x, invstd, None, None, mean, invstd, True, eps, [False, True, True]
    )
    return torch.stack([sum_dy, sum_dy_x_hat])


def input_gradient(dy: Tensor, x: Tensor, moments: Tensor, sums: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """dx = gain * (dy - mean(dy) - x_hat * mean(dy * x_hat)), with the means over all chunks."""
    gain = (moments[2] + eps).rsqrt() * (1 if weight is None else weight)
    offset, slope = sums * (-gain / moments[0])
    return normalise(x, moments, slope, offset, eps).addcmul_(dy, gain.view(-1, *[1] * (x.ndim - 2)))


def meet(part: Tensor, layer: str, forward: bool, passes: int) -> Tensor:
    """Stands in a trace for the value that all chunks' parts combine to. Only the runner can compute it."""
    raise RuntimeError("A meeting point can be traced but not called.")


def pooled_moments(parts: Tensor) -> Tensor:
    """[chunks, 3, C] -> [3, C].

    Spreads are taken about the common mean (Chan, Golub and LeVeque), since E[x^2] - E[x]^2 cancels badly.
    """
    count, mean, variance = parts.double().unbind(1)
    share = count / count.sum(0)
    common = (share * mean).sum(0)
    return torch.stack([count.sum(0), common, (share * (variance + (mean - common).square())).sum(0)]).to(parts.dtype)


def move_running_statistics(layer: _BatchNorm, moments: Tensor) -> None:
    """As the layer itself would have, had it seen all chunks at once."""
    if layer.running_mean is None or layer.running_var is None or layer.num_batches_tracked is None:
        return
    count, mean, variance = moments.to(layer.running_mean.dtype)
    if not isinstance(layer, BiasedBatchNorm2d):
        variance = variance * (count / (count - 1))
        layer.num_batches_tracked += 1
    rate: Any = layer.num_batches_tracked.to(mean.dtype).reciprocal() if layer.momentum is None else layer.momentum
    layer.running_mean.lerp_(mean, rate)
    layer.running_var.lerp_(variance, rate)


# Operator -> its Python function, which a running program calls directly to spare the dispatch.
FUNCTIONS: dict[Any, Callable[..., Tensor]] = {}


def _operator(function: Callable[..., Tensor], shape_of_result: Callable[..., Tensor]) -> Any:
    torch.library.custom_op(f"onecard::{function.__name__}", function, mutates_args=()).register_fake(shape_of_result)
    operator = getattr(torch.ops.onecard, function.__name__).default
    FUNCTIONS[operator] = function
    return operator


CHUNK_MOMENTS = _operator(chunk_moments, lambda x: _table(x, 3))
NORMALISE = _operator(normalise, lambda x, *_: torch.empty_like(x))
CHUNK_SUMS = _operator(chunk_sums, lambda dy, *_: _table(dy, 2))
INPUT_GRADIENT = _operator(input_gradient, lambda dy, x, *_: torch.empty_like(x))
MEET = _operator(meet, lambda part, *_: torch.empty_like(part))


class SplitBatchNorm(torch.autograd.Function):
    """What a training BatchNorm layer is replaced by while a chunk is traced. `alone` says that there is no other."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        layer: str,
        alone: bool,
        passes: int,
    ) -> Tensor:
        moments = MEET(CHUNK_MOMENTS(x), layer, True, passes)
        ctx.save_for_backward(x, moments, weight)
        ctx.eps, ctx.layer, ctx.alone = eps, layer, alone
        return NORMALISE(x, moments, weight, bias, eps)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, moments, weight = ctx.saved_tensors
        for_x, for_weight, for_bias = wanted = ctx.needs_input_grad[:3]
        if ctx.alone:
            # The stock kernel is quicker. This meeting changes nothing, but ends a segment, so that values can go.
            _, mean, variance = MEET(moments, ctx.layer, False, 0)
            stock = torch.ops.aten.native_batch_norm_backward
            found = stock(dy, x, weight, None, None, mean, (variance + ctx.eps).rsqrt(), True, ctx.eps, wanted)
            return *(each if want else None for each, want in zip(found, wanted, strict=True)), None, None, None, None
        sums = CHUNK_SUMS(dy, x, moments, ctx.eps)
        dx = INPUT_GRADIENT(dy, x, moments, MEET(sums, ctx.layer, False, 0), weight, ctx.eps) if for_x else None
        # The parameters take each chunk's own sums, as their gradients are added up over chunks anyway.
        return dx, sums[1] if for_weight else None, sums[0] if for_bias else None, None, None, None, None
