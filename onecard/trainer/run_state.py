"""All that changes while a run trains, and so all that its checkpoints hold.

| Key                                    | Holds                                                                |
|----------------------------------------|----------------------------------------------------------------------|
| format, config, step                   | 1, the resolved config, and the steps taken                          |
| model, buffers                         | The state dict, and the non-persistent buffers that training changed |
| optimizers, scalers                    | A state dict for each update in a step                               |
| ema, ema_updates                       | With `train.ema`, the average and its count                          |
| history, owes_validation               | The best score, and the schedule's state                             |
| skips, skips_in_a_row, had_a_gradient  | How the steps went                                                   |
| held_out, has_table                    | The names that are held out, and whether the run has kept a table    |
| train_samples, val_samples, names_digest | What shows a change in the data                                    |
"""

import dataclasses
import math
from pathlib import Path

from torch import nn

from onecard.messages import UserError, notice, some
from onecard.trainer.buffers import changed_buffers, load_buffers
from onecard.trainer.checkpoint import Checkpoints
from onecard.trainer.logbook import Logbook
from onecard.trainer.run_folder import BEST, LAST
from onecard.trainer.schedule import History, LRSchedule
from onecard.trainer.step import Step
from onecard.trainer.task.types import State


class RunState:
    """The step with its weights and optimisers, the schedule, and how far the run has come.

    Args:
        data_record: Describes the data, and goes into each checkpoint.
    """

    def __init__(self, step: Step, steps_per_epoch: int, checkpoints: Checkpoints, data_record: State) -> None:
        self.step, self.checkpoints, self.data_record = step, checkpoints, data_record
        self.world, self.config = step.world, step.task.config
        train = self.config.train
        self.schedule = LRSchedule(self.config.optim, train.epochs, steps_per_epoch, History(), step.task.rate_factor)
        self.total_steps: int = train.steps(steps_per_epoch)
        self.val_every: int = train.steps_between_validations(steps_per_epoch)
        self.steps_done = self.saved_step = 0
        self.skips = self.skips_in_a_row = 0  # steps that were not finite
        self.had_a_gradient = False
        self._not_finite_at_the_start = _not_finite(step.model)
        self.owes_validation = False  # for the latest step
        self.logbook: Logbook | None = None  # the main process alone has one

    @property
    def epoch(self) -> int:
        """Return the epoch of the latest step, counted from 1."""
        return math.ceil(self.steps_done / self.schedule.per_epoch)

    @property
    def finished(self) -> bool:
        """Return whether no step and no validation is left to do."""
        return (self.steps_done >= self.total_steps or self.schedule.gave_up) and not self.owes_validation

    def usable_weights(self) -> Path:
        """Return the file that a finished run recommends, or raise a UserError if it has none."""
        folder, applied = self.checkpoints.folder, self.steps_done - self.skips
        remedy = "Check the data, lower optim.lr or set memory.precision=fp32, and start again with another out=."
        # Without a validation to vouch for the weights, a run that ends mostly in skipped steps has diverged.
        if not applied or (not self.config.train.validate and self.skips_in_a_row > applied):
            raise UserError(
                f"{self.skips} of {self.steps_done} step(s) were skipped as not finite, so {folder} has no usable "
                f"weights. {remedy}"
            )
        has_best = self.world.from_main((folder / BEST).exists)
        if self.config.train.validate and not has_best and self.schedule.history.best is None:
            raise UserError(f"No validation gave a finite score, so {folder} has no usable weights. {remedy}")
        if self.skips:
            notice(f"{self.skips:,} of {self.steps_done:,} steps were skipped as not finite.")
        if not self.had_a_gradient:
            raise UserError(
                f"Every step's gradient was zero, so nothing was learnt, and {folder} has no usable weights. Check the "
                "labels and the loss, and start again with another out=."
            )
        return folder / (BEST if self.config.train.validate and has_best else LAST)

    def save(self, name: str) -> None:
        """Write a checkpoint. Every process must call this."""
        self.world.from_main(lambda: self.save_alone(name))

    def save_alone(self, name: str) -> None:
        """Write a checkpoint in the main process, without waiting for the others."""
        self.saved_step = self.steps_done  # even if this fails, as a second try would too
        if broken := sorted(_not_finite(self.step.model) - self._not_finite_at_the_start):
            raise UserError(
                f"After step {self.steps_done}, {some(broken)} are no longer finite, so they were not saved. Lower "
                "optim.lr, set optim.clip_norm, or set memory.precision=fp32."
            )
        if self.logbook:
            self.logbook.flush()  # first, so that the log never ends before the checkpoint
        progress = {
            "step": self.steps_done,
            "skips": self.skips,
            "skips_in_a_row": self.skips_in_a_row,
            "had_a_gradient": self.had_a_gradient,
            "buffers": changed_buffers(self.step.model),
            "owes_validation": self.owes_validation,
            "history": dataclasses.asdict(self.schedule.history),
        }
        self.checkpoints.save(name, self.config, self.data_record | progress | self.step.state_dict())

    def restore_weights(self, checkpoint: State) -> None:
        """Take the network and its optimisers from a checkpoint, and stay at the present step."""
        self.step.load_state_dict(checkpoint)
        load_buffers(self.step.model, checkpoint.get("buffers", {}))

    def restore(self, checkpoint: State) -> None:
        """Take the weights, the optimisers and the run's progress from a checkpoint."""
        self.restore_weights(checkpoint)
        self.skips = checkpoint.get("skips", 0)
        self.skips_in_a_row = checkpoint.get("skips_in_a_row", 0)
        self.had_a_gradient = checkpoint.get("had_a_gradient", True)
        self.steps_done = self.saved_step = checkpoint["step"]
        self.owes_validation = checkpoint["owes_validation"] and self.config.train.validate
        self.schedule.history = History(**checkpoint["history"])


def _not_finite(model: nn.Module) -> set[str]:
    """Return the names of the parameters and buffers that are not finite. A buffer may hold -inf, as a mask does."""
    parameters = {name for name, value in model.named_parameters() if not value.isfinite().all()}
    saved = model.state_dict().keys()
    buffers = ((name, value) for name, value in model.named_buffers() if value.is_floating_point())
    return parameters | {name for name, value in buffers if name in saved and not (value < math.inf).all()}
