"""Combining what the chunks of all processes bring to a BatchNorm layer."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from onecard.models.norm import BiasedBatchNorm2d

T = TypeVar("T")
Part = tuple[int, Tensor, Tensor]  # a chunk's values in a channel, and its mean and variance or its two sums


class Peers(Protocol):
    """The processes over which BatchNorm spans."""

    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    def gather(self, value: T) -> list[T]: ...
    def sum_(self, tensors: Iterable[Tensor]) -> None: ...


class Alone:
    """The peers of a single process."""

    rank, size = 0, 1

    def gather(self, value: T) -> list[T]:
        return [value]

    def sum_(self, tensors: Iterable[Tensor]) -> None:
        pass


@dataclass(frozen=True)
class Meeting:
    layer: str
    forward: bool
    passes: int  # how often it moves the running statistics
    channels: int
    dtype: Any

    def launches(self, chunks: int) -> int:
        """About how many small kernels `Meetings` runs for it."""
        return 4 if not self.forward else 2 + 5 * self.passes + 11 * (chunks > 1)


class Meetings:
    def __init__(self, model: nn.Module, device: torch.device, peers: Peers | None) -> None:
        self.model, self.device = model, device
        self.peers = peers if peers and peers.size > 1 else None
        self._counts: dict[tuple[int, ...], Tensor] = {}  # kept on the card, since sending them would wait for it

    def hold(self, meeting: Meeting, parts: Sequence[Part], moves_statistics: bool) -> tuple[Tensor, Tensor]:
        """What `norm.meet` stands for."""
        count: Any = sum(part[0] for part in parts)
        both = self._pooled(meeting, parts) if parts else None
        if self.peers:
            # Each process fills its own row, so that one all-reduce gives every row to all. An empty row counts 0.
            rows = torch.zeros(self.peers.size, 3, meeting.channels, dtype=torch.float64, device=self.device)
            if both is not None:
                own = rows[self.peers.rank]
                own[0], own[1], own[2] = count, both[0], both[1]
            self.peers.sum_([rows])
            count = rows[:, 0].sum(0)
            both = pooled_moments(rows[:, 0] / count, rows[:, 1:]) if meeting.forward else rows[:, 1:].sum(0)
        assert both is not None
        if not meeting.forward:
            return (both[0] / count).to(meeting.dtype), (both[1] / count).to(meeting.dtype)
        mean, variance = both[0].to(meeting.dtype), both[1].to(meeting.dtype)
        layer: Any = self.model.get_submodule(meeting.layer)
        for _ in range(meeting.passes if moves_statistics else 0):
            _move_running_statistics(layer, count, mean, variance)
        return mean, (variance + layer.eps).rsqrt()

    def _pooled(self, meeting: Meeting, parts: Sequence[Part]) -> Any:
        if len(parts) == 1:
            return parts[0][1:]
        stacked = torch.stack([each for part in parts for each in part[1:]]).unflatten(0, (-1, 2))
        if not meeting.forward:
            return stacked.sum(0)
        if (counts := tuple(part[0] for part in parts)) not in self._counts:
            self._counts[counts] = torch.tensor([[each / sum(counts)] for each in counts], dtype=torch.float64).to(
                self.device
            )
        return pooled_moments(self._counts[counts], stacked)


def pooled_moments(shares: Tensor, parts: Tensor) -> tuple[Tensor, Tensor]:
    """Each chunk's share of the values, [K, 1], and its mean and variance, [K, 2, C] -> those of all, in float64.

    Spreads are taken about the common mean (Chan, Golub and LeVeque), since E[x^2] - E[x]^2 cancels badly.
    """
    mean, variance = parts.double().unbind(1)
    common = (shares * mean).sum(0)
    gap = mean - common
    return common, (shares * variance.addcmul(gap, gap)).sum(0)


def _move_running_statistics(layer: _BatchNorm, count: Any, mean: Tensor, variance: Tensor) -> None:
    """As the layer itself would have, had it seen all chunks at once."""
    if layer.running_mean is None or layer.running_var is None or layer.num_batches_tracked is None:
        return
    if not isinstance(layer, BiasedBatchNorm2d):
        variance = variance * count / (count - 1)
        layer.num_batches_tracked += 1
    dtype = layer.running_mean.dtype
    rate: Any = layer.num_batches_tracked.to(dtype).reciprocal() if layer.momentum is None else layer.momentum
    layer.running_mean.lerp_(mean.to(dtype), rate)
    layer.running_var.lerp_(variance.to(dtype), rate)
