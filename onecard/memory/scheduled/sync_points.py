"""Combining what the chunks of all processes bring to a BatchNorm layer."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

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


class ProcessGroup:
    """The peers of a SyncBatchNorm layer. None is the default group."""

    def __init__(self, group: Any) -> None:
        self.group, self.rank, self.size = group, dist.get_rank(group), dist.get_world_size(group)

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.group)
        return values

    def sum_(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            dist.all_reduce(tensor, group=self.group)


@dataclass(frozen=True)
class SyncPoint:
    eps: float | None  # None in the backward pass
    synced: bool
    channels: int
    dtype: torch.dtype

    @property
    def forward(self) -> bool:
        return self.eps is not None

    def launches(self, chunks: int) -> int:
        """About how many small kernels are run for it, those for the running statistics included."""
        return 7 + 11 * (chunks > 1) if self.forward else 4


HANDOVER = SyncPoint(
    None, False, 0, torch.float32
)  # between the passes, where a loss that is not ours needs all outputs


class Synchroniser:
    """`peers` take part in all sync points or, with `synced_only`, in those of SyncBatchNorm layers."""

    def __init__(self, device: torch.device, peers: Peers | None, synced_only: bool = False) -> None:
        self.device, self.synced_only = device, synced_only
        self.peers = peers if peers and peers.size > 1 else None
        self._counts: dict[tuple[int, ...], Tensor] = {}  # kept on the card, since sending them would wait for it

    def hold(self, sync_point: SyncPoint, parts: Sequence[Part]) -> tuple[Tensor, ...]:
        """What `norm.sync` stands for."""
        count: Any = sum(part[0] for part in parts)
        both = self._pooled(sync_point, parts) if parts else None
        if self.peers and (sync_point.synced or not self.synced_only):
            # Each process fills its own row, so that one all-reduce gives every row to all. An empty row counts 0.
            rows = torch.zeros(self.peers.size, 3, sync_point.channels, dtype=torch.float64, device=self.device)
            if both is not None:
                own = rows[self.peers.rank]
                own[0], own[1], own[2] = count, both[0], both[1]
            self.peers.sum_([rows])
            count = rows[:, 0].sum(0)
            both = pooled_moments(rows[:, 0] / count, rows[:, 1:]) if sync_point.forward else rows[:, 1:].sum(0)
        assert both is not None
        if sync_point.eps is None:
            return (both[0] / count).to(sync_point.dtype), (both[1] / count).to(sync_point.dtype)
        mean, variance = both[0].to(sync_point.dtype), both[1].to(sync_point.dtype)
        if isinstance(count, int) and count == 1:
            raise ValueError("Expected more than 1 value per channel when training")  # as PyTorch says it
        return mean, (variance + sync_point.eps).rsqrt(), (variance * (count / (count - 1))).to(sync_point.dtype)

    def _pooled(self, sync_point: SyncPoint, parts: Sequence[Part]) -> Any:
        if len(parts) == 1:
            return parts[0][1:]
        stacked = torch.stack([each for part in parts for each in part[1:]]).unflatten(0, (-1, 2))
        if not sync_point.forward:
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
