"""Gated-SCNN's augmentation, and its edge targets."""

import cv2
import numpy as np
from PIL import Image
from skimage.morphology import disk

from onecard.data.images import Array, Size
from onecard.data.segmentation.classes import IGNORE, MOST_CLASSES

BLUR_SIGMAS = (0.15, 1.3)
EDGE_RADIUS = 2
PADDING = IGNORE - 1  # in a crop's labels, until its edges are drawn


def random_corner(size: Size, crop: Size, rng: np.random.Generator) -> Size:
    """Return a crop's (top, left). A side that is too short is first padded at both ends, so these can be negative."""
    excess = np.subtract(size, crop)
    padding = np.where(excess < 0, -excess // 2 + 1, 0)
    top, left = rng.integers(-padding, excess + padding, endpoint=True).tolist()
    return top, left


def scaled_crop(rgb: Array, labels: Array, size: Size, corner: Size, crop: Size) -> tuple[Array, Array]:
    """Resize to `size` and crop at `corner`, with black and `PADDING` outside. Only what is kept is resampled."""
    rows, columns = (
        np.arange(max(0, start), min(side, start + length))
        for start, side, length in zip(corner, size, crop, strict=True)
    )
    down, across = labels.shape[0] / size[0], labels.shape[1] / size[1]
    box = columns[0] * across, rows[0] * down, (columns[-1] + 1) * across, (rows[-1] + 1) * down
    box = (*box[:2], min(box[2], labels.shape[1]), min(box[3], labels.shape[0]))  # rounding may overshoot
    top, left = rows[0] - corner[0], columns[0] - corner[1]
    inside = np.s_[top : top + len(rows), left : left + len(columns)]

    picture, truth = np.zeros((*crop, 3), np.uint8), np.full(crop, PADDING, np.int16)
    picture[inside] = np.array(Image.fromarray(rgb).resize((len(columns), len(rows)), Image.Resampling.BICUBIC, box))
    truth[inside] = labels[np.ix_(((rows + 0.5) * down).astype(int), ((columns + 0.5) * across).astype(int))]
    return picture, truth


def random_blur(rgb: Array, rng: np.random.Generator) -> Array:
    sigma = rng.uniform(*BLUR_SIGMAS)
    taps = 2 * int(4 * sigma + 0.5) + 1
    blurred = cv2.GaussianBlur(rgb.astype(np.float32), (taps, taps), sigma, borderType=cv2.BORDER_REPLICATE)
    return blurred.astype(np.uint8)  # truncated, as the authors do


def edge_target(labels: Array, skip_first_class: bool, at_padding: bool = True) -> Array:
    """Return a mask of the pixels that have another label within `EDGE_RADIUS`.

    As in the authors' code, class 0 counts as ignored with `skip_first_class`; and with `at_padding`, so do the padding
    and all beyond the crop, which draws an edge along them.
    """
    merged = np.where(labels == 0, IGNORE, labels) if skip_first_class else labels
    outside = IGNORE if at_padding else PADDING
    framed = np.pad(merged.clip(outside), EDGE_RADIUS, constant_values=outside)
    disc = disk(EDGE_RADIUS)
    highest = cv2.dilate(framed, disc)
    lowest = cv2.erode(np.where(framed == PADDING, MOST_CLASSES, framed), disc)
    return ((highest > lowest) & (framed != PADDING))[EDGE_RADIUS:-EDGE_RADIUS, EDGE_RADIUS:-EDGE_RADIUS]
