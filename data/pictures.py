"""Pictures for people to look at. Each is 8-bit RGB, [H, W, 3]."""

from collections.abc import Mapping, Sequence

import cv2
import numpy as np

from onecard.data.images import Array

_MOST_IN_A_LEGEND = 300


def heat_map(values: Array, top: float) -> Array:
    """Colour values from dark blue at 0 to dark red at `top` and above. Those that are not finite are black."""
    known = np.isfinite(values)
    levels = np.rint(np.where(known, values, 0).clip(0, top) * (255 / top)).astype(np.uint8)
    return cv2.applyColorMap(levels, cv2.COLORMAP_TURBO)[..., ::-1] * known[..., None]


def shrunk(picture: Array, longest: int) -> Array:
    """Return the picture, scaled down if a side is longer than `longest`."""
    factor = longest / max(picture.shape[:2])
    size = [max(1, round(side * factor)) for side in picture.shape[1::-1]]
    return picture if factor >= 1 else cv2.resize(picture, size, interpolation=cv2.INTER_AREA)


def captioned(picture: Array, text: str, left: int = 3) -> Array:
    """Return the picture under a strip of text."""
    strip = np.full((20, picture.shape[1], 3), 255, np.uint8)
    text = text.encode("ascii", "replace").decode()  # all that the font has
    cv2.putText(strip, text, (left, 15), cv2.FONT_HERSHEY_SIMPLEX, 0.45, (0, 0, 0), 1, cv2.LINE_AA)
    return np.concatenate([strip, picture])


def grid(pictures: Sequence[Array], columns: int, gap: int = 4) -> Array:
    """Lay pictures out in reading order on white, each in a cell as large as the largest."""
    height, width = (max(picture.shape[axis] for picture in pictures) + gap for axis in (0, 1))
    rows = -(-len(pictures) // columns)
    sheet = np.full((rows * height - gap, min(columns, len(pictures)) * width - gap, 3), 255, np.uint8)
    for index, picture in enumerate(pictures):
        top, left = index // columns * height, index % columns * width
        sheet[top : top + picture.shape[0], left : left + picture.shape[1]] = picture
    return sheet


def with_legend(picture: Array, colours: Mapping[str, Sequence[int]]) -> Array:
    """Return the picture above a legend, with a swatch and a name for each of the first few hundred colours."""
    if not colours:
        return picture
    width, cells = min(picture.shape[1], 40 + 9 * max(map(len, colours))), []
    for name, colour in list(colours.items())[:_MOST_IN_A_LEGEND]:
        cells.append(captioned(np.empty((0, width, 3), np.uint8), name, left=26))
        cells[-1][3:17, 3:22] = colour
    legend = grid(cells, max(1, picture.shape[1] // (width + 4)))
    margin = (8, 0), (0, picture.shape[1] - legend.shape[1]), (0, 0)
    return np.concatenate([picture, np.pad(legend, margin, constant_values=255)])
