"""Cutting epochs into batches, and batches into the published run's replicas; and joining those for BatchNorm."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from onecard.config.schema import BatchConfig
from onecard.messages import UserError, notice
from onecard.trainer.runners import GlobalNorm
from onecard.trainer.task import Task
from onecard.trainer.task.types import Joined


@dataclass(frozen=True)
class Cutter:
    """Gives the sizes of an epoch's batches, and of a batch's replicas."""

    batch: BatchConfig
    smallest: int = 1  # the fewest samples that BatchNorm can work with

    def __post_init__(self) -> None:
        if self.batch.size < self.smallest:
            raise UserError(
                f"batch.size={self.batch.size} gives a BatchNorm layer a single value with this model and "
                f"data.crop. Use batch.size={self.smallest} or more, or batch.norm=frozen."
            )

    def replica_sizes(self, samples: int) -> list[int]:
        """Return the sizes into which DataParallel cuts a batch. A replica that is too small joins its neighbour."""
        sizes = self._scattered(samples)
        if self.batch.norm == "global":
            return sizes
        joined = [sizes[0]]
        for size in sizes[1:]:
            if joined[-1] < self.smallest:
                joined[-1] += size
            else:
                joined.append(size)
        if len(joined) > 1 and joined[-1] < self.smallest:
            joined[-2:] = [sum(joined[-2:])]
        return joined

    def _scattered(self, samples: int) -> list[int]:
        run = -(-samples // self.batch.replicas)
        return [min(run, samples - start) for start in range(0, samples, run)]

    def largest_replica(self) -> int:
        """Return the most samples that a replica can have. Joining can make a short batch's replica the largest."""
        sizes = range(self.smallest, self.batch.size + 1)
        few = 1 if self.smallest == 1 else self.smallest * self.batch.replicas  # between those, runs only grow
        return max(max(self.replica_sizes(samples)) for samples in {*sizes[:few], *sizes[-few:]})

    def batch_sizes(self, samples: int) -> list[int]:
        """Return the sizes of an epoch's batches, with a notice of whatever is not as configured."""
        if samples < self.smallest:
            raise UserError(
                f"The training split has {samples} sample(s), and this setup needs {self.smallest} or more. "
                "Check data.root and data.val_fraction."
            )
        full, rest = divmod(samples, self.batch.size)
        sizes = [self.batch.size] * full
        if not full:
            notice(
                f"There are {samples} training sample(s), fewer than batch.size={self.batch.size}: batches are short."
            )
            sizes = [rest]
        elif rest >= self.smallest and not self.batch.drop_last:
            sizes.append(rest)
        elif rest and not self.batch.drop_last:
            notice(f"Each epoch's last {rest} sample(s) are too few for BatchNorm, and are left out.")
        for size in sorted(set(sizes)):
            if (joined := self.replica_sizes(size)) != self._scattered(size):
                notice(
                    f"A batch of {size} runs as replicas of {joined}, since BatchNorm needs {self.smallest} in each."
                )
        return sizes


def spans_replicas(task: Task[Any]) -> bool:
    """Return whether BatchNorm sees more than one replica."""
    return task.config.batch.norm == "global" and task.replica_count() > 1


def joined_losses(task: Task[Any]) -> Joined | None:
    """Return how several replicas' loss is taken in one forward pass, or None if the task has no such way."""
    if task.loss_adds_over_samples:
        return lambda loss, sizes: loss
    if type(task).joined_loss is Task.joined_loss:  # which only raises an error
        return None
    return lambda loss, sizes: loss if len(sizes) == 1 else partial(task.joined_loss, sizes=sizes)


def global_norm_of(task: Task[Any], processes: int = 1) -> GlobalNorm | None:
    """Return how BatchNorm is to see all replicas, or None if each replica is normalised alone."""
    if not spans_replicas(task):
        return None
    # Unless its class says that they add up, `sample_losses` may couple the samples, and must see one replica's.
    is_assumed = task.loss_adds_over_samples and not type(task).loss_adds_over_samples
    example = task.collate([task.example()]) if processes > 1 else None
    return GlobalNorm(None if is_assumed else joined_losses(task), processes, example)
