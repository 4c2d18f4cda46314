"""A graph as instructions that run once or once for each chunk, grouped into phases and segments.

A *phase* is a loop over the chunks. It ends where an instruction needs the result of all of them: that is a sync point.
The instructions that run once lie between the phases. Both kinds are cut into *segments*, between which a value may be
recomputed or offloaded. The planner treats tiles as it does chunks, and calls both chunks where the difference does not
matter.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from onecard.capture.axes import Merge
from onecard.capture.operators import Operator
from onecard.capture.pieces import Chunks, Cuts, Form, Seams
from onecard.capture.piecewise import Piecewise
from onecard.capture.specs import TensorSpec
from onecard.capture.table import Facts, facts_of
from onecard.capture.values import Role, Stored
from onecard.planner.work import Work

_SEGMENT_VALUES = 6  # a segment ends once it has made this many times the bytes of the largest value


@dataclass(eq=False, slots=True)
class Var:
    """A tensor that exists once, or with `chunks` once for each chunk. Without `maker` it is a source or a total."""

    spec: TensorSpec  # of the whole
    size: int  # the bytes that it takes itself, for one chunk
    chunks: Chunks | None = None
    cuts: Cuts = ()  # with `chunks` and no cuts, it is a chunk's part of a total
    number: int | None = None  # of the graph's value that it is
    maker: "Instruction | None" = None
    viewed: "Var | None" = None  # whose memory it shares
    stored: Stored | None = None  # if it is a source
    is_wanted: bool = False
    has_wanted_view: bool = False  # then offloading it would free nothing
    learns: bool = False  # whether it is a weight that will get a gradient
    seams: Seams | None = None  # if it is a total of those rows of another value

    @property
    def form(self) -> Form:
        """The pieces in which it exists."""
        return Form(self.cuts, self.chunks)

    @property
    def base(self) -> "Var":
        """The value whose memory it is."""
        return self.viewed or self


class Action(Enum):
    """What kind of thing an instruction does."""

    CALL = auto()
    SLICE = auto()  # takes a chunk of a whole tensor
    WINDOW = auto()  # copies a tile with its halo: from a whole tensor, or from a tile and the seams
    LOAD = auto()  # fetches a source, or a chunk of it, that is on the host or stored in other chunks
    MERGE = auto()  # adds what it reads to `totals`
    FUSED = auto()  # runs its `parts` in one kernel
    PREDICTED = auto()  # stands for work that has not been recorded yet


@dataclass(eq=False, slots=True)
class Instruction:
    """One thing that the executor does: a graph's call on a chunk or on the whole, or a slice or sum around that."""

    action: Action
    reads: tuple[Var, ...]
    makes: tuple[Var, ...]
    chunks: Chunks | None
    work: Work
    role: Role
    entry: int = -1  # of a call, in the graph
    operator: Operator | None = None
    piecewise: Piecewise | None = None
    workspace: int = 0
    scratch: int = 0  # the part of the workspace that is tensors
    totals: tuple[Var, ...] = ()
    merge: Merge | None = None
    stride: tuple[int, ...] | None = None  # with which a term is laid over its total's memory
    is_constant: bool = False  # whether it is cheap, and made from weights alone
    is_batched: bool = False  # a merge of vectors, which shares one kernel with its segment's others
    is_inlined: bool = False  # into each kernel that reads its result
    parts: tuple["Instruction", ...] = ()
    segment: int = -1
    new_bytes: int = field(init=False)

    def __post_init__(self) -> None:
        self.new_bytes = sum(var.size for var in self.makes)
        for var in () if self.parts else self.makes:  # a fused instruction belongs to one schedule, and a value to all
            var.maker = self

    @property
    def facts(self) -> Facts:
        """Its operator's row in the table."""
        return facts_of(self.name)

    @property
    def name(self) -> str:
        """Its operator's name, or else its action's."""
        return self.operator.name if self.operator else self.action.name.lower()


def merging(
    terms: Sequence[Var],
    totals: Sequence[Var],
    merge: Merge,
    work: Work,
    role: Role,
    stride: tuple[int, ...] | None = None,
) -> Instruction:
    """Return the instruction that merges each chunk's terms into totals."""
    return Instruction(
        Action.MERGE, tuple(terms), (), terms[0].chunks, work, role, totals=tuple(totals), merge=merge, stride=stride
    )


class SegmentPlace(NamedTuple):
    """Where a segment is. The segments of a phase share `first`, and one that runs once is its own."""

    chunks: Chunks | None
    first: int


@dataclass(eq=False)
class Program:
    """A graph, lowered for one size of chunk and one grid of tiles."""

    instructions: list[Instruction]  # in order
    slots: list[SegmentPlace]  # of each segment
    end: int  # the segment at which the recorded work is done. It and the later ones are only predicted.
    sources: list[Var]  # whose memory the plan may move or free
    unmoved: int  # the bytes of other sources on the card
    in_place: dict[Var, int]  # the totals that are summed in a real tensor, with their places in `Graph.in_place`
    wanted: list[Var]
    chunks: Chunks | None  # the finest tiles, or else the batch's chunks
    samples: int  # in the batch
    is_fused: bool = False


def into_segments(instructions: list[Instruction], slots: list[SegmentPlace], largest: int) -> list[Instruction]:
    """Give each instruction its segment, which is appended to `slots`. Return them in the order in which they run.

    An instruction that runs once goes before the open phase if it can, and otherwise after it.
    """
    order: list[Instruction] = []
    before: list[Instruction] = []
    phase: list[Instruction] = []
    after: list[Instruction] = []
    unfinished: set[Var] = set()  # until the open phase has ended
    loop: object = None  # of that phase

    def close() -> None:
        nonlocal before, phase, after
        _append(before, None, slots, largest)
        _append(phase, phase[0].chunks, slots, largest)
        order.extend(before + phase)
        before, phase, after = after, [], []
        unfinished.clear()

    for instruction in instructions:
        must_wait = not unfinished.isdisjoint(instruction.reads)
        if instruction.chunks is None:
            is_late = must_wait or not unfinished.isdisjoint(instruction.totals)
            (after if is_late else before).append(instruction)
            unfinished.update((*instruction.makes, *instruction.totals) if is_late else ())
            continue
        if phase and (must_wait or instruction.chunks.loop != loop):
            close()
        phase.append(instruction)
        loop = instruction.chunks.loop
        unfinished.update(instruction.totals)
    if phase:
        close()
    _append(before, None, slots, largest)
    return order + before


def _append(instructions: list[Instruction], chunks: Chunks | None, slots: list[SegmentPlace], largest: int) -> None:
    """Cut a run of instructions into segments. There is at least one, so that each phase has one before it."""
    first, made, longest, previous = len(slots), 0, _SEGMENT_VALUES * largest, None
    slots.append(SegmentPlace(chunks, first))
    for instruction in instructions:
        if previous and instruction.action is not Action.MERGE and instruction.new_bytes:
            # Where it can, a segment ends as a phase does: with a convolution, whose result is worth keeping.
            is_full = made > longest and (previous.work.flops > 0 or made > 2 * longest)
            is_at_a_norm = instruction.role.is_backward and instruction.name in ("gradient_sums", "predicted_sums")
            is_at_a_norm |= (
                instruction.name == "normalise" and previous.name == "statistics" and not previous.is_constant
            )
            if is_full or (chunks is None and is_at_a_norm and made > largest // 64):
                slots.append(SegmentPlace(chunks, first if chunks else len(slots)))
                made = 0
        instruction.segment, made = len(slots) - 1, made + instruction.new_bytes
        previous = instruction if instruction.new_bytes else previous
