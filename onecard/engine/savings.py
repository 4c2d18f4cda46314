"""What the `memory` keys leave to the planner, and how a run's steps are then taken."""

import math
from dataclasses import dataclass, replace
from typing import Any

from onecard.config.schema import MemoryConfig
from onecard.messages import UserError
from onecard.planner.allocator import Reserved
from onecard.planner.budgets import Budget
from onecard.planner.placement import Strategy
from onecard.planner.search import Options


@dataclass(frozen=True)
class Room:
    """What a run's plans are made within. Sizes are in bytes."""

    budget: Budget
    card: str  # as the user named it
    options: Options
    resting: int  # weights, buffers and optimiser state
    state: int  # the optimisers' part of that
    reserved: Reserved  # what training and validation need of the allocator


@dataclass(frozen=True)
class Savings:
    """None of it changes the result."""

    rewrites: bool = True
    recompute: tuple[str, ...] = ()  # blocks
    schedules: tuple[Strategy | None, ...] = ()  # one for each update, or one for all. With none the step is eager.
    compile_seconds: float | None = math.inf  # for fused schedules, as in `Backend`
    channels_last: bool = False
    room: Room | None = None  # with it the schedules are tried first, and without it they are forced
    replays: bool = False  # the rewrites that recompute, too

    @property
    def is_scheduled(self) -> bool:
        """If not, the batch is neither cut nor offloaded, and the settings forbid both."""
        return bool(self.schedules) and (self.room is None or self.room.options.may_cut)

    def schedule_for(self, update: int) -> Strategy | None:
        return self.schedules[update % len(self.schedules)] if self.schedules else None

    def with_schedules(self, **changes: Any) -> "Savings":
        return replace(self, schedules=tuple(each and replace(each, **changes) for each in self.schedules))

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
        return replace(self, schedules=tuple(schedules), compile_seconds=seconds, room=None)


def options_for(memory: MemoryConfig, spans_replicas: bool = False) -> Options:
    """Naming blocks asks for the eager step with those recomputed, unless another key needs the scheduled one."""
    must_schedule = spans_replicas or memory.needs_schedule
    if memory.step == "eager" and must_schedule:
        raise UserError(
            "batch.norm=global, memory.chunk, memory.tile, memory.recompute_ops and memory.offload need the scheduled "
            "step. Leave memory.step at auto."
        )
    names_blocks = memory.recompute != "auto"
    if memory.step == "eager" or (names_blocks and not must_schedule):
        return Options(may_cut=False, recompute_ops="none" if names_blocks else memory.recompute_ops, offload="none")
    return Options(memory.chunk, tile=memory.tile, recompute_ops=memory.recompute_ops, offload=memory.offload)


def may_run_eagerly(memory: MemoryConfig) -> bool:
    """Whether the settings allow ordinary autograd, where that fits."""
    return not memory.needs_schedule and memory.recompute in ("auto", "none") and memory.compile is not True
