"""All that changes while a run trains, and so all that its checkpoints hold."""

import dataclasses
import math
import sys

from onecard.engine.checkpoint import Checkpoints
from onecard.engine.logbook import Logbook
from onecard.engine.schedule import History, Schedule
from onecard.engine.step import Step
from onecard.step_types import State


class RunState:
    """The step with its weights and optimisers, the schedule, and how far the run has come.

    Args:
        data_record: Describes the data, and goes into each checkpoint.
    """

    def __init__(self, step: Step, steps_per_epoch: int, checkpoints: Checkpoints, data_record: State) -> None:
        self.step, self.checkpoints, self.data_record = step, checkpoints, data_record
        self.world, self.config = step.world, step.task.config
        train = self.config.train
        self.schedule = Schedule(self.config.optim, train.epochs, steps_per_epoch, History(), step.task.rate_factor)
        length = train.max_steps if train.overfit and train.max_steps else train.epochs * steps_per_epoch
        self.total_steps: int = min(length, train.max_steps or sys.maxsize)
        self.val_every: int = train.val_every_steps or train.val_every * steps_per_epoch
        self.steps_done = self.saved_step = 0
        self.skips_in_a_row = 0
        self.owes_validation = False  # for the latest step
        self.logbook: Logbook | None = None  # the main process alone has one

    @property
    def epoch(self) -> int:
        """Of the latest step, counted from 1."""
        return math.ceil(self.steps_done / self.schedule.per_epoch)

    @property
    def finished(self) -> bool:
        return (self.steps_done >= self.total_steps or self.schedule.gave_up) and not self.owes_validation

    def save(self, name: str) -> None:
        """Write a checkpoint. Every process must call this."""
        self.world.from_main(lambda: self.save_alone(name))

    def save_alone(self, name: str) -> None:
        """Write a checkpoint in the main process, without waiting for the others."""
        self.saved_step = self.steps_done  # even if this fails, as a second try would too
        if self.logbook:
            self.logbook.flush()  # first, so that the log never ends before the checkpoint
        progress = {
            "step": self.steps_done,
            "owes_validation": self.owes_validation,
            "history": dataclasses.asdict(self.schedule.history),
        }
        self.checkpoints.save(name, self.config, self.data_record | progress | self.step.state_dict())

    def restore(self, checkpoint: State) -> None:
        self.step.load_state_dict(checkpoint)
        self.steps_done = self.saved_step = checkpoint["step"]
        self.owes_validation = checkpoint["owes_validation"] and self.config.train.validate
        self.schedule.history = History(**checkpoint["history"])
