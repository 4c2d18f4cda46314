"""Portable float maps: three header lines, then float32 rows from the bottom up."""

import re
from pathlib import Path

import numpy as np

from onecard.data.files import read_bytes
from onecard.data.images import Array, require_readable_size
from onecard.messages import UserError

# Exactly one line ending follows the scale, because the first data bytes can look like white space.
_HEADER = re.compile(rb"P([fF])\s+(\d{1,9})\s+(\d{1,9})\s+([-+]?)[\d.]+(?:[eE][-+]?\d+)?[ \t]*\r?\n")


def read_pfm(path: Path) -> Array:
    """[H, W] or [H, W, 3], float32, top row first.

    Only the sign of the header's scale counts, as the byte order: Middlebury writes -0.003922 over values in pixels.
    """
    raw = read_bytes(path)
    header = _HEADER.match(raw[:256])
    if header is None:
        raise UserError(f"{path} does not start with a PFM header (Pf, width and height, scale). Replace the file.")
    kind, width, height, sign = header.groups()
    shape = (int(height), int(width), 3 if kind == b"F" else 1)
    require_readable_size(path, *shape[:2])
    expected, found = 4 * shape[0] * shape[1] * shape[2], len(raw) - header.end()
    if found < expected or not expected:
        raise UserError(f"{path} has {found} bytes of data for {shape[1]}x{shape[0]} pixels. Fetch or unpack it again.")
    values = np.frombuffer(raw, "<f4" if sign == b"-" else ">f4", expected // 4, header.end())
    upright = values.reshape(shape)[::-1].astype(np.float32)
    return upright if kind == b"F" else upright[..., 0]


def write_pfm(path: Path, values: Array) -> None:
    """Write an [H, W] map."""
    height, width = values.shape
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(f"Pf\n{width} {height}\n-1.0\n".encode() + values[::-1].astype("<f4").tobytes())
