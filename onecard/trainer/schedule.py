"""Learning-rate schedules, and the record of validation scores on which one of them depends."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from onecard.config.schema import OptimConfig


@dataclass
class History:
    """The validation scores so far, as far as best.pt and the `rollback` schedule need them."""

    best: float | None = None  # lower is better: a score that should rise is negated
    misses: int = 0  # validations since the best one
    factor: float = 1.0  # the rollback schedule's, now and at the best validation
    best_factor: float = 1.0

    def improves(self, score: float) -> bool:
        """Return whether `score` is finite and lower than the best so far."""
        return math.isfinite(score) and (self.best is None or score < self.best)


@dataclass
class LRSchedule:
    """The learning-rate schedule that `optim.schedule` names. docs/configuration.md describes each.

    `own` is the task's own schedule. It takes the step and the number of steps, and is used unless it returns None.
    """

    optim: OptimConfig
    epochs: int
    per_epoch: int
    history: History
    own: Callable[[int, int], float | None] = lambda step, steps: None

    @property
    def follows_validation(self) -> bool:
        """Return whether the validation scores steer the rate."""
        return self.optim.schedule == "rollback"

    @property
    def gave_up(self) -> bool:
        """Return whether the run should stop, after `optim.patience` validations without improvement."""
        return self.follows_validation and self.history.misses >= self.optim.patience

    def factor(self, step: int) -> float:
        """Return the factor for the learning rates in a step, which is counted from 0."""
        optim, epoch, steps = self.optim, step // self.per_epoch, self.epochs * self.per_epoch
        warm = min(1, (step + 1) / max(1, optim.warmup_steps))
        progress = min(1, max(0, step - optim.warmup_steps) / max(1, steps - optim.warmup_steps))
        if (own := self.own(step, steps)) is not None:
            return warm * own
        if optim.schedule == "cosine":
            return warm * (1 + math.cos(math.pi * progress)) / 2
        if optim.schedule == "poly":
            return warm * (1 - progress) ** optim.power
        if optim.schedule == "step":
            return warm * optim.gamma ** sum(epoch >= milestone for milestone in optim.milestones)
        if optim.schedule == "linear":
            steady = min(min(optim.milestones, default=1), self.epochs)
            return warm * (1 - max(0, epoch + 1 - steady) / (self.epochs - steady + 1))
        return warm * self.history.factor

    def observe(self, score: float) -> bool:
        """Record a validation, and return whether to go back to the best checkpoint."""
        history = self.history
        if history.improves(score):
            history.best, history.misses, history.best_factor = score, 0, history.factor
            return False
        history.misses += 1
        if not self.follows_validation or history.misses % 2 or self.gave_up or history.best is None:
            return False
        history.factor = history.best_factor * self.optim.gamma ** (history.misses // 2)
        return True
