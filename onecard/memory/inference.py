"""Keeping inference within a budget, by counting it on fake tensors in smaller batches and in more and more tiles."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from onecard.memory.allocator import allocated, has_expandable_segments, reserved_for
from onecard.memory.budgets import Budget
from onecard.memory.counter import Counter
from onecard.memory.fakes import CPU, FakeMode, fake_inputs, fake_model
from onecard.memory.precision import Precision
from onecard.memory.tiles import exactness_of_tiles, set_tiles
from onecard.memory.work import Work
from onecard.step_types import Inputs, tensors_in

_TILES = (2, 3, 4, 6, 8, 12, 16, 24, 32)
_LEAST_GAIN = 0.97  # more tiles than this helps would only repeat their margins


@dataclass(frozen=True)
class Inference:
    """How a batch is run, and what that was counted to need, beside what rests on the card."""

    tiles: int = 1
    samples: int | None = None  # at once. None is all.
    peak: int = 0
    reserved: int = 0
    work: Work = Work()  # noqa: RUF009 (it is immutable)

    def parts(self, inputs: Inputs) -> Iterator[Inputs]:
        if self.samples is None:
            yield inputs
            return
        for start in range(0, len(tensors_in(inputs)[0]), self.samples):
            yield {key: value[start : start + self.samples] for key, value in inputs.items()}


def joined(outputs: list[Any]) -> Any:
    """The outputs for a batch, from those for its parts."""
    return outputs[0] if len(outputs) == 1 else tree_map(lambda *parts: torch.cat(parts), *outputs)


class InferencePlanner:
    """Finds how each shape of batch is run.

    Args:
        budget: Without a limit on the card, nothing is cut until the card runs out of memory.
        resting: The bytes that are on the card in any case, the weights included.
        exact: Whether tiles that change the result are forbidden.
        splits: Whether a batch's samples are independent, so that it may be cut.
    """

    def __init__(
        self,
        model: nn.Module,
        infer: Callable[[nn.Module, Inputs], Any],
        precision: Precision,
        budget: Budget,
        resting: int,
        exact: bool = True,
        splits: bool = False,
    ) -> None:
        self.infer, self.precision, self.budget, self.resting, self.splits = infer, precision, budget, resting, splits
        self.mode = FakeMode()
        self.model = fake_model(model, precision, self.mode).eval()
        parts = exactness_of_tiles(model)
        self.is_exact = all(parts)
        self.may_tile = bool(parts) and (self.is_exact or not exact)
        self._plans: dict[tuple[torch.Size, ...], Inference] = {}
        self._fits_whole = 0  # inputs of this many bytes are known to

    def plan_if_needed(self, inputs: Inputs) -> Inference:
        """Quick for a data set of many sizes, since most are far from the limit."""
        size = sum(tensor.nbytes for tensor in tensors_in(inputs))
        if self.budget.card is None or not (self.may_tile or self.splits) or size <= self._fits_whole:
            return Inference()
        plan = self.plan(inputs)
        if (plan.tiles, plan.samples) == (1, None):
            limits = (self.budget.card, plan.peak), (self.budget.reserved or self.budget.card, plan.reserved)
            spare = min((limit - self.resting) / max(1, need - self.resting) for limit, need in limits)
            self._fits_whole = max(self._fits_whole, int(0.9 * size * spare))
        return plan

    def plan(self, inputs: Inputs) -> Inference:
        """The largest batch and the fewest tiles that fit, or else those that come nearest."""
        key = tuple(tensor.shape for tensor in tensors_in(inputs))
        if key not in self._plans:
            best, outputs = self.count(inputs, Inference())
            samples = _rows(inputs, outputs) if self.splits else 1
            while samples > 1 and not self.budget.holds(best.peak, best.reserved):
                samples = -(-samples // 2)
                best, _ = self.count(inputs, Inference(samples=samples))
            for tiles in _TILES if self.may_tile else ():
                if self.budget.holds(best.peak, best.reserved):
                    break
                more, _ = self.count(inputs, Inference(tiles, best.samples))
                if more.peak - self.resting > _LEAST_GAIN * (best.peak - self.resting):
                    break
                best = more
            self._plans[key] = best
        return self._plans[key]

    def can_run(self, inputs: Inputs) -> bool:
        try:
            self.plan(inputs)
        except (RuntimeError, ValueError):
            return False
        return True

    def tighten(self, inputs: Inputs) -> bool:
        """After these ran out of memory, allow a fifth less from now on. Return whether that changes their plan."""
        if not (self.may_tile or self.splits):
            return False
        before = self.plan(inputs)
        less = self.budget.tighter(before.peak - self.resting, before.reserved - self.resting)
        self.budget = Budget((less.card or 0) + self.resting, reserved=less.reserved and less.reserved + self.resting)
        self._plans, self._fits_whole = {}, 0
        return self.plan(inputs).peak < before.peak

    def count(self, inputs: Inputs, plan: Inference) -> tuple[Inference, Any]:
        """`plan` with its figures, and the fake outputs of its first part, which is its largest."""
        set_tiles(self.model, plan.tiles)
        parts = list(plan.parts(inputs))
        with self.mode, Counter() as counter, torch.no_grad(), self.precision.autocast(CPU):
            outputs = self.infer(self.model, fake_inputs(parts[0], self.precision))
        events = [("resting", max(1, self.resting)), *counter.events]
        reserved = reserved_for(events, self.budget.reserved, has_expandable_segments())
        work = counter.work * len(parts) + Work(copied=sum(each.nbytes for each in tensors_in((inputs, outputs))))
        return Inference(plan.tiles, plan.samples, self.resting + counter.peak, reserved, work), outputs


def _rows(inputs: Inputs, outputs: Any) -> int:
    """The samples in a batch, if every input and output has an entry for each. If not, it cannot be cut."""
    if not all(isinstance(each, Tensor) for each in tree_leaves(outputs)):
        return 1
    every = [*inputs.values(), *tree_leaves(outputs)]
    lengths = {len(each) if isinstance(each, list) or (torch.is_tensor(each) and each.ndim) else 1 for each in every}
    return lengths.pop() if len(lengths) == 1 else 1


def weight_bytes(model: nn.Module) -> int:
    return sum(allocated(tensor.nbytes) for tensor in [*model.parameters(), *model.buffers()])
