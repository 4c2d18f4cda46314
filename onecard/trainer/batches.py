"""The training batches of a run. Step n's batch depends on the seed and n alone, so a run can resume anywhere."""

from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import torch

from onecard.capture.modes import recording
from onecard.capture.specs import CPU
from onecard.data.seeds import Seeds, seeded_generators
from onecard.device.precision import Precision
from onecard.planner.budget import UNLIMITED
from onecard.step.driver import Driver
from onecard.step.settings import MemoryConfig
from onecard.trainer.loading import load_groups
from onecard.trainer.replicas import Cutter
from onecard.trainer.task import Task
from onecard.trainer.task.samples import Limited
from onecard.trainer.task.types import Batch, Inputs, Replica
from onecard.trainer.world import World


def cutter_for(task: Task[Any]) -> Cutter:
    """Return what cuts a task's epochs into batches, and its batches into replicas."""
    batch = replace(task.config.batch, replicas=task.replica_count())
    return Cutter(batch, 1 if batch.norm == "frozen" else smallest_replica(task))


def smallest_replica(task: Task[Any]) -> int:
    """Return the fewest samples in a replica: what the task says, or else 2 if its loss refuses a single one."""
    if (smallest := task.smallest_replica() or vars(task).get("_smallest")) is None:
        twin, inputs = type(task)(task.config), task.collate([task.example()])  # whose state may be changed
        with seeded_generators(0):
            twin.train_mode(model := twin.build_model().float())
            (_, session), smallest = Driver(CPU, MemoryConfig(), UNLIMITED).rehearsal(), 1
            try:
                with recording(session), torch.no_grad():  # and never finished
                    twin.loss(model, Precision("fp32").send(inputs, CPU), defaultdict(lambda: torch.ones(())))
            except Exception as error:  # any other fault shows when the run is planned
                smallest += "more than 1 value" in str(error)
    return vars(task).setdefault("_smallest", smallest)


def make_batch(
    task: Task[Any], own: dict[int, Inputs], sizes: Sequence[int], seeds: Seeds, world: World, epoch: int = 0
) -> Batch:
    """Complete this process's replicas with what they need to know of the whole batch.

    Args:
        own: This process's inputs, by replica index.
        sizes: The sample count of every replica, other processes' included.
        seeds: The step's.
    """
    totals: dict[str, float] = {"samples": sum(sizes), "replicas": len(sizes), "epoch": epoch}
    totals |= task.draws(seeds.at("draws").rng())
    gathered = world.gather({index: task.counts(inputs) for index, inputs in own.items()})
    for _, counts in sorted(item for process in gathered for item in process.items()):
        for name, count in counts.items():
            totals[name] = totals.get(name, 0) + count
    starts = [0, *accumulate(sizes)]
    replicas = [
        Replica(index, inputs, [seeds.at(place).value for place in range(starts[index], starts[index + 1])])
        for index, inputs in own.items()
    ]
    return Batch(replicas, totals)


@dataclass(frozen=True)
class _Layout:
    step: int  # counted from 0
    epoch_seeds: Seeds
    replicas: list[Sequence[int]]  # sample indices


class TrainingBatches:
    """A run's batches, each of which follows from the seed and its step."""

    def __init__(self, task: Task[Any], world: World, pin: bool) -> None:
        self.task = task
        self.world = world
        self.pin = pin
        self.samples = task.train_set()
        if (limit := task.config.data.limit) and limit < len(self.samples):
            self.samples = Limited(self.samples, limit)
        self.seeds = Seeds(task.config.seed)
        self.cutter = cutter_for(task)
        self._starts = [0, *accumulate(self.cutter.batch_sizes(len(self.samples)))]
        self.per_epoch = len(self._starts) - 1

    def between(self, start: int, stop: int) -> Generator[Batch, None, None]:
        """Yield the batches from step `start` up to `stop`. Each process reads only its own replicas."""
        jobs = (
            (layout.replicas[index], layout.epoch_seeds)
            for layout in self._layouts(start, stop)
            for index in self._own(layout)
        )
        groups = load_groups(self.samples, self.task.collate, jobs, self.task.config.data.workers, self.pin)
        for layout in self._layouts(start, stop):
            own: dict[int, Inputs] = self.world.together(dict, zip(self._own(layout), groups, strict=False))
            sizes = [len(replica) for replica in layout.replicas]
            seeds = self.seeds.at("step", layout.step)
            yield make_batch(self.task, own, sizes, seeds, self.world, layout.step // self.per_epoch)

    def names(self, step: int) -> list[str]:
        """Return the names of a step's samples."""
        layout = next(self._layouts(step, step + 1))
        return [self.samples.name(index) for replica in layout.replicas for index in replica]

    def _own(self, layout: _Layout) -> range:
        return range(self.world.rank, len(layout.replicas), self.world.size)

    def _layouts(self, start: int, stop: int) -> Iterator[_Layout]:
        order: Sequence[int] = ()
        for step in range(start, stop):
            epoch, place = (0, 0) if self.task.config.train.overfit else divmod(step, self.per_epoch)
            if step == start or (place == 0 and epoch):
                order = self.samples.order(self.seeds.at("order", epoch).rng())
            batch = order[self._starts[place] : self._starts[place + 1]]
            cuts = pairwise([0, *accumulate(self.cutter.replica_sizes(len(batch)))])
            yield _Layout(step, self.seeds.at("epoch", epoch), [batch[begin:end] for begin, end in cuts])
