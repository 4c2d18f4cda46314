"""BatchNorm in three parts: what a chunk knows, a sync point of all chunks, and what each then finishes.

    forward    chunk_moments -> sync -> normalise
    backward   chunk_sums    -> sync -> input_gradient

The parts are operators, so that a trace shows each as one node whatever kernels will run it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from onecard.memory.scheduled import norm_kernels as kernels
from onecard.memory.scheduled.norm_kernels import laid_out_as, vector_for


def sync(first: Tensor, second: Tensor, count: int, eps: float | None, synced: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Stands in a trace for what all chunks' parts combine to, which only the runner can compute.

    Forward, a mean and a variance give the mean, 1 / sqrt(variance + eps) and the unbiased variance. Backward there is
    no `eps`, and two sums give their means. `count` is the chunk's values in a channel, and `synced` marks a
    SyncBatchNorm.
    """
    raise RuntimeError("A sync point can be traced but not called.")


# Operator -> its portable function. A running program calls that, or CUDA's, directly to spare the dispatch.
FUNCTIONS: dict[Any, Callable[..., Any]] = {}


def _operator(function: Callable[..., Any], shape_of_result: Callable[..., Any]) -> Any:
    torch.library.custom_op(f"onecard::{function.__name__}", function, mutates_args=()).register_fake(shape_of_result)
    operator = getattr(torch.ops.onecard, function.__name__).default
    FUNCTIONS[operator] = function
    return operator


CHUNK_MOMENTS = _operator(kernels.chunk_moments, lambda x: (vector_for(x), vector_for(x)))
NORMALISE = _operator(kernels.normalise, lambda x, *_: torch.empty_like(x))
CHUNK_SUMS = _operator(kernels.chunk_sums, lambda dy, *_: (vector_for(dy), vector_for(dy)))
INPUT_GRADIENT = _operator(kernels.input_gradient, lambda dy, x, *_: torch.empty_like(x))
SYNC = _operator(sync, lambda first, *_: tuple(torch.empty_like(first) for _ in range(3)))


class SplitBatchNorm(torch.autograd.Function):
    """What a training BatchNorm call is replaced by while a chunk is traced. `alone` says that there is no other.

    Beside its output it gives the mean, the unbiased variance and 1 / sqrt(variance + eps), for the running statistics.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, alone: bool, synced: bool
    ) -> tuple[Tensor, ...]:
        ctx.alone, ctx.synced, ctx.count = alone, synced, x.numel() // x.shape[1]
        mean, invstd, variance = SYNC(*CHUNK_MOMENTS(x), ctx.count, eps, synced)
        ctx.save_for_backward(x, mean, invstd, weight)
        ctx.mark_non_differentiable(mean, variance, invstd)
        ctx.set_materialize_grads(False)
        return NORMALISE(x, mean, invstd, weight, bias), mean, variance, invstd

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, *moments: None) -> tuple[Tensor | None, ...]:
        if dy is None:
            return (None,) * 6
        x, mean, invstd, weight = ctx.saved_tensors
        wanted, dy = ctx.needs_input_grad[:3], laid_out_as(x, dy)
        if ctx.alone:  # the stock kernel needs no sync point
            found = torch.ops.aten.native_batch_norm_backward(
                dy, x, weight, None, None, mean, invstd, True, 0.0, wanted
            )
        else:
            # The parameters take each chunk's own sums, as their gradients are added up over chunks anyway.
            sum_dy, sum_dy_x_hat = CHUNK_SUMS(dy, x, mean, invstd)
            found = [None, sum_dy_x_hat, sum_dy]
            if wanted[0]:
                offset, slope, _ = SYNC(sum_dy, sum_dy_x_hat, ctx.count, None, ctx.synced)
                one = torch.ones(1, dtype=torch.int32, device=x.device)
                found[0] = INPUT_GRADIENT(dy, x, mean, invstd, weight, offset, slope / invstd, one)
        return *(each if want else None for each, want in zip(found, wanted, strict=True)), None, None, None


class FrozenBatchNorm(torch.autograd.Function):
    """Likewise for a layer in eval mode: one kernel each way, and `x` is kept only for weights that learn."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor
    ) -> Tensor:
        ctx.save_for_backward(x, mean, invstd, weight)
        return NORMALISE(x, mean, invstd, weight, bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, mean, invstd, weight = ctx.saved_tensors
        dy = laid_out_as(x, dy)
        sum_dy, sum_dy_x_hat = CHUNK_SUMS(dy, x, mean, invstd)  # what is not wanted drops out of the trace
        found = NORMALISE(dy, torch.zeros_like(mean), invstd, weight, None), sum_dy_x_hat, sum_dy
        return *(each if want else None for each, want in zip(found, ctx.needs_input_grad, strict=False)), None, None
