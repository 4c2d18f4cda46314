"""From the features of a search's images to its metrics and its picture. All of it runs on the host."""

import copy
import math
from collections.abc import Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from onecard.data.images import Array
from onecard.data.pictures import captioned, grid
from onecard.data.reid.metrics import Labels, evaluate
from onecard.data.reid.pictures import MatchKind, ranked_row
from onecard.data.reid.ranking import Verify, rank
from onecard.messages import notice
from onecard.models.reid.network import VerificationHead
from onecard.tasks.reid.samples import PREVIEW_QUERIES, Candidates, SearchRole
from onecard.trainer.task import Pictures

Record = tuple[SearchRole, Array]  # an image's part in the search, and its features
_PICTURED = 8


def verifier(head: VerificationHead) -> Verify:
    """Return the head's `dissimilarity` on the host, where the features are. Ranking takes nothing from the card."""
    return copy.deepcopy(head).cpu().eval().dissimilarity


def summarise(records: Sequence[Record], head: VerificationHead, depth: int, single_shot: bool) -> dict[str, float]:
    records = sorted(records, key=lambda record: record[0].place)
    if not are_finite(records):
        notice("Some features are not finite, so nothing was ranked. Check the weights, or try memory.precision=fp32.")
        return {"map": math.nan}
    query, query_labels = stacked([record for record in records if record[0].is_query])
    gallery, gallery_labels = stacked(gallery_of(records))
    rankings = rank(query, gallery, verifier(head), depth)
    return evaluate(rankings, query_labels, gallery_labels, cascade=depth > 0, single_shot=single_shot)


def are_finite(records: Sequence[Record]) -> bool:
    return all(np.isfinite(features).all() for _, features in records)


def gallery_of(records: Sequence[Record]) -> list[Record]:
    """Return the gallery's records in the data set's order, which settles ties."""
    return sorted((record for record in records if record[0].in_gallery), key=lambda record: record[0].place)


def stacked(records: Sequence[Record]) -> tuple[Tensor, Labels]:
    """Return the records' features and their labels."""
    labels = Labels(np.array([role.identity for role, _ in records]), np.array([role.view for role, _ in records]))
    return torch.from_numpy(np.stack([features for _, features in records])), labels


def ranking_picture(samples: Candidates, records: Sequence[Record]) -> Pictures:
    """Draw a few queries, each with its nearest images in the whole gallery, as the first stage's metrics see them."""
    if not are_finite(records):
        return {}
    rows = ranked_rows(samples, records, [record for record in records if record[0].is_query][:PREVIEW_QUERIES])
    caption = f"Nearest of all {len(gallery_of(records)):,} gallery images, without matches from the query's camera"
    return {"ranking": captioned(grid(rows, columns=1), caption)}


def ranked_rows(candidates: Candidates, records: Sequence[Record], queries: Sequence[Record]) -> list[Array]:
    """Return a picture of each query beside its nearest gallery images."""
    shots = {role.place: shot for role, shot in zip(candidates.roles, candidates.shots, strict=True)}
    gallery, rows = gallery_of(records), []
    for (query, _), ranking in zip(queries, rank(stacked(queries)[0], stacked(gallery)[0]), strict=True):
        others = (gallery[index][0] for index in ranking.by_distance)
        scored = (other for other in others if (other.identity, other.view) != (query.identity, query.view))
        found: list[tuple[Array, MatchKind]] = [
            (shots[other.place].read(), "match" if other.identity == query.identity else "wrong")
            for other in islice(scored, _PICTURED)
        ]
        rows.append(ranked_row(shots[query.place].read(), found))
    return rows
