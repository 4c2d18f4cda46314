"""What a recorded call shows about later ones: how much they would need if they ran eagerly."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from onecard.capture.recorder import Session

_MARGIN = 1 / 0.9  # on an extrapolation


class KnownSize(NamedTuple):
    """A call on inputs of these shapes. Its figures are in bytes, beside what was on the card before."""

    shapes: list[torch.Size]
    session: Session
    held: int = 0  # for its backward pass
    reserved: int = 0  # of the allocator, if that has been counted
    input_bytes: int = 0  # given only if a call can be taken again, so that its needs may be extrapolated

    @property
    def peak(self) -> int | None:
        """Its peak, with its backward pass once that has run. None if a plan has had to save memory."""
        plans = self.session.plans
        if not all(plan.saves_nothing for plan in plans):
            return None
        return max([self.session.peak, *(plan.placement.predicted.card - plan.budget.between for plan in plans)])

    def growth_to(self, inputs: Sequence[Tensor]) -> float | None:
        """Return how many times its memory a call on `inputs` needs at most, or None if that is not known."""
        if [each.ndim for each in inputs] == list(map(len, self.shapes)) != []:
            pairs = zip(inputs, self.shapes, strict=True)
            if all(side <= most for each, shape in pairs for side, most in zip(each.shape, shape, strict=True)):
                return 1
        return _MARGIN * sum(each.nbytes for each in inputs) / self.input_bytes if self.input_bytes else None
