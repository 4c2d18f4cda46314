"""Portable float maps, which Pillow reads and writes."""

import io
import re
from pathlib import Path

import numpy as np

from onecard.data.files import read_bytes
from onecard.data.images import Array, opened
from onecard.messages import UserError

# Pillow takes one character after the header for its end, and would read the rest of a CR LF as the first value.
_LONG_ENDING = re.compile(rb"\A((?:\S+\s+){3}\S+)[ \t]*\r?\n")


def read_pfm(path: Path) -> Array:
    """[H, W], float32. Only the sign of the header's scale counts: Middlebury writes -0.003922 over pixels."""
    raw = read_bytes(path)
    if not raw.startswith(b"Pf"):
        raise UserError(f"{path} does not start as a PFM file of one channel does, with Pf. Convert or replace it.")
    with opened(path, io.BytesIO(_LONG_ENDING.sub(rb"\1\n", raw[:256]) + raw[256:])) as image:
        return np.array(image)
