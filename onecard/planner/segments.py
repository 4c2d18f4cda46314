"""Choosing, for each value that outlives its segment, whether it is recomputed or kept."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from onecard.planner.fusion import compares, fuse
from onecard.planner.program import Action, Program, Step, Var
from onecard.planner.work import Work, total

_NEAR = 2  # segments: keeping a value this briefly costs little memory for each second that it saves
_LONGEST_RECIPE = 40  # steps
_SELECTING = ("amax", "amin", "max", "min", "median", "nanmedian", "scatter_reduce", "index_reduce")


@dataclass(frozen=True)
class RecomputeRule:
    """Which values are made again, from values that are kept, wherever a later segment needs them."""

    # The most bytes that a value's recipe may read from kept values, for each byte that it makes.
    # A little over 1 admits BatchNorm and ReLU, 1.3 every other sum of bottleneck blocks, and 2.2 any residual sum.
    # 0 recomputes neither.
    reads: float = 0
    # Likewise, the most arithmetic, with the padding of narrow layers. Above 0 this admits convolutions.
    flops: float = 0
    hold_near: bool = False  # keep a value after all, if it is needed again very soon
    depth: float = 1  # `reads` and `flops` apply to this share of the forward segments, from the first
    hoist: bool = True  # make a weight's cast once for each phase, and not once for each chunk


class Wait(NamedTuple):
    """A value is idle between its uses in two segments. A pinned one stays on the card."""

    var: Var
    start: int
    end: int
    is_pinned: bool


@dataclass(eq=False)
class Segment:
    arrivals: list[Var] = field(default_factory=list)  # which it takes over, and frees or hands on
    departures: list[Var] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)  # in order, with those that are recomputed
    overwriting: set[Step] = field(default_factory=set)  # in-place calls that need not copy their argument first
    peak: int = 0  # bytes in one turn, without the shared values
    work: Work = Work()  # noqa: RUF009 (it is immutable)


@dataclass(frozen=True, eq=False)
class Schedule:
    program: Program
    segments: list[Segment]
    waits: list[Wait]
    shared: dict[int, list[Var]]  # by a phase's first segment: the whole values that stay for all its turns
    released: dict[int, list[Var]]  # likewise, those of them that are then freed


class _Recipe(NamedTuple):
    sources: frozenset[Var]
    steps: frozenset[Step]  # without views
    is_free: bool  # recomputed under every rule


def schedule(program: Program, rule: RecomputeRule) -> Schedule:
    slots, recipes = program.slots, _recipes(program, rule)
    result = Schedule(program, [Segment() for _ in slots], [], defaultdict(list), defaultdict(list))
    native: list[list[Step]] = [[] for _ in slots]
    needed_in: dict[Var, set[int]] = defaultdict(set)
    added_in: dict[Var, set[int]] = defaultdict(set)
    inline: set[Step] = set()  # whole steps that each chunk's turn runs for itself
    # The few steps between two phases do not count as a segment's distance.
    distance = list(accumulate(bool(slot.chunks or not program.chunks) for slot in slots))

    # Backwards, so that all uses of a value, those by recomputed steps included, are known when its turn comes.
    for step in reversed(program.steps):
        if (recipe := recipes.get(step)) is None:
            runs = {step.segment}
            native[step.segment].append(step)
        else:
            runs = set().union(*(needed_in[var] for var in step.makes))
            if step.chunks is None and (not step.new_bytes or (recipe.is_free and not rule.hoist)):
                inline.add(step)
            elif step.chunks is None:  # it runs once, just before each phase that needs it
                runs = {slots[each].first - 1 if slots[each].chunks else each for each in runs}
            if rule.hold_near and not recipe.is_free and step not in inline:
                uses = sorted(runs)
                runs = {
                    b
                    for a, b in zip([None, *uses], uses, strict=False)
                    if a is None or distance[b] - distance[a] > _NEAR
                }
            if step.segment in runs and not recipe.is_free:
                native[step.segment].append(step)
        if step not in inline:
            for var in step.makes:
                if (uses_of := needed_in[var]) and not uses_of <= runs:
                    _keep(result, var, runs, uses_of)
        for var in step.reads:
            needed_in[var] |= runs
        for var in step.totals:
            added_in[var].add(step.segment)
    for var in program.sources:
        _keep(result, var, {0}, needed_in[var])
    for var, additions in added_in.items():
        _keep(result, var, set(), needed_in[var], additions)

    for index, (segment, steps) in enumerate(zip(result.segments, native, strict=True)):
        if index and (steps or segment.departures):
            _order(segment, steps[::-1], result.shared.get(slots[index].first, ()))
            if program.is_fused:
                segment.steps = fuse(segment.steps, segment.departures)
            count(segment)
    return result


def _keep(result: Schedule, var: Var, made_in: set[int], needed_in: set[int], added_in: set[int] | None = None) -> None:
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
            result.waits.append(Wait(var, last, use, var.is_wanted or use <= last_addition))
            if last not in is_shared:
                segments[last].departures.append(var)
            if use not in is_shared:
                segments[use].arrivals.append(var)
        elif last in is_shared:
            result.released[last].append(var)
        last = use
    if last in is_shared:
        result.released[last].append(var)


def _recipes(program: Program, rule: RecomputeRule) -> dict[Step, _Recipe]:
    anchors, leave_their_block, compared, layers = _facts(program)
    recipes: dict[Step, _Recipe] = {}
    nothing: frozenset[Step] = frozenset()
    for step in program.steps:
        role = step.role
        if step.action in (Action.MERGE, Action.PREDICTED) or step.name in ("gather_rows", "chunk_moments"):
            continue
        if any(var.is_wanted or (var.chunks and not var.cuts) for var in step.makes):
            continue
        if step.new_bytes and step.action is Action.CALL and not compared.isdisjoint(step.makes):
            continue
        is_trivial = step.action is not Action.CALL or not step.new_bytes or not step.reads or step.is_inlined
        is_asked = role.is_replayed or (role.block and leave_their_block.isdisjoint(step.makes))
        if not (is_trivial or is_asked or step.is_constant or rule.reads):
            continue
        sources, steps = frozenset[Var](), frozenset([step]) if step.new_bytes else nothing
        for var in step.reads:
            if part := recipes.get(var.maker):  # type: ignore[arg-type]
                sources, steps = sources | part.sources, steps | part.steps
            elif var.size:
                sources |= {var}
        is_short = len(steps) <= _LONGEST_RECIPE
        if is_trivial or (step.is_constant and is_short):
            recipes[step] = _Recipe(sources, steps, True)
        elif role.is_replayed:
            recipes[step] = _Recipe(sources, steps if is_short else nothing, False)
        elif is_asked and step.name != "statistics":
            recipes[step] = _Recipe(sources, steps, False)
        elif is_short and rule.reads and min(step.segment, layers - 1) < rule.depth * layers:
            size, reach = step.new_bytes, min(rule.reads, 1) if role.is_backward else rule.reads
            arithmetic = sum(each.work.half_flops + each.work.full_flops for each in steps) if step.work.flops else 0
            # Each chunk of a step reads the same whole value, which is kept only once.
            own = [var for var in sources if var.chunks or not step.chunks]
            if (
                sum(var.size for var in own) <= reach * size
                and sum(var.size for var in own if var not in anchors) < size
                and arithmetic <= rule.flops * size
            ):
                recipes[step] = _Recipe(sources, steps, False)
    return recipes


def _facts(program: Program) -> tuple[set[Var], set[Var], set[Var], int]:
    """The values that backward reads, that leave their block, and that it compares; and the forward segments."""
    if "facts" not in vars(program):
        forward = [step for step in program.steps if not step.role.is_backward and step.segment < program.end]
        vars(program)["facts"] = (
            {var.base for step in program.steps if step.role.is_backward for var in step.reads},
            {
                var.base
                for step in forward
                for var in step.reads
                if var.base.maker and var.base.maker.role.block != step.role.block and step.new_bytes
            },
            {var.base for step in forward if step.role.learns and _selects(step) for var in step.reads + step.makes}
            | {var.base for step in program.steps if compares(step) for var in step.reads},
            1 + max((step.segment for step in forward), default=0),
        )
    return vars(program)["facts"]


def _selects(step: Step) -> bool:
    """Whether its backward pass looks for the input that equals its result, which another rounding would not."""
    if step.name == "linalg_vector_norm":
        return bool(step.operator) and abs(vars(step.operator)["arguments"].get("ord", 2)) != 2
    return step.name in _SELECTING and len(step.makes) == 1


def _order(segment: Segment, native: list[Step], shared: list[Var] | tuple[()]) -> None:
    """Put the segment's own steps in their order, and each recomputed one as late as possible."""
    ready, done = {*segment.arrivals, *shared}, set[Step]()
    stack = [var.maker for var in segment.departures if var not in ready and var.maker] + native[::-1]
    while stack:
        step = stack[-1]
        for var in step.reads:
            if var not in ready and var.maker is not None:
                stack.append(var.maker)
                break
        else:
            if stack.pop() not in done:
                done.add(step)
                segment.steps.append(step)
                ready.update(step.makes)


def last_uses(segment: Segment) -> dict[Var, Step]:
    """Return the step after which each of the segment's own values is freed. Terms of totals stay to its end."""
    own = {*segment.arrivals, *(var for step in segment.steps for var in step.makes)}
    uses = {var: step for step in segment.steps for var in step.makes}
    uses |= {var.viewed or var: step for step in segment.steps for var in step.reads}
    staying = {*segment.departures, *(var.base for step in segment.steps if step.totals for var in step.reads)}
    return {var: step for var, step in uses.items() if var in own and var not in staying}


def count(segment: Segment) -> None:
    """Follow one turn, from when its arrivals are there."""
    uses, freed = last_uses(segment), defaultdict[Step, int](int)
    for var, step in uses.items():
        freed[step] += var.size
    segment.peak = live = sum(var.size for var in segment.arrivals)
    for step in segment.steps:
        if step.action is Action.CALL and step.operator and step.operator.is_in_place:
            target, *others = step.reads
            is_last = uses.get(target) is step and bool(target.chunks) == bool(step.chunks) and target.size
            is_a_slice = target.maker is not None and target.maker.action is Action.SLICE  # which may be a view
            if is_last and not is_a_slice and all(other.base is not target for other in others):
                segment.overwriting.add(step)
        live += step.new_bytes
        segment.peak = max(segment.peak, live + step.scratch - (step.new_bytes if step in segment.overwriting else 0))
        live -= freed.get(step, 0)
    segment.work = total([step.work for step in segment.steps])
