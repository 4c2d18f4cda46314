"""Operations that only move rows: slices, writes to slices, constant padding and concatenation."""

import copy
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from onecard.capture.operators import Dispatched, Operator, View, WriteView
from onecard.capture.pieces import Part, Span, entire
from onecard.capture.specs import TensorSpec, same_strides
from onecard.capture.stencils.base import Stencil, Tile, with_rows

_MOST_INPUTS = 8  # of a concatenation. With more, each is small, and joining them is quicker.


class _Move(NamedTuple):
    """Along one axis, the input's rows `source` become the result's rows `target`."""

    source: range
    target: range

    def within(self, source: Span, target: Span) -> "_Move":
        first = max(bisect_left(self.source, source.start), bisect_left(self.target, target.start))
        last = min(bisect_left(self.source, source.stop), bisect_left(self.target, target.stop))
        return _Move(self.source[first:last], self.target[first:last])


class Pasting(Stencil):
    """Pastes each input into the result.

    Args:
        moves: For each input, and in it for each axis.
        background: Gives the number for all other elements, from the call's numbers, if there are such elements.
    """

    def __init__(
        self, operator: Operator, moves: Sequence[Sequence[_Move]], background: Callable[..., Any] | None = None
    ) -> None:
        self.operator, self.moves, self.background = operator, moves, background
        self.result, self.is_summed = operator.outputs[0], False  # type: ignore[assignment]
        self.reads = self.maps = range(len(moves))

    def covers(self, axis: int) -> bool:
        return True

    def moves_along(self, axis: int) -> bool:
        return any(each[axis] != _Move(*[range(self.result.shape[axis])] * 2) for each in self.moves)

    @cached_property
    def summed(self) -> Stencil | None:
        twin = copy.copy(self)
        twin.is_summed = True
        twin.summed_results = (0,)
        twin.background = lambda numbers: 0
        return twin if isinstance(self.operator, View) else None

    def _rows(self, axis: int, part: Part) -> Span:
        return entire(self.result.shape[axis]) if self.is_summed else part.of(self.result.shape[axis])

    def window(self, read: int, axis: int, part: Part) -> Span:
        length = self.operator.inputs[read].shape[axis]
        if self.is_summed:
            return part.of(length)
        rows = self.moves[read][axis].within(entire(length), self._rows(axis, part)).source
        return Span(length, rows[0], rows[-1] + 1 - rows[0]) if rows else Span(length, 0, 0)

    def run(self, tile: Tile, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> Any:
        own = {axis: self._rows(axis, part) for axis, part in tile.items()}
        result = tensors[0] if self.operator.is_in_place else with_rows(self.result, own).empty(tensors[0].device)
        if self.background:
            result.fill_(self.background(numbers))
        for read, tensor in list(enumerate(tensors))[self.operator.is_in_place :]:
            sources, targets = [], []
            for axis, move in enumerate(self.moves[read]):
                source = self.window(read, axis, tile[axis]) if axis in tile else entire(tensor.shape[axis])
                move = move.within(source, target := own.get(axis) or entire(result.shape[axis]))
                sources.append(_from(move.source, source.start))
                targets.append(_from(move.target, target.start))
            result[tuple(targets)].copy_(tensor[tuple(sources)])
        return result


def _from(rows: range, start: int) -> slice:
    return slice(rows[0] - start, rows[-1] + 1 - start, rows.step) if rows else slice(0)


def _into(targets: Sequence[range]) -> list[_Move]:
    return [_Move(range(len(rows)), rows) for rows in targets]


def _with(like: TensorSpec, axis: int, rows: range) -> list[range]:
    return [rows if each == axis % like.ndim else range(side) for each, side in enumerate(like.shape)]


def of_padding(operator: Dispatched) -> Stencil:
    """Return the stencil of `constant_pad_nd`."""
    (like,), widths = operator.inputs, operator.arguments["pad"]
    before = [0] * (like.ndim - len(widths) // 2) + list(widths[-2::-2])
    moves = _into([range(start, start + side) for start, side in zip(before, like.shape, strict=True)])
    return Pasting(operator, [moves], lambda numbers: numbers[0] if numbers else 0)


def of_cat(operator: Dispatched) -> Stencil | None:
    """Return the stencil of `cat`, unless it has many inputs."""
    axis, start, moves = operator.arguments.get("dim", 0), 0, []
    for like in operator.inputs:
        moves.append(_into(_with(like, axis, range(start, start := start + like.shape[axis]))))
    return Pasting(operator, moves) if len(moves) <= _MOST_INPUTS else None


def of_slice_backward(operator: Dispatched) -> Stencil:
    """Return the stencil of a slice's backward pass."""
    named = operator.arguments
    rows = range(named["input_sizes"][named["dim"]])[named["start"] : named["end"] : named["step"]]
    return Pasting(operator, [_into(_with(operator.inputs[0], named["dim"], rows))], lambda numbers: 0)


def of_view(operator: View) -> Stencil | None:
    """Return the stencil of a view, if it is nothing but slices."""
    slices = _as_slices(operator.base, operator.view)
    return Pasting(operator, [[_Move(rows, range(len(rows))) for rows in slices]]) if slices else None


def of_write_view(operator: WriteView) -> Stencil | None:
    """Return the stencil of a write to a view, if that is nothing but slices."""
    base, view = operator.reading.base, operator.reading.view
    slices = _as_slices(base, view) if operator.inputs[1].shape == view.shape else None
    return Pasting(operator, [_into(list(map(range, base.shape))), _into(slices)]) if slices else None


def _as_slices(base: TensorSpec, view: TensorSpec) -> list[range] | None:
    """Return the rows of each axis, if the view is nothing but slices."""
    if base.ndim != view.ndim or not base.is_dense:
        return None
    slices = []
    for length, stride, side, step in zip(base.shape, base.stride, view.shape, view.stride, strict=True):
        start, every = (view.offset // stride % length, step // stride if side > 1 else 1) if length > 1 else (0, 1)
        slices.append(range(length)[start :: max(1, every)][:side])
    strides = [rows.step * stride for rows, stride in zip(slices, base.stride, strict=True)]
    offset = sum(rows.start * stride for rows, stride in zip(slices, base.stride, strict=True))
    is_same = (tuple(map(len, slices)), offset) == (view.shape, view.offset)
    return slices if is_same and same_strides(view.shape, view.stride, strides) else None
