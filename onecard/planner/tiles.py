"""Finding a graph's spatial axes, and which calls run in tiles on a given grid.

A *direction* is one spatial axis, followed from layer to layer as `cuts.py` follows the batch's. Direction 1 starts at
the last axis of a convolution, direction 2 at the one before, and so on. In a sequence it is the tokens' axis. A
*grid* says into how many parts each is divided.
Every map has as many tiles, whatever its resolution, and a tile holds all samples.
"""

import math
from collections import defaultdict
from functools import partial
from itertools import product

from onecard.capture.graph import Call, Source
from onecard.capture.operators import Operator, Split, View
from onecard.capture.pieces import Cut, Form, Part, are_independent, chunks_of
from onecard.capture.piecewise import Piecewise, by_splits, by_stencil
from onecard.capture.specs import TensorSpec
from onecard.capture.stencils import stencil_of
from onecard.planner.cuts import OWN_LENGTHS, Axis, Flow

Grid = tuple[int, ...]  # the parts of directions 1, 2 and 3, or nothing
_Resolution = tuple[tuple[int, int], ...]  # each direction that is cut, and a map's rows in it
DIRECTIONS = (1, 2, 3)
_MOST_SLICES = 8  # of one value. Each would wait for all tiles, so with more the tiles join once instead.


class Tiling:
    """A graph's spatial axes, each followed from layer to layer."""

    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        self.axes = {direction: Axis(flow, partial(_follow, flow)) for direction in DIRECTIONS}
        for direction, axis in self.axes.items():
            for number, (cuts, chunks) in stored_tiles(flow):
                if (
                    chunks
                    and direction in chunks.directions
                    and (cut := cuts[at := chunks.directions.index(direction)])
                ):
                    axis.spread([(*reader, cut, chunks.whole[at].length) for reader in flow.readers[number]])
            for index, call in flow.calls.items():
                if index not in axis.splits and direction <= _rank(call) and flow.has_samples[call.inputs[0]]:
                    like = call.operator.inputs[0]
                    axis.spread([(index, 0, Cut(like.ndim - direction), like.shape[-direction])])
        # What is larger than all maps is taken for a sequence, with its tokens as direction 1. Three axes go first,
        # since a linear layer's rows are the samples and their tokens as one axis, which no other shape could follow.
        of_maps = self.largest
        for ndim, (index, call) in product((3, 2), flow.calls.items()):
            made, is_data = call.operator.outputs[0], flow.has_samples[flow.first_output[index]]
            if made and made.ndim == ndim and made.nbytes > of_maps and is_data and not call.role.is_backward:
                _, rows, place = max(zip((step > 1 for step in made.stride), made.shape, range(ndim), strict=True))
                self.axes[1].spread([(index, len(call.inputs), Cut(place), rows)])  # the longest but the features'
        self.longest = tuple(max(axis.largest, default=1) for axis in self.axes.values())  # in rows

    @property
    def largest(self) -> int:
        """The bytes of the largest tensor that has a direction."""
        return max(size for axis in self.axes.values() for size in (0, *axis.largest.values()))

    def calls_on(self, grid: Grid, share: float) -> dict[int, Piecewise]:
        """Return the calls that run in tiles on a grid. Each has a map of more than this share of the largest.

        A resolution is left whole if its maps are no longer than a tile, and no larger than the largest tile.
        """
        parts = {direction: count for direction, count in reversed(list(enumerate(grid, 1))) if count > 1}
        found = {index: how for index in self.flow.calls if (how := self._piecewise(index, parts))}
        sizes: dict[_Resolution, int] = defaultdict(int)
        for how in found.values():
            for resolution, like in _maps(how):
                sizes[resolution] = max(sizes[resolution], min(like.nbytes, like.numel * like.dtype.itemsize))
        largest_tile = self.largest / math.prod(grid)
        tiled = {
            resolution
            for resolution, size in sizes.items()
            if size > largest_tile
            or any(rows > -(-self.longest[direction - 1] // parts[direction]) for direction, rows in resolution)
        }
        least = share * self.largest
        found = {
            index: how
            for index, how in found.items()
            if any(each in tiled and like.nbytes > least for each, like in _maps(how))
        }
        # A value that is no larger than a tile joins once, rather than each view of it that no tiled call reads.
        for index in reversed(list(found)):
            operator, readers = found[index].operator, self.flow.readers[self.flow.first_output[index]]
            is_small_view = operator.is_view and operator.inputs[0].nbytes <= largest_tile
            if is_small_view and readers and not any(at in found for at, _ in readers):
                del found[index]
        return found

    def _piecewise(self, index: int, parts: dict[int, int]) -> Piecewise | None:
        """Along those of the directions that the call can be cut in."""
        operator = self.flow.calls[index].operator
        found = {direction: each for direction in parts if (each := self.axes[direction].splits.get(index))}
        if any(rows == OWN_LENGTHS for rows, _ in found.values()):
            return self._by_stencil(index, {direction: split for direction, (_, split) in found.items()}, parts)
        found = {direction: each for direction, each in found.items() if each[0] >= parts[direction]}
        # A result is cut in all directions or merged in all.
        kinds = [[isinstance(how, Cut) or how for how in split.outputs] for _, split in found.values()]
        found = {
            direction: each for (direction, each), kind in zip(found.items(), kinds, strict=True) if kind == kinds[0]
        }
        cuts = ([(cut, rows) for cut in (*split.inputs, *split.outputs)] for rows, split in found.values())
        if not found or not all(map(are_independent, zip(*cuts, strict=True))):
            return None
        spans = tuple(
            tuple(Part(at, parts[direction]).of(rows) for at in range(parts[direction]))
            for direction, (rows, _) in found.items()
        )
        return by_splits(operator, tuple(split for _, split in found.values()), chunks_of(spans, tuple(found)))

    def _by_stencil(self, index: int, splits: dict[int, Split], parts: dict[int, int]) -> Piecewise | None:
        operator = self.flow.calls[index].operator
        stencil, grid = stencil_of(operator), dict[int, tuple[int, int, int]]()
        assert stencil is not None
        for direction, split in splits.items():
            cut = next((each for each in (*split.outputs, *split.inputs) if isinstance(each, Cut)), None)
            if cut and stencil.covers(cut.axis):
                grid.setdefault(cut.axis, (direction, cut.axis, parts[direction]))
        divided = stencil.result
        if any(divided.shape[axis] < count for _, axis, count in grid.values()) and (summed := stencil.summed):
            stencil, divided = summed, operator.inputs[0]
        usable = tuple(each for each in grid.values() if divided.shape[each[1]] >= each[2])
        return by_stencil(stencil, usable) if usable else None


def stored_tiles(flow: Flow) -> list[tuple[int, Form]]:
    """Return the sources that an earlier run has left in tiles."""
    sources = ((index, entry) for index, entry in enumerate(flow.graph.entries) if isinstance(entry, Source))
    forms = ((flow.first_output[index], entry.stored.form) for index, entry in sources)
    return [(number, form) for number, form in forms if form.chunks and form.chunks.directions]


def _rank(call: Call) -> int:
    """Return the number of spatial axes, if the call is a layer that shows them."""
    if call.operator.facts.is_norm:
        return call.operator.inputs[0].ndim - 2
    return stencil.rank if (stencil := stencil_of(call.operator)) else 0


def _follow(flow: Flow, index: int, position: int, cut: Cut, rows: int) -> tuple[int, Split] | None:
    call = flow.calls[index]
    operator, stencil = call.operator, stencil_of(call.operator)
    like = (*operator.inputs, *operator.outputs)[position]
    if operator.is_view and len(flow.readers[call.inputs[0]]) > _MOST_SLICES:
        stencil = None
    if not (stencil and like and like.shape[cut.axis] == rows * cut.inner):
        stencil = None
    if not (stencil and stencil.moves_along(cut.axis)):
        for group in _groups(operator):
            is_whole = rows % group == 0 and rows > group
            if is_whole and (split := operator.split(position, Cut(cut.axis, cut.inner * group), rows // group)):
                return rows // group, split
    return (OWN_LENGTHS, stencil.split(cut.axis)) if stencil and stencil.is_a_map(position, cut.axis) else None


def _groups(operator: Operator) -> list[int]:
    """Return the numbers of rows that may have to stay together. A view may make an axis of them, as for windows."""
    if isinstance(operator, View):
        return sorted({1, *operator.base.shape, *operator.view.shape} - {0})
    return list(range(1, 17 if "shuffle" in operator.name else 2))


def _maps(how: Piecewise) -> list[tuple[_Resolution, TensorSpec]]:
    """Return each tensor that a call cuts, with its resolution."""
    operator = how.operator
    forms = [(operator.inputs[place], form) for place, form in how.reads]
    made = zip(operator.outputs, how.makes, strict=True)
    forms += [(like, form) for like, form in made if like and isinstance(form, Form)]
    return [
        (tuple(zip(form.chunks.directions, (span.length for span in form.chunks.whole), strict=True)), like)
        for like, form in forms
        if form.chunks
    ]
