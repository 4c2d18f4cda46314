"""A closer look at a scored split than its metrics give: the worst samples, a constant guess, the field's charts."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, Generic, NamedTuple, TypeVar

from torch import nn

from onecard.data.images import Array
from onecard.trainer.task.samples import Samples
from onecard.trainer.task.types import Best, Direction, Inputs

N = TypeVar("N")  # a note on one sample


class Guess(NamedTuple):
    """What a metric would be without a network."""

    what: str  # such as "predicting road everywhere"
    metric: str
    value: float
    direction: Direction


class Ranked(NamedTuple):
    """A metric for single samples."""

    metric: str
    direction: Direction
    values: Mapping[int, float]  # by the sample's index; one that cannot be scored is left out


class Review(Generic[N]):
    """Collects a note on each sample while a split is scored, and draws conclusions from the notes.

    This one serves a task whose records are dicts of numbers. A task returns its own from `Task.start_review`.
    """

    def __init__(self, task: Any, model: nn.Module, samples: Samples) -> None:
        self.task, self.model, self.samples = task, model, samples
        self.notes: list[N] = []  # in the split's order; only the main process gets them

    def observe(self, inputs: Inputs, outputs: Any, records: list[Any]) -> list[N]:
        """Return a small note for each sample of a batch. `records` are those of `Task.score`."""
        return records

    def constant_guess(self) -> Guess | None:
        """Return the score that any trained network should beat."""
        return None

    def never_predicted(self) -> Sequence[str]:
        """Return the classes that the truth has and no prediction does."""
        return ()

    def by_sample(self) -> Ranked | None:
        """Return each sample's score, which picks the worst ones. A loss is preferred, since it has fewer ties."""
        notes: list[Any] = self.notes
        if len(notes) != min(len(self.samples), self.task.config.data.val_limit or len(self.samples)):
            return None  # the task's records are not one for each sample
        candidates: tuple[Best, ...] = ("loss", "min"), self.task.best
        for name, direction in candidates:
            if all(isinstance(note, Mapping) and isinstance(note.get(name), Real) for note in notes):
                return Ranked(name, direction, {index: float(note[name]) for index, note in enumerate(notes)})
        return None

    def picture(self, index: int, run: Callable[[int], tuple[Inputs, Any]]) -> Array | None:
        """Return a picture of one sample. `run` gives its inputs and outputs, as a batch of one."""
        return next(iter(self.task.pictures(*run(index)).values()), None)

    def files(self, metrics: Mapping[str, float]) -> dict[str, bytes]:
        """Return the charts and tables that `onecard eval` writes, by their file names."""
        return {}
