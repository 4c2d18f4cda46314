"""Reading groups of samples in worker processes, in a fixed order."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
from torch.utils.data import DataLoader, Dataset

from onecard.data.seeds import Seeds, seeded_generators
from onecard.device.budgets import pinned_if_possible
from onecard.messages import UserError
from onecard.trainer.signals import leave_quietly, leave_workers_to_the_loader
from onecard.trainer.task import Sample, Samples
from onecard.trainer.task.types import Inputs, map_tensors

GroupToLoad = tuple[Sequence[int], Seeds]  # the indices of a group, and the seeds of their epoch


@dataclass
class _Group:
    inputs: Inputs

    def pin_memory(self) -> "_Group":
        """Pin the inputs if possible. The DataLoader calls this in place of its own pinning, which may raise."""
        return _Group(map_tensors(pinned_if_possible, self.inputs))


@dataclass
class _Groups(Dataset[Any]):
    samples: Samples
    collate: Callable[[Sequence[Sample]], Inputs]

    def __getitem__(self, job: GroupToLoad) -> _Group | UserError:
        indices, seeds = job
        try:
            with seeded_generators(seeds.at("group", *indices).value):  # a task's own `collate` may draw from them
                return _Group(self.collate([self.samples.sample(index, seeds) for index in indices]))
        except UserError as error:
            return error  # if raised, the DataLoader would wrap its message in a traceback


def load_groups(
    samples: Samples,
    collate: Callable[[Sequence[Sample]], Inputs],
    jobs: Iterable[GroupToLoad],
    workers: int,
    pin: bool,
) -> Iterator[Inputs]:
    """Yield the collated samples of each job in order, from loader workers if there are any."""
    loader = DataLoader(
        _Groups(samples, collate),
        batch_size=None,
        sampler=jobs,
        num_workers=min(workers, os.cpu_count() or 1),
        pin_memory=pin,
        worker_init_fn=_start_worker,
    )
    groups = iter(loader)
    if loader.num_workers:
        leave_workers_to_the_loader()
    try:
        for group in groups:
            if isinstance(group, UserError):
                raise group
            yield group.inputs
    except (RuntimeError, EOFError, ConnectionError, FileNotFoundError) as error:
        if not loader.num_workers or str(error).startswith("Caught"):  # which is a worker's own exception
            raise
        raise UserError(
            f"A loader worker has died ({str(error).strip() or type(error).__name__}). RAM or /dev/shm may be short: "
            "lower data.workers, or give a container a larger --shm-size. Then go on with --resume."
        ) from error


def _start_worker(worker: int) -> None:
    cv2.setNumThreads(0)  # the workers are the parallelism
    leave_quietly()
