"""BatchNorm over the samples of several processes, or of several replicas that are recorded one after the other.

Each brings a row for a layer: its values in a channel, and its mean and variance or its two sums. In the graph the
rows meet in one node, which reads values that are recorded after its own readers.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist
from torch.nn import functional as F

from onecard.capture.decompositions import DECOMPOSITIONS
from onecard.capture.modes import Overrides
from onecard.capture.norm import CHUNK_MOMENTS, GRADIENT_SUMS, INPUT_GRADIENT, NORMALISE, STATISTICS, as_op
from onecard.capture.norm_kernels import pooled_moments
from onecard.capture.specs import spec
from onecard.capture.values import Value


def pool_rows(rows: list[Tensor], are_moments: bool) -> Tensor:
    """Combine rows of [3, C] in float64. One whose count is 0 is of a process that has no samples."""
    counts, first, second = torch.stack(rows).unbind(1)
    first = first.where(counts > 0, 0)
    second = second.where(counts > 0, 0)
    count = counts.sum(0)
    pooled = (
        pooled_moments(counts / count.clamp(min=1), first, second) if are_moments else (first.sum(0), second.sum(0))
    )
    return torch.stack([count, *pooled])


def gather_rows(row: Tensor, after: Tensor | None, are_moments: bool) -> Tensor:
    """Combine the rows of all processes. `after` is the previous result, so that all take the layers in one order."""
    rows = row.new_zeros(dist.get_world_size(), *row.shape)
    rows[dist.get_rank()] = row
    dist.all_reduce(rows)
    return pool_rows(list(rows), are_moments)


def share_row(row: Tensor, layer: int, are_moments: bool) -> Tensor:
    """Stand in for `pool_rows` and `gather_rows` until every replica has been recorded."""
    raise RuntimeError("This can be recorded but not called.")


POOL_ROWS = as_op(pool_rows, lambda rows, _: torch.empty_like(rows[0]))
GATHER_ROWS, SHARE_ROW = (as_op(each, lambda row, *_: torch.empty_like(row)) for each in (gather_rows, share_row))
DECOMPOSITIONS[id(SHARE_ROW)] = lambda session, *arguments: [session.shared_norm.meet(session, *arguments)]


class SharedNorm:
    """For one pass, in which the same layers are called in the same order for each replica.

    Args:
        replicas: How many this process records in turn.
        counts: Whether this process has samples. If not, it runs on made-up ones, to come to every layer.
    """

    def __init__(self, replicas: int, has_peers: bool, counts: bool = True) -> None:
        self.replicas, self.has_peers, self.counts = replicas, has_peers, counts
        self.layer = 0  # calls of BatchNorm so far in this replica
        self.latest: Value | None = None
        self._rows: dict[tuple[int, bool], list[Value]] = defaultdict(list)
        self._pooled: dict[tuple[int, bool], Value] = {}

    @property
    def overrides(self) -> Overrides:
        """What stands in for torch's BatchNorm functions while the replicas are recorded."""

        def functional(
            input: Tensor, running_mean: Any, running_var: Any, weight: Any = None, bias: Any = None, **options: Any
        ) -> Tensor:
            return self._batch_norm(input, weight, bias, running_mean, running_var, *options.values())[0]

        return {
            F.batch_norm: functional,
            torch.batch_norm: lambda *args: self._batch_norm(*args[:8])[0],
            torch.native_batch_norm: self._batch_norm,
        }

    def _batch_norm(self, x: Tensor, weight: Any, bias: Any, *others: Any) -> tuple[Tensor, ...]:
        *running, training, momentum, eps = others
        if not training:
            return torch.native_batch_norm(x, weight, bias, *others)
        self.layer += 1
        y, mean, invstd, unbiased = _SharedBatchNorm.apply(x, weight, bias, eps, self.layer, self.counts)
        for buffer, moment in zip(running, (mean, unbiased), strict=True):
            if buffer is not None:
                buffer.data.lerp_(moment.to(buffer.dtype), momentum)
        return y, mean, invstd

    def meet(self, session: Any, row: Tensor, layer: int, are_moments: bool) -> Value:
        """Return the pooled row, which gets its node when the last replica brings its own."""
        key = (layer, are_moments)
        like = spec(tuple(row.shape), row.stride(), 0, row.dtype, row.device)
        (rows := self._rows[key]).append(session.value_of(row))
        pooled = self._pooled.setdefault(key, Value(like))
        if len(rows) == self.replicas:
            (made,) = session.apply(POOL_ROWS, self._rows.pop(key), are_moments)
            if self.has_peers:
                (made,) = session.apply(GATHER_ROWS, made, self.latest, are_moments)
                self.latest = pooled
            session.rename(made, self._pooled.pop(key))
        return pooled


class _SharedBatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Any, bias: Any, eps: float, layer: int, counts: bool
    ) -> tuple[Tensor, ...]:
        ctx.layer, ctx.count, own = layer, counts * x.numel() // x.shape[1], CHUNK_MOMENTS(x)
        count, mean, variance = _pooled(ctx, *own, are_moments=True)  # type: ignore[misc]
        mean, (invstd,) = mean.to(own[0].dtype), STATISTICS(mean, variance.to(own[0].dtype), [], 0, 0.0, eps)
        ctx.save_for_backward(x, mean, invstd, weight)
        ctx.mark_non_differentiable(mean, invstd, unbiased := variance * count / (count - 1))
        return NORMALISE(x, mean, invstd, weight, bias), mean, invstd, unbiased

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        x, mean, invstd, weight = ctx.saved_tensors
        sum_dy, sum_dy_xmu, sum_dy_x_hat = GRADIENT_SUMS(dy, x, mean, invstd)
        dx = None
        if ctx.needs_input_grad[0]:  # the parameters take this part's own sums, as their gradients are added up anyway
            count, *sums = _pooled(ctx, sum_dy, sum_dy_xmu, are_moments=False)
            dx = INPUT_GRADIENT(dy, x, mean, invstd, weight, *((each / count).to(mean.dtype) for each in sums), 1)
        found = zip((dx, sum_dy_x_hat, sum_dy), ctx.needs_input_grad, strict=False)
        return *(each if is_wanted else None for each, is_wanted in found), None, None, None


def _pooled(ctx: Any, first: Tensor, second: Tensor, are_moments: bool) -> tuple[Tensor, ...]:
    row = torch.stack([torch.full_like(first, ctx.count, dtype=torch.float64), first.double(), second.double()])
    return SHARE_ROW(row, ctx.layer, are_moments).unbind()
