"""Keeping inference within a budget: eagerly where that fits, and otherwise as planned, in chunks or in tiles."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from onecard.capture.modes import recording
from onecard.capture.placeholder import Placeholder, placeholders_in
from onecard.capture.precision import Precision
from onecard.capture.recorder import Session
from onecard.capture.specs import tensors_in
from onecard.engine.dry_run import pending
from onecard.planner.allocator import FIXED, Reserved, reserved_for
from onecard.planner.budgets import Budget
from onecard.planner.counter import Counter
from onecard.planner.search import Options, Planner
from onecard.planner.work import Work
from onecard.runtime.backend import Backend
from onecard.runtime.plans import planned
from onecard.runtime.reserving import reserve
from onecard.step_types import Inputs


@dataclass(frozen=True)
class Inference:
    """How a batch is run, and what that was counted to need with all that rests on the card."""

    tiles: int = 1
    samples: int | None = None  # in a chunk. None is all.
    peak: int = 0
    reserved: Reserved = Reserved()  # noqa: RUF009 (it is immutable)
    work: Work = Work()  # noqa: RUF009 (it is immutable)
    host: int = 0


class InferenceRunner:
    """Records the first batch of each size, to find whether it fits.

    Args:
        budget: Without a limit on the card, nothing is cut until the card runs out of memory.
        resting: The bytes that are on the card in any case, the weights included.
        options: Of these, only the rates and the tiles' side apply.
        reserves: Whether it prepares the allocator. In a run, the training step has done that.
    """

    def __init__(
        self,
        model: nn.Module,
        infer: Callable[[nn.Module, Inputs], Any],
        precision: Precision,
        budget: Budget,
        resting: int,
        options: Options | None = None,
        reserves: bool = False,
    ) -> None:
        self.model, self.infer, self.precision, self.resting = model, infer, precision, resting
        self.device, self.reserves = next(model.parameters()).device, reserves
        self.options = Options(tile=options.tile, rates=options.rates) if options else Options()
        self.must_tile = isinstance(self.options.tile, int)
        self._within(budget)

    def _within(self, budget: Budget) -> None:
        self.budget, self.backend = budget, Backend(self.device, self.options, budget, must_fit=False)
        self._counts: dict[Hashable, Inference] = {}  # of the eager step, by the inputs' shapes
        self._fits_whole = 0  # inputs of this many bytes are known to

    @torch.no_grad()
    def __call__(self, inputs: Inputs) -> Any:
        size, known = sum(tensor.nbytes for tensor in tensors_in(inputs)), self._counts.get(_shapes(inputs))
        is_small = self.budget.card is None or size <= self._fits_whole
        if not self.must_tile and (is_small or (known and self.budget.holds(known.peak, known.reserved.total))):
            return self._infer(inputs)
        count, session, outputs = self._record(inputs)
        if self.budget.card is not None:  # so that a data set of many sizes is rarely recorded
            limits = (self.budget.card, count.peak), (self.budget.reserved or self.budget.card, count.reserved.total)
            spare = min((limit - self.resting) / max(1, need - self.resting) for limit, need in limits)
            self._fits_whole = max(self._fits_whole, int(0.9 * size * spare) if spare >= 1 else 0)
        if self.reserves:
            reserve(self.device, count.reserved)
        session.finish(placeholders_in(outputs))
        return tree_map_only(Placeholder, session.read, outputs)

    def _infer(self, inputs: Inputs) -> Any:
        with self.precision.autocast(self.device):
            return self.infer(self.model.eval(), self.precision.send(inputs, self.device))

    def _record(self, inputs: Inputs) -> tuple[Inference, Session, Any]:
        sent, given = sum(each.nbytes for each in tensors_in(inputs)), self.precision.send(inputs, self.device)
        session = Session(self.backend, fixed=self.resting + sent)
        with torch.no_grad(), recording(session), Counter() as counter:
            outputs = self._infer(given)
        events = [(FIXED, max(1, session.fixed)), *counter.events]
        work = counter.work + Work(copied=sent + sum(each.nbytes for each in tensors_in(outputs)))
        count = Inference(1, None, session.fixed + counter.peak, reserved_for(events), work)
        self._counts[_shapes(inputs)] = count
        return count, session, outputs

    def plan(self, inputs: Inputs) -> Inference:
        """Count a batch without computing it."""
        count, session, outputs = self._record(inputs)
        fits = self.budget.holds(count.peak, count.reserved.total) and not self.must_tile
        if fits or not (left := pending(session, placeholders_in(outputs))):
            return count
        plan = planned(Planner(left.graph, self.options), self.backend.limits(session))
        work = plan.placement.now.work + Work(copied=count.work.copied)
        return Inference(math.prod(plan.strategy.grid), plan.strategy.chunk, plan.peak, plan.reserved, work, plan.host)

    def tighten(self, inputs: Inputs) -> bool:
        """After these ran out of memory, allow a fifth less from now on. Return whether they then need less."""
        before = self.plan(inputs)
        less = self.budget.tighter(before.peak - self.resting, before.reserved.total - self.resting)
        reserved = less.reserved and less.reserved + self.resting
        self._within(replace(less, card=(less.card or 0) + self.resting, reserved=reserved))
        after = self.plan(inputs)
        return after.peak < before.peak or (after.samples or math.inf) < (before.samples or math.inf)


def _shapes(inputs: Inputs) -> Hashable:
    return tuple(tensor.shape for tensor in tensors_in(inputs))
