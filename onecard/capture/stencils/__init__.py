"""Operations that read neighbouring positions, and how each runs on a tile.

An operation that treats each position by itself needs none of this: `axes.py` says how it is cut. One that has neither
a stencil nor a rule there needs the whole map, so the tiles join before it.
"""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from onecard.capture.operators import Operator
from onecard.capture.stencils import convolution, pasting, pooling, resampling
from onecard.capture.stencils.base import Stencil

_MAKERS: dict[str, Callable[[Any], Stencil | None]] = {
    r"convolution(_backward)?": convolution.Convolution,
    r"max_pool[23]d_with_indices": pooling.MaxPool,
    r"max_pool[23]d_with_indices_backward": pooling.MaxPoolBackward,
    r"_?upsample_\w+|(_adaptive_)?avg_pool[23]d(_backward)?|(reflection|replication)_pad\w+": resampling.of,
    r"constant_pad_nd": pasting.of_padding,
    r"cat": pasting.of_cat,
    r"slice_backward": pasting.of_slice_backward,
    r"view": pasting.of_view,
    r"write_view": pasting.of_write_view,
}


@lru_cache(2**14)
def stencil_of(operator: Operator) -> Stencil | None:
    make = next((make for pattern, make in _MAKERS.items() if re.fullmatch(pattern, operator.name)), None)
    is_empty = not all(each.numel for each in (*operator.inputs, *filter(None, operator.outputs)))
    return None if make is None or is_empty else make(operator)
