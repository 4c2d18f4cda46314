"""Inference on a large image in horizontal bands, each with enough rows around it to give the same result."""

from collections.abc import Callable, Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn


class Banded(nn.Module):
    """A network that can work in bands in eval mode. How many is decided outside, from the memory at hand."""

    bands = 1
    bands_are_exact: ClassVar[bool] = True  # false if some layer sees the whole image

    def in_bands(
        self, function: Callable[..., Sequence[Tensor]], maps: Sequence[Tensor], reach: int, stride: int
    ) -> Sequence[Tensor]:
        """`function(*maps)`. Rows are the last axis but one; a result may have a whole multiple of the maps' rows.

        Args:
            reach: How many rows away an input can affect a result. A multiple of `stride`.
            stride: Bands start at multiples of this, so that their pooling grids are the whole image's.
        """
        rows = maps[0].shape[-2]
        if self.training or self.bands == 1:
            return function(*maps)
        height = -(-rows // (self.bands * stride)) * stride
        parts = []
        for start in range(0, rows, height):
            top, stop = max(0, start - reach), min(rows, start + height)
            length = min(rows, stop + reach) - top
            results = function(*(each.narrow(-2, top, length) for each in maps))
            scales = [result.shape[-2] // length for result in results]
            kept = [
                each.narrow(-2, (start - top) * k, (stop - start) * k) for each, k in zip(results, scales, strict=True)
            ]
            parts.append([each.clone() for each in kept])  # a view would keep the margins alive
            del results, kept
        return [torch.cat(pieces, dim=-2) for pieces in zip(*parts, strict=True)]


def banded_parts(model: nn.Module) -> list[Banded]:
    return [module for module in model.modules() if isinstance(module, Banded)]


def set_bands(model: nn.Module, bands: int) -> None:
    for part in banded_parts(model):
        part.bands = bands
