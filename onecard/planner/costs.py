"""What one call costs, for the whole or for its largest piece."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from onecard._torch import no_modes
from onecard.capture.axes import indexed_axes
from onecard.capture.operators import Dispatched, Operator, WriteView
from onecard.capture.pieces import Form, piece_spec
from onecard.capture.piecewise import ByIndex, BySplits, ByStencil, Piecewise
from onecard.capture.specs import TensorSpec, dense
from onecard.planner.counter import Counter
from onecard.planner.work import Work, cost_of


class Cost(NamedTuple):
    """A call's work, and the memory that it takes only while it runs."""

    work: Work
    workspace: int = 0  # bytes that it takes only while it runs
    scratch: int = 0  # those of them that are tensors


@lru_cache(2**16)
def cost(operator: Operator, how: Piecewise | None) -> Cost:
    """Return the cost of an operator on the whole, or on the largest of its pieces."""
    if isinstance(how, ByStencil):
        return _of_a_tile(operator, how)
    chunk = how.largest if isinstance(how, BySplits) else None
    inputs, outputs = operator.specs(chunk)
    if isinstance(operator, Dispatched):
        own = _of_an_op(operator, inputs, outputs, operator.arguments_for(chunk))
        if not isinstance(how, ByIndex):
            return own
        padded = inputs[0].nbytes * math.prod(
            1 + 1 / inputs[0].shape[axis] for axis in indexed_axes(operator.arguments)
        )
        return Cost(own.work + Work(traffic=2 * padded, launches=6), int(padded), int(padded))
    if isinstance(operator, WriteView):
        return Cost(Work(traffic=2 * inputs[1].numel * inputs[1].dtype.itemsize, launches=1))
    return Cost(Work() if operator.is_view else Work(traffic=outputs[0].nbytes, launches=1))


def _of_an_op(operator: Dispatched, inputs: Any, outputs: Any, changed: dict[str, Any]) -> Cost:
    named = operator.named([each.meta for each in inputs]) | changed
    args = [named[name] for name in operator.arguments][: operator.positional]
    results = [each and each.meta for each in outputs]
    work, workspace = cost_of(operator.op, args, {}, results[0] if len(results) == 1 else results)
    return Cost(work, workspace, workspace if inputs and inputs[0].dtype == torch.float64 else 0)  # an unfolded input


def _of_a_tile(operator: Operator, how: ByStencil) -> Cost:
    """Return the cost of the largest tile. A stencil of several calls is run without data, and those are counted."""
    stencil = how.stencil
    window = how.reads[-1 if operator.is_in_place else 0][1].chunks
    assert window is not None
    piece = max(range(len(window)), key=lambda each: (how.chunks.shares[each], window.shares[each]))

    def spec_in(like: TensorSpec | None, form: Any) -> Any:
        is_cut = like and isinstance(form, Form) and form.chunks
        return piece_spec(dense(like), form.cuts, form.chunks.boxes[piece]) if is_cut else like

    inputs = [spec_in(operator.inputs[place], form) for place, form in how.reads]
    if (changed := stencil.arguments_for(how.tiles[piece])) is not None:
        assert isinstance(operator, Dispatched)
        return _of_an_op(operator, inputs, list(map(spec_in, operator.outputs, how.makes)), changed)
    with no_modes(), torch.no_grad():
        tensors = [each.empty(torch.device("meta")) for each in inputs]
        how.run(*tensors, 0, piece)  # the first call may set something up
        with Counter() as counter:
            results = how.run(*tensors, 0, piece)
        scratch = counter.peak - counter.live
        del results
    return Cost(counter.work, scratch, scratch)
