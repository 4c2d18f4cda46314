"""CMC and mean average precision by Market-1501's rules, and classic CUHK03's single-shot CMC. All are in percent."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from onecard.data.images import Array
from onecard.data.reid.ranking import Ranking
from onecard.data.seeds import Seeds

RANKS = (1, 5, 10)
SINGLE_SHOT_DRAWS = 10


@dataclass(frozen=True)
class Labels:
    """Integer codes, one for each image."""

    identities: Array
    cameras: Array


def match_ranks(order: Array, identity: int, camera: int, gallery: Labels) -> Array:
    """Return the ranks of a query's matches, from 1, after the matches from its own camera are removed."""
    places = np.flatnonzero((gallery.identities == identity)[order])
    removed = gallery.cameras[order[places]] == camera
    return (places + 1 - np.cumsum(removed))[~removed]


def query_scores(ranks: Array) -> dict[str, float]:
    """Return one query's scores.

    `map` takes the precision at each match. `map_trapezoid` averages that with the precision just before it.
    """
    found = np.arange(1, len(ranks) + 1)
    at, before = found / ranks, np.where(ranks > 1, (found - 1) / np.maximum(ranks - 1, 1), 1)
    precisions = {"map": float(at.mean()), "map_trapezoid": float((at + before).mean() / 2)}
    return precisions | {f"rank{k}": float(ranks[0] <= k) for k in RANKS}


def single_shot_scores(
    order: Array, identity: int, camera: int, gallery: Labels, rng: np.random.Generator
) -> dict[str, float]:
    """Return the CMC over galleries of one random image for each identity, none of them from the query's camera."""
    ranked = gallery.identities[order[gallery.cameras[order] != camera]]
    places = np.argsort(ranked, kind="stable")
    people, starts, counts = np.unique(ranked[places], return_index=True, return_counts=True)
    drawn = places[starts + rng.integers(counts, size=(SINGLE_SHOT_DRAWS, len(people)))]
    ahead = (drawn < drawn[:, people == identity]).sum(1)
    return {f"single_shot_rank{k}": float((ahead < k).mean()) for k in RANKS}


def evaluate(
    rankings: Iterable[Ranking], query: Labels, gallery: Labels, cascade: bool, single_shot: bool = False
) -> dict[str, float]:
    """Return the mean scores of the queries that have a match. The second stage's names start with `cascade_`."""
    sums, valid = defaultdict[str, float](float), 0
    for ranking, identity, camera in zip(rankings, query.identities, query.cameras, strict=True):
        if not (gallery.cameras[gallery.identities == identity] != camera).any():
            continue
        valid += 1
        stages = {"": ranking.by_distance} | ({"cascade_": ranking.by_cascade} if cascade else {})
        for prefix, order in stages.items():
            scores = query_scores(match_ranks(order, identity, camera, gallery))
            if single_shot:
                scores |= single_shot_scores(order, identity, camera, gallery, Seeds(0).at("shots", valid).rng())
            for name, score in scores.items():
                sums[prefix + name] += score
    return {name: 100 * total / valid for name, total in sums.items()} | {"valid_queries": valid}
