"""The benchmarks' own scores. Errors are in pixels, rates in percent, and every threshold is strict.

A protocol turns one image into a (sum, count) for each metric, and a data set's metric is the ratio of their totals.
So a count of pixels pools the pixels of all images, and a count of 1 averages over images.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from onecard.data.images import Array
from onecard.data.stereo.pair import Truth

Sums = dict[str, tuple[float, int]]
Scorer = Callable[[Array, Truth], Sums]

SCENEFLOW_LIMIT = 192  # part of the protocol, whatever the network's range


def combine(tallies: Iterable[Sums]) -> dict[str, float]:
    """Return each metric's total sum over its total count."""
    totals = defaultdict[str, Array](lambda: np.zeros(2))
    for name, pair in (item for tally in tallies for item in tally.items()):
        totals[name] += pair
    return {name: float(amount / count) for name, (amount, count) in totals.items() if count}


def general(prediction: Array, truth: Truth) -> Sums:
    """Score every known pixel, for means over images."""
    error, disparity = _errors(prediction, truth.disparity)
    tally = {"epe": _per_image(error), "d1_all": _per_image(100 * _is_d1(error, disparity))}
    return tally | {f"bad_{limit}": _per_image(100 * (error > limit)) for limit in (1, 2, 3)}


def sceneflow(prediction: Array, truth: Truth) -> Sums:
    """Score the pixels whose true disparity is below `SCENEFLOW_LIMIT`, for means over images."""
    return general(prediction, Truth(np.where(truth.disparity < SCENEFLOW_LIMIT, truth.disparity, np.inf)))


def kitti2015(prediction: Array, truth: Truth) -> Sums:
    """Score D1, with the pixels of all images pooled."""
    tally = {"epe": _per_image(_errors(prediction, truth.disparity)[0])}
    for region, disparity in _regions(truth):
        suffix = "" if region == "all" else f"_{region}"
        outliers = 100 * _is_d1(*_errors(prediction, disparity))
        tally[f"d1_all{suffix}"] = _pooled(outliers)
        if truth.foreground is not None:
            foreground = truth.foreground[np.isfinite(disparity)]
            tally[f"d1_bg{suffix}"] = _pooled(outliers[~foreground])
            tally[f"d1_fg{suffix}"] = _pooled(outliers[foreground])
    return tally


def kitti2012(prediction: Array, truth: Truth) -> Sums:
    """Score Out-N, which has no relative test, and Avg, for means over images."""
    return _by_regions(prediction, prediction, truth, "out", (1, 2, 3, 4, 5), "avg")


def middlebury(prediction: Array, truth: Truth) -> Sums:
    """Score bad-N and avgerr after clipping to the scene's range, at the files' resolution, for means over images."""
    return _by_regions(prediction, prediction.clip(0, truth.ndisp), truth, "bad", (0.5, 1, 2, 4), "avgerr")


def _by_regions(prediction: Array, scored: Array, truth: Truth, rate: str, limits: Iterable[float], mean: str) -> Sums:
    tally = {"epe": _per_image(_errors(prediction, truth.disparity)[0])}
    for region, disparity in _regions(truth):
        error, _ = _errors(scored, disparity)
        tally |= {f"{rate}_{limit}_{region}": _per_image(100 * (error > limit)) for limit in limits}
        tally[f"{mean}_{region}"] = _per_image(error)
    return tally


def _regions(truth: Truth) -> Iterator[tuple[str, Array]]:
    yield "all", truth.disparity
    if truth.noc_disparity is not None:
        yield "noc", truth.noc_disparity


def _errors(prediction: Array, disparity: Array) -> tuple[Array, Array]:
    """Return the absolute error and the truth at the known pixels. A NaN counts as an infinite error."""
    known = np.isfinite(disparity)
    true = disparity[known].astype(np.float64)
    error = np.abs(prediction[known] - true)
    return np.where(np.isnan(error), np.inf, error), true


def _is_d1(error: Array, disparity: Array) -> Array:
    """Return where the error is over 3 px and over 5%.

    KITTI's kit divides in float32, which rounds exactly 5% up, so that counts too.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        relative = error.astype(np.float32) / np.abs(disparity).astype(np.float32)
    return (error > 3) & (relative.astype(np.float64) > 0.05)


def _pooled(values: Array) -> tuple[float, int]:
    return float(values.sum()), values.size


def _per_image(values: Array) -> tuple[float, int]:
    """Return the mean with a count of 1. An image without a scored pixel has a count of 0."""
    return (float(values.mean()), 1) if values.size else (0.0, 0)
