"""The scheduled step for a loss that is not ours to see.

That loss is one more point at which the whole batch is needed. A call runs the forward phases for all chunks, and
returns the joined outputs through one `torch.autograd.Function`, whose backward runs the rest.
"""

import weakref
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from onecard.memory.fakes import CPU, state_of
from onecard.memory.idle import move
from onecard.memory.scheduled.graph import Capture
from onecard.memory.scheduled.offloading import Offloader
from onecard.memory.scheduled.passes import Pass, Piece, Schedule
from onecard.memory.scheduled.placement import Strategy
from onecard.memory.scheduled.sync_points import HANDOVER, Peers, Synchroniser
from onecard.memory.scheduled.tidy import gradient_key
from onecard.memory.scheduled.tracer import Layouts, Tracer
from onecard.messages import UserError
from onecard.step_types import Inputs


class Lots:
    """A model's offload buffers, one for each pass that waits for its backward; and which pass has the card."""

    def __init__(self) -> None:
        self._free: list[Offloader] = []
        self._running: weakref.ref[_Waiting] | None = None

    def take(self, device: torch.device, overlap: bool) -> Offloader:
        self._free = [each for each in self._free if (each.device, each.overlap) == (device, overlap)]
        return self._free.pop() if self._free else Offloader(device, overlap)

    def give_back(self, offloader: Offloader) -> None:
        offloader.drain()
        self._free.append(offloader)

    def make_way_for(self, waiting: "_Waiting") -> None:
        """Each pass is planned to have the whole card, so the one before it moves to the host."""
        if (running := self._running() if self._running else None) is not waiting:
            if running is not None and running.run:
                running.away = running.run.on_the_card()
                move(running.away, CPU)
            move(waiting.away, waiting.device)
            self._running, waiting.away = weakref.ref(waiting), []


class CallRunner:
    """Runs the `Forward` of a tracer on one replica after another. `peers` join its SyncBatchNorm layers."""

    def __init__(
        self, tracer: Tracer, strategy: Strategy, lots: Lots | None = None, peers: Peers | None = None
    ) -> None:
        self.tracer, self.strategy, self.lots = tracer, strategy, lots or Lots()
        self.device = next(tracer.model.parameters()).device
        self.sync_points = Synchroniser(self.device, peers, synced_only=True)
        self._prepared: dict[Hashable, tuple[Capture, Layouts, list[tuple[int, int]], Schedule]] = {}

    def with_strategy(self, strategy: Strategy) -> "CallRunner":
        same = strategy == self.strategy
        return self if same else CallRunner(self.tracer, strategy, self.lots, self.sync_points.peers)

    def prepare(self, inputs: Inputs) -> tuple[Capture, Layouts, list[tuple[int, int]], Schedule]:
        """For one replica: its whole trace, where its samples are, each chunk's start and size, and their schedule."""
        samples = len(next(iter(inputs.values())))
        if samples not in self._prepared:
            size = min(samples, self.strategy.chunk or samples)
            spans = [(start, min(size, samples - start)) for start in range(0, samples, size)]
            alone = size == samples and self.sync_points.peers is None
            layouts = self.tracer.layouts(inputs, samples, size) if size < samples else {}
            captures = [self.tracer.capture(inputs, count, alone=alone) for _, count in spans]
            whole = self.tracer.capture(inputs, samples, alone=alone)
            self._prepared[samples] = whole, layouts, spans, Schedule.of(captures, self.strategy, self.device)
        return self._prepared[samples]

    def __call__(self, replicas: Sequence[Inputs], shared: dict[str, Tensor]) -> list[dict[str, Tensor]]:
        """Each replica's outputs. `shared` replaces tensors of the model's by their keys."""
        state = state_of(self.tracer.model) | shared
        changed = self.prepare(replicas[0])[0].changed
        before = {key: state[key].detach().clone() for key in changed} if len(replicas) > 1 else {}
        results = []
        for index, inputs in enumerate(replicas):  # as DataParallel has it, only the first changes the buffers
            waiting = _Waiting(self, inputs, state | before if index else state, moves_buffers=index == 0)
            learning = [
                *(state[key] for key in waiting.whole.gradients),
                *(inputs[key] for key in waiting.input_gradients),
            ]
            read = [each for key, each in state.items() if key in waiting.whole.shared and key not in changed]
            outputs = _Call.apply(waiting, [*read, *inputs.values()], *learning)
            results.append(dict(zip(waiting.outputs, outputs, strict=True)))
        return results


class _Waiting:
    """A pass, from its forward to its backward. When autograd lets go of it, all that it held is freed."""

    def __init__(self, runner: CallRunner, inputs: Inputs, state: dict[str, Tensor], moves_buffers: bool) -> None:
        self.runner, self.device, self.state, self.moves_buffers = runner, runner.device, state, moves_buffers
        self.run: Pass | None = None
        self.away: list[Tensor] = []
        self.whole, self.layouts, self.spans, self.schedule = runner.prepare(inputs)
        self.tensors = {("input", key): each.detach() for key, each in inputs.items()}
        self.input_gradients = [key for key in inputs if ("output", gradient_key(key)) in self.whole.ports]
        self.outputs = [key for port, key in self.whole.ports if port == "output" and not key.startswith("<")]

    def forward(self) -> list[Tensor]:
        runner, whole, tensors = self.runner, self.whole, self.tensors
        runner.lots.make_way_for(self)
        tensors |= {("input", key): draw(self.device) for key, draw in whole.traced.draws.items()}
        outputs = {("output", key): self._empty("output", key) for key in self.outputs}
        tensors |= outputs
        values = {key: each.detach() for key, each in self.state.items()}
        values |= {key: values[key].clone() for key in whole.changed if key in whole.shared}  # backward reads the old
        samples = sum(count for _, count in self.spans)
        pieces = [[Piece(tensors, samples, start, count, self.layouts)] for start, count in self.spans]
        offloader = runner.lots.take(self.device, runner.strategy.overlap)
        self.run = Pass(
            self.schedule, pieces, values, offloader, partial(runner.tracer.precision.send, device=self.device)
        )
        self.run.run(whole.sync_points, runner.sync_points)
        if self.moves_buffers:
            self.run.apply_effects(self.state)
        for key in outputs:  # which will refer to this object
            del tensors[key]
        if HANDOVER not in whole.sync_points:
            self._end()
        return list(outputs.values())

    def backward(self, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        if self.run is None:
            raise UserError(
                "A wrapped model's backward pass frees what it needs as it goes, so it cannot be run twice. "
                "Add the losses and call backward once, or call the model again."
            )
        run, whole, given = self.run, self.whole, set()
        for name, gradient in zip(self.outputs, gradients, strict=True):
            if (port := ("input", gradient_key(name))) in whole.ports:
                like = whole.ports[port].meta["val"]
                zeros = torch.zeros((), dtype=like.dtype, device=self.device).expand(like.shape)
                self.tensors[port] = zeros if gradient is None else gradient
                given |= set() if gradient is None else {port[1]}
        found = {gradient_key(key): self._empty("output", gradient_key(key)) for key in self.input_gradients}
        self.tensors |= {("output", key): each for key, each in found.items()}
        try:
            self.runner.lots.make_way_for(self)
            run.run(whole.sync_points, self.runner.sync_points)
        finally:
            self._end()
        # What only outputs without a gradient depend on gets none, so that an optimiser leaves it alone.
        results = {key: run.values[key].grad for key in whole.gradients} | found
        sources = whole.sources
        for key in whole.gradients:
            run.values[key].grad = None
        return [each if sources[key] & given else None for key, each in results.items()]

    def _empty(self, *port: str) -> Tensor:
        like = self.whole.ports[port].meta["val"]  # type: ignore[index]
        return torch.empty_permuted(like.shape, like.dim_order(), dtype=like.dtype, device=self.device)

    def _end(self) -> None:
        if self.run:
            self.runner.lots.give_back(self.run.offloader)
        self.run, self.tensors, self.state = None, {}, {}

    __del__ = _end


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, waiting: _Waiting, read: list[Tensor], *learning: Tensor) -> tuple[Tensor, ...]:
        outputs = waiting.forward()
        ctx.waiting, ctx.devices = waiting, [each.device for each in learning]
        ctx.versions = [(each, each._version) for each in read if not each.is_inference()]
        ctx.set_materialize_grads(False)
        fixed = (
            each
            for name, each in zip(waiting.outputs, outputs, strict=True)
            if ("input", gradient_key(name)) not in waiting.whole.ports
        )
        ctx.mark_non_differentiable(*fixed)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise UserError(
                "A wrapped model has first derivatives only, so create_graph=True is refused. "
                "For a gradient penalty, call onecard.unwrap(model) around it, on a batch that fits."
            )
        versions, ctx.versions = ctx.versions, []
        if any(each._version != version for each, version in versions):
            raise RuntimeError(
                "An input, a weight or a running statistic of a wrapped model was changed in place between its forward "
                "and backward pass, which reads it again. Call backward first, or pass a copy."
            )
        found = ctx.waiting.backward(gradients)
        return (
            None,
            None,
            *(each if each is None else each.to(device) for each, device in zip(found, ctx.devices, strict=True)),
        )
