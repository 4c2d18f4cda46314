"""An image with its labels, and the ways in which label files encode classes."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from onecard.data.images import Array, read_numbers, read_rgb, require_same_size, turned_like
from onecard.data.segmentation.classes import IGNORE
from onecard.messages import UserError, some

_LIST_COLOURS = "Save the numbers; or, with data.name=folder, list each class as NAME R G B in classes.txt."


class Scene(Protocol):
    @property
    def name(self) -> str: ...

    def read(self) -> tuple[Array, Array]:
        """The 8-bit RGB image and its label map."""


@dataclass(frozen=True)
class Numbers:
    """Label files with a number in each pixel. One that is neither a class nor ignored is an error."""

    values: tuple[int, ...]  # of each class
    ignored: tuple[int, ...]
    remedy: str

    def decode(self, path: Path) -> Array:
        stored = read_numbers(path, _LIST_COLOURS)
        unknown = IGNORE - 1
        table = np.full(2**16, unknown, np.int16)
        table[list(self.values)] = range(len(self.values))
        table[list(self.ignored)] = IGNORE
        labels = table[stored]
        if labels.min() == unknown:
            strays = [str(value) for value in np.unique(stored[labels == unknown])]
            raise UserError(f"{path} holds {some(strays)}, which is not among its classes. {self.remedy}")
        return labels


@dataclass(frozen=True)
class Colours:
    """Label files that are pictures. A colour that is not listed is ignored."""

    classes: Mapping[int, int]  # by 0xRRGGBB

    def decode(self, path: Path) -> Array:
        packed = read_rgb(path) @ np.array([1 << 16, 1 << 8, 1], np.int32)
        labels = np.full(packed.shape, IGNORE, np.int16)
        for colour, index in self.classes.items():
            labels[packed == colour] = index
        if labels.max() == IGNORE and packed.any():
            raise UserError(f"{path} has none of its classes' colours. Correct the colours, or remove the file.")
        return labels


@dataclass(frozen=True)
class SceneFiles:
    image: Path
    labels: Path | None  # a benchmark may withhold them
    coding: Numbers | Colours

    @property
    def name(self) -> str:
        return str(self.image)

    def read(self) -> tuple[Array, Array]:
        rgb = read_rgb(self.image)
        if self.labels is None:
            return rgb, np.full(rgb.shape[:2], IGNORE, np.int16)
        labels = turned_like(self.image, self.coding.decode(self.labels))
        require_same_size({self.image: rgb, self.labels: labels})
        return rgb, labels
