"""Running a workload's real step on fake tensors, to count what it needs."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from onecard.memory.allocator import Event, allocated
from onecard.memory.auto_blocks import blocks_in
from onecard.memory.counter import Counter
from onecard.memory.eager import EagerRunner
from onecard.memory.fakes import FakeMode, fake_inputs, fake_model
from onecard.memory.idle import state_tensors
from onecard.memory.layout import lay_out
from onecard.memory.patching import replaced_forwards
from onecard.memory.precision import Precision
from onecard.memory.rewriting import REWRITES, matches, set_rewrites
from onecard.memory.scheduled.graph import Capture
from onecard.memory.scheduled.tracer import Tracer
from onecard.memory.work import Work
from onecard.step_types import Forward, Inputs, Joined, Loss, Replica, Runner, Update, learning_only, tensors_in


@dataclass(frozen=True)
class Workload:
    """A run, as far as memory and time are concerned. Only the shapes of its tensors are used."""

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
    joined: Joined | None = None  # if the loss has such a form
    eval_splits: bool = False  # whether validation's batches may be cut
    owns_the_loop: bool = True  # if so, gradients are freed after each update, and the optimisers' state may move
    held: int = 0  # bytes on the card beside the model and the optimisers, which then count as the optimisers'
    tracer: Tracer | None = None  # of the only update, for a caller that will run its traces


@dataclass(frozen=True)
class Count:
    peak: int
    work: Work  # of the replicas that were counted
    events: list[Event]


@dataclass
class BlockCost:
    kept: int = 0  # bytes that the block holds for backward, beside its output
    output: int = 0
    work: Work = Work()  # noqa: RUF009 (it is immutable)


class DryRun:
    """A fake copy of a workload, with its optimiser state alive, on which savings are tried."""

    def __init__(self, workload: Workload, precision: Precision, channels_last: bool = False) -> None:
        self.workload = workload
        self.precision = precision
        self.mode = FakeMode()
        self.counter = Counter()
        self._known: dict[Hashable, Any] = {}
        self.model = fake_model(workload.model, precision, self.mode)
        if channels_last:
            with self.mode:
                lay_out(self.model, channels_last=True)
        for tensor in [*self.model.parameters(), *self.model.buffers()]:
            self.counter.adopt(tensor)
        self.weight_bytes = self.counter.live
        self._example = workload.inputs(1)
        with self.counting():
            self._held = torch.empty(workload.held, dtype=torch.uint8)
        self.updates: list[Update] = []
        for _ in range(2):  # the first step makes the state
            with self.counting():
                self.updates = self.updates or workload.updates(self.model)
                for update in self.updates:
                    _fill_gradients(update)
                    update.optimizer.step()
                    update.optimizer.zero_grad()
        self.resting = self.counter.live  # weights, buffers and optimiser state
        self.optimizers = Count(self.counter.peak, self.counter.work, list(self.counter.events))
        self.state_sizes = [
            allocated(each.nbytes) for update in self.updates for each in state_tensors(update.optimizer)
        ]
        self.gradient_bytes = [
            sum(allocated(each.nbytes) for each in update.parameters if each.requires_grad)
            * getattr(update.loss, "backward", True)
            for update in self.updates
        ]

    @contextmanager
    def counting(self) -> Iterator[None]:
        self.counter.restart()
        with self.mode, self.counter:
            yield

    def eager(self, recompute: Sequence[str], rewrites: bool) -> Count:
        """Count one replica in the eager step."""
        if (key := (frozenset(recompute), rewrites)) not in self._known:
            set_rewrites(self.model, rewrites)
            runner = EagerRunner(self.model, self.precision, recompute)
            self._known[key] = self.count(runner, [self.workload.largest_replica])
        return self._known[key]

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
        sent = Work(copied=len(self.updates) * sum(each.nbytes for each in tensors_in([r.inputs for r in replicas])))
        loss = self.updates[0].loss
        if isinstance(loss, Forward) and not loss.calls_the_module:  # a wrapped model is given them on the card
            sent = Work()
        work = self.counter.work * (1 / getattr(loss, "passes", 1)) + sent
        return Count(max(self.counter.peak, self.optimizers.peak), work, list(self.counter.events))

    def plain(self) -> tuple[Work, dict[str, int]]:
        """The original's formulation with no saving: a step's work, and the bytes that each block keeps a sample."""
        workload = self.workload
        sizes = list(workload.shares) if workload.spans_replicas and workload.joined else [workload.largest_replica]
        if sum(sizes) == 1:  # eager BatchNorm may refuse a single sample
            sizes = [2]
        count, costs = self.profile(rewrites=False, sizes=sizes)
        by_block = {name: (cost.kept + cost.output) // sum(sizes) for name, cost in costs.items()}
        return count.work * (workload.batch_size / sum(sizes)), by_block

    def captured(self, update: int, samples: int, rewrites: bool) -> Capture:
        """A chunk of this size, traced for one of the updates. A large one is several whole replicas."""
        replica = self.workload.largest_replica
        sizes = [replica] * (samples // replica) or [samples]
        with self._tracing(update, rewrites) as tracer:
            return tracer.capture(self._example, *sizes, alone=samples == replica and not self.workload.spans_replicas)

    def require_separable(self, update: int, chunk: int, rewrites: bool) -> None:
        """For replicas that are cut, or joined, into chunks of that size."""
        with self._tracing(update, rewrites) as tracer:
            tracer.layouts(self._example, *sorted((chunk, self.workload.largest_replica), reverse=True))

    @contextmanager
    def _tracing(self, update: int, rewrites: bool) -> Iterator[Tracer]:
        workload = self.workload
        own = Tracer(self.model, self.updates[update].loss, workload.totals, self.precision, workload.joined)
        set_rewrites(self.model, rewrites)
        with learning_only(self.model, self.updates[update]):
            yield workload.tracer or self._known.setdefault(("tracer", update, rewrites), own)

    def profile(self, rewrites: bool, sizes: Sequence[int] | None = None) -> tuple[Count, dict[str, BlockCost]]:
        """Count one pass on replicas of these sizes with nothing recomputed, and each block's share of it."""
        sizes = sizes or [self.workload.largest_replica]
        rewrites = rewrites and bool(matches(self.model, REWRITES))
        if (key := ("profile", rewrites, *sizes)) in self._known:
            return self._known[key]
        blocks = blocks_in(self.model)
        costs = {name: BlockCost() for name in blocks}

        def watched(cost: BlockCost, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            live, work = self.counter.live, self.counter.work
            result = forward(*args, **kwargs)
            output = sum(tensor.nbytes for tensor in tensors_in(result))
            cost.output += output
            cost.kept += self.counter.live - live - output
            cost.work += self.counter.work + work * -1
            return result

        def in_one_pass(loss: Loss, *others: Any) -> Any:
            joined = self.workload.joined
            return EagerRunner(self.model, self.precision)(joined(loss, tuple(sizes)) if joined else loss, *others)

        set_rewrites(self.model, rewrites)
        with replaced_forwards({block: partial(watched, costs[name], block.forward) for name, block in blocks.items()}):
            self._known[key] = self.count(in_one_pass, [sum(sizes)]), costs
        return self._known[key]


def _fill_gradients(update: Update) -> None:
    for parameter in update.parameters:
        if parameter.requires_grad and getattr(update.loss, "backward", True):
            parameter.grad = torch.empty_like(parameter)
