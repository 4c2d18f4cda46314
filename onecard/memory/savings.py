"""How a step is run, and the runners that run it so."""

from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from onecard.memory.eager import EagerRunner
from onecard.memory.layout import lay_out
from onecard.memory.precision import Precision
from onecard.memory.rewriting import set_rewrites
from onecard.memory.scheduled.offloading import Offloader
from onecard.memory.scheduled.placement import Strategy
from onecard.memory.scheduled.runner import ScheduledRunner
from onecard.memory.scheduled.sync_points import Peers
from onecard.step_types import Joined, Runner


@dataclass(frozen=True)
class Savings:
    """None of it changes the result."""

    rewrites: bool = True
    recompute: tuple[str, ...] = ()  # blocks, in the eager step
    schedules: tuple[Strategy, ...] = ()  # one for each update, or one for all. With none the step is eager.
    compile: bool = False  # the blocks, in the eager step
    channels_last: bool = False

    def with_schedules(self, **changes: Any) -> "Savings":
        return replace(self, schedules=tuple(replace(each, **changes) for each in self.schedules))

    def scaled_down(self, samples: int, bytes_ratio: float, width_ratio: float) -> "Savings":
        """The savings that were chosen for one run, made to do the same in a smaller one.

        Args:
            samples: In the smaller run's largest replica, which is still cut if the other's was.
            bytes_ratio: Its activations' size over the other's, so that as large a share is offloaded. With 0, all is.
            width_ratio: Its bytes for each number over the other's, so that the same convolutions are recomputed.
        """
        schedules = (
            replace(
                each,
                chunk=each.chunk and min(each.chunk, max(1, samples // 2)),
                replicas=min(each.replicas, 2),
                rule=replace(each.rule, flops=each.rule.flops / width_ratio),
                room=each.room and int(each.room * bytes_ratio),
                borrows=False,  # gradients do not shrink with the inputs
            )
            for each in self.schedules
        )
        return replace(self, schedules=tuple(schedules))


def runners_for(
    model: nn.Module,
    precision: Precision,
    savings: Savings,
    updates: int,
    peers: Peers | None = None,
    joined: Joined | None = None,
) -> list[Runner]:
    """One for each update. With `peers`, BatchNorm spans all their replicas, which only the scheduled step can do."""
    set_rewrites(model, savings.rewrites)
    if savings.channels_last:
        lay_out(model, channels_last=True)
    if not (peers or savings.schedules):
        return [EagerRunner(model, precision, savings.recompute, savings.compile)] * updates
    schedules = savings.schedules or (Strategy(),)
    offloader = Offloader(next(model.parameters()).device, all(each.overlap for each in schedules))
    return [
        ScheduledRunner(model, precision, each, peers, offloader, joined)
        for each in schedules * (updates // len(schedules))
    ]
