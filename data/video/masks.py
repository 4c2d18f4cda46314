"""Maps of object ids, in which 0 is the background, and their boxes."""

import numpy as np
from PIL import Image

from onecard.data.images import Array, ImageFile, open_image, read_numbers
from onecard.messages import UserError

VOID = 255
_MOST_GREYS = 16  # a grey file with more, some of them bright, has soft edges
_REMEDY = "Save it as a palette PNG whose index is the object's number, or in pure black and white for one object."
# DAVIS's colours: the bits of an id are dealt out to red, green and blue, from the top bit down.
PALETTE = np.array(
    [
        [sum((id_ >> 3 * bit + channel & 1) << 7 - bit for bit in range(3)) for channel in range(3)]
        for id_ in range(256)
    ],
    np.uint8,
)


def read_ids(path: ImageFile) -> Array:
    """Void pixels count as background. In a grey file of only 0 and 255, as in DAVIS 2016, 255 is the one object."""
    ids = read_numbers(path, _REMEDY)
    values = np.flatnonzero(np.bincount(ids.ravel()))
    is_binary = set(values) <= {0, VOID} or set(values) == {0, 2**16 - 1}
    is_smooth = values[-1] > VOID or (len(values) > _MOST_GREYS and values[-1] > VOID // 2)
    if (is_binary or is_smooth) and open_image(path).mode != "P":
        if is_binary:
            return (ids > 0).astype(np.uint8)
        raise UserError(f"{path} has {len(values)} greys up to {values[-1]}, as if it were smoothed. {_REMEDY}")
    return np.where(ids == VOID, 0, ids).astype(np.uint8)


def with_palette(ids: Array) -> Image.Image:
    image = Image.fromarray(ids.astype(np.uint8))
    image.putpalette(PALETTE.tobytes())
    return image


def resize_ids(ids: Array, size: tuple[int, int]) -> Array:
    return np.array(Image.fromarray(ids).resize(size[::-1], Image.Resampling.NEAREST))


def objects_in(ids: Array) -> list[int]:
    return (np.flatnonzero(np.bincount(ids.ravel())[1:]) + 1).tolist()


def overlay(photo: Array, ids: Array) -> Array:
    tinted = np.minimum(255, 0.4 * photo + 1.2 * PALETTE[ids])
    return np.where(ids[..., None] > 0, tinted, photo).astype(np.uint8)


def tight_boxes(masks: Array, if_empty: Array | tuple[int, ...]) -> Array:
    """Boolean [P, H, W] -> [P, 4] as (x0, y0, x1, y1), with both ends inside."""
    columns, rows = masks.max(1), masks.max(2)
    ends = [each.shape[1] - 1 - each[:, ::-1].argmax(1) for each in (columns, rows)]
    boxes = np.stack([columns.argmax(1), rows.argmax(1), *ends], 1)
    return np.where(rows.any(1, keepdims=True), boxes, if_empty).astype(np.float32)
