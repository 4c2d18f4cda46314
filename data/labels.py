"""Telling from a file's content whether it holds labels."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from onecard.data.images import Array, ImageFile, open_image, opened
from onecard.messages import UserError

_LEAST_RAMPS = 0.25  # of the steps between neighbours. With one grey pixel on every edge it would be a half.


def read_numbers(path: ImageFile) -> Array | None:
    """Return the values of a grey, 16-bit or palette image, or of an RGB one whose channels are equal.

    None means that the image is in colour.
    """
    with opened(path) as image:
        if image.format in ("JPEG", "MPO"):
            raise UserError(f"{path} is a JPEG, which invents labels along every edge. Export the masks as PNG.")
    stored = np.asarray(open_image(path))
    if stored.ndim == 3:
        if stored.shape[2] in (2, 4) and np.ptp(stored[..., -1]) and not np.ptp(stored[..., :-1]):
            stored = stored[..., -1:]  # a mask that was painted on a transparent layer
        elif stored.shape[2] > 2 and (stored[..., 1:3] != stored[..., :1]).any():
            return None
        stored = stored[..., 0]
    if not (0 <= stored.min() <= stored.max() < 2**16 and (stored.dtype.kind != "f" or not (stored % 1).any())):
        raise UserError(f"{path} does not hold whole numbers from 0 to 65535. Save it as an 8-bit or 16-bit PNG.")
    return stored.astype(np.uint16)


def values_in(numbers: Array) -> list[int]:
    """Return the distinct values of a label map, in rising order."""
    return np.flatnonzero(np.bincount(numbers.ravel())).tolist()


def require_hard_edges(path: ImageFile, numbers: Array) -> None:
    """Raise a UserError if a mask was blurred, resized or compressed: its edges are then ramps, and not steps."""
    values = values_in(numbers)
    if len(values) < 3 or values[-1] < 128 or values[-2] < 16:
        return
    steps = ramps = 0
    for rows in (numbers, numbers.T):
        signs = np.sign(np.diff(rows.astype(np.int32)))
        steps += int(np.count_nonzero(signs))
        ramps += int(np.count_nonzero(signs[:, 1:] * signs[:, :-1] > 0))
    if ramps > _LEAST_RAMPS * steps:
        raise UserError(
            f"{path} has {len(values)} greys along its edges, as if it were smoothed or compressed. Save the masks "
            "with hard edges, and resize them by nearest neighbour."
        )


def is_a_mask(path: Path) -> bool:
    """Return whether an image has a few flat colours, or is nearly all black and white, unlike a photograph."""
    with suppress(UserError):  # a faulty file is reported when its sample is read
        values = np.atleast_3d(np.asarray(open_image(path), np.float32))[..., :3]
        is_flat = np.mean(values[:, 1:] == values[:, :-1]) > 0.5 and len(np.unique(values)) <= 32
        dark = np.mean(values.max(2) < values.max() / 8)
        bright = np.mean(values.min(2) > values.max() * 7 / 8)
        return bool(is_flat or (dark > 0 and dark + bright > 0.95))
    return False


def require_one_palette(files: Iterable[Path]) -> None:
    """Raise a UserError if a number has different colours in the files' palettes.

    That happens when a program picks a new palette for each file.
    """
    seen: dict[int, tuple[list[int], Path]] = {}
    for file in files:
        palette, used = [], []
        with suppress(UserError):  # a faulty file is reported when its sample is read
            if (image := open_image(file)).mode == "P":
                palette = image.getpalette() or []
                used = values_in(np.asarray(image))
        for index in used:
            colour = palette[3 * index : 3 * index + 3]
            if (first := seen.setdefault(index, (colour, file)))[0] != colour:
                raise UserError(
                    f"Number {index} is the colour {first[0]} in {first[1]}, but {colour} in {file}. If colours are "
                    "meant, list each class as NAME R G B in classes.txt. If numbers are, save the labels as grey."
                )
