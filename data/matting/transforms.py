"""The two published ways to cut a training sample out of a scene. Each returns the crop and its trimap."""

import math

import cv2
import numpy as np

from onecard.data.images import Array, Size
from onecard.data.matting.scene import Scene
from onecard.data.matting.trimaps import UNKNOWN, default_trimap, mmagic_trimap

WINDOW_SCALES = (1, 1.5, 2)  # 320, 480 and 640 pixels at the published crop
JITTER = 0.125


def default_crop(scene: Scene, crop: Size, rng: np.random.Generator, passes: int) -> tuple[Scene, Array]:
    """Cut a window around an unknown pixel, pad it with zeros where it overhangs, and resize it without blending."""
    height, width = _window_size(crop, rng)
    row, column = _any_pixel(default_trimap(scene.alpha, rng, passes) == UNKNOWN, rng) or (0, 0)
    top, left = max(0, row - height // 2), max(0, column - width // 2)

    def cut(layer: Array) -> Array:
        part = layer[top : top + height, left : left + width]
        padded = np.zeros((height, width, *layer.shape[2:]), layer.dtype)
        padded[: part.shape[0], : part.shape[1]] = part
        return cv2.resize(padded, crop[::-1], interpolation=cv2.INTER_NEAREST)

    scene = scene.map(cut).composited()
    trimap = default_trimap(scene.alpha, rng, passes)
    return (scene.map(_flipped), _flipped(trimap)) if rng.random() < 0.5 else (scene, trimap)


def mmagic_crop(scene: Scene, crop: Size, rng: np.random.Generator) -> tuple[Scene, Array]:
    """Cut a window inside the image, around a partly transparent pixel, and resize it bilinearly."""
    height, width = _window_size(crop, rng)
    rows, columns = scene.alpha.shape
    if (scale := max(height / rows, width / columns)) > 1:
        rows, columns = math.ceil(scale * rows), math.ceil(scale * columns)
        scene = scene.resized((rows, columns), cv2.INTER_LINEAR)

    soft = (scene.alpha > 0) & (scene.alpha < 255)
    last_top, last_left = rows - height, columns - width
    corner = _any_pixel(soft[height // 2 :, width // 2 :][: last_top + 1, : last_left + 1], rng)
    if corner is None:  # no window that is centred on a soft pixel fits
        row, column = _any_pixel(soft, rng) or rng.integers((rows, columns)).tolist()
        corner = min(max(0, row - height // 2), last_top), min(max(0, column - width // 2), last_left)
    top, left = corner

    scene = scene.map(lambda layer: layer[top : top + height, left : left + width]).composited()
    if rng.random() < 0.5:
        scene = scene.map(_flipped)
    scene = scene.resized(crop, cv2.INTER_LINEAR)
    return scene, mmagic_trimap(scene.alpha, rng)


def _window_size(crop: Size, rng: np.random.Generator) -> Size:
    scale = rng.choice(WINDOW_SCALES)
    return round(scale * crop[0]), round(scale * crop[1])


def _any_pixel(wanted: Array, rng: np.random.Generator) -> tuple[int, int] | None:
    """Return the (row, column) of a random true pixel, or None if there is none."""
    places = np.flatnonzero(wanted)
    return divmod(int(rng.choice(places)), wanted.shape[1]) if len(places) else None


def _flipped(layer: Array) -> Array:
    return cv2.flip(layer, 1)
