"""Ops that are recorded as several others, which can be cut along the batch.

Each takes the session and the op's arguments. It returns the op's results, as values or real tensors, or None if the
op is to be recorded as it is.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from onecard._torch import suggest_memory_format
from onecard.capture.norm import CHUNK_MOMENTS, FROZEN_NORM, GRADIENT_SUMS, INPUT_GRADIENT, NORMALISE, STATISTICS
from onecard.capture.specs import same_strides
from onecard.capture.values import Value

aten = torch.ops.aten
Decomposed = Sequence[Value | Tensor | None] | None
_MEAN, _SUM = 1, 2  # in the `reduction` argument of ATen's losses


def _batch_norm(
    session: Any,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Decomposed:
    running = [each for each in (running_mean, running_var) if each is not None]
    source = session.value_of(x)
    if not (like := source.spec).numel:
        return None
    for vector in (weight, bias, *running):
        if vector is not None and vector.numel() != like.shape[1]:
            return None
    count = like.numel // like.shape[1]
    if not training:
        nothing = torch.empty(0, dtype=x.dtype, device=x.device)
        return *session.apply(FROZEN_NORM, source, weight, bias, *running, eps), nothing, nothing.clone()
    mean, variance = session.apply(CHUNK_MOMENTS, source)
    invstd, *moved = session.apply(STATISTICS, mean, variance, running, count, momentum, eps)
    for buffer, value in zip(running, moved, strict=True):  # the op's schema does not say that it writes these
        session.assign(buffer, value)
    return *session.apply(NORMALISE, source, mean, invstd, weight, bias), mean, invstd


def _batch_norm_backward(
    session: Any,
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    mean: Any,
    invstd: Any,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> Decomposed:
    source, gradient = session.value_of(x), session.value_of(dy)
    if not (like := source.spec).numel:
        return None
    count = like.numel // like.shape[1]
    if not same_strides(like.shape, gradient.spec.stride, like.stride):  # once, where both kernels would do it
        (gradient,) = session.apply(aten.clone.default, gradient, memory_format=suggest_memory_format(x))
    if training:
        mean, invstd = session.value_of(mean), session.value_of(invstd)
    else:
        mean, (invstd,) = running_mean, session.apply(STATISTICS, running_mean, running_var, [], count, 0.0, eps)
    sum_dy, sum_dy_xmu, sum_dy_x_hat = session.apply(GRADIENT_SUMS, gradient, source, mean, invstd)
    if training:
        (dx,) = session.apply(INPUT_GRADIENT, gradient, source, mean, invstd, weight, sum_dy, sum_dy_xmu, count)
    else:
        (dx,) = session.apply(
            NORMALISE, gradient, *session.apply(aten.zeros_like.default, invstd), invstd, weight, None
        )
    return [each if want else None for each, want in zip((dx, sum_dy_x_hat, sum_dy), wanted, strict=True)]


def _cudnn_batch_norm(session: Any, x: Tensor, *others: Any) -> Decomposed:
    results = _batch_norm(session, x, *others)
    return results and (*results, torch.empty(0, dtype=torch.uint8, device=x.device))


def _cudnn_batch_norm_backward(session: Any, x: Tensor, dy: Tensor, *others: Any) -> Decomposed:
    arguments: Any = *others[:5], True, others[5], (True, True, True)
    return _batch_norm_backward(session, dy, x, *arguments)


def _sync_statistics(session: Any, x: Tensor, eps: float) -> Decomposed:
    """Record SyncBatchNorm's first kernel. The next three are its others. Its Python talks to the processes."""
    mean, variance = session.apply(CHUNK_MOMENTS, x)
    return mean, *session.apply(STATISTICS, mean, variance, [], 0, 0.0, eps)


def _sync_normalise(
    session: Any, x: Tensor, weight: Any, bias: Any, mean: Tensor, invstd: Tensor, eps: float
) -> Decomposed:
    return session.apply(NORMALISE, x, mean, invstd, weight, bias)


def _sync_sums(session: Any, dy: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, *_: Any) -> Decomposed:
    sums = session.apply(GRADIENT_SUMS, dy, x, mean, invstd)
    return *sums, *session.apply(aten.clone.default, sums[0])


def _sync_input_gradient(session: Any, *arguments: Any) -> Decomposed:
    *others, sum_dy, sum_dy_xmu, counts = arguments
    (count,) = session.apply(aten.sum.default, counts)
    means = [session.apply(aten.div.Tensor, each, count)[0] for each in (sum_dy, sum_dy_xmu)]
    return session.apply(INPUT_GRADIENT, *others, *means, 1)


def _fused_dropout(session: Any, x: Tensor, rate: float, training: bool | None) -> Decomposed:
    """Record CUDA's dropout. Its mask is drawn now, by the same kernel, and applied when the input is there."""
    if training is False or not 0 < rate < 1:
        return None
    mask = session.draw(x, lambda like: torch.native_dropout(like, rate, True)[1])
    return *session.apply(aten.native_dropout_backward.default, x, mask, 1 / (1 - rate)), mask


def _nll_loss(op: Any) -> Callable[..., Decomposed]:
    def as_a_sum(session: Any, x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int) -> Decomposed:
        if reduction != _MEAN:
            return None
        total, total_weight = session.apply(op, x, target, weight, _SUM, ignored)
        return *session.apply(aten.div.Tensor, total, total_weight), total_weight

    return as_a_sum


_BY_OP: dict[Any, Callable[..., Decomposed]] = {
    aten.native_batch_norm.default: _batch_norm,
    aten._native_batch_norm_legit.default: _batch_norm,
    aten.miopen_batch_norm.default: _batch_norm,
    aten.cudnn_batch_norm.default: _cudnn_batch_norm,
    aten.native_batch_norm_backward.default: _batch_norm_backward,
    aten.miopen_batch_norm_backward.default: _cudnn_batch_norm_backward,
    aten.cudnn_batch_norm_backward.default: _cudnn_batch_norm_backward,
    aten.batch_norm_stats.default: _sync_statistics,
    aten.batch_norm_elemt.default: _sync_normalise,
    aten.batch_norm_backward_reduce.default: _sync_sums,
    aten.batch_norm_backward_elemt.default: _sync_input_gradient,
    aten.native_dropout.default: _fused_dropout,
    **{op: _nll_loss(op) for op in (aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)},
}
DECOMPOSITIONS = {id(op): function for op, function in _BY_OP.items()}  # hashing an op runs Python
