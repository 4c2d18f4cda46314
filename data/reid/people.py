"""Labelled pictures of people, and a data set of them as it lies on disk."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from onecard.data.images import Array, Reading, read_rgb

JUNK = "-1"  # the identity of Market-1501's bad detections, which no protocol ranks


@dataclass(frozen=True, slots=True)
class Shot:
    """One picture of one person."""

    path: Path
    identity: str
    camera: str | None = None
    reading: Reading = field(default=Reading(), compare=False)

    @property
    def name(self) -> str:
        return str(self.path)

    def read(self) -> Array:
        return read_rgb(self.path, self.reading.bits)


@dataclass(frozen=True)
class People:
    """Any part may be empty. An identity's name means the same person in `query` and `gallery` only."""

    train: list[Shot]
    query: list[Shot] = field(default_factory=list)
    gallery: list[Shot] = field(default_factory=list)
    val: list[Shot] = field(default_factory=list)
    marks_queries: bool = True  # false where every image of a test identity is a query

    def map(self, change: Callable[[list[Shot]], list[Shot]]) -> "People":
        train, query, gallery, val = map(change, (self.train, self.query, self.gallery, self.val))
        return People(train, query, gallery, val, self.marks_queries)


def identities_of(shots: Iterable[Shot]) -> list[str]:
    """Without repeats, and in numerical order where they are numbers."""
    return sorted({shot.identity for shot in shots}, key=lambda identity: (len(identity), identity))
