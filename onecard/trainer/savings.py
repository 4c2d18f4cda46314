"""What was chosen for a run's steps, and the driver that takes them so."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from onecard.planner.allocator import Reserved
from onecard.planner.budget import UNLIMITED, Budget
from onecard.planner.eager import Offloading
from onecard.planner.plan import Strategy
from onecard.planner.rates import A_CARD, Rates
from onecard.step.driver import Driver
from onecard.step.fusing import Fusing
from onecard.step.settings import MemoryConfig


@dataclass(frozen=True)
class Savings:
    """How a run's steps are taken. None of it changes the result."""

    rewrites: bool = True
    channels_last: bool = False
    recompute: tuple[str, ...] = ()  # blocks
    schedules: tuple[Strategy | None, ...] = ()  # one for each update, or one for all. None is the eager step.
    compile_seconds: float | None = math.inf  # that are granted for fused schedules, as in `Fusing`
    # With a budget the schedules are only tried first, and without one they are forced. Its `floor` is the run's peak.
    budget: Budget | None = None
    reserved: Reserved = Reserved()  # noqa: RUF009 (it is immutable)
    rates: Rates = A_CARD
    offloading: tuple[Offloading | None, ...] = ()  # for each update that has no schedule

    def schedule_for(self, update: int) -> Strategy | None:
        """Return an update's strategy, or None if it runs eagerly."""
        return self.schedules[update % len(self.schedules)] if self.schedules else None

    def with_schedules(self, **changes: Any) -> "Savings":
        """Return the same savings with some fields of every strategy changed."""
        return replace(self, schedules=tuple(each and replace(each, **changes) for each in self.schedules))

    def driver(self, device: torch.device, memory: MemoryConfig, updates: int, spans_replicas: bool) -> Driver:
        """Return a driver whose kinds of call are the numbers of the updates."""
        unsaved = Strategy() if spans_replicas or self.recompute else None  # the eager step cannot do those
        chosen: dict[Any, Any] = {update: self.schedule_for(update) or unsaved for update in range(updates)}
        fusing = Fusing(any(each and each.fused for each in chosen.values()), self.compile_seconds)
        chosen |= {update: each for update, each in enumerate(self.offloading) if each}
        memory, budget = (memory, self.budget) if self.budget else (MemoryConfig(), UNLIMITED)
        driver = Driver(device, memory, budget, self.rates, fusing, spans_replicas=spans_replicas)
        driver.adopt(chosen, is_forced=self.budget is None)
        return driver

    def scaled_down(self, samples: int, bytes_ratio: float, width_ratio: float) -> "Savings":
        """Return savings that do the same in a smaller run.

        Args:
            samples: That the smaller run has at once. They are still cut into chunks if the other's were.
            bytes_ratio: Its activations' size over the other's, so that as large a share is offloaded. With 0, all is.
            width_ratio: Its bytes for each number over the other's, so that the same convolutions are recomputed.
        """
        schedules = (
            each
            and replace(
                each,
                chunk=each.chunk and min(each.chunk, max(1, samples // 2)),
                grid=tuple(min(parts, 3) for parts in each.grid),
                rule=replace(each.rule, flops=each.rule.flops / width_ratio),
                room=each.room and int(each.room * bytes_ratio),
            )
            for each in self.schedules
        )
        seconds = None if self.compile_seconds is None else math.inf
        offloading = tuple(each and Offloading() for each in self.offloading)  # without a budget, all leaves
        return Savings(
            self.rewrites, self.channels_last, self.recompute, tuple(schedules), seconds, offloading=offloading
        )
