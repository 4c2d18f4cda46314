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
from onecard.data.reid.pictures import Verdict, ranked_row
from onecard.data.reid.ranking import Verify, rank
from onecard.messages import notice
from onecard.models.reid.network import VerificationHead
from onecard.tasks.reid.samples import PREVIEW_QUERIES, Candidates, Role

Record = tuple[Role, Array]  # an image's part in the search, and its features
_PICTURED = 8


def verifier(head: VerificationHead) -> Verify:
    """The head on the host, where the features are: ranking takes nothing from the card."""
    return copy.deepcopy(head).cpu().eval().dissimilarity


def summarise(records: Sequence[Record], head: VerificationHead, depth: int, single_shot: bool) -> dict[str, float]:
    records = sorted(records, key=lambda record: record[0].place)
    if not all(np.isfinite(features).all() for _, features in records):
        notice("Some features are not finite, so nothing was ranked. Check the weights, or try memory.precision=fp32.")
        return {"map": math.nan}
    query, query_labels = _stacked([record for record in records if record[0].is_query])
    gallery, gallery_labels = _stacked([record for record in records if record[0].in_gallery])
    rankings = rank(query, gallery, verifier(head), depth)
    return evaluate(rankings, query_labels, gallery_labels, cascade=depth > 0, single_shot=single_shot)


def _stacked(records: Sequence[Record]) -> tuple[Tensor, Labels]:
    labels = Labels(np.array([role.identity for role, _ in records]), np.array([role.view for role, _ in records]))
    return torch.from_numpy(np.stack([features for _, features in records])), labels


def ranking_picture(candidates: Candidates, records: Sequence[Record]) -> dict[str, Array]:
    """A few queries, each with its nearest images in the whole gallery, as the first stage's metrics see them."""
    if not all(np.isfinite(features).all() for _, features in records):
        return {}
    shots = {role.place: shot for role, shot in zip(candidates.roles, candidates.shots, strict=True)}
    queries = [record for record in records if record[0].is_query][:PREVIEW_QUERIES]
    gallery = sorted((record for record in records if record[0].in_gallery), key=lambda record: record[0].place)
    rows = []
    for (query, _), ranking in zip(queries, rank(_stacked(queries)[0], _stacked(gallery)[0]), strict=True):
        others = (gallery[index][0] for index in ranking.by_distance)
        scored = (other for other in others if (other.identity, other.view) != (query.identity, query.view))
        found: list[tuple[Array, Verdict]] = [
            (shots[other.place].read(), "match" if other.identity == query.identity else "wrong")
            for other in islice(scored, _PICTURED)
        ]
        rows.append(ranked_row(shots[query.place].read(), found))
    caption = f"Nearest of all {len(gallery):,} gallery images, without matches from the query's camera"
    return {"ranking": captioned(grid(rows, columns=1), caption)}
