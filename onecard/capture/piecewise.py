"""An operator that runs piece by piece: in which forms it reads and makes its tensors, and its function for a piece."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from typing import Any

from torch import Tensor

from onecard.capture.axes import Merge
from onecard.capture.operators import Chunk, Function, Kernels, Operator, Split
from onecard.capture.pieces import WHOLE, Chunks, Cut, Form, Part, chunks_of, form_of, piece_spec
from onecard.capture.specs import dense, restrided
from onecard.capture.stencils.base import Stencil


class Piecewise:
    """How an operator runs for each of `chunks`.

    Attributes:
        reads: The place among the operator's inputs of each tensor that its function takes, and its form.
        makes: For each of the operator's results its form, or how the pieces' parts of it are merged.
    """

    operator: Operator
    chunks: Chunks
    reads: Sequence[tuple[int, Form]]
    makes: Sequence[Form | Merge | None]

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


class ByStencil(Piecewise):
    """Runs an operator that reads neighbouring rows. Its function takes the tile's number after all else.

    Args:
        grid: For each direction that is cut: its number, the maps' axis for it, and into how many parts.
    """

    def __init__(self, stencil: Stencil, grid: tuple[tuple[int, int, int], ...]) -> None:
        self.operator = stencil.operator
        directions, axes, _ = zip(*grid, strict=True)
        parts = {axis: [Part(index, count) for index in range(count)] for _, axis, count in grid}
        self.stencil, self.tiles = stencil, [dict(zip(axes, each, strict=True)) for each in product(*parts.values())]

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


by_splits, by_stencil = lru_cache(2**16)(BySplits), lru_cache(2**14)(ByStencil)
