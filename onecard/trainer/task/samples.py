"""A split of a data set, as the trainer reads it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onecard.data.seeds import Seeds

# Its tensors are stacked and sent to the device; any other value is listed and stays on the host.
Sample = dict[str, Any]


class Samples(ABC):
    """A split of a data set. It is sent to worker processes, so it holds paths, not pixels."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def name(self, index: int) -> str:
        """Return what messages call a sample: usually its file."""

    @abstractmethod
    def sample(self, index: int, seeds: Seeds) -> Sample:
        """Read and augment one sample.

        All that is random or data-dependent is drawn or computed here, from `seeds.at(index).rng()`.
        `seeds` changes with the epoch in training, and is fixed in evaluation.
        """

    def order(self, rng: np.random.Generator) -> Sequence[int]:
        """Return the indices of one training epoch, in order."""
        return rng.permutation(len(self)).tolist()

    def trial(self) -> Sequence[int]:
        """Return the few samples that the short validation before training scores."""
        return range(min(2, len(self)))


class Listed(Samples):
    """A list of items that each have a `name`. An item's sample is `read(item, rng, *arguments)`."""

    def __init__(self, items: Sequence[Any], read: Callable[..., Sample], *arguments: Any) -> None:
        self.items, self.read, self.arguments = items, read, arguments

    def __len__(self) -> int:
        return len(self.items)

    def name(self, index: int) -> str:
        return self.items[index].name

    def sample(self, index: int, seeds: Seeds) -> Sample:
        return self.read(self.items[index], seeds.at(index).rng(), *self.arguments)

    def trial(self) -> Sequence[int]:
        """Return all of a tiny split, so that its curve starts before the first step."""
        return range(len(self)) if len(self) <= 8 else super().trial()


class Limited(Samples):
    """So many of a split's samples: the same ones in every run, from all over it, and in the order that it asks for."""

    def __init__(self, whole: Samples, count: int) -> None:
        self.whole, self.chosen = whole, sorted(whole.order(Seeds(0).at("limit").rng())[:count])

    def __len__(self) -> int:
        return len(self.chosen)

    def name(self, index: int) -> str:
        return self.whole.name(self.chosen[index])

    def sample(self, index: int, seeds: Seeds) -> Sample:
        return self.whole.sample(self.chosen[index], seeds)

    def order(self, rng: np.random.Generator) -> Sequence[int]:
        places = {index: place for place, index in enumerate(self.chosen)}
        return [places[index] for index in self.whole.order(rng) if index in places]
