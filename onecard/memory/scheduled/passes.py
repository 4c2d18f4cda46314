"""Running a group of chunks: each phase for every chunk in turn, and a sync point between phases."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from onecard.memory.scheduled.capture import SEEDS
from onecard.memory.scheduled.graph import Capture
from onecard.memory.scheduled.offloading import Offloader, Transfer
from onecard.memory.scheduled.placement import Held, Placement, Strategy, place
from onecard.memory.scheduled.program import Program, compile_program
from onecard.memory.scheduled.segments import cut
from onecard.memory.scheduled.separable import Layout, Rows, Whole
from onecard.memory.scheduled.sync_points import HANDOVER, Part, Synchroniser, SyncPoint
from onecard.memory.scheduled.tidy import gradient_key, sync_key
from onecard.memory.scheduled.tracer import Layouts


@dataclass(frozen=True)
class Piece:
    """Some or all of a replica's samples. `tensors` are the whole replica's inputs and outputs, by `Capture.ports`."""

    tensors: dict[tuple[str, str], Tensor]
    samples: int
    start: int
    count: int
    layouts: Layouts  # of a replica that is cut. Its own inputs have their samples first.

    def read(self, key: str) -> Tensor:
        whole, layout = self.tensors["input", key], self._layout("input", key)
        if isinstance(layout, Rows):
            return layout.of(whole, self.samples, self.start, self.count).flatten(layout.axis, layout.axis + 2)
        # The gradient of an output that every chunk makes alike must count once.
        alike = (
            gradient_key(name) for (port, name), each in self.layouts.items() if (port, each) == ("output", Whole.SAME)
        )
        return torch.zeros_like(whole) if self.start and key in alike else whole

    def write(self, key: str, value: Tensor) -> None:
        if (whole := self.tensors.get(("output", key))) is None:
            return
        if isinstance(layout := self._layout("output", key), Rows):
            part = layout.of(whole, self.samples, self.start, self.count)
            part.copy_(value.reshape(part.shape))
        elif layout is Whole.SUM and self.tensors.setdefault(("begun", key), value) is not value:
            whole.add_(value)
        else:
            whole.copy_(value)

    def _layout(self, port: str, key: str) -> Layout:
        return Whole.SAME if self.count == self.samples else self.layouts.get((port, key), Rows(0, 1))


@dataclass(frozen=True)
class Schedule:
    placement: Placement
    programs: list[Program]  # of each chunk

    @classmethod
    def of(cls, captures: Sequence[Capture], strategy: Strategy, device: torch.device) -> "Schedule":
        hoist = strategy.hoist and len(captures) > 1
        cuts = {each: cut(each.hoisting if hoist else each, strategy.rule) for each in set(captures)}
        cuda_norm = strategy.cuda_norm and _on_cuda(device)
        programs = {each: compile_program(plan, device, cuda_norm) for each, plan in cuts.items()}
        return cls(place([cuts[each] for each in captures], strategy), [programs[each] for each in captures])


@dataclass
class Chunk:
    program: Program
    pieces: list[Piece]  # several are whole replicas
    held: dict[str, Tensor] = field(default_factory=dict)  # on the card
    offloaded: dict[str, Tensor] = field(default_factory=dict)  # views of the offload buffer
    moving: dict[str, Transfer] = field(default_factory=dict)  # either way


class Pass:
    """One forward and backward pass of a group. A segment's function gets it as its `turn`; `graph` lists the methods.

    Args:
        schedule: None for a process that has no chunk in a short batch, and must still come to every sync point.
        values: What all chunks share. Gradients are added to the `.grad` of these.
        send: Brings an input to the card.
    """

    def __init__(
        self,
        schedule: Schedule | None,
        pieces: Sequence[list[Piece]],
        values: dict[str, Tensor],
        offloader: Offloader,
        send: Callable[[Tensor], Tensor],
    ) -> None:
        self.schedule, self.values, self.offloader, self.send = schedule, dict(values), offloader, send
        self.chunks = [Chunk(*each) for each in zip(schedule.programs, pieces, strict=True)] if schedule else []
        self.terms: dict[str, Tensor] = {}
        self._phase = 0
        self._once: dict[str, Tensor] = {}  # hoisted, for this phase and this chunk's program
        self._parts: list[Part] = []
        self._chunk: Chunk
        offloader.reserve(schedule.placement.host if schedule else 0)

    def run(self, sync_points: Sequence[SyncPoint], holder: Synchroniser) -> None:
        """To the end, or to the handover, from where another call goes on."""
        try:
            with torch.no_grad(), torch.autocast(self.offloader.device.type, enabled=False):  # the trace has its casts
                while self._phase <= len(sync_points):
                    phase, self._phase = self._phase, self._phase + 1
                    if self.schedule:
                        self._run_phase(self.schedule.placement, phase)
                    if phase == len(sync_points) or sync_points[phase] is HANDOVER:
                        return
                    results, self._parts = holder.hold(sync_points[phase], self._parts), []
                    self.values |= {sync_key(phase, item): each for item, each in enumerate(results)}
        except BaseException:
            self.offloader.drain()  # copies may be in flight to memory that is about to be freed
            raise

    @torch.no_grad()
    def apply_effects(self, buffers: dict[str, Tensor]) -> None:
        """Give the buffers that a forward pass changes their new values."""
        with torch.autocast(self.offloader.device.type, enabled=False):
            if new := self._chunk.program.effects(self):
                torch._foreach_copy_([buffers[key] for key in new], list(new.values()))

    def on_the_card(self) -> list[Tensor]:
        """All that the chunks hold there, once their copies have ended."""
        self.offloader.drain()
        moving = [each.on_the_card for chunk in self.chunks for each in chunk.moving.values()]
        return moving + [each for chunk in self.chunks for each in chunk.held.values()]

    def _run_phase(self, placement: Placement, phase: int) -> None:
        errands = placement.errands

        def due(errand: dict[int, list[Held]], now: int) -> Iterator[tuple[Chunk, str]]:
            return ((self.chunks[position], value.name) for position, value in errand.get(now, ()))

        for now in placement.turns.phases[phase]:
            for chunk, name in due(errands.written, now):
                chunk.offloaded[name] = chunk.moving.pop(name).finish()
            for chunk, name in due(errands.fetched, now):
                chunk.moving[name] = self.offloader.fetch(chunk.offloaded[name])
            for chunk, name in due(errands.needed, now):
                chunk.held[name] = chunk.moving.pop(name).finish()

            position, index = placement.turns.order[now]
            chunk = self.chunks[position]
            if self._once and self._chunk.program is not chunk.program:
                self._once = {}
            self._chunk = chunk
            chunk.held |= chunk.program.segments[index](self)

            for held in errands.offloaded.get(now, ()):
                chunk.moving[held[1].name] = self.offloader.offload(
                    chunk.held.pop(held[1].name), placement.places[held]
                )
            for _, name in due(errands.dropped, now):
                del chunk.held[name]
        self._once = {}

    def take(self, name: str) -> Tensor:
        return self._chunk.held.pop(name)

    def shared(self, key: str) -> Tensor:
        return self.values[key] if key in self.values else self._chunk.program.constants[key]

    def hoisted(self, name: str) -> Tensor:
        if name not in self._once:
            self._once[name] = self._chunk.program.hoisted[name](self)
        return self._once[name]

    def input(self, key: str) -> Tensor:
        parts = [piece.read(key) for piece in self._chunk.pieces]
        if key != SEEDS:  # joined on the card, since joining them on the host would unpin them
            parts = [
                each.to(self.offloader.device, non_blocking=True) if key.startswith("<") else self.send(each)
                for each in parts
            ]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def output(self, key: str, value: Tensor) -> None:
        self._chunk.pieces[0].write(key, value)

    def contribute(self, *part: object) -> None:
        if part:
            self._parts.append(part)  # type: ignore[arg-type]

    def add_gradient(self, name: str, value: Tensor) -> None:
        parameter = self.values[name]
        if parameter.grad is None:
            parameter.grad = torch.empty_like(parameter).copy_(value)
        else:
            parameter.grad.add_(value)

    def report(self, name: str, value: Tensor) -> None:
        self.terms[name] = self.terms.get(name, 0) + value


def _on_cuda(device: torch.device) -> bool:
    return device.type == "cuda"
