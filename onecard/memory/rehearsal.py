"""Running a workload's real step on fake tensors, to count what it needs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from onecard.memory.counter import Counter, Work, allocated
from onecard.memory.eager import EagerRunner
from onecard.memory.fakes import FakeMode, fake_inputs, fake_model
from onecard.memory.inference import BandPlanner
from onecard.memory.patching import replaced_forwards
from onecard.memory.precision import Precision
from onecard.memory.scheduled.capture import capture
from onecard.memory.scheduled.graph import Capture
from onecard.models.marks import blocks_of, set_rewrites
from onecard.step_types import Inputs, Replica, Runner, Update, learning_only, tensors_in


@dataclass(frozen=True)
class Workload:
    """A run, as far as memory is concerned. Only the shapes of its tensors are used."""

    model: nn.Module  # in training mode
    updates: Callable[[nn.Module], list[Update]]
    inputs: Callable[[int], Inputs]  # of a replica with that many samples
    totals: Sequence[str]
    batch_size: int
    largest_replica: int
    shares: Sequence[int]  # the replica sizes of the busiest process in a full step
    spans_replicas: bool  # whether BatchNorm sees more than one replica
    may_split: bool  # whether the loss allows chunks smaller than a replica
    infer: Callable[[nn.Module, Inputs], Any]
    eval_inputs: Inputs


@dataclass(frozen=True)
class Count:
    peak: int
    work: Work  # of one replica


@dataclass
class BlockCost:
    kept: int = 0  # bytes that the block holds for backward, beside its output
    output: int = 0
    seconds: float = 0.0


class Rehearsal:
    """A fake copy of a workload, with its optimiser state alive, on which savings are tried."""

    def __init__(self, workload: Workload, precision: Precision) -> None:
        self.workload = workload
        self.precision = precision
        self.mode = FakeMode()
        self.counter = Counter()
        self._captures: dict[tuple[int, bool], list[Capture]] = {}
        self.model = fake_model(workload.model, precision, self.mode)
        for tensor in [*self.model.parameters(), *self.model.buffers()]:
            self.counter.adopt(tensor)
        self.weight_bytes = self.counter.live
        with self.counting():
            self.updates = workload.updates(self.model)
            for update in self.updates:
                _fill_gradients(update)
                update.optimizer.step()
                update.optimizer.zero_grad()
        self.resting = self.counter.live  # weights, buffers and optimiser state
        self.update_peak = self.counter.peak
        self.gradient_bytes = max(
            sum(allocated(each.nbytes) for each in update.parameters if each.requires_grad) for update in self.updates
        )

    @contextmanager
    def counting(self) -> Iterator[None]:
        self.counter.restart()
        with self.mode, self.counter:
            yield

    def eager(self, recompute: Sequence[str], rewrites: bool, samples: int | None = None) -> Count:
        """Count one replica in the eager step."""
        set_rewrites(self.model, rewrites)
        return self.count(
            EagerRunner(self.model, self.precision, recompute), [samples or self.workload.largest_replica]
        )

    def count(self, runner: Runner, sizes: Sequence[int]) -> Count:
        """Count replicas of these sizes, all on the card, in every update; and the optimisers' own peak."""
        inputs = [self.workload.inputs(size) for size in sizes]
        with self.counting():
            totals = {name: torch.ones((), dtype=self.precision.dtype) for name in self.workload.totals}
            replicas = [
                Replica(0, fake_inputs(each, self.precision), [0] * n) for each, n in zip(inputs, sizes, strict=True)
            ]
            for update in self.updates:
                if len(self.workload.shares) > len(sizes):  # later replicas run beside the gradients so far
                    _fill_gradients(update)
                with learning_only(self.model, update):
                    runner(update.loss, replicas, totals, torch.ones(()))
                update.optimizer.zero_grad()
        return Count(max(self.counter.peak, self.update_peak), self.counter.work)

    def plain(self) -> tuple[float, dict[str, int]]:
        """One sample in the original's formulation with no saving: its FLOPs, and the bytes that each block keeps."""
        samples = max(2, self.workload.largest_replica)  # eager BatchNorm may refuse a single sample
        count, costs = self.profile(rewrites=False, samples=samples)
        return count.work.flops / samples, {name: (cost.kept + cost.output) // samples for name, cost in costs.items()}

    def captures(self, samples: int, rewrites: bool) -> list[Capture]:
        """A chunk of this size, traced for each update."""
        if (key := (samples, rewrites)) not in self._captures:
            alone = samples >= self.workload.largest_replica and not self.workload.spans_replicas
            set_rewrites(self.model, rewrites)
            inputs, totals, captures = self.workload.inputs(samples), self.workload.totals, []
            for update in self.updates:
                with learning_only(self.model, update):
                    captures.append(capture(self.model, update.loss, inputs, totals, self.precision, alone))
            self._captures[key] = captures
        return self._captures[key]

    def profile(self, rewrites: bool, samples: int | None = None) -> tuple[Count, dict[str, BlockCost]]:
        """Count the step with nothing recomputed, and what recomputing each block would save and cost."""
        blocks = blocks_of(self.model)
        costs = {name: BlockCost() for name in blocks}

        def watched(cost: BlockCost, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            live, seconds = self.counter.live, self.counter.work.seconds
            result = forward(*args, **kwargs)
            output = sum(tensor.nbytes for tensor in tensors_in(result))
            cost.output += output
            cost.kept += self.counter.live - live - output
            cost.seconds += self.counter.work.seconds - seconds
            return result

        with replaced_forwards({block: partial(watched, costs[name], block.forward) for name, block in blocks.items()}):
            return self.eager((), rewrites, samples), costs

    def validation(self, rewrites: bool, budget: int | None) -> tuple[int, int]:
        """The bands that validation needs, and its peak beside the training state."""
        set_rewrites(self.model, rewrites)
        room = None if budget is None else budget - self.resting
        bands, peak = BandPlanner(self.model, self.workload.infer, self.precision, room).plan(self.workload.eval_inputs)
        return bands, self.resting + peak


def _fill_gradients(update: Update) -> None:
    for parameter in update.parameters:
        if parameter.requires_grad:
            parameter.grad = torch.empty_like(parameter)
