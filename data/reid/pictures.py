"""A query beside its ranked gallery."""

from collections.abc import Sequence
from typing import Literal

import cv2

from onecard.data.images import Array, resize
from onecard.data.pictures import captioned, grid

MatchKind = Literal["match", "wrong", "ignored", "unknown"]
# Blue and orange, which colour-blind readers can tell apart too.
_FRAMES = {"match": (0, 114, 220), "wrong": (235, 130, 0), "ignored": (150, 150, 150), "unknown": (255, 255, 255)}
_CAPTIONS = {"ignored": "cam", "unknown": ""}
_TILE = 128, 64


def ranked_row(query: Array, found: Sequence[tuple[Array, MatchKind]]) -> Array:
    """Return a picture of a query and its best matches, each in a frame whose colour shows its verdict."""
    tiles = [_tile(query, "query", "unknown")]
    tiles += [
        _tile(rgb, f"{place} {_CAPTIONS.get(verdict, verdict)}", verdict)
        for place, (rgb, verdict) in enumerate(found, 1)
    ]
    return grid(tiles, columns=len(tiles))


def _tile(rgb: Array, caption: str, verdict: MatchKind) -> Array:
    tile = cv2.copyMakeBorder(resize(rgb, _TILE), 4, 4, 4, 4, cv2.BORDER_CONSTANT, value=_FRAMES[verdict])
    return captioned(tile, caption)
