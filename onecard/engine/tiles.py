"""Inference on a large image in horizontal tiles, each with enough rows around it to give the same result."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from onecard.engine.rewriting import Applied, Rewrite, matches, stand_in


@dataclass(frozen=True)
class Tiling(Rewrite):
    """For a method from maps to maps of as many rows. In a layer that it was not proved for, it is not exact."""

    reach: int = 0  # how many rows away an input can affect a result: a multiple of `stride`
    stride: int = 1  # tiles start at multiples of this, so that their pooling grids are the whole image's


TILINGS: list[Tiling] = []


def tileable(
    layer: type[nn.Module],
    method: str,
    *proved_for: str,
    reach: int,
    stride: int,
    parts: Callable[[Any], Iterable[nn.Module]] = nn.Module.modules,
) -> None:
    """`parts` are the modules that the method runs."""
    TILINGS.append(Tiling(layer, method, getattr(layer, method), proved_for, parts, reach, stride))


@dataclass(eq=False)
class _Tiled(Applied):
    rewrite: Tiling
    tiles: int

    def __call__(self, /, *maps: Tensor, **options: Any) -> Any:
        if self.layer.training:
            return self.__wrapped__(*maps, **options)
        rows, reach, stride = maps[0].shape[-2], self.rewrite.reach, self.rewrite.stride
        height = -(-rows // (self.tiles * stride)) * stride

        def tile(start: int) -> Any:
            top, stop = max(0, start - reach), min(rows, start + height)
            results = self.__wrapped__(*(each[..., top : stop + reach, :] for each in maps), **options)
            # A view would keep the margins alive.
            return tree_map(lambda each: each[..., start - top : stop - top, :].clone(), results)

        return tree_map(lambda *parts: torch.cat(parts, -2), *map(tile, range(0, rows, height)))


def exactness_of_tiles(model: nn.Module) -> list[bool]:
    """For each part that can run in tiles."""
    return [tiling.holds_for(layer) for tiling, layer in matches(model, TILINGS)]


def set_tiles(model: nn.Module, tiles: int) -> None:
    for tiling, layer in matches(model, TILINGS):
        stand_in(layer, tiling.method, _Tiled(tiling, layer, tiles) if tiles > 1 else None)
