"""Signs that a run is going wrong. Each is a notice: the run goes on, since only the user can judge it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from onecard.messages import notice, some
from onecard.trainer.logbook import read_log
from onecard.trainer.run_state import RunState
from onecard.trainer.task import Review, Task

FIRST_CHECK = 100  # steps after the warm-up; before that, a healthy run may show any of these signs
_RARE_CLASSES_SHARE, _RARE_CLASSES_STEPS = 0.25, 2000  # rare classes are learnt late: after either
_MARGIN = 0.01  # by which a score must beat a constant guess
_LEAST_FALL, _CLEAR_FALL, _CLEAR_RISE = 0.001, 0.1, 0.5  # as shares of the first loss


def score_warnings(review: Review[Any], metrics: Mapping[str, float], rare_classes: bool = True) -> Iterator[str]:
    """Yield a warning if the score is no better than a constant guess, and if some classes are never predicted."""
    if (guess := review.constant_guess()) and (score := metrics.get(guess.metric)) is not None:
        gain = score - guess.value if guess.direction == "max" else guess.value - score
        is_perfect = math.isclose(guess.value, 100 if guess.direction == "max" else 0)  # so nothing could beat it
        if gain <= _MARGIN * guess.value and not is_perfect:
            yield (
                f"{guess.metric} is {score:.4g}, which is no better than {guess.what} ({guess.value:.4g}). If more "
                "training does not change that, look at the labels with `onecard data`, and check optim.lr."
            )
    if rare_classes and (names := list(review.never_predicted())):
        yield (
            f"{len(names)} class(es) of the truth are never predicted: {some(names, 8)}. A rare class may need more "
            "training. `onecard data` shows each class's share of the training labels."
        )


def loss_warning(losses: Sequence[float], is_fine_tuning: bool) -> str | None:
    """Return a warning if the loss has clearly risen or clearly not fallen, and None if the noise leaves that open.

    Trained weights may have little left to gain, so for them only a clear rise counts.
    """
    values = np.array([loss for loss in losses if math.isfinite(loss)])
    if len(values) < FIRST_CHECK // 2:
        return None
    recent = values[-len(values) // 4 :]
    # A loss may fall within a few steps and then stay level, or fall slowly under much noise.
    starts = {count: float(values[:count].mean()) for count in (1, 5, len(recent))}
    first, last, highest = starts[len(recent)], float(recent.mean()), max(starts.values())
    if np.quantile(recent, 0.25) > highest + _CLEAR_RISE * abs(highest):
        return f"has risen from {starts[5]:.4g} to {last:.4g}. Lower optim.lr, or set optim.warmup_steps"

    def noise(count: int) -> float:
        """Return the standard error of the difference between `last` and a mean of `count` losses."""
        return float(recent.std()) * math.sqrt(1 / count + 1 / len(recent))

    has_fallen = any(start - last > max(3 * noise(n), _LEAST_FALL * abs(start)) for n, start in starts.items())
    may_have_fallen = first - last + 2 * noise(len(recent)) >= _CLEAR_FALL * abs(first)
    if is_fine_tuning or has_fallen or may_have_fallen:
        return None
    return (
        f"is not falling: it was {first:.4g} at the start, and is {last:.4g} now. Check optim.lr, look at the labels "
        "with `onecard data`, and try train.overfit=true"
    )


class Watch:
    """Follows a run's training loss, and warns once if it does not fall.

    Args:
        term: The logged loss that should fall, if there is one.
        earlier: What a resumed run has logged, by step.
    """

    def __init__(self, task: Task[Any], term: str | None, earlier: Mapping[int, Mapping[str, float]]) -> None:
        self.term, self.warmup = term, task.config.optim.warmup_steps
        self.is_fine_tuning = task.starts_from_trained_weights()
        self.losses = [metrics[term] for metrics in earlier.values() if term and term in metrics]

    def after_step(self, step: int, metrics: Mapping[str, float], is_last: bool) -> None:
        """Judge the loss at 100, 200, 400, ... steps after the warm-up and at the end, until it has a warning."""
        if not self.term:
            return
        self.losses.append(metrics.get(self.term, math.nan))
        rounds, rest = divmod(step - self.warmup, FIRST_CHECK)
        is_due = rounds > 0 and (is_last or (rest == 0 and rounds.bit_count() == 1))
        if is_due and (warning := loss_warning(self.losses, self.is_fine_tuning)):
            notice(f"After {step:,} steps, the training {self.term} {warning}.")
            self.term = None


def watch_run(state: RunState) -> Watch:
    """Return the `Watch` for a run that starts or resumes. It does nothing outside the main process."""
    term = state.step.task.watched_loss
    if not state.logbook or (term == "loss" and len(state.step.updates) > 1):  # a GAN's losses need not fall
        return Watch(state.step.task, None, {})
    return Watch(state.step.task, term, read_log(state.logbook.folder)["train"])


def judge_validation(review: Review[Any], metrics: Mapping[str, float], step: int, total_steps: int) -> None:
    """Print the warnings about a validation's scores, if the run has taken enough steps to be judged."""
    if step - review.task.config.optim.warmup_steps >= FIRST_CHECK:
        rare_classes = step >= min(_RARE_CLASSES_SHARE * total_steps, _RARE_CLASSES_STEPS)
        for warning in score_warnings(review, metrics, rare_classes):
            notice(f"After {step:,} steps, {warning}")
