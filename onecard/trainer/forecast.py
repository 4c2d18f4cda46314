"""What a whole run will take beside the card's memory: hours, RAM and disk. All of it is estimated."""

import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from onecard.device.cards import GIB
from onecard.messages import UserError
from onecard.trainer.batches import cutter_for
from onecard.trainer.plan import RunPlan
from onecard.trainer.task.base import Task
from onecard.trainer.task.types import tensors_in

_PROCESS, _WORKER = 2 * GIB, GIB // 4  # Python with torch and CUDA's libraries; what a forked loader adds
_GROUPS_A_WORKER = 2  # the DataLoader's prefetch
_CHECKPOINTS = 4  # last, previous, best, and the one that is being written


@dataclass(frozen=True)
class Length:
    """How long a run is at most."""

    steps: int
    validated: float | None  # images in all validations together


@dataclass(frozen=True)
class Forecast:
    """What a whole run is estimated to take. Sizes are in bytes."""

    length: Length | None
    train_hours: float | None
    val_hours: float | None
    ram: int
    disk: int

    def as_json(self) -> dict[str, Any]:
        """Return its keys of `plan --json`."""
        return {
            "steps": self.length and self.length.steps,
            "estimated_hours": self.train_hours and self.train_hours + (self.val_hours or 0),
            "estimated_val_hours": self.val_hours,
            "ram_bytes": self.ram,
            "disk_bytes": self.disk,
        }


def length_of(task: Task[Any]) -> Length | None:
    """The most that the run takes: on the data at hand, or else on the benchmark's, if that is known."""
    config, train = task.config, task.config.train
    samples, images = task.published_counts() or (0, None)
    if config.data.is_sample or task.has_a_dataset() or config.data.folder.is_dir():
        with suppress(UserError):  # which training will report. A plan needs no data.
            samples, images = len(task.train_set()), task.validated_images()
    if not samples:
        return Length(train.max_steps, None) if train.max_steps else None
    per_epoch = len(cutter_for(task).batch_sizes(int(min(samples, config.data.limit or samples))))
    images = min(images, config.data.val_limit or images) if images and train.validate else None
    steps = min(train.epochs * per_epoch, train.max_steps or sys.maxsize)
    validations = -(-steps // (train.val_every_steps or train.val_every * per_epoch))
    return Length(steps, images and validations * images)


def forecast(task: Task[Any], plan: RunPlan, length: Length | None) -> Forecast:
    """For one card that is never kept waiting. Validation is taken at its largest size, without the host's scoring."""
    per_image = plan.card.rates.seconds(plan.validation.work) / task.eval_batch_size()
    sample, workers = sum(each.nbytes for each in tensors_in(task.example())), task.config.data.workers
    # A batch is pinned, and the next is loading. Saving takes a copy of the training state.
    waiting = 2 * task.config.batch.size + workers * _GROUPS_A_WORKER * cutter_for(task).largest_replica()
    average = plan.weights * (task.config.train.ema is not None)
    return Forecast(
        length,
        train_hours=length.steps * plan.seconds / 3600 if length else None,
        val_hours=length.validated * per_image / 3600 if length and length.validated else None,
        ram=_PROCESS + workers * _WORKER + waiting * sample + plan.weights + plan.state + plan.host + 2 * average,
        disk=_CHECKPOINTS * (plan.weights + plan.state + average),
    )
