"""What every stencil says of itself."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from torch import Tensor

from onecard.capture.axes import Merge
from onecard.capture.operators import Operator, Split
from onecard.capture.pieces import Cut, Part, Span
from onecard.capture.specs import TensorSpec, dense, resized

Tile = Mapping[int, Part]  # for each axis that is cut


class Stencil:
    """Computes a tile of an operator's results from a *window* of each input: the same tile, with its halo.

    A *map* is an input or a result that has the spatial axes. An operator's maps all have them in the same places.

    Attributes:
        reads: The places of the inputs that it needs. The others only give a shape.
        maps: Those of `reads`, by their places in it, that are maps.
        result: The map whose rows the tiles divide.
        summed_results: The places of the results that are no maps, to which each tile adds a part.
        rank: How many of the last axes are spatial, if the operation is a layer that shows this.
    """

    operator: Operator
    reads: Sequence[int]
    maps: Sequence[int]
    result: TensorSpec
    summed_results: Sequence[int] = ()
    rank = 0

    def covers(self, axis: int) -> bool:
        """Whether tiles can be cut along an axis."""
        return axis >= self.result.ndim - self.rank

    def is_a_map(self, position: int, axis: int) -> bool:
        """Whether a tensor can be cut along an axis. `position` counts inputs, and then outputs."""
        inputs, outputs, _ = self.split(axis)
        return isinstance((*inputs, *outputs)[position], Cut) and self.covers(axis)

    def split(self, axis: int) -> Split:
        """Say which tensors have the axis. Unlike in other splits, its length may differ among them."""
        maps, cut = {self.reads[read] for read in self.maps}, Cut(axis)
        inputs = (cut if place in maps else None for place in range(len(self.operator.inputs)))
        outputs = (
            None if like is None else Merge.SUM if place in self.summed_results else cut
            for place, like in enumerate(self.operator.outputs)
        )
        return Split(tuple(inputs), tuple(outputs))

    def moves_along(self, axis: int) -> bool:
        """Whether rows change their places along an axis, so that `axes.py` must not be asked."""
        return False

    def window(self, read: int, axis: int, part: Part) -> Span:
        """Return the rows of one of `maps` that a tile needs. Any beyond the map's ends are given as zeros."""
        raise NotImplementedError

    def run(self, tile: Tile, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> Any:
        """Return the tile's results, given a window of each map and all of each other tensor."""
        raise NotImplementedError

    @cached_property
    def summed(self) -> "Stencil | None":
        """The form for a result too small to cut: each tile of the input adds a part to all of it."""
        return None

    def arguments_for(self, tile: Tile) -> dict[str, Any] | None:
        """Return the arguments that differ for a tile, if it is still one call of the same op."""
        return None


def with_rows(like: TensorSpec, rows: Mapping[int, Span]) -> TensorSpec:
    """Return the spec of some rows of a map, in memory of their own."""
    return resized(
        dense(like), tuple(rows[axis].count if axis in rows else side for axis, side in enumerate(like.shape))
    )


def rows_in(like: TensorSpec, tile: Tile) -> dict[int, Span]:
    """Return a tile's rows of a map, for each axis that is cut."""
    return {axis: part.of(like.shape[axis]) for axis, part in tile.items()}


def per_axis(values: Sequence[int], rank: int) -> list[int]:
    """Return a number for each axis. PyTorch lets one number stand for all."""
    return list(values) * rank if len(values) == 1 else list(values)
