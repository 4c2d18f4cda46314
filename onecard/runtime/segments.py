"""A segment as a pure function from tensors to tensors, which frees each value after its last use."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from onecard.capture.operators import Function, Kernels
from onecard.capture.piecewise import ByStencil
from onecard.planner.program import Action, Step
from onecard.planner.segments import Segment, last_uses
from onecard.runtime.fused import FusedFunction
from onecard.runtime.reading import READERS


class SegmentFunction:
    """Runs a segment on the chunk or tile of this number, and on any other of its size.

    It is given a list with a tensor for each of `inputs`, which it empties so that it can free and overwrite the
    arrivals. It returns a tensor for each of `outputs`: the values that outlive it, and its terms of totals.
    """

    def __init__(self, segment: Segment, piece: int, kernels: Kernels) -> None:
        steps = [step for step in segment.steps if step.action is not Action.MERGE]
        made = {var for step in steps for var in step.makes}
        read = [var for step in segment.steps for var in step.reads]
        self.inputs = list(dict.fromkeys([*segment.arrivals, *(var for var in read if var not in made)]))
        self.merges = [step for step in segment.steps if step.action is Action.MERGE]
        self.outputs = list(dict.fromkeys([*segment.departures, *(var for step in self.merges for var in step.reads)]))
        slots = {var: slot for slot, var in enumerate([*self.inputs, *made])}
        self._blank, self._output_slots = [None] * len(made), [slots[var] for var in self.outputs]
        freed, ends = defaultdict(list), last_uses(segment) | {var: step for step in steps for var in step.reads}
        for var in slots.keys() & ends.keys() - set(self.outputs):
            freed[ends[var]].append(slots[var])
        self.fused = {step: FusedFunction(step, piece, kernels, _unfused(step, piece)) for step in steps if step.parts}
        self._code: list[Any] = [
            (
                self.fused.get(step) or _function_of(step, piece, kernels, step in segment.overwriting),
                [slots[var] for var in step.reads],
                None if step.parts else step.entry,
                isinstance(step.piecewise, ByStencil),
                list(zip(_places_of(step), (slots[var] for var in step.makes), strict=True)),
                freed[step],
            )
            for step in steps
        ]

    def __call__(self, inputs: list[Any], numbers: Sequence[Sequence[Any]], piece: int) -> list[Tensor]:
        """`numbers` has each entry's Python operands."""
        values = inputs + self._blank
        inputs.clear()
        for function, reads, entry, is_stencil, writes, freed in self._code:
            if entry is None:
                result = function([values[slot] for slot in reads], numbers)
            elif is_stencil:
                result = function(*[values[slot] for slot in reads], *numbers[entry], piece)
            else:
                result = function(*[values[slot] for slot in reads], *(numbers[entry] if entry >= 0 else (piece,)))
            if isinstance(result, Tensor):
                values[writes[0][1]] = result
            else:
                for place, slot in writes:
                    values[slot] = result[place]
            del result
            for slot in freed:
                values[slot] = None
        return [values[slot] for slot in self._output_slots]


def _unfused(step: Step, piece: int) -> Callable[[Kernels], SegmentFunction]:
    """A fused step's parts are a small segment themselves. It takes the step's inputs in their order."""
    return partial(SegmentFunction, Segment(list(step.reads), list(step.makes), list(step.parts)), piece)


def _places_of(step: Step) -> list[int]:
    """Which of a function's results are tensors."""
    if step.parts:
        return list(range(len(step.makes)))
    return [place for place, like in enumerate(step.operator.outputs) if like] if step.operator else [0]


def _function_of(step: Step, piece: int, kernels: Kernels, may_overwrite: bool) -> Function:
    if step.action is not Action.CALL:
        return partial(READERS[step.action], step)
    assert step.operator is not None
    function = step.piecewise.function(piece, kernels) if step.piecewise else step.operator.function(None, kernels)
    if step.operator.is_in_place and not may_overwrite:
        return lambda target, *others: function(target.clone(), *others)
    return function
