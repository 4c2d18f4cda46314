"""DAVIS 2017's region similarity J and boundary accuracy F, in percent."""

import math
from collections.abc import Collection, Sequence

import numpy as np

from onecard.data.images import Array
from onecard.data.segmentation.metrics import boundary_f, boundary_radius

_TOLERANCE = 0.008  # of the diagonal

Scores = list[tuple[float, float]]  # one object's J and F in each scored frame, from 0 to 1
ScoredObject = tuple[str | None, Scores]  # with its category, where that is known


def frame_scores(prediction: Array, truth: Array) -> tuple[float, float]:
    """Return J and F of two boolean masks. Both are 1 if both masks are empty."""
    radius = boundary_radius(_TOLERANCE, truth.shape)
    f = boundary_f(prediction.astype(np.int8), truth.astype(np.int8), 2, [radius])[0, 1]
    return region_similarity(prediction, truth), float(f)


def region_similarity(prediction: Array, truth: Array) -> float:
    """Return J, the intersection over union of two boolean masks."""
    union = np.count_nonzero(prediction | truth)
    return float(np.count_nonzero(prediction & truth) / union) if union else 1.0


def combine(objects: Sequence[Scores]) -> dict[str, float]:
    """Return the means over objects, not videos. An object with no scored frame is left out."""
    tables = [np.array(scores) for scores in objects if scores]
    if not tables:
        return {"j_and_f": math.nan}
    metrics = {
        "": np.mean([table.mean(0) for table in tables], 0),
        "_recall": np.mean([(table > 0.5).mean(0) for table in tables], 0),
        "_decay": np.mean([_decay(table) for table in tables], 0),
    }
    named = {f"{name}{kind}": 100 * float(both[i]) for kind, both in metrics.items() for i, name in enumerate("jf")}
    return {"j_and_f": (named["j"] + named["f"]) / 2} | named | {"objects": len(tables)}


def by_category(objects: Sequence[ScoredObject], seen: Collection[str]) -> dict[str, float]:
    """Return YouTube-VOS's scores: J and F over the categories seen in training and over the others, and their mean."""
    metrics: dict[str, float] = {}
    for group, is_seen in (("seen", True), ("unseen", False)) if seen else ():
        if own := [scores for category, scores in objects if scores and category and (category in seen) == is_seen]:
            metrics |= {f"{name}_{group}": combine(own)[name] for name in "jf"}
    return metrics | ({"g": float(np.mean([*metrics.values()]))} if len(metrics) == 4 else {})


def _decay(table: Array) -> Array:
    """Return the first quarter's mean minus the last quarter's. The official bins include both their edges."""
    edges = (np.round(np.linspace(1, len(table), 5) + 1e-10) - 1).astype(int)
    return table[: edges[1] + 1].mean(0) - table[edges[3] :].mean(0)
