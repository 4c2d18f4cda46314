"""Cityscapes' intersection over union, and the boundary F-score of Gated-SCNN's authors. Scores are in percent.

Pixels whose truth is ignored count in neither.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from scipy.spatial import KDTree

from onecard.data.images import Array
from onecard.data.segmentation.classes import IGNORE, Classes, metric_name


@dataclass(frozen=True)
class Tally:
    """What one image adds to the scores."""

    classes: Array  # [2, classes]: pixels in the intersection and in the union
    categories: Array  # the same, for the benchmark's groups of classes
    pixels: int
    boundary_f: Array  # [tolerances, classes]


def tally(prediction: Array, truth: Array, classes: Classes, tolerances: Sequence[float]) -> Tally:
    """Return what one image adds to the scores."""
    valid = truth != IGNORE
    guessed, true = prediction[valid], truth[valid]
    groups = _categories(classes)
    by_category = np.zeros((2, 0), np.int64)
    if groups:
        category = np.array([groups.index(name) for name in classes.categories], np.int16)
        by_category = _overlap(category[guessed], category[true], len(groups))
    radii = [boundary_radius(tolerance, truth.shape) for tolerance in tolerances]
    scores = boundary_f(prediction, truth, len(classes), radii)
    return Tally(_overlap(guessed, true, len(classes)), by_category, len(true), scores)


def combine(tallies: Sequence[Tally], classes: Classes, tolerances: Sequence[float]) -> dict[str, float]:
    """Return a split's scores from its images' tallies.

    IoU pools the pixels of all images, and leaves out a class that is neither true nor predicted anywhere. The F-score
    is a mean over images and classes.
    """
    overlap = np.sum([each.classes for each in tallies], axis=0)
    ious = _ious(overlap, classes.names)
    if not ious:
        return {"miou": math.nan}
    scores = {"miou": fmean(ious.values())}
    scores["pixel_accuracy"] = 100 * int(overlap[0].sum()) / sum(each.pixels for each in tallies)
    for row, tolerance in enumerate(tolerances):
        scores[f"boundary_f_{tolerance:g}"] = 100 * float(np.mean([each.boundary_f[row] for each in tallies]))
    grouped = _ious(np.sum([each.categories for each in tallies], axis=0), _categories(classes))
    if grouped:
        scores["category_miou"] = fmean(grouped.values())
    scores |= {f"iou_{name}": iou for name, iou in ious.items()}
    return scores | {f"category_iou_{name}": iou for name, iou in grouped.items()}


def boundary_radius(tolerance: float, size: Sequence[int]) -> float:
    """Return a tolerance in pixels. One below 1 is a share of the image's diagonal."""
    return tolerance if tolerance >= 1 else math.ceil(tolerance * math.hypot(*size))


def boundary_f(prediction: Array, truth: Array, classes: int, radii: Sequence[float]) -> Array:
    """Return F-scores from 0 to 1, as [radii, classes]. A class that has a boundary in neither map scores 1."""
    scores = np.zeros((len(radii), classes))
    if not radii:
        return scores
    seen = np.where(truth == IGNORE, IGNORE, prediction)
    for index, (guessed, true) in enumerate(zip(_boundaries(seen, classes), _boundaries(truth, classes), strict=True)):
        if len(guessed) and len(true):
            precision, recall = _share_within(guessed, true, radii), _share_within(true, guessed, radii)
            np.divide(2 * precision * recall, precision + recall, out=scores[:, index], where=precision + recall > 0)
        elif len(guessed) == len(true):
            scores[:, index] = 1
    return scores


def _boundaries(labels: Array, classes: int) -> Iterator[Array]:
    """Yield each class's [n, 2] places where its mask differs from the right, lower or lower-right neighbour."""
    padded = np.pad(labels, (0, 1), mode="edge")
    squares = np.stack([labels, padded[:-1, 1:], padded[1:, :-1], padded[1:, 1:]])
    mixed = (squares != labels).any(0)
    places, squares = np.argwhere(mixed), squares[:, mixed]
    return (places[(squares == index).any(0)] for index in range(classes))


def _share_within(points: Array, targets: Array, radii: Sequence[float]) -> Array:
    """Return, for each radius, the share of the points that lie within it of some target."""
    distances, _ = KDTree(targets, balanced_tree=False).query(points, distance_upper_bound=max(radii) + 1)
    return np.array([np.mean(distances <= radius) for radius in radii])


def _overlap(guessed: Array, true: Array, count: int) -> Array:
    """Return each class's pixels in the intersection and in the union, as [2, count]."""
    both = np.bincount(true[guessed == true], minlength=count)
    return np.stack([both, np.bincount(guessed, minlength=count) + np.bincount(true, minlength=count) - both])


def _ious(overlap: Array, names: Sequence[str]) -> dict[str, float]:
    pairs = zip(names, *overlap.tolist(), strict=True)
    return {metric_name(name): 100 * both / either for name, both, either in pairs if either}


def _categories(classes: Classes) -> list[str]:
    return list(dict.fromkeys(classes.categories))
