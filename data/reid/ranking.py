"""Ranking a gallery for each query, a block of queries at a time, so that no whole distance matrix ever exists."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from onecard.data.images import Array

BLOCK_CELLS = 2**23  # distances in a block: 128 MiB with their sorted copy and its indices
# Scores pairs of features, each [N, D]. Lower means more alike.
Verify = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Ranking:
    """One query's. Orders are gallery indices, the best first; ties keep the gallery's order."""

    distances: Array  # squared Euclidean, by gallery index
    by_distance: Array
    by_cascade: Array


@torch.no_grad()
def rank(query: Tensor, gallery: Tensor, verify: Verify | None = None, depth: int = 0) -> Iterator[Ranking]:
    """Sort [G, D] features by their distance from each of [Q, D]; then let `verify` reorder the `depth` nearest."""
    # |q|^2 + |g|^2 - 2 q.g is one matrix product, but cancels badly unless it is taken about the features' centre.
    centre = gallery.mean(0)
    lengths = torch.cat([(part - centre).square().sum(1) for part in gallery.split(1024)])
    for block in query.split(max(1, BLOCK_CELLS // len(gallery))):
        centred = block - centre
        distances = torch.addmm(lengths, centred, gallery.T, alpha=-2)
        distances.add_((centred * (block + centre)).sum(1, keepdim=True)).clamp_(min=0)
        for feature, row, order in zip(block, distances, distances.argsort(dim=1, stable=True), strict=True):
            cascade = order
            if verify and depth:
                nearest = order[:depth]
                scores = verify(feature.expand(len(nearest), -1), gallery[nearest])
                cascade = torch.cat([nearest[scores.argsort(stable=True)], order[depth:]])
            yield Ranking(row.numpy(), order.numpy(), cascade.numpy())
