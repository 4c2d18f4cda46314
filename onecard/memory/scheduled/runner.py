"""Running the scheduled step: each phase for every chunk in turn, and a meeting between phases."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from onecard.memory.idle import offloaded
from onecard.memory.precision import Precision
from onecard.memory.scheduled.capture import SCALE, SEEDS, capture, state_of, total_key
from onecard.memory.scheduled.graph import Capture
from onecard.memory.scheduled.meetings import Meetings, Part, Peers
from onecard.memory.scheduled.parking import Parking, Transfer
from onecard.memory.scheduled.placement import Held, Placement, Strategy, place
from onecard.memory.scheduled.program import Program, compile_program
from onecard.memory.scheduled.segments import cut
from onecard.memory.scheduled.separable import require_separable
from onecard.memory.scheduled.tidy import meeting_key
from onecard.step_types import Inputs, Joined, Loss, Replica, Totals

Piece = list[Inputs]  # a chunk's inputs: a part of one replica's, or those of one or more whole ones


@dataclass
class Chunk:
    program: Program
    inputs: Piece
    held: dict[str, Tensor] = field(default_factory=dict)  # on the card
    parked: dict[str, Tensor] = field(default_factory=dict)  # views of the parking buffer
    moving: dict[str, Transfer] = field(default_factory=dict)  # either way


class Turn:
    """What a segment's function sees of the world; `graph` describes the methods."""

    def __init__(self, runner: "ScheduledRunner", values: dict[str, Tensor]) -> None:
        self.runner = runner
        self.values = values  # shared by all chunks
        self.once: dict[str, Tensor] = {}  # hoisted, for this phase and this chunk's program
        self.parts: list[Part] = []
        self.terms: dict[str, Tensor] = {}
        self.chunk: Chunk

    def take(self, name: str) -> Tensor:
        return self.chunk.held.pop(name)

    def shared(self, key: str) -> Tensor:
        return self.values[key] if key in self.values else self.chunk.program.constants[key]

    def hoisted(self, name: str) -> Tensor:
        if name not in self.once:
            self.once[name] = self.chunk.program.hoisted[name](self)
        return self.once[name]

    def input(self, key: str) -> Tensor:
        parts = [each[key] for each in self.chunk.inputs]
        if key != SEEDS:  # joined on the card, since joining them on the host would unpin them
            parts = self.runner.precision.send(parts, self.runner.device)
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def contribute(self, count: int, first: Tensor, second: Tensor) -> None:
        self.parts.append((count, first, second))

    def add_gradient(self, name: str, value: Tensor) -> None:
        parameter = self.values[name]
        if parameter.grad is None:
            parameter.grad = torch.empty_like(parameter).copy_(value)
        else:
            parameter.grad.add_(value)

    def report(self, name: str, value: Tensor) -> None:
        self.terms[name] = self.terms.get(name, 0) + value


class ScheduledRunner:
    """With `peers`, BatchNorm spans all replicas of all those processes. Without, it spans one replica.

    The runners of a step's updates may share their `parking`, since they never run at once. A chunk of several
    replicas needs `joined`.
    """

    def __init__(
        self,
        model: nn.Module,
        precision: Precision,
        strategy: Strategy,
        peers: Peers | None = None,
        parking: Parking | None = None,
        joined: Joined | None = None,
    ) -> None:
        self.model = model
        self.precision = precision
        self.strategy = strategy
        self.peers = peers
        self.joined = joined
        self.device = next(model.parameters()).device
        self.parking = parking or Parking(self.device, strategy.overlap)
        self.meetings = Meetings(model, self.device, peers)
        self._captures: dict[Hashable, Capture] = {}
        self._separable: set[Hashable] = set()
        self._schedules: dict[Hashable, tuple[Placement, list[Program]]] = {}

    def __call__(self, loss: Loss, replicas: Sequence[Replica], totals: Totals, scale: Tensor) -> dict[str, Tensor]:
        """Add the gradient of `scale` times the replicas' loss to `.grad`, and return their summed terms."""
        turn = Turn(self, state_of(self.model) | {total_key(name): total for name, total in totals.items()})
        turn.values[SCALE] = scale
        groups = [replicas] if self.peers else [[replica] for replica in replicas]
        pieces = [list(self._pieces(loss, group, totals)) for group in groups]
        captures = [
            tuple(self._capture(loss, piece, totals, alone=len(each) == 1 and not self.peers) for piece in each)
            for each in pieces
        ]
        read = set().union(*(each.shared | each.gradients.keys() for group in captures for each in group))
        idle = [each for name, each in self.model.named_parameters() if name not in read and self.strategy.offload_idle]
        with offloaded(idle, self.device), torch.no_grad():
            for group, inputs, traces in zip(groups, pieces, captures, strict=True):
                self._run(turn, inputs, traces, moves_statistics=bool(self.peers) or group[0].index == 0)
        return turn.terms

    def _run(self, turn: Turn, pieces: list[Piece], captures: tuple[Capture, ...], moves_statistics: bool) -> None:
        meetings = captures[0].meetings if captures else []
        if self.peers:  # in a short batch a process may have no chunk, yet it must come to every meeting
            meetings = self.peers.gather(meetings)[0]
        placement, chunks = self._chunks(pieces, captures) if pieces else (None, [])
        try:
            for phase in range(len(meetings) + 1):
                if placement:
                    self._run_phase(turn, chunks, placement, phase)
                if phase < len(meetings):
                    results = self.meetings.hold(meetings[phase], turn.parts, moves_statistics)
                    turn.values |= {meeting_key(phase, item): each for item, each in enumerate(results)}
                    turn.parts = []
        except BaseException:
            self.parking.drain()  # copies may be in flight to memory that is about to be freed
            raise

    def _run_phase(self, turn: Turn, chunks: list[Chunk], placement: Placement, phase: int) -> None:
        errands = placement.errands

        def due(errand: dict[int, list[Held]], now: int) -> Iterator[tuple[Chunk, str]]:
            return ((chunks[position], value.name) for position, value in errand.get(now, ()))

        for now in placement.turns.phases[phase]:
            for chunk, name in due(errands.written, now):
                chunk.parked[name] = chunk.moving.pop(name).finish()
            for chunk, name in due(errands.fetched, now):
                chunk.moving[name] = self.parking.fetch(chunk.parked[name])
            for chunk, name in due(errands.needed, now):
                chunk.held[name] = chunk.moving.pop(name).finish()

            position, index = placement.turns.order[now]
            chunk = chunks[position]
            if turn.once and turn.chunk.program is not chunk.program:
                turn.once = {}
            turn.chunk = chunk
            chunk.held |= chunk.program.segments[index](turn)

            for held in errands.parked.get(now, ()):
                chunk.moving[held[1].name] = self.parking.park(chunk.held.pop(held[1].name), placement.places[held])
            for _, name in due(errands.dropped, now):
                del chunk.held[name]
        turn.once = {}

    def _chunks(self, pieces: list[Piece], captures: tuple[Capture, ...]) -> tuple[Placement, list[Chunk]]:
        if captures not in self._schedules:
            strategy, hoist = self.strategy, self.strategy.hoist and len(captures) > 1
            cuts = {each: cut(each.hoisting if hoist else each, strategy.rule) for each in set(captures)}
            placement = place([cuts[each] for each in captures], strategy)
            cuda_norm = strategy.cuda_norm and _on_cuda(self.device)
            programs = {each: compile_program(plan, self.device, cuda_norm) for each, plan in cuts.items()}
            self._schedules[captures] = placement, [programs[each] for each in captures]
        placement, of_chunks = self._schedules[captures]
        self.parking.reserve(placement.host)
        return placement, [Chunk(*each) for each in zip(of_chunks, pieces, strict=True)]

    def _pieces(self, loss: Loss, group: Sequence[Replica], totals: Totals) -> Iterator[Piece]:
        for first in range(0, len(group), self.strategy.replicas):
            together = group[first : first + self.strategy.replicas]
            tensors = [
                {key: value for key, value in each.inputs.items() if isinstance(value, Tensor)} for each in together
            ]
            whole = [inputs | {SEEDS: torch.tensor(each.seeds)} for inputs, each in zip(tensors, together, strict=True)]
            samples = len(together[0].seeds)
            size = self.strategy.chunk or samples
            if len(whole) > 1 or size >= samples:
                yield whole
                continue
            if loss not in self._separable:
                probe = {key: value[: max(2, size)] for key, value in whole[0].items()}
                require_separable(self._capture(loss, [probe], totals, alone=False), max(2, size))
                self._separable.add(loss)
            for start in range(0, samples, size):
                yield [{key: value[start : start + size] for key, value in whole[0].items()}]

    def _capture(self, loss: Loss, piece: Piece, totals: Totals, alone: bool) -> Capture:
        sizes = tuple(len(each[SEEDS]) for each in piece)
        key = (loss, alone, sizes, *((name, value.shape, value.dtype) for name, value in piece[0].items()))
        if key not in self._captures:
            shapes = {
                name: value.new_empty(sum(sizes), *value.shape[1:], device="meta") for name, value in piece[0].items()
            }
            del shapes[SEEDS]
            whole = self.joined(loss, sizes) if self.joined else loss
            self._captures[key] = capture(self.model, whole, shapes, list(totals), self.precision, alone)
        return self._captures[key]


def _on_cuda(device: torch.device) -> bool:
    return device.type == "cuda"
