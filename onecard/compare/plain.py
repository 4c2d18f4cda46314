"""The plain step: the original's formulation under ordinary autograd. It uses none of our savings.

Only the random numbers come from `onecard.memory`, since they are part of what is computed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from onecard.engine.batches import smallest_replica
from onecard.engine.step import spans_replicas
from onecard.engine.dropout import KeyedDropout, seeded
from onecard.capture.precision import Precision
from onecard.step_types import Loss, Replica, Totals, merged
from onecard.tasks.base import Task


@dataclass
class PlainRunner:
    """One pass for each group that BatchNorm sees: a replica or, under `batch.norm=global`, the whole batch.

    With `accumulate` it does what gradient accumulation does: each group is halved, and every pass moves the
    running statistics. It is given the whole batch's loss denominators, which is more than users usually do.
    """

    task: Task[Any]
    model: nn.Module
    precision: Precision
    accumulate: bool = False

    def __call__(self, loss: Loss, replicas: Sequence[Replica], totals: Totals, scale: Tensor) -> dict[str, Tensor]:
        groups = [list(replicas)] if spans_replicas(self.task) else [[replica] for replica in replicas]
        sums: dict[str, Tensor] = {}
        for group, own in (half for each in groups for half in self._passes(each, totals)):
            kept = [] if self.accumulate or group[0].index == 0 else [each.clone() for each in self.model.buffers()]
            for name, term in self._pass(loss, group, own, scale).items():
                sums[name] = sums.get(name, 0) + term.detach()
            for buffer, value in zip(self.model.buffers(), kept, strict=False):
                buffer.copy_(value)
        return sums

    def _pass(self, loss: Loss, group: list[Replica], totals: Totals, scale: Tensor) -> dict[str, Tensor]:
        device = next(self.model.parameters()).device
        whole = merged(group)
        inputs, dropout = self.precision.send(whole.inputs, device), KeyedDropout(self.model, torch.tensor(whole.seeds))
        with self.precision.rules(device), seeded(whole.seeds[0], device), dropout.active():
            with self.precision.autocast(device):
                if len(group) == 1 or self.task.loss_adds_over_samples:
                    terms = loss(self.model, inputs, totals)
                else:
                    terms = self.task.joined_loss(self.model, inputs, totals, [len(each.seeds) for each in group])
            (terms["loss"] * scale).backward()
        return terms

    def _passes(self, group: list[Replica], totals: Totals) -> list[tuple[list[Replica], Totals]]:
        """Under accumulation a group is halved, unless half of it would be too small for BatchNorm."""
        halves, own = [group[: len(group) // 2], group[len(group) // 2 :]], totals
        if len(group) == 1:
            (replica,), middle = group, len(group[0].seeds) // 2
            halves = [
                [Replica(replica.index, {key: each[part] for key, each in replica.inputs.items()}, replica.seeds[part])]
                for part in (slice(middle), slice(middle, None))
            ]
            own = {**totals, "replicas": 2 * totals["replicas"]}  # for a loss that is averaged over them
        enough = sum(len(replica.seeds) for replica in halves[0]) >= smallest_replica(self.task)
        return [(half, own) for half in halves] if self.accumulate and enough else [(group, totals)]
