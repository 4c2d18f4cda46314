"""A convolution on a tile: of one to three axes, transposed or not, forward or backward.

Each convolution links a *fine* map to a *coarse* one, whose row c meets the fine rows from c * stride - padding on. The
fine one is the input, unless the convolution is transposed. A tile owns rows of one side and reads a window of the
other, so there are two cases. In both the kernel is given a padding with which it makes just the tile's own rows.

In backward a tile owns rows of the input. The weight's gradient is a sum over pairs of an input and an output position,
so it is shared out by the input's rows too, and only the output's gradient needs a halo.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from onecard.capture.operators import Dispatched
from onecard.capture.pieces import Part, Span
from onecard.capture.stencils.base import Stencil, Tile, per_axis

_WIDE = 1.25  # a tile with its halo over the tile alone, from which on a flipped copy of the weight pays


class _Geometry(NamedTuple):
    window: Span
    padding: int
    output_padding: int  # fine rows at the end that no coarse row meets


class Convolution(Stencil):
    """Runs the same op on a window, with the padding that gives just the tile's rows."""

    def __init__(self, operator: Dispatched) -> None:
        self.operator, self.op = operator, operator.op
        named = self.arguments = operator.named(operator.inputs)
        self.rank, self.is_backward = named["weight"].ndim - 2, "grad_output" in named
        self.kernel = named["weight"].shape[2:]
        self.stride, self.padding, self.dilation, self.output_padding = (
            per_axis(named[name], self.rank) for name in ("stride", "padding", "dilation", "output_padding")
        )
        self.reads, self.maps = list(range(len(operator.inputs))), [0]
        self.result = operator.inputs[1] if self.is_backward else operator.outputs[0]  # type: ignore[assignment]
        if self.is_backward:
            self.maps, self.summed_results = [0, 1], (1, 2)
            if named["output_mask"][2]:  # the bias's gradient sums the output's, without the halo
                self.reads, self.maps = [*self.reads, 0], [0, 1, 3]

    def _geometry(self, axis: int, part: Part) -> _Geometry:
        at = axis - 2
        own = part.of(self.result.shape[axis])
        length = self.operator.inputs[0].shape[axis]
        stride = self.stride[at]
        padding = self.padding[at]
        extent = self.dilation[at] * (self.kernel[at] - 1) + 1
        if self.is_backward == self.arguments["transposed"]:  # it owns coarse rows
            window = Span(length, own.start * stride - padding, (own.count - 1) * stride + extent)
            stored = part.of(length)
            if window.start == stored.start and 0 <= stored.count - window.count < stride:  # which spares a copy
                return _Geometry(stored, 0, stored.count - window.count)
            return _Geometry(window, 0, 0)
        first = -((extent - 1 - own.start - padding) // stride)
        last = (own.stop - 1 + padding) // stride
        while True:  # padding is the same at both ends, so the window may have to start earlier than it needs to
            local = own.start - (first * stride - padding)
            steps, left_over = divmod(own.count + 2 * local - extent, stride)
            if local >= 0 and steps >= max(0, last - first):
                return _Geometry(Span(length, first, steps + 1), local, left_over)
            first -= 1

    def window(self, read: int, axis: int, part: Part) -> Span:
        return (
            part.of(self.operator.inputs[self.reads[read]].shape[axis]) if read else self._geometry(axis, part).window
        )

    def arguments_for(self, tile: Tile) -> dict[str, Any]:
        padding, output_padding = list(self.padding), list(self.output_padding)
        for axis, part in tile.items():
            _, padding[axis - 2], left_over = self._geometry(axis, part)
            output_padding[axis - 2] = left_over * self.arguments["transposed"]
        if not self._is_mirrored(tile):
            return {"padding": padding, "output_padding": output_padding}
        return {"padding": [full - own for full, own in zip(self._reach, padding, strict=True)], "transposed": True}

    @property
    def _reach(self) -> list[int]:
        return [dilation * (side - 1) for dilation, side in zip(self.dilation, self.kernel, strict=True)]

    def _is_mirrored(self, tile: Tile) -> bool:
        """Whether backward runs as that of the equal transposed convolution, which has the kernel flipped.

        A convolution's work grows with its coarse side. That is then the tile, and not the tile with a wide halo.
        """
        if not self.is_backward or self.arguments["transposed"] or set(self.stride) != {1}:
            return False
        growth = math.prod(
            1 + self._reach[axis - 2] * part.parts / self.result.shape[axis] for axis, part in tile.items()
        )
        return growth > _WIDE and all(padding <= full for padding, full in zip(self.padding, self._reach, strict=True))

    def _mirror(self, weight: Tensor) -> Tensor:
        """[O, I / groups, ...] <-> [I, O / groups, ...], flipped."""
        swapped = weight.unflatten(0, (self.arguments["groups"], -1)).transpose(1, 2).flatten(0, 1)
        return swapped.flip(*range(2, weight.ndim))

    def run(self, tile: Tile, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> Any:
        names = ("grad_output", "input", "weight") if self.is_backward else ("input", "weight", "bias")
        arguments = self.arguments | self.arguments_for(tile) | dict(zip(names, tensors, strict=False))
        if not self.is_backward:
            return self.op(**arguments)
        *wanted, wants_bias = arguments["output_mask"]
        if is_mirrored := self._is_mirrored(tile):
            arguments["weight"] = self._mirror(arguments["weight"])
        of_input, of_weight, _ = self.op(**arguments | {"output_mask": [*wanted, False]}) if any(wanted) else [None] * 3
        of_weight = self._mirror(of_weight) if is_mirrored and of_weight is not None else of_weight
        return of_input, of_weight, tensors[3].sum([0, *range(2, 2 + self.rank)]) if wants_bias else None
