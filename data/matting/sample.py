"""The built-in sample: furry shapes with exact mattes, cut from one of scikit-image's pictures and laid on another."""

from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np
import skimage.data

from onecard.data.images import Array, Size
from onecard.data.matting.scene import Scene, fit_background
from onecard.data.seeds import Seeds

SIDE = 128
COUNTS = {"train": 160, "val": 8}
_FOREGROUNDS = ("chelsea", "coffee", "immunohistochemistry")
_BACKGROUNDS = ("rocket", "grass", "gravel", "brick")
_FINE = 4  # shapes are drawn this much larger, so that their edges and hairs cover parts of pixels


@dataclass(frozen=True)
class Furball:
    name: str  # all that it is drawn from
    is_photograph = False

    def size(self) -> Size:
        return SIDE, SIDE

    def read(self, rng: np.random.Generator | None = None) -> Scene:
        own = Seeds(0).at(self.name).rng()
        alpha = _furry_shape(own)
        foreground = fit_background(_picture(str(own.choice(_FOREGROUNDS))), self.size(), own)
        return Scene(
            alpha, foreground, fit_background(_picture(str(own.choice(_BACKGROUNDS))), self.size(), rng or own)
        )

    def given_trimap(self) -> Array | None:
        return None


def furballs(split: str) -> list[Furball]:
    return [Furball(f"sample {split} {index}") for index in range(COUNTS[split])]


@cache
def _picture(name: str) -> Array:
    picture = getattr(skimage.data, name)()
    return picture if picture.ndim == 3 else cv2.cvtColor(picture, cv2.COLOR_GRAY2RGB)


def _furry_shape(rng: np.random.Generator) -> Array:
    side = _FINE * SIDE
    angles = np.linspace(0, 2 * np.pi, 240, endpoint=False)
    waves = sum(rng.uniform(0, 0.12) * np.cos(lobes * angles + rng.uniform(0, 2 * np.pi)) for lobes in range(2, 6))
    radii = side * rng.uniform(0.2, 0.3) * (1 + waves)
    outline = side * rng.uniform(0.42, 0.58, 2) + (radii * np.stack([np.cos(angles), np.sin(angles)])).T

    canvas = np.zeros((side, side), np.uint8)
    cv2.fillPoly(canvas, [outline.astype(np.int32)], (255,))
    for root, angle in zip(outline[::2], angles[::2], strict=True):
        headings = angle + rng.normal(0, 0.25, 5).cumsum()
        strides = side * rng.uniform(0.004, 0.02) * np.stack([np.cos(headings), np.sin(headings)], axis=1)
        hair = np.vstack([root, root + strides.cumsum(axis=0)])
        cv2.polylines(canvas, [hair.astype(np.int32)], False, (255,), thickness=2)
    return cv2.resize(canvas, (SIDE, SIDE), interpolation=cv2.INTER_AREA)
