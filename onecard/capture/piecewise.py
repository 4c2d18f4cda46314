"""An operator that runs piece by piece: in which forms it reads and makes its tensors, and its function for a piece."""

from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from onecard.capture.axes import Merge, index, indexed_axes
from onecard.capture.operators import Chunk, Dispatched, Function, Kernels, Operator, Split
from onecard.capture.pieces import WHOLE, Chunks, Cut, Form, Part, chunks_of, form_of, paste, piece_spec
from onecard.capture.specs import dense, restrided
from onecard.capture.stencils.base import Stencil


class Piecewise:
    """How an operator runs for each of `chunks`.

    Attributes:
        reads: The place among the operator's inputs of each tensor that its function takes, and its form.
        makes: For each of the operator's results its form, or how the pieces' parts of it are merged.
        takes_piece: Whether its function takes the piece's number after all else, since its place matters.
    """

    operator: Operator
    chunks: Chunks
    reads: Sequence[tuple[int, Form]]
    makes: Sequence[Form | Merge | None]
    takes_piece = False

    def function(self, piece: int, kernels: Kernels) -> Function:
        """Return what computes that piece, and any other of its size."""
        raise NotImplementedError


class BySplits(Piecewise):
    """Runs an operator that treats each sample or row by itself. There is a split for each axis of `chunks`."""

    def __init__(self, operator: Operator, splits: tuple[Split, ...], chunks: Chunks) -> None:
        self.operator, self.splits, self.chunks = operator, splits, chunks
        inputs, outputs = self.largest.cuts
        self.reads = list(enumerate(map(form_of, operator.inputs, inputs, [chunks] * len(inputs))))
        self.makes = [
            form_of(like, cuts, chunks) if isinstance(cuts[0], Cut) else cuts[0]
            for like, cuts in zip(operator.outputs, outputs, strict=True)
        ]

    @property
    def largest(self) -> Chunk:
        """The largest piece, for which memory is counted."""
        return Chunk(self.splits, self.chunks.largest)

    def function(self, piece: int, kernels: Kernels) -> Function:
        return self.operator.function(Chunk(self.splits, self.chunks.boxes[piece]), kernels)


class ByIndex(BySplits):
    """Runs advanced indexing, as in `x[rows, labels]`, whatever the indices hold.

    A piece of `x` gets one more row, of zeros, and every index that belongs to another piece is sent there. So what the
    pieces read adds up to the result, and what they write to that row is dropped.
    """

    operator: Dispatched
    takes_piece = True

    def function(self, piece: int, kernels: Kernels) -> Function:
        return partial(self._run, self.operator.function(None, kernels))

    def _run(self, function: Function, x: Tensor, *operands: Any) -> Tensor:
        *others, piece = operands
        box, shape, arguments = self.chunks.boxes[piece], x.shape, self.operator.arguments
        for place, axis in enumerate(indexed_axes(arguments)):
            cuts = tuple(Cut(0, cut.inner) if cut and cut.axis == axis else None for cut in self.largest.cuts[0][0])
            if any(cuts):
                rows = torch.full([self.operator.inputs[0].shape[axis]], -1, device=x.device)
                paste(rows, self.chunks.whole, torch.arange(shape[axis], device=x.device), box, cuts)
                others[place] = rows[others[place]]  # which also checks the index against the whole's length
                x = torch.cat([x, torch.zeros_like(x.narrow(axis, 0, 1))], axis)
        if "values" not in arguments:
            return function(x, *others)
        if piece and self.makes[0] is Merge.SUM:  # the indices are cut, and the total must have `x` only once
            x = torch.zeros_like(x)
        x = function(x, *others)
        return x[tuple(map(slice, shape))].clone()


class ByStencil(Piecewise):
    """Runs an operator that reads neighbouring rows.

    Args:
        grid: For each direction that is cut: its number, the maps' axis for it, and into how many parts.
    """

    takes_piece = True

    def __init__(self, stencil: Stencil, grid: tuple[tuple[int, int, int], ...]) -> None:
        self.operator = stencil.operator
        directions, axes, _ = zip(*grid, strict=True)
        parts = {axis: [Part(each, count) for each in range(count)] for _, axis, count in grid}
        self.stencil = stencil
        self.tiles = [dict(zip(axes, each, strict=True)) for each in product(*parts.values())]

        def form(rows: Any) -> Form:
            spans = tuple(tuple(rows(axis, part) for part in own) for axis, own in parts.items())
            return Form(tuple(map(Cut, axes)), chunks_of(spans, directions))

        self.reads = [
            (place, form(lambda *at, read=read: stencil.window(read, *at)) if read in stencil.maps else WHOLE)
            for read, place in enumerate(stencil.reads)
        ]
        divided = self.operator.inputs[0] if 0 in stencil.summed_results else stencil.result
        own = form(lambda axis, part: part.of(divided.shape[axis]))
        self.chunks = own.chunks  # type: ignore[assignment]
        self.makes = [
            None if like is None else Merge.SUM if place in stencil.summed_results else own
            for place, like in enumerate(self.operator.outputs)
        ]

    def function(self, piece: int, kernels: Kernels) -> Function:
        return self.run

    def run(self, *operands: Any) -> list[Tensor | None]:
        """Compute a tile's results from the tensors, the numbers, and the tile's number."""
        *numbers, piece = operands[len(self.reads) :]
        results = self.stencil.run(self.tiles[piece], operands[: len(self.reads)], numbers)
        results = [results] if isinstance(results, Tensor) else list(results)
        for place, (like, form) in enumerate(zip(self.operator.outputs, self.makes, strict=True)):
            if like and isinstance(form, Form):  # in memory of its own, as it was counted
                own = piece_spec(dense(like), form.cuts, self.chunks.boxes[piece])
                is_cropped = results[place].untyped_storage().nbytes() > own.nbytes
                results[place] = (
                    own.empty(results[place].device).copy_(results[place])
                    if is_cropped
                    else restrided(results[place], own.stride)
                )
        return results


@lru_cache(2**16)
def by_splits(operator: Operator, splits: tuple[Split, ...], chunks: Chunks) -> BySplits:
    """Return how an operator runs under these splits."""
    return (ByIndex if operator.facts.axes is index else BySplits)(operator, splits, chunks)


by_stencil = lru_cache(2**14)(ByStencil)
