"""Running a workload's real step on fake tensors, to count what it needs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from onecard.memory.counter import Counter, Work, allocated
from onecard.memory.eager import EagerRunner
from onecard.memory.fakes import CPU, fake_like, fake_model
from onecard.memory.patching import replaced_forwards
from onecard.memory.precision import Precision
from onecard.memory.scheduled.capture import capture
from onecard.memory.scheduled.graph import Capture
from onecard.models.marks import blocks_of, set_rewrites
from onecard.step_types import Inputs, Replica, Update, learning_only, map_tensors, tensors_in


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
    seconds: float = 0.0


class Rehearsal:
    """A fake copy of a workload, with its optimiser state alive, on which savings are tried."""

    def __init__(self, workload: Workload, precision: Precision) -> None:
        self.workload = workload
        self.precision = precision
        self.mode = FakeTensorMode(allow_non_fake_inputs=True)
        self.counter = Counter()
        self.model = fake_model(workload.model, precision, self.mode)
        for tensor in [*self.model.parameters(), *self.model.buffers()]:
            self.counter.adopt(tensor)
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

    def _fake(self, inputs: Inputs) -> Inputs:
        return map_tensors(lambda tensor: fake_like(tensor, self.precision), inputs)

    def eager(self, recompute: Sequence[str], rewrites: bool, samples: int | None = None) -> Count:
        """Count a replica's forward and backward in every update, and the optimisers' own peak."""
        set_rewrites(self.model, rewrites)
        samples = samples or self.workload.largest_replica
        inputs = self.workload.inputs(samples)
        runner = EagerRunner(self.model, self.precision, recompute)
        with torch.random.fork_rng(devices=[]), self.counting():
            totals = {name: torch.ones((), dtype=self.precision.dtype) for name in self.workload.totals}
            replica = Replica(0, self._fake(inputs), [0] * samples)
            for update in self.updates:
                if len(self.workload.shares) > 1:  # all replicas but the first run beside the gradients so far
                    _fill_gradients(update)
                with learning_only(self.model, update):
                    runner(update.loss, [replica], totals, torch.ones(()))
                update.optimizer.zero_grad()
        return Count(max(self.counter.peak, self.update_peak), self.counter.work)

    def plain_flops(self) -> float:
        """Of one sample, in the original's formulation with no saving."""
        samples = max(2, self.workload.largest_replica)  # eager BatchNorm may refuse a single sample
        return self.eager((), rewrites=False, samples=samples).work.flops / samples

    def captures(self, samples: int, rewrites: bool) -> list[Capture]:
        """A chunk of this size, traced for each update."""
        set_rewrites(self.model, rewrites)
        inputs, captures = self.workload.inputs(samples), []
        for update in self.updates:
            with learning_only(self.model, update):
                captures.append(capture(self.model, update.loss, inputs, self.workload.totals, self.precision))
        return captures

    def profile(self, rewrites: bool) -> tuple[Count, dict[str, BlockCost]]:
        """Count the step with nothing recomputed, and what recomputing each block would save and cost."""
        blocks = blocks_of(self.model)
        costs = {name: BlockCost() for name in blocks}

        def watched(cost: BlockCost, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            live, seconds = self.counter.live, self.counter.work.seconds
            result = forward(*args, **kwargs)
            cost.kept += self.counter.live - live - sum(tensor.nbytes for tensor in tensors_in(result))
            cost.seconds += self.counter.work.seconds - seconds
            return result

        with replaced_forwards({block: partial(watched, costs[name], block.forward) for name, block in blocks.items()}):
            return self.eager((), rewrites), costs

    def validation_peak(self, rewrites: bool) -> int:
        set_rewrites(self.model, rewrites)
        modes = {module: module.training for module in self.model.modules()}
        with self.counting(), torch.no_grad(), self.precision.autocast(CPU):
            self.workload.infer(self.model.eval(), self._fake(self.workload.eval_inputs))
        for module, training in modes.items():
            module.training = training
        return self.counter.peak


def _fill_gradients(update: Update) -> None:
    for parameter in update.parameters:
        if parameter.requires_grad:
            parameter.grad = torch.empty_like(parameter)
