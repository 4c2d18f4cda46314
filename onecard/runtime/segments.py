"""A segment as a pure function from tensors to tensors, which frees each value after its last use."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from onecard.capture.operators import Chunk, Function, Kernels
from onecard.capture.specs import chunk_spec, same_strides
from onecard.planner.program import Action, Step, Var
from onecard.planner.rates import wait_for
from onecard.planner.segments import Segment, last_uses
from onecard.runtime.fused import FusedFunction


class SegmentFunction:
    """Runs a segment on a chunk of `count` samples.

    It is given a list with a tensor for each of `inputs`, which it empties so that it can free and overwrite the
    arrivals. It returns a tensor for each of `outputs`: the values that outlive it, and its terms of totals.
    """

    def __init__(self, segment: Segment, count: int, kernels: Kernels) -> None:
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
        self.fused = {step: FusedFunction(step, count, kernels, _unfused(step, count)) for step in steps if step.parts}
        self._code: list[Any] = [
            (
                self.fused.get(step) or _function_of(step, count, kernels, step in segment.overwriting),
                [slots[var] for var in step.reads],
                None if step.parts else step.entry,
                list(zip(_places_of(step), (slots[var] for var in step.makes), strict=True)),
                freed[step],
            )
            for step in steps
        ]

    def __call__(self, inputs: list[Any], numbers: Sequence[Sequence[Any]], start: int) -> list[Tensor]:
        """`numbers` has each entry's Python operands, and `start` is the chunk's first sample."""
        values = inputs + self._blank
        inputs.clear()
        for function, reads, entry, writes, freed in self._code:
            if entry is None:
                result = function([values[slot] for slot in reads], numbers)
            else:
                result = function(*[values[slot] for slot in reads], *(numbers[entry] if entry >= 0 else (start,)))
            if isinstance(result, Tensor):
                values[writes[0][1]] = result
            else:
                for place, slot in writes:
                    values[slot] = result[place]
            del result
            for slot in freed:
                values[slot] = None
        return [values[slot] for slot in self._output_slots]


def _unfused(step: Step, count: int) -> Callable[[Kernels], SegmentFunction]:
    """A fused step's parts are a small segment themselves. It takes the step's inputs in their order."""
    return partial(SegmentFunction, Segment(list(step.reads), list(step.makes), list(step.parts)), count)


def _places_of(step: Step) -> list[int]:
    """Which of a function's results are tensors."""
    if step.parts:
        return list(range(len(step.makes)))
    return [place for place, like in enumerate(step.operator.outputs) if like] if step.operator else [0]


def _function_of(step: Step, count: int, kernels: Kernels, may_overwrite: bool) -> Function:
    (source, *_), (result, *_) = (*step.reads, None), step.makes
    if step.action is Action.LOAD:
        return partial(_load, source, result, count)
    if step.action is Action.SLICE:
        assert result.cut is not None
        assert result.chunks is not None
        cut, samples = result.cut, result.chunks.samples
        return lambda whole, start: cut.take(whole, samples, start, count)
    assert step.operator is not None
    chunk = Chunk(step.split, step.chunks.samples, count) if step.split and step.chunks else None
    function = step.operator.function(chunk, kernels)
    if step.operator.is_in_place and not may_overwrite:
        return lambda target, *others: function(target.clone(), *others)
    return function


def _load(source: Var, result: Var, count: int, pieces: list[Tensor], start: int) -> Tensor:
    """Copy a stored value, or a chunk of it, into one new tensor on the card."""
    assert source.stored is not None
    stored, cut = source.stored, result.cut or source.stored.cut
    samples = result.chunks.samples if result.chunks else sum(stored.counts)
    start, count = (start, count) if result.chunks else (0, samples)
    target = (chunk_spec(result.spec, cut, samples, count) if cut else result.spec).empty()
    if cut is None:
        return _fetch(target, pieces[0], stored.is_owned)
    first = 0
    for piece, size in zip(pieces, stored.counts or (samples,), strict=True):
        if (low := max(first, start)) < (high := min(first + size, start + count)):
            part = cut.rows(piece, size, low - first, high - low)
            _fetch(cut.rows(target, count, low - start, high - low), part, stored.is_owned)
        first += size
    return target


def _fetch(target: Tensor, part: Tensor, may_be_in_flight: bool) -> Tensor:
    """Unless one plain copy does it, the host itself rearranges `part`, so its offloading must be over."""
    if may_be_in_flight and part.is_cpu and not part.is_contiguous():
        is_dense = torch._prims_common.is_non_overlapping_and_dense_or_false(part)
        if not (is_dense and same_strides(part.shape, part.stride(), target.stride())):
            wait_for(target.device)
    return target.copy_(part, non_blocking=True)
