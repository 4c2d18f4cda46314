"""From the features of a search's images to its metrics and its picture. All of it runs on the host."""

import copy
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from onecard.data.images import Array, denormalise
from onecard.data.pictures import captioned, grid
from onecard.data.reid.metrics import Labels, evaluate
from onecard.data.reid.pictures import Verdict, ranked_row
from onecard.data.reid.ranking import Verify, rank
from onecard.messages import notice
from onecard.models.reid.network import VerificationHead
from onecard.tasks.reid.samples import PREVIEW_QUERIES, Role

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


def preview_picture(images: Tensor, roles: Sequence[Role], features: Tensor) -> Array:
    """The first queries of a batch, each with its nearest images in that batch."""
    firsts: dict[int, int] = {}
    for index, role in enumerate(roles):
        if role.is_query:
            firsts.setdefault(role.identity, index)
    queries = list(firsts.values())[:PREVIEW_QUERIES]
    photos = [denormalise(image.numpy()) for image in images]
    rows = []
    for index, ranking in zip(queries, rank(features[queries], features), strict=True):
        query = roles[index]
        found: list[tuple[Array, Verdict]] = [
            (photos[other], "match" if roles[other].identity == query.identity else "wrong")
            for other in ranking.by_distance
            if roles[other].in_gallery and (roles[other].identity, roles[other].view) != (query.identity, query.view)
        ]
        rows.append(ranked_row(photos[index], found[:_PICTURED]))
    return captioned(grid(rows, columns=1), f"Nearest by distance, among the split's first {len(roles)} images")
