"""A graph as steps that run once or once for each chunk, grouped into phases and segments.

A *phase* is a loop over the chunks. It ends where a step needs the result of all of them: that is a sync point. The
steps that run once lie between the phases. Both kinds are cut into *segments*, between which a value may be recomputed
or offloaded. The planner treats tiles as it does chunks, and calls both chunks where the difference does not matter.
"""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from onecard.capture.axes import Merge
from onecard.capture.operators import Operator
from onecard.capture.pieces import Chunks, Cuts, Form, Seams
from onecard.capture.piecewise import Piecewise
from onecard.capture.specs import TensorSpec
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
    maker: "Step | None" = None
    viewed: "Var | None" = None  # whose memory it shares
    stored: Stored | None = None  # if it is a source
    is_wanted: bool = False
    learns: bool = False  # whether it is a weight that will get a gradient
    seams: Seams | None = None  # if it is a total of those rows of another value

    @property
    def form(self) -> Form:
        return Form(self.cuts, self.chunks)

    @property
    def base(self) -> "Var":
        return self.viewed or self


class Action(Enum):
    CALL = auto()
    SLICE = auto()  # takes a chunk of a whole tensor
    WINDOW = auto()  # copies a tile with its halo: from a whole tensor, or from a tile and the seams
    LOAD = auto()  # fetches a source, or a chunk of it, that is on the host or stored in other chunks
    MERGE = auto()  # adds what it reads to `totals`
    FUSED = auto()  # runs its `parts` in one kernel
    PREDICTED = auto()  # stands for work that has not been recorded yet


@dataclass(eq=False, slots=True)
class Step:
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
    parts: tuple["Step", ...] = ()
    segment: int = -1
    new_bytes: int = field(init=False)

    def __post_init__(self) -> None:
        self.new_bytes = sum(var.size for var in self.makes)
        for var in () if self.parts else self.makes:  # a fused step belongs to one schedule, and a value to all
            var.maker = self

    @property
    def name(self) -> str:
        return self.operator.name if self.operator else self.action.name.lower()


class SegmentPlace(NamedTuple):
    """Where a segment is. The segments of a phase share `first`, and one that runs once is its own."""

    chunks: Chunks | None
    first: int


@dataclass(eq=False)
class Program:
    steps: list[Step]  # in order
    slots: list[SegmentPlace]  # of each segment
    end: int  # the segment at which the recorded work is done. It and the later ones are only predicted.
    sources: list[Var]  # whose memory the plan may move or free
    unmoved: int  # the bytes of other sources on the card
    in_place: dict[Var, int]  # the totals that are summed in a real tensor, with their places in `Graph.in_place`
    wanted: list[Var]
    chunks: Chunks | None  # the finest tiles, or else the batch's chunks
    is_fused: bool = False


def into_segments(steps: list[Step], slots: list[SegmentPlace], largest: int) -> list[Step]:
    """Give each step its segment, which is appended to `slots`. Return the steps in the order in which they run.

    A step that runs once goes before the open phase if it can, and otherwise after it.
    """
    order: list[Step] = []
    before: list[Step] = []
    phase: list[Step] = []
    after: list[Step] = []
    unfinished: set[Var] = set()  # until the open phase has ended
    loop: object = None  # of that phase

    def close() -> None:
        nonlocal before, phase, after
        _append(before, None, slots, largest)
        _append(phase, phase[0].chunks, slots, largest)
        order.extend(before + phase)
        before, phase, after = after, [], []
        unfinished.clear()

    for step in steps:
        must_wait = not unfinished.isdisjoint(step.reads)
        if step.chunks is None:
            is_late = must_wait or not unfinished.isdisjoint(step.totals)
            (after if is_late else before).append(step)
            unfinished.update((*step.makes, *step.totals) if is_late else ())
            continue
        if phase and (must_wait or step.chunks.loop != loop):
            close()
        phase.append(step)
        loop = step.chunks.loop
        unfinished.update(step.totals)
    if phase:
        close()
    _append(before, None, slots, largest)
    return order + before


def _append(steps: list[Step], chunks: Chunks | None, slots: list[SegmentPlace], largest: int) -> None:
    """Cut a run of steps into segments. There is at least one, so that each phase has one before it."""
    first, made, longest, previous = len(slots), 0, _SEGMENT_VALUES * largest, None
    slots.append(SegmentPlace(chunks, first))
    for step in steps:
        if previous and step.action is not Action.MERGE and step.new_bytes:
            # Where it can, a segment ends as a phase does: with a convolution, whose result is worth keeping.
            is_full = made > longest and (previous.work.flops > 0 or made > 2 * longest)
            is_at_a_norm = step.role.is_backward and step.name in ("gradient_sums", "predicted_sums")
            is_at_a_norm |= step.name == "normalise" and previous.name == "statistics" and not previous.is_constant
            if is_full or (chunks is None and is_at_a_norm and made > largest // 64):
                slots.append(SegmentPlace(chunks, first if chunks else len(slots)))
                made = 0
        step.segment, made = len(slots) - 1, made + step.new_bytes
        previous = step if step.new_bytes else previous
