"""The four errors of Rhemann et al. (CVPR 2009), as the MATLAB code of Deep Image Matting computes them."""

from collections.abc import Sequence

import cv2
import numpy as np
from scipy import ndimage

from onecard.data.images import Array
from onecard.data.matting.trimaps import UNKNOWN, with_known

_SIGMA, _RADIUS = 1.4, 4
_LEVELS = 10  # connectivity's thresholds
_LEAST_DISTANCE = 0.15  # a smaller fall in alpha does not count as disconnected


def errors(prediction: Array, truth: Array, trimap: Array) -> dict[str, float]:
    """Return one image's errors over its unknown pixels. If it has none, there is no `mse`."""
    unknown = trimap == UNKNOWN
    prediction = with_known(prediction, trimap)
    difference = (prediction[unknown].astype(np.float64) - truth[unknown]) / 255
    edges = _gradient_magnitude(prediction)[unknown] - _gradient_magnitude(truth)[unknown]
    level = _connected_level(np.minimum(prediction, truth))[unknown]
    connections = _connectedness(prediction[unknown], level) - _connectedness(truth[unknown], level)
    return {
        "sad": float(np.abs(difference).sum()) / 1000,
        **({"mse": float(np.square(difference).mean())} if unknown.any() else {}),
        "grad": float(np.square(edges).sum()) / 1000,
        "conn": float(np.abs(connections).sum()) / 1000,
    }


def mean_errors(images: Sequence[dict[str, float]]) -> dict[str, float]:
    """Return each error's mean over the images, whatever their sizes."""
    columns = {name: [image[name] for image in images if name in image] for name in ("sad", "mse", "grad", "conn")}
    return {name: float(np.mean(values)) for name, values in columns.items() if values}


def _gradient_magnitude(matte: Array) -> Array:
    """Return the magnitude of the Gaussian derivatives of a matte, after it is stretched to the range 0 to 1."""
    low, high = int(matte.min()), int(matte.max())
    stretched = (matte.astype(np.float64) - low) / max(1, high - low)
    x = np.arange(-_RADIUS, _RADIUS + 1)
    gaussian = np.exp(-(x**2) / (2 * _SIGMA**2))
    smooth, derive = (kernel / np.linalg.norm(kernel) for kernel in (gaussian, x * gaussian))
    across, down = (
        cv2.sepFilter2D(stretched, cv2.CV_64F, *kernels, borderType=cv2.BORDER_REPLICATE)
        for kernels in ((derive, smooth), (smooth, derive))
    )
    return np.hypot(across, down)


def _connected_level(lower: Array) -> Array:
    """Return the last threshold, from 0 to 1, up to which each pixel stays in the largest opaque region."""
    # Transposed, so that regions are numbered in MATLAB's order, which decides ties.
    tenfold = np.ascontiguousarray(lower.T).astype(np.int16) * _LEVELS  # in integers, 153 is exactly at 0.6
    connected, passed = np.ones(tenfold.shape, bool), np.zeros(tenfold.shape, np.uint8)
    for step in range(1, _LEVELS + 1):
        regions, count = ndimage.label(tenfold >= 255 * step)
        if not count:
            break
        connected &= regions == 1 + np.bincount(regions.ravel())[1:].argmax()
        passed += connected
    return passed.T / _LEVELS


def _connectedness(alpha: Array, level: Array) -> Array:
    distance = alpha / 255 - level
    return 1 - distance * (distance >= _LEAST_DISTANCE)
