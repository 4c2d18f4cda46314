"""Running a plan: each phase for every chunk in turn, with the copies and the totals between the turns."""

import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor

from onecard._torch import foreach_add_, kernels_only
from onecard.capture import norm
from onecard.capture.axes import Merge
from onecard.capture.graph import Call, Graph, Recording
from onecard.capture.norm_kernels import pooled_moments
from onecard.capture.operators import Operator
from onecard.capture.pieces import Chunks, paste
from onecard.capture.specs import HALVES, SMALL
from onecard.capture.values import Stored, Value, break_copy_on_write
from onecard.planner.eager import Needs, graph_needs
from onecard.planner.plan import Piece, Plan
from onecard.planner.program import Instruction, Var
from onecard.runtime.compilation import Compilation
from onecard.runtime.fused import FusedFunction
from onecard.runtime.offloading import Offloader, Transfer
from onecard.runtime.segments import SegmentFunction

_COMBINE: dict[Any, Any] = {
    Merge.SUM: torch.add,
    Merge.NORM: torch.hypot,
    Merge.MAX: torch.maximum,
    Merge.MIN: torch.minimum,
}


class Executable:
    """A plan, with the functions for its segments."""

    def __init__(self, graph: Graph, plan: Plan, device: torch.device) -> None:
        self.graph, self.plan, self.device = graph, plan, device
        self._kernels = norm.kernels_for(plan.strategy.cuda_norm and device.type == "cuda")
        self._functions: dict[tuple[int, int], SegmentFunction] = {}
        self._by_size: dict[tuple[int, ...], SegmentFunction] = {}
        self._chunks: dict[int, list[Chunks]] = {}  # on which each segment's calls run
        self._compilation: Compilation | None = None
        self.is_compiled = not plan.strategy.fused

    @cached_property
    def eager_needs(self) -> Needs:
        """What its graph would need without a plan."""
        return graph_needs(self.graph)

    @cached_property
    def operators(self) -> set[Operator]:
        """Those of its graph."""
        return {entry.operator for entry in self.graph.entries if isinstance(entry, Call)}

    def function(self, index: int, piece: int) -> SegmentFunction:
        """Return what runs a segment for a piece. Pieces of one size share it."""
        if (index, piece) not in self._functions:
            segment = self.plan.schedule.segments[index]
            if index not in self._chunks:
                calls = (part for instruction in segment.instructions for part in instruction.parts or (instruction,))
                self._chunks[index] = list(
                    {instruction.chunks: None for instruction in calls if instruction.piecewise and instruction.chunks}
                )
            key = index, *(span.count for chunks in self._chunks[index] for span in chunks.boxes[piece])
            if key not in self._by_size:
                self._by_size[key] = SegmentFunction(segment, piece, self._kernels)
            self._functions[index, piece] = self._by_size[key]
        return self._functions[index, piece]

    def fused_functions(self) -> list[FusedFunction]:
        """Return the fused kernels of the recorded work, for each size of piece."""
        schedule = self.plan.schedule
        functions = {
            self.function(index, piece): None
            for index, (chunks, _) in enumerate(schedule.program.slots[: schedule.program.end])
            if any(instruction.parts for instruction in schedule.segments[index].instructions)
            for piece in range(len(chunks) if chunks else 1)
        }
        return [fused for function in functions for fused in function.fused.values()]

    def varying_entries(self, recording: Recording) -> set[int]:
        """Return the calls whose Python numbers are no longer those that their kernels were compiled with."""
        given = self._compilation.numbers.items() if self._compilation else ()
        return {entry for entry, numbers in given if (node := recording.nodes[entry]) and node.numbers != numbers}

    def compilation(self, recording: Recording) -> Compilation:
        """Return what is left to compile for this plan."""
        self._compilation = self._compilation or Compilation(
            self.fused_functions(), [node.numbers if node else () for node in recording.nodes]
        )
        return self._compilation


def store(plan: Plan, recording: Recording, find: Callable[[Piece, bool], tuple[Any, bool]]) -> list[Value]:
    """Give the values that a plan keeps their data, and mark the nodes of the others as ones to replay."""
    kept = plan.kept
    stored: dict[Value, None] = {}
    for var in sorted(dict.fromkeys(var for var, _ in kept), key=lambda var: var.chunks is None):  # a whole one wins
        if var.number is not None and (value := recording.values[var.number]) is not None:
            own = [(var, chunk) for chunk in range(len(var.chunks) if var.chunks else 1)]
            pieces, places = zip(*(find(each, kept[each]) for each in own), strict=True)
            value.pieces = list(pieces)
            value.stored, value.node, stored[value] = Stored(places, var.form), None, None
    for node in filter(None, recording.nodes):
        node.role = _replayed(node.role)
    return list(stored)


@lru_cache(1024)
def _replayed(role: Any) -> Any:
    return role._replace(is_replayed=True)


class Execution:
    """Computes a recording.

    Args:
        targets: The real tensor for each of `Graph.in_place`.
        call: Calls all that allocates. If memory runs out, it may `spill` and call that again.
    """

    def __init__(
        self,
        executable: Executable,
        recording: Recording,
        offloader: Offloader,
        targets: Sequence[Tensor],
        call: Callable[..., Any] = operator.call,
    ) -> None:
        self.executable, self.plan, self.offloader = executable, executable.plan, offloader
        self.recording, self.turn, self.call = recording, 0, call
        self.numbers: list[Sequence[Any]] = []  # each entry's Python operands
        self.on_card: dict[Piece, Tensor] = {}
        self.on_host: dict[Piece, Tensor] = {}
        self.moving: dict[Piece, Transfer] = {}  # either way
        self.spilled: dict[Piece, Tensor] = {}  # in RAM, although the plan has them on the card
        self.in_use: Sequence[Var] = ()  # by all turns of the open phase
        self.moments: dict[Instruction, dict[int, list[Tensor]]] = defaultdict(dict)  # of the open phase, by chunk
        self.widened: list[Var] = []  # its totals that are being summed in float32
        program = self.plan.program
        for var in program.sources:  # taken from their values, so that they are freed after their last use
            value = self._value(var.number)
            for chunk, (tensor, on_host) in enumerate(zip(value.pieces, value.stored.on_host, strict=True)):
                (self.on_host if on_host else self.on_card)[var, chunk] = tensor
            value.pieces = None
        for var, place in program.in_place.items():
            self._value(recording.graph.in_place[place][1]).pieces = None  # or the write would copy the snapshot
            self.on_card[var, 0] = targets[place]
        break_copy_on_write(targets[place] for place in program.in_place.values())

    def finish(self) -> list[Value]:
        """Return the values that now have data; the others can be made again from those."""
        self.advance(self.plan.turns.end + 1)
        return store(self.plan, self.recording, self._find)

    def _find(self, piece: Piece, on_host: bool = True) -> tuple[Tensor | None, bool]:
        """Return a piece, if it still exists, and whether it is in RAM. `on_host` says which of two copies."""
        away = self.spilled.get(piece, self.on_host.get(piece) if on_host else None)
        if away is not None:
            return away, True
        return (self.moving[piece].source if piece in self.moving else self.on_card.get(piece)), False

    def spill(self, room: int) -> None:
        """Move what waits for a later turn to RAM, up to `room` bytes. The run then goes on, more slowly."""
        for piece in list(self.on_card):
            var = piece[0]
            if SMALL < var.size <= room and not (var.is_wanted or var in self.in_use):
                self.spilled[piece] = self.offloader.offload(self.on_card[piece], overlap=False).finish()
                del self.on_card[piece]
                room -= var.size
        self.offloader.drain()

    def _take(self, piece: Piece) -> Tensor:
        """Hand over a piece that the plan has on the card."""
        if piece in self.spilled:
            self.on_card[piece] = self.call(self.offloader.fetch, self.spilled[piece], False).finish()
            del self.spilled[piece]
        return self.on_card.pop(piece)

    def _put_sources_back(self) -> None:
        """After an error, return to each source the data that has not been used up."""
        for var in self.plan.program.sources:
            value = self._value(var.number)
            pieces, places = zip(*(self._find((var, each)) for each in range(len(value.stored.on_host))), strict=True)
            if all(each is not None for each in pieces):
                value.pieces, value.stored = list(pieces), value.stored._replace(on_host=places)

    def advance(self, stop: int) -> None:
        """Take the turns before `stop`."""
        start, self.turn = self.turn, stop
        self.numbers += [node.numbers if node else () for node in self.recording.nodes[len(self.numbers) :]]
        try:
            with kernels_only():
                self._take_turns(start, stop)
        except BaseException:
            self.offloader.drain()  # copies may be in flight to memory that is about to be freed
            self._put_sources_back()
            raise

    def _value(self, number: Any) -> Any:
        return self.recording.values[number]

    def _take_turns(self, start: int, stop: int) -> None:
        plan = self.plan
        turns = plan.turns
        transfers = plan.transfers
        schedule = plan.schedule
        overlap = plan.strategy.overlap
        if start == 0:
            self.offloader.pool.reserve(plan.now.host - sum(piece[0].size for piece in self.on_host))
        for turn, (chunk, index) in enumerate(turns.order[start:stop], start):
            for piece in transfers.written.get(turn, ()):
                self.on_host[piece] = self.moving.pop(piece).finish()
            for piece in transfers.fetched.get(turn, ()):
                self.moving[piece] = self.call(self.offloader.fetch, self.on_host[piece], overlap)
            for piece in transfers.needed.get(turn, ()):
                self.on_card[piece] = self.moving.pop(piece).finish()
            for piece in transfers.released.get(turn, ()):
                del self.on_host[piece]
            if turn == turns.end:
                return
            self.in_use = schedule.shared.get(first := schedule.program.slots[index].first, ())
            if self.spilled:
                self.on_card |= {(var, 0): self._take((var, 0)) for var in self.in_use if (var, 0) in self.spilled}
            if schedule.segments[index].instructions:
                self._take_turn(chunk, index)
            if turn == turns.last[first]:
                self.call(self._finish_totals)
                for var in schedule.released.get(first, ()):
                    del self.on_card[var, 0]
            for piece in transfers.offloaded.get(turn, ()):
                self.moving[piece] = self.offloader.offload(self._take(piece), overlap)
            for piece in transfers.dropped.get(turn, ()):
                self._take(piece)

    def _take_turn(self, chunk: int, index: int) -> None:
        segment = self.plan.schedule.segments[index]
        function = self.executable.function(index, chunk)
        inputs = [self._take((var, chunk)) for var in segment.arrivals]
        for place in function.passing:  # so that an error does not lose them
            self.on_card[function.inputs[place], chunk] = inputs[place]
        inputs += [self._shared(var) for var in function.inputs[len(inputs) :]]
        results = dict(zip(function.outputs, function(inputs, self.numbers, chunk, self.call), strict=True))
        vectors: dict[Tensor, Tensor] = {}
        for instruction in function.merges:
            total = self.on_card.get((instruction.totals[0], 0))
            if instruction.is_batched and total is not None and total not in vectors:
                vectors[total] = results[instruction.reads[0]]
            else:
                self._merge(instruction, [results[var] for var in instruction.reads], chunk)
        if vectors:
            foreach_add_(list(vectors), list(vectors.values()))
        for var in segment.departures:
            self.on_card[var, chunk] = results[var]
            self.spilled.pop((var, chunk), None)

    def _shared(self, var: Var) -> Any:
        """Return a whole value, or the pieces of a source that the plan leaves where it is."""
        if (tensor := self.on_card.get((var, 0))) is not None:
            return tensor
        value = self._value(var.number)
        return value.pieces[0] if value.stored.is_whole_on_card else value.pieces

    def _merge(self, instruction: Instruction, terms: list[Tensor], chunk: int) -> None:
        if instruction.merge is Merge.MOMENTS:
            self.moments[instruction][chunk] = terms
            return
        (var,), (term,), source = instruction.totals, terms, instruction.reads[0]
        if instruction.merge is Merge.ANY:
            self.on_card.setdefault((var, 0), term)
            return
        if is_first := (var, 0) not in self.on_card:
            is_widened = instruction.merge is not Merge.GATHER and var.spec.dtype in HALVES
            self.on_card[var, 0] = self.call((var.spec.with_dtype(torch.float32) if is_widened else var.spec).empty)
            self.widened += [var] if is_widened else []
        total = self.on_card[var, 0]
        if instruction.merge is Merge.GATHER:
            assert source.chunks is not None
            box = source.chunks.boxes[chunk]
            for target in var.seams.near(total, box) if var.seams else [(total, source.chunks.whole)]:
                paste(*target, term, box, source.cuts)
            return
        total = total if instruction.stride is None else total.as_strided(term.shape, instruction.stride)
        if instruction.merge is Merge.MEAN:
            assert instruction.chunks is not None
            (total.zero_() if is_first else total).add_(term, alpha=instruction.chunks.shares[chunk])
        elif is_first:
            total.copy_(term)
        else:
            _COMBINE[instruction.merge](total, term, out=total)

    def _finish_totals(self) -> None:
        for instruction, by_chunk in self.moments.items():
            assert instruction.chunks is not None
            moments = torch.stack([each for chunk in sorted(by_chunk) for each in by_chunk[chunk]])
            pooled = pooled_moments(_shares(instruction.chunks.shares, moments.device), moments[::2], moments[1::2])
            self.on_card |= {(var, 0): each for var, each in zip(instruction.totals, pooled, strict=True)}
        for var in self.widened:
            self.on_card[var, 0] = self.on_card[var, 0].to(var.spec.dtype)
        self.moments.clear()
        self.widened.clear()


@lru_cache(256)
def _shares(shares: tuple[float, ...], device: torch.device) -> Tensor | None:
    """Return the chunks' shares of the batch, or None if they are equal. They are cached, since sending them waits."""
    return None if len(set(shares)) == 1 else torch.tensor(shares, dtype=torch.float64, device=device)[:, None]
