"""Running the scheduled step: each segment for every chunk in turn, and a meeting between segments."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn

from onecard.memory.precision import Precision
from onecard.memory.scheduled.capture import SCALE, SEEDS, capture, state_of, total_key
from onecard.memory.scheduled.graph import Capture, Meeting
from onecard.memory.scheduled.norm import move_running_statistics, pooled_moments
from onecard.memory.scheduled.parking import Parking, Transfer
from onecard.memory.scheduled.placement import place
from onecard.memory.scheduled.program import Program, compile_program
from onecard.memory.scheduled.search import Strategy
from onecard.memory.scheduled.segments import cut
from onecard.memory.scheduled.separable import require_separable
from onecard.memory.scheduled.tidy import meeting_key
from onecard.step_types import Inputs, Loss, Replica, Totals

T = TypeVar("T")


class Peers(Protocol):
    """The processes over which BatchNorm spans."""

    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    def gather(self, value: T) -> list[T]: ...
    def sum_(self, tensors: Iterable[Tensor]) -> None: ...


@dataclass
class Chunk:
    program: Program
    inputs: Inputs
    constants: dict[str, Tensor]
    host: Tensor  # its part of the parking buffer
    held: dict[str, Tensor] = field(default_factory=dict)  # on the card
    parked: dict[str, Tensor] = field(default_factory=dict)  # views of `host`


class Turn:
    """What a segment's function sees of the world; `graph` describes the methods."""

    def __init__(self, runner: "ScheduledRunner", values: dict[str, Tensor]) -> None:
        self.runner = runner
        self.values = values  # shared by all chunks
        self.parts: list[Tensor] = []
        self.terms: dict[str, Tensor] = {}
        self.chunk: Chunk

    def take(self, name: str) -> Tensor:
        return self.chunk.held.pop(name)

    def shared(self, key: str) -> Tensor:
        return self.values[key] if key in self.values else self.chunk.constants[key]

    def input(self, key: str) -> Tensor:
        value = self.chunk.inputs[key]
        return value if key == SEEDS else self.runner.precision.send(value, self.runner.device)

    def contribute(self, part: Tensor) -> None:
        self.parts.append(part)

    def add_gradient(self, name: str, value: Tensor) -> None:
        parameter = self.values[name]
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        parameter.grad.add_(value)

    def report(self, name: str, value: Tensor) -> None:
        self.terms[name] = self.terms.get(name, 0) + value


class ScheduledRunner:
    """With `peers`, BatchNorm spans all replicas of all those processes. Without, it spans one replica."""

    def __init__(self, model: nn.Module, precision: Precision, strategy: Strategy, peers: Peers | None = None) -> None:
        self.model = model
        self.precision = precision
        self.strategy = strategy
        self.peers = peers
        self.device = next(model.parameters()).device
        self.parking = Parking(self.device)
        self._captures: dict[Hashable, Capture] = {}
        self._separable: set[Hashable] = set()
        self._programs: dict[Hashable, tuple[Program, dict[str, Tensor]]] = {}

    def __call__(self, loss: Loss, replicas: Sequence[Replica], totals: Totals, scale: Tensor) -> dict[str, Tensor]:
        """Add the gradient of `scale` times the replicas' loss to `.grad`, and return their summed terms."""
        turn = Turn(self, state_of(self.model) | {total_key(name): total for name, total in totals.items()})
        turn.values[SCALE] = scale
        for group in [replicas] if self.peers else [[replica] for replica in replicas]:
            chunks = self._chunks(loss, group, list(totals))
            try:
                self._run(turn, chunks, moves_statistics=bool(self.peers) or group[0].index == 0)
            except BaseException:
                self.parking.drain()  # copies may be in flight to memory that is about to be freed
                raise
        return turn.terms

    @torch.no_grad()
    def _run(self, turn: Turn, chunks: list[Chunk], moves_statistics: bool) -> None:
        meetings = chunks[0].program.captured.meetings if chunks else []
        if self.peers:  # in a short batch a process may have no chunk, yet it must come to every meeting
            meetings = self.peers.gather(meetings)[0]
        incoming, outgoing = Transfer(), Transfer()
        for index in range(len(meetings) + 1):
            for position, chunk in enumerate(chunks):
                stage, turn.chunk = chunk.program.stages[index], chunk
                now = index * len(chunks) + position
                if self.strategy.overlap:
                    # The next turn's values come in, and the last turn's go out, while this turn computes.
                    chunk.held |= incoming.finish()
                    incoming = self._fetch(chunks, now + 1)
                else:
                    outgoing.finish()
                    chunk.held |= self._fetch(chunks, now).finish()
                chunk.held |= stage.run(turn)
                outgoing.finish()
                places = {name: chunk.host[place] for name, place in stage.park.items()}
                outgoing = self.parking.park({name: chunk.held.pop(name) for name in places}, places)
                chunk.parked |= outgoing.copies
            if index < len(meetings):
                turn.values[meeting_key(index)] = result = self._meet(meetings[index], turn.parts)
                turn.parts = []
                for _ in range(meetings[index].passes if moves_statistics else 0):
                    layer: Any = self.model.get_submodule(meetings[index].layer)
                    move_running_statistics(layer, result)

    def _fetch(self, chunks: list[Chunk], turn: int) -> Transfer:
        index, position = divmod(turn, len(chunks))
        chunk = chunks[position]
        names = chunk.program.stages[index].fetch if index < len(chunk.program.stages) else []
        return self.parking.fetch({name: chunk.parked[name] for name in names})

    def _meet(self, meeting: Meeting, parts: list[Tensor]) -> Tensor:
        def combined(stacked: Tensor) -> Tensor:
            return pooled_moments(stacked) if meeting.forward else stacked.sum(0)

        own = None if not parts else parts[0] if len(parts) == 1 else combined(torch.stack(parts))
        if own is not None and (self.peers is None or self.peers.size == 1):
            return own
        assert self.peers is not None
        # Each process fills its own row, so that one all-reduce gives every row to all. An empty row counts 0.
        rows = torch.zeros(self.peers.size, *meeting.shape, dtype=meeting.dtype, device=self.device)
        if own is not None:
            rows[self.peers.rank] = own
        self.peers.sum_([rows])
        return combined(rows)

    def _chunks(self, loss: Loss, group: Sequence[Replica], totals: list[str]) -> list[Chunk]:
        pieces = [piece for replica in group for piece in self._pieces(loss, replica, totals)]
        largest = max((len(piece[SEEDS]) for piece in pieces), default=1)
        programs = [self._program(loss, piece, totals, len(pieces), len(piece[SEEDS]) / largest) for piece in pieces]
        sizes = [program.host_bytes for program, _ in programs]
        self.parking.reserve(sum(sizes))
        hosts = self.parking.buffer[: sum(sizes)].split(sizes)
        return [
            Chunk(program, piece, constants, host)
            for (program, constants), piece, host in zip(programs, pieces, hosts, strict=True)
        ]

    def _pieces(self, loss: Loss, replica: Replica, totals: list[str]) -> list[Inputs]:
        whole = {key: value for key, value in replica.inputs.items() if isinstance(value, Tensor)}
        whole[SEEDS] = torch.tensor(replica.seeds)
        samples = len(replica.seeds)
        size = self.strategy.chunk or samples
        if size < samples and loss not in self._separable:
            probe = {key: value[: max(2, size)] for key, value in whole.items()}
            require_separable(self._capture(loss, probe, totals, alone=False), max(2, size))
            self._separable.add(loss)
        return [{key: value[start : start + size] for key, value in whole.items()} for start in range(0, samples, size)]

    def _capture(self, loss: Loss, piece: Inputs, totals: list[str], alone: bool) -> Capture:
        key = (loss, alone, *((name, value.shape, value.dtype) for name, value in piece.items()))
        if key not in self._captures:
            inputs = {name: value for name, value in piece.items() if name != SEEDS}
            self._captures[key] = capture(self.model, loss, inputs, totals, self.precision, alone)
        return self._captures[key]

    def _program(
        self, loss: Loss, piece: Inputs, totals: list[str], chunks: int, share: float
    ) -> tuple[Program, dict[str, Tensor]]:
        """A chunk that is smaller than its group's largest gets that `share` of the room."""
        captured, strategy = self._capture(loss, piece, totals, alone=chunks == 1 and not self.peers), self.strategy
        if (key := (captured, chunks, share)) not in self._programs:
            plan = cut(captured, strategy.rule)
            room = None if strategy.room is None else int(strategy.room * share)
            placement = place(plan, chunks, room, strategy.longest_first, strategy.overlap)
            constants = {name: value.to(self.device) for name, value in captured.constants.items()}
            self._programs[key] = compile_program(plan, placement, chunks, self.device), constants
        return self._programs[key]
