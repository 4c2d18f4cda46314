"""Who is trained on, who is sought, and among whom."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal

from onecard.data.reid.people import People, Shot, identities_of
from onecard.messages import UserError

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
        """Return a shot's camera or, without one, its file. Matches from the query's own view do not count."""
        return shot.camera if self.camera_filter and shot.camera is not None else shot.original or shot.path

    def answerable(self) -> list[Shot]:
        """Return the queries that have a match from another view. The others are not scored."""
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
        """Return why nothing can be scored, or None."""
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


def search_of(people: People, protocol: Protocol | Literal["auto"], camera_filter: bool) -> Search:
    """Return a data set's test. `auto` means `official` if the data says which images are the queries."""
    if protocol == "official" and not people.marks_queries:
        raise UserError(
            "eval.protocol=official needs the official queries, which this layout does not mark. "
            "Use the data set as downloaded, or eval.protocol=open_reid."
        )
    if protocol == "open_reid" and people.marks_queries:  # every image of a sought identity becomes a query
        everyone = list(dict.fromkeys(people.gallery + people.query))
        sought = set(identities_of(people.query))
        return Search("open_reid", [shot for shot in everyone if shot.identity in sought], everyone, camera_filter)
    return Search("official" if people.marks_queries else "open_reid", people.query, people.gallery, camera_filter)


def with_a_test(people: People) -> People:
    """Return the people, with validation as their test if they have none."""
    if people.query or people.gallery:
        return people
    test = people.val or published_validation(people.train)
    return People(people.train, test, test, people.val, marks_queries=False)


def published_validation(train: list[Shot]) -> list[Shot]:
    """Return the images that the authors validate on: those of the highest identities, which they also train on."""
    chosen = set(identities_of(train)[-PUBLISHED_VAL_IDENTITIES:])
    return [shot for shot in train if shot.identity in chosen]
