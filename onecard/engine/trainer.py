"""The training loop."""

import dataclasses
import math
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, nullcontext

from onecard.data.images import Array
from onecard.engine import signals
from onecard.engine.batches import TrainingBatches
from onecard.engine.checkpoint import Checkpoints
from onecard.engine.evaluation import Evaluator
from onecard.engine.gauges import Gauges
from onecard.engine.logbook import Logbook
from onecard.engine.progress import Progress, metrics_in_words
from onecard.engine.run_folder import BEST, LAST
from onecard.engine.schedule import History, Schedule
from onecard.engine.step import NotFinite, Step
from onecard.messages import UserError, log, notice, some
from onecard.step_types import Batch, State
from onecard.tasks.base import Samples

MOST_SKIPS_IN_A_ROW = 10


class Trainer:
    def __init__(
        self,
        step: Step,
        batches: TrainingBatches,
        evaluator: Evaluator,
        val_set: Samples | None,
        checkpoints: Checkpoints,
        gauges: Gauges,
        record: State,
    ) -> None:
        """`record` describes the data, and goes into each checkpoint."""
        self.record = record
        self.step, self.batches, self.checkpoints = step, batches, checkpoints
        self.evaluator, self.val_set, self.gauges = evaluator, val_set, gauges
        self.task, self.world, self.config = step.task, step.world, step.task.config
        train = self.config.train
        self.schedule = Schedule(self.config.optim, train.epochs, batches.per_epoch, History(), self.task.rate_factor)
        length = train.max_steps if train.overfit and train.max_steps else train.epochs * batches.per_epoch
        self.total: int = min(length, train.max_steps or sys.maxsize)
        self.deadline = time.monotonic() + 3600 * (train.max_hours or math.inf)
        self.val_every = train.val_every_steps or train.val_every * batches.per_epoch
        self.done = self.saved = 0  # steps
        self.owes_validation = False  # for the latest step
        self.skips = 0
        self.logbook: Logbook | None = None  # the main process alone has one

    @property
    def epoch(self) -> int:
        """Of the latest step, counted from 1."""
        return math.ceil(self.done / self.batches.per_epoch)

    @property
    def finished(self) -> bool:
        return (self.done >= self.total or self.schedule.gave_up) and not self.owes_validation

    def run(self, logbook: Logbook | None) -> None:
        """A step is taken whole or not at all, so what has been done can be saved whenever the run is stopped."""
        self.logbook = logbook
        with (
            signals.deferred(),
            closing(self.batches.between(self.done, self.total)) as batches,
        ):
            try:
                with signals.errors_as_interruption():
                    self._loop(batches)
            except (signals.Interrupted, UserError, OSError):
                if self.world.is_main and self.saved < self.done and self.skips < MOST_SKIPS_IN_A_ROW:
                    self._write(LAST)  # alone, since the other processes may have left
                    log.info(f"Saved step {self.done}.")
                raise

    def _loop(self, batches: Iterator[Batch]) -> None:
        self._try_validation()
        if self.owes_validation:
            self._validate()
        with closing(Progress(self.done, self.total, self.step.device)) as progress:
            while not self.finished:
                with signals.abandonable(), self.gauges.timing("data_seconds"):
                    batch = next(batches)
                metrics = self._train_on(batch)
                progress.show(self.done, self.epoch, metrics.get("loss", math.nan))
                due = self.owes_validation or self.finished or self.done % self.config.train.save_every == 0
                if due or self.world.from_main(lambda: self.checkpoints.is_overdue(self.config.train.save_minutes)):
                    self._save(LAST)  # before validating, which may take long or meet a broken file
                if self.owes_validation:
                    self._validate()
        if self.schedule.gave_up:
            log.info(f"Stopping: no improvement in {self.config.optim.patience} validations.")

    def _train_on(self, batch: Batch) -> dict[str, float]:
        try:
            with self.gauges.timing("step_seconds"):
                metrics = self.step(batch, self.schedule.factor(self.done))
            self.skips = 0
        except NotFinite as error:
            metrics = {"loss": math.nan}
            self.skips += 1
            names = some(self.batches.names(self.done), 64)
            notice(f"Step {self.done + 1} was skipped, because its {error} is not finite. Its samples: {names}")
            if self.skips >= MOST_SKIPS_IN_A_ROW:
                raise UserError(
                    f"{self.skips} steps in a row were not finite. Check those samples, lower optim.lr, "
                    "or set memory.precision=fp32."
                ) from error
        self.done += 1
        if (
            self.done < self.total
            and self.config.train.max_hours
            and self.world.from_main(lambda: time.monotonic() > self.deadline)
        ):
            log.info(f"Stopping at step {self.done}, as train.max_hours asks. --resume goes on from there.")
            self.total = self.done
        self.owes_validation = self.val_set is not None and (self.done % self.val_every == 0 or self.done == self.total)
        metrics |= self.gauges.read(is_last=self.done == self.total)
        if self.logbook:
            self.logbook.write(self.done, "train", self.epoch, metrics)
        return metrics

    def _try_validation(self) -> None:
        """Fail now, if validation is going to, and not after the first epoch."""
        if self.val_set is None:
            return
        metrics, pictures = self._scored(indices := self.val_set.trial())
        log.info(f"Trial validation on {len(indices)} of {len(self.val_set)}: {metrics_in_words(metrics)}")
        if self.task.has_a_dataset() and (best := self.task.best_metric()[0]) not in {*metrics, "step"}:
            raise UserError(f"The task's `best` names '{best}', but its metrics are {', '.join(metrics)}. Name one.")
        if self.logbook and self.done == 0 and len(indices) == len(self.val_set):
            self.logbook.write(0, "val", 0, metrics)
            self.logbook.show(0, pictures)

    def _scored(self, indices: Sequence[int] | None = None) -> tuple[dict[str, float], dict[str, Array]]:
        assert self.val_set is not None
        with self.step.average.in_place() if self.step.average else nullcontext(), signals.abandonable():
            return self.evaluator.score(self.val_set, indices)

    def _validate(self) -> None:
        metrics, pictures = self._scored()
        log.info(f"Validation at step {self.done}: {metrics_in_words(metrics)}")
        if self.logbook:
            self.logbook.write(self.done, "val", self.epoch, metrics)
            self.logbook.show(self.done, pictures)

        history, score = self.schedule.history, self._score_of(metrics)
        if self.done % self.val_every and self.schedule.follows_validation:
            # The extra validation at a stop must not steer a run that is continued later.
            is_best, roll_back = history.best is None, False
        else:
            is_best, roll_back = history.best is None or history.improves(score), self.schedule.observe(score)
        self.owes_validation = False
        if is_best:
            self._save(BEST)
        if roll_back:
            log.info(f"Back to {BEST}, at {history.factor:.3g} times the first learning rate.")
            self.step.load_state_dict(self.world.from_main(lambda: self.checkpoints.read(BEST)))
        self._save(LAST)

    def _score_of(self, metrics: dict[str, float]) -> float:
        """Lower is better."""
        name, direction = self.task.best_metric()
        return (metrics | {"step": self.done}).get(name, math.nan) * (-1 if direction == "max" else 1)

    def _save(self, name: str) -> None:
        self.world.from_main(lambda: self._write(name))

    def _write(self, name: str) -> None:
        self.saved = self.done  # even if this fails, as a second try would too
        if self.logbook:
            self.logbook.flush()  # first, so that the log never ends before the checkpoint
        place = {"step": self.done, "owes_validation": self.owes_validation}
        history = {"history": dataclasses.asdict(self.schedule.history)}
        self.checkpoints.save(name, self.config, self.record | place | history | self.step.state_dict())

    def restore(self, checkpoint: State) -> None:
        self.step.load_state_dict(checkpoint)
        self.done = self.saved = checkpoint["step"]
        self.owes_validation = checkpoint["owes_validation"] and self.val_set is not None
        self.schedule.history = History(**checkpoint["history"])
