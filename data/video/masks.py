"""Maps of object ids, in which 0 is the background, and their boxes."""

from pathlib import Path

import numpy as np
from PIL import Image

from onecard.data.images import Array, ImageFile, open_image
from onecard.data.labels import read_numbers, require_hard_edges, values_in
from onecard.messages import UserError, notice_once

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
    """Read a map of object ids.

    In a colour palette or beside small numbers, 255 is void, which counts as background. Otherwise it is object 1.
    """
    if (ids := read_numbers(path)) is None:
        raise UserError(f"{path} is a colour picture, not a map of numbers. {_REMEDY}")
    ids = ids // 257 if ids.max() > VOID and not (ids % 257).any() else ids
    values = values_in(ids)
    palette = open_image(path).getpalette()
    if palette and palette[3:6] != [1, 1, 1]:  # with that second colour, it is a grey file stored as a palette
        return np.where(ids == VOID, 0, ids).astype(np.uint8)
    if values[-1] > VOID:
        raise UserError(f"{path} has the number {values[-1]}, and objects are numbered from 1 to 254. {_REMEDY}")
    if len(values) > _MOST_GREYS and values[-1] > VOID // 2:
        raise UserError(f"{path} has {len(values)} greys up to {values[-1]}, as if it were smoothed. {_REMEDY}")
    require_hard_edges(path, ids)
    is_numbered = any(0 < value < _MOST_GREYS for value in values)
    if is_numbered and values[-1] == VOID:
        notice_once(f"Masks in {Path(str(path)).parent} have 255 beside small numbers, so it is taken for void.")
    return np.where(ids == VOID, int(not is_numbered), ids).astype(np.uint8)


def with_palette(ids: Array) -> Image.Image:
    """Return a map of ids as a palette image in DAVIS's colours."""
    image = Image.fromarray(ids.astype(np.uint8))
    image.putpalette(PALETTE.tobytes())
    return image


def objects_in(ids: Array) -> list[int]:
    """Return the ids in a map, without the background's."""
    return [id_ for id_ in values_in(ids) if id_]


def objects_of(mask: ImageFile) -> list[int]:
    """Return the ids in a mask's file, without the background's."""
    return objects_in(read_ids(mask))


def overlay(photo: Array, ids: Array) -> Array:
    """Return the photograph with each object tinted in its colour."""
    tinted = np.minimum(255, 0.4 * photo + 1.2 * PALETTE[ids])
    return np.where(ids[..., None] > 0, tinted, photo).astype(np.uint8)


def tight_boxes(masks: Array, if_empty: Array | tuple[int, ...]) -> Array:
    """Return the boxes of boolean masks [P, H, W], as [P, 4] of (x0, y0, x1, y1) with both ends inside."""
    columns, rows = masks.max(1), masks.max(2)
    ends = [each.shape[1] - 1 - each[:, ::-1].argmax(1) for each in (columns, rows)]
    boxes = np.stack([columns.argmax(1), rows.argmax(1), *ends], 1)
    return np.where(rows.any(1, keepdims=True), boxes, if_empty).astype(np.float32)
