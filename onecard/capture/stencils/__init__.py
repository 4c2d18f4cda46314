"""Operations that read neighbouring positions, and how each runs on a tile.

An operation that treats each position by itself needs none of this: `axes.py` says how it is cut. One that has neither
a stencil nor a rule there needs the whole map, so the tiles join before it.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from onecard.capture.operators import Operator
from onecard.capture.stencils import convolution, pasting, pooling, resampling
from onecard.capture.stencils.base import Stencil

_MAKERS: dict[str | None, Callable[[Any], Stencil | None]] = {
    "convolution": convolution.Convolution,
    "max_pool": pooling.MaxPool,
    "max_pool_backward": pooling.MaxPoolBackward,
    "resampling": resampling.of,
    "padding": pasting.of_padding,
    "cat": pasting.of_cat,
    "slice_backward": pasting.of_slice_backward,
    "view": pasting.of_view,
    "write_view": pasting.of_write_view,
}


@lru_cache(2**14)
def stencil_of(operator: Operator) -> Stencil | None:
    """Return how an operator runs on a tile with a halo, or None if it has no such form."""
    make = _MAKERS.get(operator.facts.stencil)
    is_empty = not all(each.numel for each in (*operator.inputs, *filter(None, operator.outputs)))
    return None if make is None or is_empty else make(operator)
