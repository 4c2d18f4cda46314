"""People as the network takes them: augmented pairs for training, single resized images for everything else."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from onecard.data.images import Array, Size, normalise, resize
from onecard.data.reid.people import Shot
from onecard.data.reid.protocols import Search
from onecard.data.reid.sampler import PairSampler
from onecard.data.reid.transforms import Erasing, augment
from onecard.trainer.task import Sample, Samples, Seeds

PREVIEW_QUERIES, PREVIEW_MATCHES = 6, 3
_FEW = 160  # images, all of which the trial validation ranks


def as_input(rgb: Array, size: Size) -> Tensor:
    return torch.from_numpy(normalise(resize(rgb, size)))


def photo(shot: Shot, rng: np.random.Generator) -> Sample:
    """Read an image as it is on disk."""
    return {"photo": shot.read()}


@dataclass
class PersonPairs(Samples):
    """Each appearance of an image is augmented afresh."""

    sampler: PairSampler
    size: Size
    erasing: Erasing

    def __len__(self) -> int:
        return len(self.sampler)

    def name(self, index: int) -> str:
        return f"a pair with {self.sampler.anchor(index).path}"

    def order(self, rng: np.random.Generator) -> Sequence[int]:
        return self.sampler.order(rng)

    def sample(self, index: int, seeds: Seeds) -> Sample:
        anchor, partner = self.sampler.pair(index, seeds)
        rng = seeds.at(index).rng()
        first, second = (
            torch.from_numpy(normalise(augment(shot.read(), self.size, self.erasing, rng)))
            for shot in (anchor, partner)
        )
        return {"first": first, "second": second, "same": torch.tensor(int(anchor.identity == partner.identity))}


@dataclass(frozen=True, slots=True)
class SearchRole:
    """An image's part in a search."""

    place: int  # in the data set's order, which settles ties
    identity: int
    view: int
    is_query: bool
    in_gallery: bool


class Candidates(Samples):
    """Every image of a search, once.

    A few queries and their matches come first, so that the trial validation has a small search of its own.
    """

    def __init__(self, search: Search, size: Size) -> None:
        self.size = size
        queries, gallery = set(search.query), set(search.gallery)
        identities: dict[str, int] = {}
        views: dict[Hashable, int] = {}
        roles = {
            shot: SearchRole(
                place,
                identities.setdefault(shot.identity, len(identities)),
                views.setdefault(search.view(shot), len(views)),
                shot in queries,
                shot in gallery,
            )
            for place, shot in enumerate(dict.fromkeys(search.gallery + search.query))
        }
        preview = _preview(search)
        self.shots = list(dict.fromkeys([*preview, *roles]))
        self.roles = [roles[shot] for shot in self.shots]
        self.trial_size = len(self.shots if len(self.shots) <= _FEW else preview)

    def __len__(self) -> int:
        return len(self.shots)

    def name(self, index: int) -> str:
        return str(self.shots[index].path)

    def trial(self) -> Sequence[int]:
        return range(self.trial_size)

    def sample(self, index: int, seeds: Seeds) -> Sample:
        return {"image": as_input(self.shots[index].read(), self.size), "role": self.roles[index]}


def _preview(search: Search) -> list[Shot]:
    """Return a few queries, and a few matches of each."""
    one_each = list({shot.identity: shot for shot in search.answerable()}.values())
    queries = one_each[:: max(1, len(one_each) // PREVIEW_QUERIES)][:PREVIEW_QUERIES]
    images = defaultdict(list)
    for shot in search.gallery:
        images[shot.identity].append(shot)
    shots = list(queries)
    for query in queries:
        matches = (shot for shot in images[query.identity] if search.view(shot) != search.view(query))
        shots += islice(matches, PREVIEW_MATCHES)
    return shots
