"""Max pooling on a tile. The indices that are kept are those into the whole map, as the caller may read them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from onecard.capture.operators import Dispatched
from onecard.capture.pieces import Part, Span
from onecard.capture.stencils.base import Stencil, Tile, per_axis, rows_in, with_rows


class _Pool(Stencil):
    def __init__(self, operator: Dispatched) -> None:
        self.operator, self.op = operator, operator.op
        named = self.arguments = operator.named(operator.inputs)
        self.rank = 3 if "3d" in operator.name else 2
        self.source = named["self"]
        self.result = operator.outputs[0]  # type: ignore[assignment]
        self.kernel, self.stride, self.padding, self.dilation = (
            per_axis(each, self.rank)
            for each in (
                named["kernel_size"],
                named["stride"] or named["kernel_size"],
                named["padding"],
                named["dilation"],
            )
        )

    def _along(self, axis: int) -> tuple[int, int, int]:
        """Return the stride, the padding, and the rows that one window spans."""
        at = axis - self.result.ndim
        return self.stride[at], self.padding[at], self.dilation[at] * (self.kernel[at] - 1) + 1

    def _reindexed(self, indices: Tensor, old: Sequence[int], new: Sequence[int], shifts: Mapping[int, int]) -> Tensor:
        """Turn flat indices into a map of one shape into those for another, whose rows are shifted."""
        result, offset = indices, 0
        for axis in range(len(old) - self.rank, len(old)):
            before, after = math.prod(old[axis + 1 :]), math.prod(new[axis + 1 :])
            if before != after:
                result = result.add(indices // before % old[axis], alpha=after - before)
            offset += shifts.get(axis, 0) * after
        return result + offset if offset else result


class MaxPool(_Pool):
    """The kernel pads the window as it would the map, so its first few results are dropped."""

    reads = maps = (0,)

    def window(self, read: int, axis: int, part: Part) -> Span:
        (stride, padding, extent), own = self._along(axis), part.of(self.result.shape[axis])
        start, length = (own.start * stride - padding) // stride * stride, self.source.shape[axis]
        return Span(length, start, (own.stop - 1) * stride - padding + extent - start).within(0, length)

    def run(self, tile: Tile, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> Any:
        values, indices = self.op(**self.arguments | {"self": tensors[0]})
        starts = {axis: self.window(0, axis, part).start for axis, part in tile.items()}
        for axis, own in rows_in(self.result, tile).items():
            first = own.start - starts[axis] // self._along(axis)[0]
            values = values.narrow(axis, first, own.count)
            indices = indices.narrow(axis, first, own.count)
        return values, self._reindexed(indices, tensors[0].shape, self.source.shape, starts)


class MaxPoolBackward(_Pool):
    """Spreads the gradient of every window that meets the tile over all that those windows cover, and crops that."""

    reads, maps = (0, 2), (0, 1)

    def window(self, read: int, axis: int, part: Part) -> Span:
        (stride, padding, extent), own = self._along(axis), part.of(self.result.shape[axis])
        first = -((extent - 1 - own.start - padding) // stride)
        length = self.operator.inputs[0].shape[axis]
        return Span(length, first, (own.stop - 1 + padding) // stride + 1 - first).within(0, length)

    def run(self, tile: Tile, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> Any:
        gradient, indices = tensors
        own, covered, paddings = rows_in(self.result, tile), {}, list(self.padding)
        if not gradient.numel():
            return with_rows(self.result, own).empty(gradient.device).zero_()
        for axis, part in tile.items():
            (stride, padding, extent), window = self._along(axis), self.window(0, axis, part)
            covered[axis] = Span(
                own[axis].length, window.start * stride - padding, (window.count - 1) * stride + extent
            )
            paddings[axis - self.result.ndim] = 0
        like = with_rows(self.result, covered).empty(gradient.device)
        indices = self._reindexed(indices, self.source.shape, like.shape, {a: -b.start for a, b in covered.items()})
        given = {"grad_output": gradient, "self": like, "indices": indices, "padding": paddings}
        spread = self.op(**self.arguments | given)
        del like, indices, given
        if own == covered:
            return spread
        target = result = with_rows(self.result, own).empty(gradient.device)
        for axis, rows in own.items():
            common = rows.within(covered[axis].start, covered[axis].stop)
            target = (target if common == rows else target.zero_()).narrow(
                axis, common.start - rows.start, common.count
            )
            spread = spread.narrow(axis, common.start - covered[axis].start, common.count)
        target.copy_(spread)
        return result
