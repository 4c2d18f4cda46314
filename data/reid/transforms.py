"""The published augmentation, on 8-bit [H, W, 3] images. Sizes are (height, width)."""

import math
from typing import Literal

import numpy as np

from onecard.data.images import Array, Size, random_window, resize

Erasing = Literal["released", "uniform", "none"]
_ERASING_CHANCE = {"released": 0.75, "uniform": 0.5, "none": 0.0}
_CROP_TRIES = 10
_PATCH_TRIES = 100  # at 256x128 nearly every patch fits; in a very long image none may


def augment(rgb: Array, size: Size, erasing: Erasing, rng: np.random.Generator) -> Array:
    """Apply a random crop, resizing, random erasing and a random flip."""
    rgb = erase(resize(random_crop(rgb, rng), size), erasing, rng)
    return rgb[:, ::-1] if rng.random() < 0.5 else rgb


def random_crop(rgb: Array, rng: np.random.Generator) -> Array:
    """Cut out at least 64% of the area, 2 to 3 times as high as wide. If no such box is found, keep the image."""
    rows, columns = rgb.shape[:2]
    for _ in range(_CROP_TRIES):
        area, ratio = rng.uniform(0.64, 1) * rows * columns, rng.uniform(2, 3)
        height, width = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if height <= rows and 0 < width <= columns:
            return rgb[random_window((rows, columns), (height, width), rng)]
    return rgb


def erase(rgb: Array, erasing: Erasing, rng: np.random.Generator) -> Array:
    """Paint a rectangle in one random colour. `released` puts its corner at its own size, as the authors' code does."""
    if rng.random() >= _ERASING_CHANCE[erasing]:
        return rgb
    rows, columns = rgb.shape[:2]
    for _ in range(_PATCH_TRIES):
        area, ratio = rng.uniform(0.02, 0.2) * rows * columns, rng.uniform(0.3, 1 / 0.3)
        if area * ratio <= rows**2 and area / ratio <= columns**2:
            height, width = int(math.sqrt(area * ratio)), int(math.sqrt(area / ratio))
            patch = slice(height, 2 * height), slice(width, 2 * width)
            if erasing == "uniform":
                patch = random_window((rows, columns), (height, width), rng)
            rgb = rgb.copy()
            rgb[patch] = rng.integers(256, size=3)
            break
    return rgb
