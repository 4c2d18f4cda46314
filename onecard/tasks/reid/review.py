"""The CMC curve, each query's average precision, and what a random order would score."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import digamma

from onecard.data.charts import chart, csv_bytes
from onecard.data.images import Array
from onecard.data.reid.metrics import match_ranks, query_scores
from onecard.data.reid.ranking import rank
from onecard.tasks.reid import scoring
from onecard.tasks.reid.samples import Candidates
from onecard.trainer.task import Guess, Inputs, Ranked, Review

_LONGEST_CURVE = 50  # ranks


class RankingReview(Review[scoring.Record]):
    samples: Candidates

    def constant_guess(self) -> Guess | None:
        gallery = [role for role, _ in self.notes if role.in_gallery]
        images = Counter(role.identity for role in gallery)
        views = Counter((role.identity, role.view) for role in gallery)
        precisions = []
        for query in (role for role, _ in self.notes if role.is_query):
            ignored = views[query.identity, query.view]
            if matches := images[query.identity] - ignored:
                precisions.append(_chance_precision(matches, len(gallery) - ignored))
        return Guess("a random order", "map", 100 * float(np.mean(precisions)), "max") if precisions else None

    def by_sample(self) -> Ranked:
        precisions = {index: 100 * query_scores(stages[0])["map"] for index, stages in self._ranks.items()}
        return Ranked("average_precision", "max", precisions)

    def picture(self, index: int, run: Callable[[int], tuple[Inputs, Any]]) -> Array:
        return scoring.ranked_rows(self.samples, self.notes, [self.notes[index]])[0]

    def files(self, metrics: Mapping[str, float]) -> dict[str, bytes]:
        if not self._ranks:
            return {}
        firsts = np.array([[ranks[0] for ranks in stages] for stages in self._ranks.values()])  # [queries, stages]
        places = np.arange(1, min(_LONGEST_CURVE, sum(role.in_gallery for role, _ in self.notes)) + 1)
        curves = 100 * (firsts <= places[:, None, None]).mean(1)  # [ranks, stages]
        stages = ("distance", "cascade")[: curves.shape[1]]
        with chart(6, 4) as (figure, png):
            axes = figure.subplots()
            for stage, curve, style in zip(stages, curves.T, ("o-", "s--"), strict=False):
                axes.plot(places, curve, style, markersize=3, label=f"by {stage}: rank-1 {curve[0]:.1f}%")
            axes.set(
                xlabel="rank", ylabel="% of queries with a match up to that rank", title=f"CMC, {len(firsts):,} queries"
            )
            axes.locator_params("x", integer=True)
            axes.grid(alpha=0.3)
            axes.legend(loc="lower right")
        rows = ([place, *row] for place, row in zip(places.tolist(), curves.tolist(), strict=True))
        return {"cmc.csv": csv_bytes([["rank", *stages], *rows]), "cmc.png": png.getvalue()}

    @cached_property
    def _ranks(self) -> dict[int, list[Array]]:
        """Return the ranks of each query's matches, if it has any: by distance, and after the cascade if that is on."""
        queries = [index for index, (role, _) in enumerate(self.notes) if role.is_query]
        gallery = scoring.gallery_of(self.notes)
        if not (queries and gallery and scoring.are_finite(self.notes)):
            return {}
        (features, labels), depth = scoring.stacked(gallery), self.task.config.eval.cascade
        verify = scoring.verifier(self.task.siamese(self.model).embed_model)
        rankings = rank(scoring.stacked([self.notes[index] for index in queries])[0], features, verify, depth)
        found = {}
        for index, ranking in zip(queries, rankings, strict=True):
            role, _ = self.notes[index]
            orders = [ranking.by_distance, ranking.by_cascade] if depth else [ranking.by_distance]
            found[index] = [match_ranks(order, role.identity, role.view, labels) for order in orders]
        return {index: stages for index, stages in found.items() if len(stages[0])}


def _chance_precision(matches: int, images: int) -> float:
    """Return the expected average precision of a random order of `images`."""
    harmonic = digamma(images + 1) + np.euler_gamma
    return float(harmonic + (matches - 1) / max(1, images - 1) * (images - harmonic)) / images
