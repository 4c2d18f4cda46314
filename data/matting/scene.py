"""One matting sample: its files, and its layers once they are read."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import cv2
import numpy as np

from onecard.data.images import (
    Array,
    Reading,
    Size,
    image_size,
    open_image,
    random_window,
    require_same_size,
    resize_image,
    turned_like,
)
from onecard.data.matting.trimaps import read_matte, read_trimap, transparency
from onecard.messages import UserError


def composite(foreground: Array, background: Array, alpha: Array) -> Array:
    """Apply the matting equation, and truncate to 8 bits as Adobe's script does."""
    opacity = alpha[..., None] / np.float32(255)
    return (opacity * foreground + (1 - opacity) * background).astype(np.uint8)


@dataclass(frozen=True)
class Scene:
    """Layers of one size. A photograph, whose layers are not known, is its own foreground and background."""

    alpha: Array
    foreground: Array
    background: Array
    image: Array | None = None  # None until it is needed, so that only a crop has to be composited

    def picture(self) -> Array:
        """Return the image, which is composited if there is none yet."""
        return composite(self.foreground, self.background, self.alpha) if self.image is None else self.image

    def composited(self) -> "Scene":
        """Return the scene with its image filled in."""
        return replace(self, image=self.picture())

    def map(self, change: Callable[[Array], Array]) -> "Scene":
        """Apply `change` to each layer. A photograph, which serves as three layers, is changed only once."""
        image = None if self.image is None else change(self.image)
        foreground, background = (
            image if image is not None and layer is self.image else change(layer)
            for layer in (self.foreground, self.background)
        )
        return Scene(change(self.alpha), foreground, background, image)

    def resized(self, size: Size, interpolation: int) -> "Scene":
        if self.alpha.shape == size:
            return self
        # Blending does not commute with compositing, so the image is made first.
        return self.composited().map(lambda layer: cv2.resize(layer, size[::-1], interpolation=interpolation))


@dataclass(frozen=True, slots=True)
class Files:
    """An image, or a foreground and a background, or all three."""

    alpha: Path  # the foreground itself, if its transparency is the matte
    image: Path | None = None
    foreground: Path | None = None
    background: Path | None = None
    trimap: Path | None = None
    reading: Reading = field(default_factory=Reading, kw_only=True)

    @property
    def name(self) -> str:
        return str(self.image or f"{self.foreground} over {self.background}")

    @property
    def is_photograph(self) -> bool:
        return self.foreground is None or self.background is None

    @property
    def _picture(self) -> Path:
        return self.image or self.foreground or self.alpha

    def size(self) -> Size:
        return image_size(self._picture)

    def read(self, rng: np.random.Generator | None = None) -> Scene:
        """Read the layers. With `rng`, a random part of the background is used; without, the official part."""
        alpha = transparency(open_image(self.alpha)) if self.alpha == self.foreground else read_matte(self.alpha)
        if alpha is None:
            raise UserError(f"{self.alpha} has no transparency. Save it as RGBA, or put its matte in alpha/.")
        alpha = turned_like(self._picture, alpha, self.alpha, self.reading.label_orientation)

        def layer(path: Path) -> Array:
            rgb = self.reading.rgb(path)
            require_same_size({self.alpha: alpha, path: rgb})
            return rgb

        image = layer(self.image) if self.image else None
        if self.foreground and self.background:
            photo = self.reading.rgb(self.background)
            background = fit_background(photo, alpha.shape, rng if image is None else None)
            return Scene(alpha, layer(self.foreground), background, image)
        assert image is not None
        return Scene(alpha, image, image, image)

    def given_trimap(self) -> Array | None:
        """Read the trimap that comes with the data, if there is one."""
        if self.trimap is None:
            return None
        trimap = read_trimap(self.trimap)
        return self.reading.aligned(self._picture, np.broadcast_to(0, self.size()), self.trimap, trimap)


def fit_background(background: Array, size: tuple[int, ...], rng: np.random.Generator | None) -> Array:
    """Enlarge a background if it does not cover `size`, and cut that much out of it.

    The official composites use Pillow's bicubic and the top-left corner. With `rng`, it is done as in the default
    network's training: OpenCV's bicubic, which gives other values, and a random window.
    """
    scale = max(size[0] / background.shape[0], size[1] / background.shape[1])
    if scale > 1:
        height, width = (math.ceil(scale * side) for side in background.shape[:2])
        if rng is None:
            background = resize_image(background, (height, width))
        else:
            background = cv2.resize(background, (width, height), interpolation=cv2.INTER_CUBIC)
    if rng is None:
        return background[: size[0], : size[1]]
    return background[random_window(background.shape[:2], size, rng)]
