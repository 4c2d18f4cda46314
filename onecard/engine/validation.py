"""Validation during training: the trial before the first step, and the score that picks best.pt."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from onecard.data.images import Array
from onecard.engine import signals
from onecard.engine.evaluation import Evaluator
from onecard.engine.logbook import Logbook
from onecard.engine.progress import metrics_in_words
from onecard.engine.recipe import Average
from onecard.messages import UserError, log
from onecard.tasks.base import Samples


@dataclass
class Validation:
    evaluator: Evaluator
    samples: Samples
    average: Average | None  # which is scored in place of the weights

    def score(self, indices: Sequence[int] | None = None) -> tuple[dict[str, float], dict[str, Array]]:
        """Return the metrics and the pictures."""
        with self.average.in_place() if self.average else nullcontext(), signals.abandonable():
            return self.evaluator.score(self.samples, indices)

    def lower_is_better(self, metrics: dict[str, float], step: int) -> float:
        """Return the metric that the task's `best` names, negated if it should rise."""
        name, direction = self.evaluator.task.best
        return (metrics | {"step": step}).get(name, math.nan) * (-1 if direction == "max" else 1)

    def try_out(self, step: int, logbook: Logbook | None) -> None:
        """Score a few samples, so that a validation that is going to fail does so now and not after an epoch."""
        task = self.evaluator.task
        metrics, pictures = self.score(indices := self.samples.trial())
        log.info(f"Trial validation on {len(indices)} of {len(self.samples)}: {metrics_in_words(metrics)}")
        if task.has_a_dataset() and (best := task.best[0]) not in {*metrics, "step"}:
            raise UserError(f"The task's `best` names '{best}', but its metrics are {', '.join(metrics)}. Name one.")
        if logbook and step == 0 and len(indices) == len(self.samples):
            logbook.write(0, "val", 0, metrics)
            logbook.show(0, pictures)
