"""The traces of one loss, each made once, and what comparing them says about cutting its batch."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from onecard.memory.precision import Precision
from onecard.memory.scheduled.capture import SEEDS, capture
from onecard.memory.scheduled.graph import Capture
from onecard.memory.scheduled.refusal import Unschedulable
from onecard.memory.scheduled.separable import Layout, require_same_calls, sample_layouts
from onecard.step_types import Inputs, Joined, Loss

Layouts = dict[tuple[str, str], Layout]


class Tracer:
    """`inputs` stand for their dtypes, their layouts and all but the first axis of their shapes."""

    def __init__(
        self, model: nn.Module, loss: Loss, totals: Sequence[str], precision: Precision, joined: Joined | None = None
    ) -> None:
        self.model, self.loss, self.totals, self.precision, self.joined = model, loss, list(totals), precision, joined
        self._known: dict[Hashable, Any] = {}

    def capture(self, inputs: Inputs, *sizes: int, alone: bool = False) -> Capture:
        """Of a chunk that is one replica or a part of one, or several replicas of these sizes."""
        if (key := (sizes, alone, _shapes(inputs))) not in self._known:
            loss = self.joined(self.loss, sizes) if self.joined else self.loss
            tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor) and name != SEEDS}
            chunk = {name: resized(value, sum(sizes)) for name, value in tensors.items()}
            self._known[key] = self._remembering(capture, self.model, loss, chunk, self.totals, self.precision, alone)
        return self._raising(self._known[key])

    def layouts(self, inputs: Inputs, samples: int, chunk: int) -> Layouts:
        """Where the samples are in the inputs and outputs of so many, which are to run in chunks of that size.

        Raises:
            Unschedulable: Samples may interact.
        """
        whole = self.capture(inputs, samples)
        if (key := (samples, _shapes(inputs))) not in self._known:
            first = max(2, samples)
            second = chunk if 1 < chunk != first else 2 + (first == 2)
            traces = self.capture(inputs, first), first, self.capture(inputs, second), second
            self._known[key] = self._remembering(sample_layouts, *traces)
        layouts = self._raising(self._known[key])
        for size in {chunk, samples % chunk} - {0}:
            require_same_calls(self.capture(inputs, size), whole, size)
        return layouts

    @staticmethod
    def _remembering(function: Any, *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Unschedulable as error:
            return error

    @staticmethod
    def _raising(known: Any) -> Any:
        if isinstance(known, Unschedulable):
            raise known
        return known


def resized(tensor: Tensor, samples: int) -> Tensor:
    """On the meta device, with its axes in the same order in memory. The samples are outermost."""
    order = [0, *(axis for axis in tensor.dim_order() if axis)]
    return torch.empty_permuted((samples, *tensor.shape[1:]), order, dtype=tensor.dtype, device="meta")


def _shapes(inputs: Inputs) -> Hashable:
    return tuple(
        (name, each.shape[1:], each.dtype)
        for name, each in inputs.items()
        if isinstance(each, Tensor) and name != SEEDS
    )
