"""A query beside its ranked gallery."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from onecard.data.images import Array
from onecard.data.pictures import captioned, grid
from onecard.data.reid.transforms import resize

Verdict = Literal["match", "wrong", "ignored", "unknown"]
# Blue and orange, which colour-blind readers can tell apart too.
_FRAMES = {"match": (0, 114, 220), "wrong": (235, 130, 0), "ignored": (150, 150, 150), "unknown": (255, 255, 255)}
_CAPTIONS = {"ignored": "cam", "unknown": ""}
_TILE, _FRAME = (128, 64), 4


def ranked_row(query: Array, found: Sequence[tuple[Array, Verdict]]) -> Array:
    tiles = [_tile(query, "query", "unknown")]
    tiles += [
        _tile(rgb, f"{place} {_CAPTIONS.get(verdict, verdict)}", verdict)
        for place, (rgb, verdict) in enumerate(found, 1)
    ]
    return grid(tiles, columns=len(tiles))


def _tile(rgb: Array, caption: str, verdict: Verdict) -> Array:
    tile = np.full((_TILE[0] + 2 * _FRAME, _TILE[1] + 2 * _FRAME, 3), _FRAMES[verdict], np.uint8)
    tile[_FRAME:-_FRAME, _FRAME:-_FRAME] = resize(rgb, _TILE)
    return captioned(tile, caption)
