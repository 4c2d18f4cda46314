"""A segment as a pure function from tensors to tensors, which frees each value after its last use."""

import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from onecard.capture.operators import Function, Kernels
from onecard.planner.program import Action, Instruction
from onecard.planner.segments import Segment, last_uses
from onecard.runtime.fused import FusedFunction
from onecard.runtime.reading import READERS


class SegmentFunction:
    """Runs a segment on the chunk or tile of this number, and on any other of its size.

    It is given a list with a tensor for each of `inputs`, which it empties so that it can free and overwrite the
    arrivals. It returns a tensor for each of `outputs`: the values that outlive it, and its terms of totals.
    """

    def __init__(self, segment: Segment, piece: int, kernels: Kernels) -> None:
        instructions = [instruction for instruction in segment.instructions if instruction.action is not Action.MERGE]
        made = {var for instruction in instructions for var in instruction.makes}
        read = [var for instruction in segment.instructions for var in instruction.reads]
        self.inputs = list(dict.fromkeys([*segment.arrivals, *(var for var in read if var not in made)]))
        self.passing = [place for place, var in enumerate(segment.arrivals) if var in segment.departures]
        self.merges = [instruction for instruction in segment.instructions if instruction.action is Action.MERGE]
        self.outputs = list(
            dict.fromkeys([*segment.departures, *(var for instruction in self.merges for var in instruction.reads)])
        )
        slots = {var: slot for slot, var in enumerate([*self.inputs, *made])}
        self._blank, self._output_slots = [None] * len(made), [slots[var] for var in self.outputs]
        freed = defaultdict(list)
        ends = last_uses(segment) | {var: instruction for instruction in instructions for var in instruction.reads}
        for var in slots.keys() & ends.keys() - set(self.outputs):
            freed[ends[var]].append(slots[var])
        self.fused = {
            instruction: FusedFunction(instruction, piece, kernels, _unfused(instruction, piece))
            for instruction in instructions
            if instruction.parts
        }
        self._code: list[Any] = [
            (
                self.fused.get(instruction)
                or _function_of(instruction, piece, kernels, instruction in segment.overwriting),
                [slots[var] for var in instruction.reads],
                None if instruction.parts else instruction.entry,
                instruction.piecewise and instruction.piecewise.takes_piece,
                list(zip(_places_of(instruction), (slots[var] for var in instruction.makes), strict=True)),
                freed[instruction],
            )
            for instruction in instructions
        ]

    def __call__(
        self, inputs: list[Any], numbers: Sequence[Sequence[Any]], piece: int, call: Callable[..., Any] = operator.call
    ) -> list[Tensor]:
        """`numbers` has each entry's Python operands, and `call` calls each instruction's function."""
        values = inputs + self._blank
        inputs.clear()
        for function, reads, entry, takes_piece, writes, freed in self._code:
            if entry is None:
                result = call(function, [values[slot] for slot in reads], numbers)
            elif takes_piece:
                result = call(function, *[values[slot] for slot in reads], *numbers[entry], piece)
            else:
                result = call(
                    function, *[values[slot] for slot in reads], *(numbers[entry] if entry >= 0 else (piece,))
                )
            if isinstance(result, Tensor):
                values[writes[0][1]] = result
            else:
                for place, slot in writes:
                    values[slot] = result[place]
            del result
            for slot in freed:
                values[slot] = None
        return [values[slot] for slot in self._output_slots]


def _unfused(instruction: Instruction, piece: int) -> Callable[[Kernels], SegmentFunction]:
    """Return what runs a fused instruction's parts one by one, as a small segment with the same inputs."""
    return partial(
        SegmentFunction, Segment(list(instruction.reads), list(instruction.makes), list(instruction.parts)), piece
    )


def _places_of(instruction: Instruction) -> list[int]:
    """Which of a function's results are tensors."""
    if instruction.parts:
        return list(range(len(instruction.makes)))
    return [place for place, like in enumerate(instruction.operator.outputs) if like] if instruction.operator else [0]


def _function_of(instruction: Instruction, piece: int, kernels: Kernels, may_overwrite: bool) -> Function:
    if instruction.action is not Action.CALL:
        return partial(READERS[instruction.action], instruction)
    assert instruction.operator is not None
    function = (
        instruction.piecewise.function(piece, kernels)
        if instruction.piecewise
        else instruction.operator.function(None, kernels)
    )
    if instruction.operator.is_in_place and not may_overwrite:
        return lambda target, *others: function(target.clone(), *others)
    return function
