"""Gated-SCNN's augmentation, and its edge targets."""

import cv2
import numpy as np
from PIL import Image

from onecard.data.images import Array, Size
from onecard.data.segmentation.classes import IGNORE

BLUR_SIGMAS = (0.15, 1.3)
EDGE_RADIUS = 2


def resize_image(rgb: Array, size: Size) -> Array:
    return rgb if rgb.shape[:2] == size else np.array(Image.fromarray(rgb).resize(size[::-1], Image.Resampling.BICUBIC))


def random_corner(size: Size, crop: Size, rng: np.random.Generator) -> Size:
    """A crop's (top, left). A side that is too short is first padded at both ends, so these can be negative."""
    corner = []
    for side, wanted in zip(size, crop, strict=True):
        padding = (wanted - side) // 2 + 1 if wanted > side else 0
        corner.append(int(rng.integers(-padding, side + padding - wanted, endpoint=True)))
    return corner[0], corner[1]


def scaled_crop(rgb: Array, labels: Array, size: Size, corner: Size, crop: Size) -> tuple[Array, Array]:
    """Resize to `size` and crop at `corner`, with black and `IGNORE` outside. Only what is kept is resampled."""
    rows, columns = (
        np.arange(max(0, start), min(side, start + length))
        for start, side, length in zip(corner, size, crop, strict=True)
    )
    down, across = labels.shape[0] / size[0], labels.shape[1] / size[1]
    box = columns[0] * across, rows[0] * down, (columns[-1] + 1) * across, (rows[-1] + 1) * down
    box = (*box[:2], min(box[2], labels.shape[1]), min(box[3], labels.shape[0]))  # rounding may overshoot
    top, left = rows[0] - corner[0], columns[0] - corner[1]
    inside = np.s_[top : top + len(rows), left : left + len(columns)]

    picture, truth = np.zeros((*crop, 3), np.uint8), np.full(crop, IGNORE, np.int16)
    picture[inside] = np.array(Image.fromarray(rgb).resize((len(columns), len(rows)), Image.Resampling.BICUBIC, box))
    truth[inside] = labels[np.ix_(((rows + 0.5) * down).astype(int), ((columns + 0.5) * across).astype(int))]
    return picture, truth


def random_blur(rgb: Array, rng: np.random.Generator) -> Array:
    sigma = rng.uniform(*BLUR_SIGMAS)
    taps = 2 * int(4 * sigma + 0.5) + 1
    blurred = cv2.GaussianBlur(rgb.astype(np.float32), (taps, taps), sigma, borderType=cv2.BORDER_REPLICATE)
    return blurred.astype(np.uint8)  # truncated, as the authors do


def edge_target(labels: Array, skip_first_class: bool) -> Array:
    """True where another label lies within `EDGE_RADIUS`. All outside the image counts as ignored.

    With `skip_first_class`, class 0 counts as ignored too, as in the authors' code.
    """
    merged = np.where(labels == 0, IGNORE, labels) if skip_first_class else labels
    squares = np.arange(-EDGE_RADIUS, EDGE_RADIUS + 1) ** 2
    disc = (squares[:, None] + squares <= EDGE_RADIUS**2).astype(np.uint8)
    spread = cv2.morphologyEx(merged, cv2.MORPH_GRADIENT, disc, borderType=cv2.BORDER_CONSTANT, borderValue=(IGNORE,))
    return spread > 0
