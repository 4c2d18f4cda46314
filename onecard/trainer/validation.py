"""Validation during training: the trial before the first step, and the score that picks best.pt."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch

from onecard.data.images import Array
from onecard.messages import UserError, log, notice
from onecard.trainer import signals
from onecard.trainer.buffers import copy_to_host
from onecard.trainer.evaluation import Evaluator
from onecard.trainer.logbook import Logbook
from onecard.trainer.progress import metrics_in_words
from onecard.trainer.recipe import Average
from onecard.trainer.task import Review, Samples, Task

_SEARCHED = 256  # samples, for one that spoils a mean
_OTHER_WEIGHTS = 8  # random ones that are tried before a score is blamed on the data


class Validation:
    """Scores the validation split. If there is an `average` of the weights, it is scored in their place."""

    def __init__(self, evaluator: Evaluator, samples: Samples, average: Average | None) -> None:
        self.evaluator, self.samples, self.average = evaluator, samples, average
        self.task = evaluator.task
        self.metric, self.direction = self.task.best
        if self.direction not in ("min", "max"):
            raise UserError(f"The task's `best` is {self.task.best}. Its second entry must be 'min' or 'max'.")

    def score(
        self, indices: Sequence[int] | None = None, review: Review[Any] | None = None
    ) -> tuple[dict[str, float], dict[str, Array]]:
        """Score the samples at `indices`, or the whole split, and return the metrics and the pictures."""
        with self.average.in_place() if self.average else nullcontext(), signals.abandonable():
            return self.evaluator.score(self.samples, indices, review)

    def lower_is_better(self, metrics: dict[str, float], step: int) -> float:
        """Return the metric that the task's `best` names, negated if it should rise."""
        return (metrics | {"step": step}).get(self.metric, math.nan) * (-1 if self.direction == "max" else 1)

    def try_out(self, step: int, logbook: Logbook | None) -> None:
        """Score a few samples, so that a validation that is going to fail does so now and not after an epoch."""
        metrics, pictures = self.score(indices := self.samples.trial())
        log.info(f"Trial validation on {len(indices)} of {len(self.samples)}: {metrics_in_words(metrics)}")
        if self.metric not in {*metrics, "step"} and all(map(math.isfinite, metrics.values())):
            if self.task.best is not Task.best:
                raise UserError(
                    f"The task's `best` names '{self.metric}', but its metrics are {', '.join(metrics)}. Name one."
                )
            notice(f"The task has no `best`, so best.pt is the latest. Name one of {', '.join(metrics)} in it.")
            self.metric, self.direction = "step", "max"
        if step == 0 and self.metric != "step":
            self._require_a_finite_score(math.isfinite(self.lower_is_better(metrics, step)))
        if logbook and step == 0 and len(indices) == len(self.samples):
            logbook.write(0, "val", 0, metrics)
            logbook.show(0, pictures)

    def _require_a_finite_score(self, trial_is_finite: bool) -> None:
        """Raise a UserError if no weights can have a finite score on this split."""
        remedy = "Check its labels, choose other data with data.val_fraction, or set train.validate=false."
        if type(self.task).summarise is Task.summarise:  # a mean, which one sample spoils
            index = self._first_not_finite()
            if index is not None and not self._is_finite_with_other_weights([index]):
                raise UserError(
                    f"The {self.metric} of {self.samples.name(index)} is not finite, whatever the weights, so every "
                    f"validation would give nan. {remedy}"
                )
        elif not (trial_is_finite or self._is_finite_with_other_weights(self.samples.trial()) or self._is_finite(None)):
            raise UserError(
                f"The validation split's {self.metric} is nan, whatever the weights, so no best weights could be "
                f"chosen. It starts with {self.samples.name(0)}. {remedy}"
            )

    def _first_not_finite(self) -> int | None:
        """Return the first sample whose score is not finite, or None if the first few hundred are."""
        indices = range(len(self.samples))[: self.task.config.data.val_limit][:_SEARCHED]
        start, size = 0, 8
        while (block := indices[start : start + size]) and self._is_finite(block):
            start, size = start + size, 2 * size
        while len(block) > 1:
            first, second = block[: len(block) // 2], block[len(block) // 2 :]
            block = second if self._is_finite(first) else first
        return block[0] if block else None

    def _is_finite(self, indices: Sequence[int] | None) -> bool:
        with signals.abandonable():
            metrics, _ = self.evaluator.score(self.samples, indices)
        return math.isfinite(self.lower_is_better(metrics, 0))

    @torch.no_grad()
    def _is_finite_with_other_weights(self, indices: Sequence[int]) -> bool:
        """Return whether any of a few random sets of weights gives these samples a finite score.

        An untrained network may overflow, or leave a metric such as precision without a denominator.
        """
        parameters = [parameter for parameter in self.evaluator.model.parameters() if parameter.requires_grad]
        saved, generator = copy_to_host(parameters), torch.Generator()
        try:
            for seed in range(_OTHER_WEIGHTS):
                generator.manual_seed(seed // 2)
                for parameter in parameters:  # with both signs, so that every output takes both
                    parameter.copy_(torch.randn(parameter.shape, generator=generator) * 0.01 * (-1) ** seed)
                if self._is_finite(indices):
                    return True
            return False
        finally:
            for parameter, value in zip(parameters, saved, strict=True):
                parameter.copy_(value)
