"""Choosing, for each value that outlives its segment, whether it is recomputed or kept."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from onecard.planner.allocator import Event
from onecard.planner.fusion import compares, fuse
from onecard.planner.program import Action, Instruction, Program, Var
from onecard.planner.work import Work, total

_NEAR = 2  # segments: keeping a value this briefly costs little memory for each second that it saves
_LONGEST_RECIPE = 40  # instructions


@dataclass(frozen=True)
class RecomputeRule:
    """Which values are made again, from values that are kept, wherever a later segment needs them."""

    # The most bytes that a value's recipe may read from kept values, for each byte that it makes.
    # A little over 1 admits BatchNorm and ReLU, 1.3 every other sum of bottleneck blocks, and 2.2 any residual sum.
    # 0 recomputes neither.
    max_read_ratio: float = 0
    # Likewise, the most arithmetic, with the padding of narrow layers. Above 0 this admits convolutions.
    flops: float = 0
    hold_near: bool = False  # keep a value after all, if it is needed again very soon
    depth: float = 1  # those two apply to this share of the forward segments, from the first
    hoist: bool = True  # make a weight's cast once for each phase, and not once for each chunk


class Wait(NamedTuple):
    """A value is idle between its uses in two segments. A pinned one stays on the card."""

    var: Var
    start: int
    end: int
    is_pinned: bool


@dataclass(eq=False)
class Segment:
    """Instructions that run without a break, as one function from tensors to tensors."""

    arrivals: list[Var] = field(default_factory=list)  # which it takes over, and frees or hands on
    departures: list[Var] = field(default_factory=list)
    instructions: list[Instruction] = field(default_factory=list)  # in order, with those that are recomputed
    overwriting: set[Instruction] = field(default_factory=set)  # in-place calls that need not copy their argument first
    peak: int = 0  # bytes in one turn, without the shared values
    work: Work = Work()  # noqa: RUF009 (it is immutable)

    @property
    def own(self) -> set[Var]:
        """The values that it takes over or makes."""
        return {*self.arrivals, *(var for instruction in self.instructions for var in instruction.makes)}

    @property
    def terms(self) -> set[Var]:
        """The values that it adds to totals."""
        return {var.base for instruction in self.instructions if instruction.totals for var in instruction.reads}


@dataclass(frozen=True, eq=False)
class SegmentSchedule:
    """A program, with what each segment recomputes and what waits between the segments."""

    program: Program
    segments: list[Segment]
    waits: list[Wait]
    shared: dict[int, list[Var]]  # by a phase's first segment: the whole values that stay for all its turns
    released: dict[int, list[Var]]  # likewise, those of them that are then freed


class _Recipe(NamedTuple):
    sources: frozenset[Var]
    instructions: frozenset[Instruction]  # without views
    is_free: bool  # recomputed under every rule


def schedule(program: Program, rule: RecomputeRule) -> SegmentSchedule:
    """Apply a rule for recomputing to a program."""
    slots, recipes = program.slots, _recipes(program, rule)
    result = SegmentSchedule(program, [Segment() for _ in slots], [], defaultdict(list), defaultdict(list))
    native: list[list[Instruction]] = [[] for _ in slots]
    needed_in: dict[Var, set[int]] = defaultdict(set)
    added_in: dict[Var, set[int]] = defaultdict(set)
    inline: set[Instruction] = set()  # whole instructions that each chunk's turn runs for itself
    # The few instructions between two phases do not count as a segment's distance.
    distance = list(accumulate(bool(slot.chunks or not program.chunks) for slot in slots))

    # Backwards, so that all uses of a value, those by recomputed instructions included, are known when its turn comes.
    for instruction in reversed(program.instructions):
        if (recipe := recipes.get(instruction)) is None:
            runs = {instruction.segment}
            native[instruction.segment].append(instruction)
        else:
            runs = set().union(*(needed_in[var] for var in instruction.makes))
            if instruction.chunks is None and (not instruction.new_bytes or (recipe.is_free and not rule.hoist)):
                inline.add(instruction)
            elif instruction.chunks is None:  # it runs once, just before each phase that needs it
                runs = {slots[each].first - 1 if slots[each].chunks else each for each in runs}
            if rule.hold_near and not recipe.is_free and instruction not in inline:
                uses = sorted(runs)
                runs = {
                    b
                    for a, b in zip([None, *uses], uses, strict=False)
                    if a is None or distance[b] - distance[a] > _NEAR
                }
            if instruction.segment in runs and not recipe.is_free:
                native[instruction.segment].append(instruction)
        if instruction not in inline:
            for var in instruction.makes:
                if (uses_of := needed_in[var]) and not uses_of <= runs:
                    _keep(result, var, runs, uses_of)
        for var in instruction.reads:
            needed_in[var] |= runs
        for var in instruction.totals:
            added_in[var].add(instruction.segment)
    for var in program.sources:
        _keep(result, var, {0}, needed_in[var])
    for var, additions in added_in.items():
        _keep(result, var, set(), needed_in[var], additions)

    for index, (segment, instructions) in enumerate(zip(result.segments, native, strict=True)):
        if index and (instructions or segment.departures):
            _order(segment, instructions[::-1], result.shared.get(slots[index].first, ()))
            if program.is_fused:
                segment.instructions = fuse(segment.instructions, segment.departures)
            _count(segment)
    return result


def _keep(
    result: SegmentSchedule, var: Var, made_in: set[int], needed_in: set[int], added_in: set[int] | None = None
) -> None:
    """Carry a value from each of its uses to the next, unless it is made again there."""
    slots, segments = result.program.slots, result.segments
    uses, is_shared = needed_in | made_in, dict[int, bool]()
    if var.chunks is None:  # all turns of a phase read it, or add to it
        is_shared = {slots[each].first: True for each in uses if slots[each].chunks}
        is_shared |= {slots[each].first: True for each in added_in or ()}
        uses = {slots[each].first for each in uses} | is_shared.keys()
    last, last_addition = -1, max(added_in or (-1,))
    for use in sorted(uses):
        if use in is_shared:
            result.shared[use].append(var)
        if use not in made_in and last >= 0:
            # A finished gradient may wait in RAM like any value, until it is handed over or a view holds its memory.
            is_handed_over = var.number is not None and last >= result.program.end  # a predicted one has no number
            is_held = var.is_wanted and (is_handed_over or var.has_wanted_view)
            result.waits.append(Wait(var, last, use, is_held or use <= last_addition))
            if last not in is_shared:
                segments[last].departures.append(var)
            if use not in is_shared:
                segments[use].arrivals.append(var)
        elif last in is_shared:
            result.released[last].append(var)
        last = use
    if last in is_shared:
        result.released[last].append(var)


def _recipes(program: Program, rule: RecomputeRule) -> dict[Instruction, _Recipe]:
    anchors, leave_their_block, compared, layers = _uses_in(program)
    recipes: dict[Instruction, _Recipe] = {}
    nothing: frozenset[Instruction] = frozenset()
    for instruction in program.instructions:
        role = instruction.role
        if instruction.action in (Action.MERGE, Action.PREDICTED) or instruction.name in (
            "gather_rows",
            "chunk_moments",
        ):
            continue
        if any(var.is_wanted or (var.chunks and not var.cuts) for var in instruction.makes):
            continue
        if (how := instruction.piecewise) and len(dict(how.reads)) < len(how.operator.inputs):
            continue  # a stencil does without an input, which a later graph's plan might need to make its result again
        if instruction.new_bytes and instruction.action is Action.CALL and not compared.isdisjoint(instruction.makes):
            continue
        is_trivial = (
            instruction.action is not Action.CALL
            or not instruction.new_bytes
            or not instruction.reads
            or instruction.is_inlined
        )
        is_asked = role.is_replayed or (role.block and leave_their_block.isdisjoint(instruction.makes))
        if not (is_trivial or is_asked or instruction.is_constant or rule.max_read_ratio):
            continue
        sources = frozenset[Var]()
        instructions = frozenset([instruction]) if instruction.new_bytes else nothing
        for var in instruction.reads:
            if part := recipes.get(var.maker):  # type: ignore[arg-type]
                sources, instructions = sources | part.sources, instructions | part.instructions
            elif var.size:
                sources |= {var}
        is_short = len(instructions) <= _LONGEST_RECIPE
        if is_trivial or (instruction.is_constant and is_short):
            recipes[instruction] = _Recipe(sources, instructions, True)
        elif role.is_replayed:
            recipes[instruction] = _Recipe(sources, instructions if is_short else nothing, False)
        elif is_asked and instruction.name != "statistics":
            recipes[instruction] = _Recipe(sources, instructions, False)
        elif is_short and rule.max_read_ratio and min(instruction.segment, layers - 1) < rule.depth * layers:
            size = instruction.new_bytes
            reach = min(rule.max_read_ratio, 1) if role.is_backward else rule.max_read_ratio
            arithmetic = (
                sum(each.work.half_flops + each.work.full_flops for each in instructions)
                if instruction.work.flops
                else 0
            )
            # Each chunk of an instruction reads the same whole value, which is kept only once.
            own = [var for var in sources if var.chunks or not instruction.chunks]
            if (
                sum(var.size for var in own) <= reach * size
                and sum(var.size for var in own if var not in anchors) < size
                and arithmetic <= rule.flops * size
            ):
                recipes[instruction] = _Recipe(sources, instructions, False)
    return recipes


@lru_cache(1)  # the search tries one rule after another on a program
def _uses_in(program: Program) -> tuple[set[Var], set[Var], set[Var], int]:
    """Find the values that backward reads, that leave their block, and that it compares. Count the forward segments."""
    anchors, leaving, compared, last = set[Var](), set[Var](), set[Var](), 0
    for instruction in program.instructions:
        role = instruction.role
        reads = [var.base for var in instruction.reads]
        if compares(instruction):
            compared.update(reads)
        if role.is_backward:
            anchors.update(reads)
        elif instruction.segment < program.end:
            last = max(last, instruction.segment)
            if instruction.new_bytes:
                leaving.update(var for var in reads if var.maker and var.maker.role.block != role.block)
            if role.learns and _selects(instruction):
                compared.update(reads, (var.base for var in instruction.makes))
    return anchors, leaving, compared, last + 1


def _selects(instruction: Instruction) -> bool:
    """Whether its backward pass looks for the input that equals its result, which another rounding would not."""
    if instruction.name == "linalg_vector_norm":
        return abs(vars(instruction.operator)["arguments"].get("ord", 2)) != 2
    return instruction.facts.selects and len(instruction.makes) == 1


def _order(segment: Segment, native: list[Instruction], shared: list[Var] | tuple[()]) -> None:
    """Put the segment's own instructions in their order, and each recomputed one as late as possible."""
    ready, done = {*segment.arrivals, *shared}, set[Instruction]()
    stack = [var.maker for var in segment.departures if var not in ready and var.maker] + native[::-1]
    while stack:
        instruction = stack[-1]
        for var in instruction.reads:
            if var not in ready and var.maker is not None:
                stack.append(var.maker)
                break
        else:
            if stack.pop() not in done:
                done.add(instruction)
                segment.instructions.append(instruction)
                ready.update(instruction.makes)


def last_uses(segment: Segment) -> dict[Var, Instruction]:
    """Return the instruction after which each of the segment's own values is freed. Terms of totals stay to its end."""
    freed = segment.own - segment.terms - set(segment.departures)
    uses = {var: instruction for instruction in segment.instructions for var in instruction.makes}
    uses |= {var.viewed or var: instruction for instruction in segment.instructions for var in instruction.reads}
    return {var: instruction for var, instruction in uses.items() if var in freed}


def allocations_of(segment: Segment) -> Iterator[Event]:
    """List what one turn of a segment asks of the allocator, in order."""
    freed: dict[object, list[Var]] = defaultdict(list)
    for var, instruction in last_uses(segment).items():
        freed[instruction].extend([var] if var.size else ())
    for instruction in segment.instructions:
        dying = freed[instruction]
        if instruction in segment.overwriting:  # its result takes the argument's place
            dying.remove(instruction.reads[0])
            yield instruction.reads[0], 0
        yield from ((var, var.size) for var in instruction.makes if var.size)
        yield from [("workspace", instruction.workspace), ("workspace", 0)] if instruction.workspace else ()
        yield from ((var, 0) for var in dying)
    yield from ((var, 0) for var in segment.terms & segment.own - set(segment.departures) if var.size)


def _count(segment: Segment) -> None:
    """Fill in a segment's peak and work, by following one turn of it."""
    uses, freed = last_uses(segment), defaultdict[Instruction, int](int)
    for var, instruction in uses.items():
        freed[instruction] += var.size
    segment.peak = live = sum(var.size for var in segment.arrivals)
    for instruction in segment.instructions:
        if instruction.action is Action.CALL and instruction.operator and instruction.operator.is_in_place:
            target, *others = instruction.reads
            is_last = (
                uses.get(target) is instruction and bool(target.chunks) == bool(instruction.chunks) and target.size
            )
            is_a_slice = target.maker is not None and target.maker.action is Action.SLICE  # which may be a view
            if is_last and not is_a_slice and all(other.base is not target for other in others):
                segment.overwriting.add(instruction)
        live += instruction.new_bytes
        segment.peak = max(
            segment.peak,
            live + instruction.scratch - (instruction.new_bytes if instruction in segment.overwriting else 0),
        )
        live -= freed.get(instruction, 0)
    segment.work = total([instruction.work for instruction in segment.instructions])
