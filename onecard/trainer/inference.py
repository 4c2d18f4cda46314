"""Inference within a budget: eagerly where that fits, and otherwise as planned, in chunks or in tiles."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from onecard.capture.modes import recording
from onecard.device.precision import Precision
from onecard.device.reserving import reserve
from onecard.planner.budget import UNLIMITED, Budget
from onecard.planner.counter import Counter
from onecard.planner.rates import A_CARD, Rates
from onecard.planner.work import Work
from onecard.step.driver import Driver
from onecard.step.estimates import Estimate
from onecard.step.settings import MemoryConfig
from onecard.trainer.task.types import Inputs, tensors_in


class Inference:
    """Calls `infer(model, inputs)` without autograd, through a driver of its own.

    Args:
        memory: Of these, only `tile` and `step=eager` apply.
        budget: With the weights among its fixed bytes. If it asks for the least memory, that holds for training only,
            and nothing is cut here until memory runs out.
        reserves: Whether it prepares the allocator. In a run, the training step has done that.
    """

    def __init__(
        self,
        model: nn.Module,
        infer: Callable[[nn.Module, Inputs], Any],
        precision: Precision,
        memory: MemoryConfig,
        budget: Budget,
        rates: Rates = A_CARD,
        reserves: bool = False,
    ) -> None:
        self.model, self.infer, self.precision, self.reserves = model, infer, precision, reserves
        own = MemoryConfig(
            step="eager" if memory.step == "eager" else "auto", tile=memory.tile, compile=False, self_check=False
        )
        budget = budget._replace(card=UNLIMITED.card) if budget.card is None else budget
        self.driver = Driver(next(model.parameters()).device, own, budget, rates)
        self.driver.backend.must_fit = False  # a result matters more than a named size

    @torch.no_grad()
    def __call__(self, inputs: Inputs) -> Any:
        driver, given = self.driver, self.precision.send(inputs, self.driver.device)
        tensors = tensors_in(given)
        if not (session := driver.start("infer", tensors, sum(each.nbytes for each in tensors)).session):
            return self._infer(given)
        with recording(session), Counter() as counter:
            outputs = self._infer(given)
        reserved = counter.count().reserved(fixed := driver.backend.fixed(session))
        if self.reserves:
            reserve(driver.device, reserved)
        outputs, session.peak = driver.finish(session, outputs), counter.peak
        if size := driver.remember("infer", session, learns=False):
            size.reserved, size.can_retry = reserved.total - fixed, True
        return outputs

    @torch.no_grad()
    def estimate(self, inputs: Inputs) -> Estimate:
        """Return how a batch would be run, without computing it."""
        rehearsal, session = self.driver.rehearsal()
        session.fixed = sum(each.nbytes for each in tensors_in(inputs))
        given = self.precision.send(inputs, session.device)
        with recording(session), rehearsal.watching(self.model):
            outputs = self._infer(given)
        rehearsal.end(session, outputs)
        found = self.driver.choose(rehearsal)
        copied = session.fixed + sum(each.nbytes for each in tensors_in(outputs))
        return found._replace(work=found.work + Work(copied=copied), traces=())

    def _infer(self, inputs: Inputs) -> Any:
        with self.precision.autocast(self.driver.device):
            return self.infer(self.model.eval(), inputs)
