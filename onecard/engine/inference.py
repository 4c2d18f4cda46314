"""Keeping inference within a budget: eagerly where that fits, in tiles where a network has them, or else as planned."""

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
from onecard.engine.tiles import exactness_of_tiles, set_tiles
from onecard.messages import notice
from onecard.planner.allocator import has_expandable_segments, reserved_for
from onecard.planner.budgets import Budget
from onecard.planner.counter import Counter
from onecard.planner.search import Options, Planner
from onecard.planner.work import Work
from onecard.runtime.backend import Backend
from onecard.step_types import Inputs

_TILES = (2, 3, 4, 6, 8, 12, 16, 24, 32)
_LEAST_GAIN = 0.97  # more tiles than this helps would only repeat their margins


@dataclass(frozen=True)
class Inference:
    """How a batch is run, and what that was counted to need with all that rests on the card."""

    tiles: int = 1
    samples: int | None = None  # in a chunk. None is all.
    peak: int = 0
    reserved: int = 0
    work: Work = Work()  # noqa: RUF009 (it is immutable)


class InferenceRunner:
    """Records the first batch of each size, to find whether it fits.

    Args:
        budget: Without a limit on the card, nothing is cut until the card runs out of memory.
        resting: The bytes that are on the card in any case, the weights included.
        exact: Whether tiles that change the result are forbidden.
    """

    def __init__(
        self,
        model: nn.Module,
        infer: Callable[[nn.Module, Inputs], Any],
        precision: Precision,
        budget: Budget,
        resting: int,
        options: Options | None = None,
        exact: bool = True,
    ) -> None:
        self.model, self.infer, self.precision, self.resting = model, infer, precision, resting
        self.device, parts = next(model.parameters()).device, exactness_of_tiles(model)
        self.is_exact = all(parts)
        self.may_tile = bool(parts) and (self.is_exact or not exact)
        self.options = Options(rates=options.rates) if options else Options()
        self._within(budget)

    def _within(self, budget: Budget) -> None:
        self.budget, self.backend = budget, Backend(self.device, self.options, budget, must_fit=False)
        self._counts: dict[Hashable, Inference] = {}  # of the eager step, by the inputs' shapes
        self._fits_whole = 0  # inputs of this many bytes are known to

    @torch.no_grad()
    def __call__(self, inputs: Inputs) -> Any:
        size, known = sum(tensor.nbytes for tensor in tensors_in(inputs)), self._counts.get(_shapes(inputs))
        is_small = self.budget.card is None or size <= self._fits_whole
        if is_small or (known and self.budget.holds(known.peak, known.reserved)):
            set_tiles(self.model, known.tiles if known and not is_small else 1)
            return self._infer(inputs)
        count, session, outputs = self._with_enough_tiles(inputs)
        if count.tiles == 1 and self.budget.card is not None:  # so that a data set of many sizes is rarely recorded
            limits = (self.budget.card, count.peak), (self.budget.reserved or self.budget.card, count.reserved)
            spare = min((limit - self.resting) / max(1, need - self.resting) for limit, need in limits)
            self._fits_whole = max(self._fits_whole, int(0.9 * size * spare) if spare >= 1 else 0)
        if count.tiles > 1 and not self.is_exact:
            notice(
                "An image is too large for memory.card, so it is cut into tiles. This network sees each whole image, "
                "or has been altered, so that changes the result; a larger card or data.resize avoids it."
            )
        session.finish(placeholders_in(outputs))
        return tree_map_only(Placeholder, session.read, outputs)

    def _infer(self, inputs: Inputs) -> Any:
        with self.precision.autocast(self.device):
            return self.infer(self.model.eval(), self.precision.send(inputs, self.device))

    def _record(self, inputs: Inputs, tiles: int) -> tuple[Inference, Session, Any]:
        set_tiles(self.model, tiles)
        sent, given = sum(each.nbytes for each in tensors_in(inputs)), self.precision.send(inputs, self.device)
        session = Session(self.backend, fixed=self.resting + sent)
        with torch.no_grad(), recording(session), Counter() as counter:
            outputs = self._infer(given)
        events = [("resting", max(1, session.fixed)), *counter.events]
        reserved = reserved_for(events, self.budget.reserved, has_expandable_segments())
        work = counter.work + Work(copied=sent + sum(each.nbytes for each in tensors_in(outputs)))
        return Inference(tiles, None, session.fixed + counter.peak, reserved, work), session, outputs

    def _with_enough_tiles(self, inputs: Inputs) -> tuple[Inference, Session, Any]:
        """Record with the fewest tiles with which the eager step fits, or else with those that come nearest."""
        known = self._counts.get(_shapes(inputs))
        best = self._record(inputs, known.tiles if known else 1)
        for tiles in _TILES if self.may_tile and not known else ():
            if self.budget.holds(best[0].peak, best[0].reserved):
                break
            more = self._record(inputs, tiles)
            if more[0].peak - self.resting > _LEAST_GAIN * (best[0].peak - self.resting):
                break
            best = more
        self._counts[_shapes(inputs)] = best[0]
        return best

    def plan(self, inputs: Inputs) -> Inference:
        """Count a batch without computing it."""
        count, session, outputs = self._with_enough_tiles(inputs)
        if self.budget.holds(count.peak, count.reserved) or not (left := pending(session, placeholders_in(outputs))):
            return count
        plan = Planner(left.graph, self.options).plan(self.backend.limits(session))
        return Inference(count.tiles, plan.strategy.chunk, plan.peak, plan.reserved, plan.placement.now.work)

    def tighten(self, inputs: Inputs) -> bool:
        """After these ran out of memory, allow a fifth less from now on. Return whether they then need less."""
        before = self.plan(inputs)
        less = self.budget.tighter(before.peak - self.resting, before.reserved - self.resting)
        reserved = less.reserved and less.reserved + self.resting
        self._within(replace(less, card=(less.card or 0) + self.resting, reserved=reserved))
        after = self.plan(inputs)
        return after.peak < before.peak or (after.samples or math.inf) < (before.samples or math.inf)


def _shapes(inputs: Inputs) -> Hashable:
    return tuple(tensor.shape for tensor in tensors_in(inputs))
