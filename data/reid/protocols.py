"""Who is trained on, who is sought, and among whom."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal

from onecard.data.reid.people import People, Shot, identities_of
from onecard.data.splits import HoldOut
from onecard.messages import UserError, notice

Protocol = Literal["official", "open_reid"]
PUBLISHED_VAL_IDENTITIES = 100


@dataclass(frozen=True)
class Search:
    """Queries and a gallery. Under `open_reid`, each query is in the gallery too."""

    protocol: Protocol
    query: list[Shot]
    gallery: list[Shot]
    camera_filter: bool = True

    def view(self, shot: Shot) -> Hashable:
        """A match from the query's own view does not count. Without a camera, that rules out the query alone."""
        return shot.camera if self.camera_filter and shot.camera is not None else shot.path

    def answerable(self) -> list[Shot]:
        """The queries that have a match from another view. The others are skipped."""
        views = defaultdict(set)
        for shot in self.gallery:
            views[shot.identity].add(self.view(shot))
        return [shot for shot in self.query if views[shot.identity] - {self.view(shot)}]

    def describe(self) -> str:
        filters = self.camera_filter and any(shot.camera is not None for shot in self.query)
        return (
            f"{self.protocol} protocol, {len(self.query):,} queries ({len(self.answerable()):,} with a match) "
            f"against {len(self.gallery):,} images, same-camera matches {'ignored' if filters else 'counted'}"
        )

    def problem(self) -> str | None:
        """Why nothing can be scored, if that is so."""
        if not self.query:
            return "it has no images. Check data.root, data.split and data.val_fraction."
        if self.answerable():
            return None
        if Search(self.protocol, self.query, self.gallery, camera_filter=False).answerable():
            return (
                "every match comes from its query's own camera, and the protocol ignores those as too easy. "
                "Set eval.camera_filter=false to count them."
            )
        return "no query's identity has another image in the gallery. Give each person one name, and several images."


def all_against_all(shots: list[Shot], camera_filter: bool) -> Search:
    return Search("open_reid", shots, shots, camera_filter)


def search_of(people: People, protocol: Protocol | Literal["auto"], camera_filter: bool) -> Search:
    """A data set's test. `auto` is `official` wherever the data says which images are the queries."""
    if not people.marks_queries:
        if protocol == "official":
            raise UserError(
                "eval.protocol=official needs the official queries, which this layout does not mark. "
                "Use the data set as downloaded, or eval.protocol=open_reid."
            )
        return Search("open_reid", people.query, people.gallery, camera_filter)
    if protocol != "open_reid":
        return Search("official", people.query, people.gallery, camera_filter)
    everyone, sought = list(dict.fromkeys(people.gallery + people.query)), set(identities_of(people.query))
    return Search("open_reid", [shot for shot in everyone if shot.identity in sought], everyone, camera_filter)


def with_validation(people: People, hold_out: HoldOut) -> People:
    """Hold out whole identities if a fraction asks for it, or if the data has nothing else to be scored on.

    Where there is no test, validation stands in for it.
    """
    train, val, fraction = people.train, people.val, hold_out.fraction
    if train and (fraction or (fraction is None and not val and not people.query)):
        train, val = _held_out(train, hold_out)
    if people.query:
        return People(train, people.query, people.gallery, val, people.marks_queries)
    test = val or published_validation(train)
    return People(train, test, test, val, marks_queries=False)


def _held_out(shots: list[Shot], hold_out: HoldOut) -> tuple[list[Shot], list[Shot]]:
    identities = identities_of(shots)
    if len(identities) < 4:  # training needs two, and a ranking of one person is always right
        notice(f"{len(identities)} identities are too few to hold any out.")
        return shots, []
    held = set(hold_out.split(identities, str, least=2)[1])
    return [shot for shot in shots if shot.identity not in held], [shot for shot in shots if shot.identity in held]


def published_validation(train: list[Shot]) -> list[Shot]:
    """The authors validate on the highest training identities, which they also train on."""
    chosen = set(identities_of(train)[-PUBLISHED_VAL_IDENTITIES:])
    return [shot for shot in train if shot.identity in chosen]
