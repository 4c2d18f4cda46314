"""An image with its labels, and the ways in which label files encode classes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from onecard.data.images import Array, Reading, is_16_bit, opened
from onecard.data.labels import read_numbers, require_hard_edges
from onecard.data.segmentation.classes import IGNORE
from onecard.data.segmentation.polygons import painted
from onecard.messages import UserError, notice_once, some

_VOID = {0x000000, 0xFFFFFF, 0xE0E0C0}  # black, white and the outline of Pascal VOC are ignored unless they are listed
_LIST_STRAYS = "List them in classes.txt or, if they lie along edges, save the labels without smoothing."
_LIST_COLOURS = "Save the numbers; or, with data.name=folder, list each class as NAME R G B in classes.txt."


@dataclass(frozen=True)
class Coding:
    """What a data set's label files mean. Each file's content says whether it holds numbers or colours."""

    values: Mapping[int, int]  # each number's class, or IGNORE
    remedy: str
    colours: Mapping[int, int] = field(default_factory=dict)  # each 0xRRGGBB's class
    most_strays: float = 0  # the share of a file's pixels that may have other colours, and are then ignored
    shapes: Mapping[str, int] = field(default_factory=dict)  # the class of each name that polygons have
    unscored: int | None = None  # the output of an ignored number, which is there so that the others keep theirs

    def decode(self, path: Path, photo: Path) -> Array:
        """Read the label file `path` of the image `photo`, and return its label map."""
        if self.shapes:
            return painted(path, photo, self.shapes, background=self.values[0])
        numbers = read_numbers(path)
        with opened(path) as image:
            is_deep, has_colours = is_16_bit(image), image.mode in ("P", "RGB", "RGBA")
        if self.colours and not is_deep:
            packed = Reading().rgb(path) @ np.array([1 << 16, 1 << 8, 1], np.int32)
            present, places = np.unique(packed, return_inverse=True)
            strays = [each for each in present.tolist() if each not in self.colours]
            # Greys are numbers, unless all are listed. Only a picture has colours for what is void.
            is_a_picture = set(strays) <= _VOID and has_colours
            if numbers is None or not strays or is_a_picture:
                unknown = [each for each in strays if each not in _VOID]
                if np.isin(packed, unknown).mean() > self.most_strays:
                    listed = some([str(list(each.to_bytes(3))) for each in unknown])
                    raise UserError(
                        f"{path} has colours that are not among its classes' colours: {listed}. {_LIST_STRAYS}"
                    )
                if 0xFFFFFF in strays:
                    notice_once(f"White in the labels of {path.parent} is no class's colour, so it is ignored.")
                classes = np.array([self.colours.get(each, IGNORE) for each in present.tolist()], np.int16)
                return classes[places].reshape(packed.shape)
        if numbers is None:
            raise UserError(f"{path} is a colour picture, not a map of numbers. {_LIST_COLOURS}")
        table = np.full(2**16, unlisted := IGNORE - 1, np.int16)
        table[list(self.values)] = list(self.values.values())
        if (labels := table[numbers]).min() == unlisted:
            require_hard_edges(path, numbers)
            others = [str(value) for value in np.unique(numbers[labels == unlisted])]
            raise UserError(f"{path} holds {some(others)}, which is not among its classes. {self.remedy}")
        return labels


@dataclass(frozen=True)
class SceneFiles:
    image: Path
    labels: Path | None  # a benchmark may withhold them
    coding: Coding
    reading: Reading = field(default_factory=Reading)

    @property
    def name(self) -> str:
        return str(self.image)

    def read(self) -> tuple[Array, Array]:
        """Return the 8-bit RGB image and its label map. Without a label file, every pixel is ignored."""
        rgb = self.reading.rgb(self.image)
        if self.labels is None:
            return rgb, np.full(rgb.shape[:2], IGNORE, np.int16)
        return rgb, self.reading.aligned(self.image, rgb, self.labels, self.coding.decode(self.labels, self.image))
