"""Portable float maps, which Pillow reads and writes."""

from pathlib import Path

import numpy as np

from onecard.data.images import Array, opened
from onecard.messages import UserError


def read_pfm(path: Path) -> Array:
    """[H, W], float32. Only the sign of the header's scale counts: Middlebury writes -0.003922 over pixels."""
    with opened(path) as image, path.open("rb") as file:
        header = b"".join(file.readline(256) for _ in range(3))
        values = np.array(image)
    # Text mode adds a byte to every value that looks like a line's end, which shifts all that follow.
    if values.dtype != np.float32 or not header[-2:-1].strip():
        raise UserError(f"{path} is not a PFM file of one channel, written in binary mode. Write it again.")
    return values
