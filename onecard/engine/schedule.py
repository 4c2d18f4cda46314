"""Learning-rate schedules, and the record of validation scores on which one of them depends."""

import math
from dataclasses import dataclass

from onecard.config.schema import OptimConfig


@dataclass
class History:
    best: float | None = None  # lower is better: a score that should rise is negated
    misses: int = 0  # validations since the best one
    factor: float = 1.0  # the rollback schedule's, now and at the best validation
    best_factor: float = 1.0

    def improves(self, score: float) -> bool:
        return math.isfinite(score) and (self.best is None or score < self.best)


@dataclass
class Schedule:
    """`step` multiplies the rate by gamma after each milestone, in epochs.

    `linear` keeps it until the first milestone (by default, one epoch) and then takes it down in equal
    steps, to reach zero just after the last epoch.

    `rollback` returns to the best model and optimiser after 2, 4, 6... validations without improvement,
    multiplies that model's rate by gamma, gamma^2, gamma^3..., and stops after `patience` of them.
    """

    optim: OptimConfig
    epochs: int
    history: History

    @property
    def follows_validation(self) -> bool:
        return self.optim.schedule == "rollback"

    @property
    def gave_up(self) -> bool:
        return self.follows_validation and self.history.misses >= self.optim.patience

    def factor(self, epoch: int) -> float:
        """What the rates are multiplied by in an epoch, counted from 0."""
        if self.optim.schedule == "step":
            return self.optim.gamma ** sum(epoch >= milestone for milestone in self.optim.milestones)
        if self.optim.schedule == "linear":
            steady = min(min(self.optim.milestones, default=1), self.epochs)
            return 1 - max(0, epoch + 1 - steady) / (self.epochs - steady + 1)
        return self.history.factor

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
