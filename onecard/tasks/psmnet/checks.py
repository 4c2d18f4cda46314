"""Checking that the views of a pair match at its disparity, and finding what would make them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from statistics import median_low
from typing import NamedTuple

import cv2
import numpy as np

from onecard.data.files import spread
from onecard.data.images import Array, turned_like
from onecard.data.stereo.pair import Pair, read_steps
from onecard.messages import UserError, notice

_WIDTH, _POINTS = 640, 2000  # that are compared
_USUAL_SCALES = (*(2**power for power in range(11)), 3, 10, 100, 1000)
_MATCH = 0.35  # the least correlation of views that match. Real ones reach 0.6 to 0.9, and wrong ones 0.3.


class _Fit(NamedTuple):
    pair: Pair
    fault: str  # "", "scale", "swapped", "right" or "nothing"
    scale: float = 1
    pixels: float = 0  # the disparity that few points exceed
    is_sure: bool = False


def disparity_faults(pairs: Sequence[Pair], reach: float) -> Iterator[str]:
    """Try a few pairs, and yield a message if most are surely misread.

    What only may be, gets a notice. `reach` is the largest disparity that is trained on, in the files' pixels.
    """
    fits: list[_Fit] = []
    for pair in spread(pairs, 8):
        with suppress(UserError):  # it is reported when its sample is read
            fits += filter(None, [_fit(pair)])
    for fault in sorted({each.fault for each in fits} - {""}):
        own = [each for each in fits if each.fault == fault]
        scale, pair = median_low(each.scale for each in own), own[0].pair
        remedy = {
            "scale": f"They match with data.disparity_scale={scale:g}, so set that.",
            "swapped": "They match if they are swapped, so exchange the left and the right files.",
            "right": "It is the right view's disparity, so give the left view's.",
            "nothing": "No scale helps. Check that they are rectified, and that it holds disparity, not depth.",
        }[fault]
        message = (
            f"In {len(own)} of {len(fits)} pair(s) that were tried, the views do not match at their disparity, as "
            f"{pair.left} and {pair.right} at {pair.disparity}. {remedy}"
        )
        if 2 * sum(each.is_sure for each in own) > len(fits):
            yield message
        else:
            notice(message)
    if (usual := median_low([each.pixels for each in fits if not each.fault] or [0])) > reach:
        notice(
            f"Disparities reach about {usual:.0f} px, and those above {reach:.0f} are never trained on. Raise "
            "model.max_disparity, or shrink the views with data.resize."
        )


def _fit(pair: Pair) -> _Fit | None:
    """Return how a pair's views match, or None if it has too little in it to tell."""
    assert pair.disparity
    steps, usual = read_steps(pair.disparity)
    steps = turned_like(pair.left, steps.astype(np.float32), pair.disparity, pair.reading.label_orientation)
    views = [pair.reading.rgb(each) for each in (pair.left, pair.right)]
    known = np.flatnonzero(np.isfinite(steps) & (steps > 0))
    if {each.shape[:2] for each in views} != {steps.shape} or len(known) < _POINTS // 4:
        return None
    zoom, given = min(1, _WIDTH / steps.shape[1]), pair.reading.disparity_scale or usual
    left, right = (_texture(each, zoom) for each in views)
    points = np.random.default_rng(0).choice(known, _POINTS)
    shifts, (rows, columns) = zoom * steps.flat[points], (zoom * each for each in np.divmod(points, steps.shape[1]))

    def correlation(first: Array, second: Array, scales: Array) -> Array:
        """Correlate, for each scale, the points in `first` with where their disparity puts them in `second`."""
        x = (columns - shifts / scales[:, None]).astype(np.float32)
        y = np.broadcast_to(rows, x.shape).astype(np.float32)
        seen = cv2.remap(second, x, y, cv2.INTER_LINEAR)  # 0 outside
        own = cv2.remap(first, columns[None].astype(np.float32), y[:1], cv2.INTER_LINEAR) * (seen != 0)
        lengths = np.sqrt((own**2).sum(1) * (seen**2).sum(1))
        return np.where((seen != 0).mean(1) > 0.25, (own * seen).sum(1) / np.maximum(lengths, 1e-9), 0)

    # The scales that make the usual disparity anything from half a pixel to half of the width.
    scales = np.median(shifts) / np.geomspace(0.5, left.shape[1] / 2, 800)
    now = correlation(left, right, np.array([given]))[0] if given else 0
    ways = {"scale": (left, right, scales), "swapped": (right, left, scales), "right": (right, left, -scales)}
    scores = {fault: correlation(*way) for fault, way in ways.items()}
    best = max(each.max() for each in scores.values())
    if now > max(_MATCH, best - 0.15):
        return _Fit(pair, "", 1, float(np.quantile(shifts, 0.95)) / zoom / (given or 1))
    if best < max(_MATCH + 0.1, correlation(left, right, np.array([np.inf]))[0]):
        return _Fit(pair, "nothing") if left.std() > 0.1 else None
    fault = next(fault for fault, each in scores.items() if each.max() > 0.9 * best)
    found = scales[scores[fault].argmax()]
    scale = next((each for each in _USUAL_SCALES if abs(each / found - 1) < 0.03), float(f"{found:.3g}"))
    return _Fit(pair, fault, scale, is_sure=now < 0.7 * best)


def _texture(rgb: Array, zoom: float) -> Array:
    """Return the slope along the rows, squashed so that neither exposure nor a few strong edges decide."""
    grey = cv2.resize(rgb.mean(2, dtype=np.float32), None, fx=zoom, fy=zoom, interpolation=cv2.INTER_AREA)
    slopes = cv2.Sobel(cv2.GaussianBlur(grey, (0, 0), 1), cv2.CV_32F, 1, 0)
    return np.tanh(slopes / (np.abs(slopes).mean() + 1e-3))
