"""Labelled pictures of people, and a data set of them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from onecard.data.images import Array, Reading
from onecard.data.table import Table

JUNK = "-1"  # the identity of Market-1501's bad detections, which no protocol ranks


@dataclass(frozen=True, slots=True)
class Shot:
    """One picture of one person."""

    path: Path
    identity: str
    camera: str | None = None
    reading: Reading = field(default=Reading(), compare=False)
    original: str | None = None  # the first of several identical files, if it is one

    @property
    def name(self) -> str:
        return str(self.path)

    def read(self) -> Array:
        return self.reading.rgb(self.path)


@dataclass(frozen=True)
class People:
    """Any part may be empty. An identity's name means the same person in `query` and `gallery` only."""

    train: list[Shot]
    query: list[Shot]
    gallery: list[Shot]
    val: list[Shot]
    marks_queries: bool = True  # false where every image of a test identity is a query


def people_in(table: Table, reading: Reading, twins: Mapping[str, str]) -> People:
    """Return a table's people, without junk. A `test` row is both sought and in the gallery.

    Identical files are seen from one camera, so that none is another's match.
    """
    cameras: dict[str, str | None] = {}

    def shots(*splits: str) -> list[Shot]:
        return [
            Shot(
                table.root / row["image"],
                row["group"],
                cameras.setdefault(twins.get(row["image"], row["image"]), row.get("camera")),
                reading,
                twins.get(row["image"]),
            )
            for row in table.of(*splits)
            if row["group"] != JUNK
        ]

    return People(
        shots("train"), shots("query", "test"), shots("gallery", "test"), shots("val"), bool(table.of("query"))
    )


def identities_of(shots: Iterable[Shot]) -> list[str]:
    """Return the distinct identities, in numerical order where they are numbers."""
    return sorted({shot.identity for shot in shots}, key=lambda identity: (len(identity), identity))
