"""Trimaps: making them from mattes and masks, and reading them in any usual encoding."""

import cv2
import numpy as np
from PIL import Image

from onecard.data.images import Array, ImageFile, is_16_bit, open_image, read_rgb
from onecard.messages import UserError, notice_once

BACKGROUND, UNKNOWN, FOREGROUND = 0, 128, 255
_CUTS = (85, 170)  # other greys are unknown from the first of these to just below the second
_NOISE = 16  # how far compression may move a grey
_MOST_STRAYS = 0.2  # the share of pixels that may lie further than that from all three, as soft edges do
_PERCENT = 100
_MATTE = "Save it in grey, from 0 for background to 255 for foreground, or to 65535 in 16 bits."
_REMEDY = "A trimap is black for background, white for foreground and mid-grey where alpha is to be found."


def make_trimap(alpha: Array, erosion: int, dilation: int, passes: int = 1) -> Array:
    """Return a trimap that is known where alpha is still 255 after erosion, or still 0 after dilation.

    `erosion` and `dilation` are the sizes of the ellipses, and each is applied `passes` times.
    """
    eroded = cv2.erode(alpha, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (erosion, erosion)), iterations=passes)
    dilated = cv2.dilate(alpha, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (dilation, dilation)), iterations=passes)
    trimap = np.full_like(alpha, UNKNOWN)
    trimap[eroded == 255] = FOREGROUND
    trimap[dilated == 0] = BACKGROUND
    return trimap


def default_trimap(alpha: Array, rng: np.random.Generator, most_passes: int) -> Array:
    """Return a random trimap, as in the default network's training."""
    size = int(rng.integers(1, 5))
    return make_trimap(alpha, size, size, int(rng.integers(1, most_passes + 1)))


def mmagic_trimap(alpha: Array, rng: np.random.Generator) -> Array:
    """Return a random trimap, as in mmagic's training."""
    erosion, dilation = rng.integers(1, 30, 2).tolist()
    return make_trimap(alpha, erosion, dilation)


def with_known(alpha: Array, trimap: Array) -> Array:
    """Return `alpha`, with the trimap's values wherever those are known."""
    return np.where(trimap == UNKNOWN, alpha, trimap)


def read_matte(path: ImageFile) -> Array:
    """Read an image's transparency if it has any, and otherwise its grey levels. 0 and 1 alone are a hard matte."""
    image = open_image(path)
    if (opacity := transparency(image)) is not None:
        return opacity
    raw = np.asarray(image)
    if (
        raw.min() >= 0
        and raw.max() <= 1
        and (raw.ndim == 2 or not np.ptp(raw, axis=2).any())
        and (image.mode != "P" or (image.getpalette() or [])[:3] == [0, 0, 0])
    ):
        return np.rint(np.atleast_3d(raw)[..., 0] * np.float32(255)).astype(np.uint8)
    if (greys := _greys(image, path)) is None:
        raise UserError(f"{path} is a colour picture, not a matte. {_MATTE}")
    matte, top = greys[..., 0].copy(), int(greys.max())
    if 0 < top <= _PERCENT and matte.min() == 0 and 4 * np.count_nonzero(matte == top) > np.count_nonzero(matte):
        raise UserError(f"{path} is opaque at {raw.max()}, so it is on another scale, or holds labels. {_MATTE}")
    return matte


def transparency(image: Image.Image) -> Array | None:
    """Return an image's alpha channel, or None if the image is wholly opaque."""
    if is_16_bit(image) or not image.has_transparency_data:
        return None
    opacity = np.array(image.convert("RGBA").getchannel("A"))
    return opacity if opacity.min() < 255 else None


def read_trimap(path: ImageFile) -> Array:
    """Read a trimap in any usual encoding, as 0, 128 and 255."""
    grey = _levels(path)
    counts = np.bincount(grey.ravel(), minlength=256)
    levels = np.flatnonzero(counts).tolist()
    between = [level for level in levels if level not in (BACKGROUND, FOREGROUND)]
    if levels[-1] in (1, 2):
        cuts, reading = (1, 2), "the labels 0, 1 and 2 as background, unknown and foreground"
    elif len(between) == 1 and _NOISE < between[0] < 255 - _NOISE:
        cuts, reading = (1, 255), f"grey {between[0]} as unknown"
    else:
        cuts, reading = _CUTS, f"greys from {_CUTS[0]} to {_CUTS[1] - 1} as unknown"
        middle = _CUTS[0] + counts[slice(*_CUTS)].argmax()
        distance = np.abs(np.arange(256)[:, None] - [BACKGROUND, middle, FOREGROUND]).min(axis=1)
        if counts[distance > _NOISE].sum() > _MOST_STRAYS * grey.size:
            raise UserError(f"{path} has {len(levels)} grey levels, so it is not a trimap. {_REMEDY}")
    if not counts[slice(*cuts)].any():
        raise UserError(
            f"{path} has no unknown pixels. {_REMEDY} If it is a mask, `onecard predict` makes a trimap of it "
            "with predict.mask_band=10."
        )
    if between != [UNKNOWN]:
        notice_once(f"A trimap is not in 0, 128 and 255. Reading {reading}.")
    table = np.array([BACKGROUND, UNKNOWN, FOREGROUND], np.uint8)[np.digitize(np.arange(256), cuts)]
    return table[grey]


def trimap_from_mask(path: ImageFile, band: int) -> Array:
    """Return a trimap that is unknown within `band` pixels of a mask's outline.

    The mask may be black and white, labels above 0, or a transparency.
    """
    mask = transparency(open_image(path))
    if mask is None:
        mask = _levels(path)
    inside = mask > (127 if mask.max() > 127 else 0)
    if inside.all() or not inside.any():
        raise UserError(f"{path} is of one value, so it has no outline. Give a mask that is white on the object only.")
    # Unlike an erosion's, the cost of a distance transform does not grow with the band.
    depth = sum(
        cv2.distanceTransform(side.astype(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE) for side in (inside, ~inside)
    )
    return np.where(np.asarray(depth) <= band, UNKNOWN, FOREGROUND * inside).astype(np.uint8)


def _levels(path: ImageFile) -> Array:
    """Read the grey levels of a trimap or a mask, or its labels if it has a palette."""
    image = open_image(path)
    if (greys := _greys(image, path)) is not None:
        return greys[..., 0]
    if image.mode == "P" and (labels := np.asarray(image)).max() <= 2:  # its colours are for viewing only
        return labels
    raise UserError(f"{path} is in colour, so it is not a trimap or a mask. {_REMEDY} It comes after its image.")


def _greys(image: Image.Image, path: ImageFile) -> Array | None:
    """Return an open image as 8-bit grey levels, [H, W, 1] or [H, W, 3], or None if it is in colour."""
    raw = np.asarray(image)
    if image.mode == "L" or (is_16_bit(image) and raw.max() < 256):
        return np.atleast_3d(raw.astype(np.uint8))
    rgb = raw if image.mode == "RGB" else read_rgb(path, 16, is_strict=False)  # which decodes the file again
    is_in_colour = (np.ptp(rgb[::2, ::2], axis=2) > _NOISE).mean() >= 0.01
    return None if is_in_colour else rgb
