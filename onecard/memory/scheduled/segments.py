"""Deciding for each value of a captured chunk that outlives its segment: recompute it, or wait."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

from torch import fx

from onecard.memory.scheduled.graph import Capture, Op, is_in_place
from onecard.memory.work import Work, total

_NEAR = 2  # segments: a wait this short costs little memory for each second that it saves
_LONGEST_RECIPE = 40  # calls


@dataclass(frozen=True)
class RecomputeRule:
    """Which values are made again, from values that wait, wherever a later segment needs them."""

    # The most bytes that a value's recipe may read from waiting values, for each byte that it makes.
    # A little over 1 admits BatchNorm and ReLU, and a little over 2 residual sums. 0 recomputes neither.
    reads: float = 0
    # Likewise, the most arithmetic, with the padding of narrow layers. Above 0 this admits convolutions.
    flops: float = 0
    hold_near: bool = False  # let a value wait after all, if it is needed again very soon
    blocks: tuple[str, ...] = ()  # all that is internal to these is recomputed, whatever it costs
    # `reads` and `flops` apply to this share of the forward segments, from the first: those wait longest.
    depth: float = 1


@dataclass(frozen=True)
class Wait:
    """Every chunk's copy of `value` is idle between its turns in segments `start` and `end`."""

    value: fx.Node
    size: int
    start: int
    end: int


@dataclass
class Segment:
    arrivals: list[fx.Node] = field(default_factory=list)
    departures: list[fx.Node] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)  # in order, with those that are recomputed
    overwriting: set[Op] = field(default_factory=set)  # in-place calls that need not copy their argument first
    peak: int = 0  # bytes in one chunk's turn
    work: Work = Work()  # noqa: RUF009 (it is immutable)


@dataclass(frozen=True, eq=False)
class Cut:
    captured: Capture
    segments: list[Segment]
    waits: list[Wait]

    @cached_property
    def hoisted(self) -> list[set[fx.Node]]:
        """What each phase takes from the values that are made once for all chunks."""
        nodes = [{op.node for index in phase for op in self.segments[index].ops} for phase in self.captured.phases]
        return [each & self.captured.hoisted.keys() for each in nodes]


@dataclass(frozen=True)
class _Recipe:
    sources: frozenset[fx.Node]
    ops: frozenset[Op]  # without views
    free: bool  # recomputed under every rule


def cut(captured: Capture, rule: RecomputeRule) -> Cut:
    recipes = _recipes(captured, rule)
    segments = [Segment() for _ in range(captured.phases[-1].stop)]
    waits: list[Wait] = []
    native: list[list[Op]] = [[] for _ in segments]
    needed_in: dict[fx.Node, set[int]] = defaultdict(set)

    # Backwards, so that all uses of a value, those by recomputed calls included, are known when its turn comes.
    for op in reversed(captured.ops):
        recipe = recipes.get(op)
        runs = {op.segment} if recipe is None else _recomputed_in(op, needed_in, rule.hold_near and not recipe.free)
        for value in op.makes:
            last = op.segment
            for use in sorted(needed_in[value] | runs):
                if use not in runs:
                    waits.append(Wait(value, captured.size[value], last, use))
                    segments[last].departures.append(value)
                    segments[use].arrivals.append(value)
                last = use
        for value in op.reads:
            needed_in[value] |= runs
        if op.segment in runs and not (recipe and recipe.free):
            native[op.segment].append(op)

    for segment, ops in zip(segments, native, strict=True):
        _order(segment, ops[::-1], captured)
        segment.overwriting = _overwriting(segment, captured)
        segment.peak = _turn_peak(segment, captured)
        segment.work = total([op.work for op in segment.ops])
    return Cut(captured, segments, waits)


def _recomputed_in(op: Op, needed_in: dict[fx.Node, set[int]], hold_near: bool) -> set[int]:
    """The segments in which a call with a recipe runs."""
    uses = sorted({segment for value in op.makes for segment in needed_in[value]})
    if not hold_near:
        return set(uses)
    return {segment for i, segment in enumerate(uses) if i == 0 or segment - uses[i - 1] > _NEAR}


def _recipes(captured: Capture, rule: RecomputeRule) -> dict[Op, _Recipe]:
    # Backward reads these, so they wait in any case unless they are recomputed.
    anchors = {captured.base[value] for op in captured.ops if not op.node.meta.get("forward") for value in op.reads}
    leave_their_block = {
        captured.base[value]
        for op in captured.ops
        if op.node.meta.get("forward")
        for value in op.reads
        if captured.maker[value].node.meta.get("block") != op.node.meta.get("block")
    }
    layers = 1 + max((op.segment for op in captured.ops if op.node.meta.get("forward")), default=0)
    recipes: dict[Op, _Recipe] = {}
    for op in (op for op in captured.ops if not op.is_sink):
        parts = [recipes[captured.maker[value]] for value in op.reads if captured.maker[value] in recipes]
        own = frozenset(value for value in op.reads if captured.maker[value] not in recipes)
        sources = own.union(*(part.sources for part in parts))
        ops = frozenset([op] if op.new_bytes else []).union(*(part.ops for part in parts))
        from_weights = not sources and not any(each.work.flops or each.node.target == "input" for each in ops)
        # Views, what comes from outside, and casts of weights.
        free = op.node.op == "call_method" or op.work == Work() or from_weights

        size = sum(captured.size[value] for value in op.makes)
        reach = rule.reads if op.node.meta.get("forward") else min(rule.reads, 1)
        arithmetic = sum(each.work.half_flops + each.work.full_flops for each in ops) if op.work.flops else 0
        cheap = (
            rule.reads > 0
            and min(op.segment, layers - 1) < rule.depth * layers
            and len(ops) <= _LONGEST_RECIPE
            and sum(captured.size[value] for value in sources) <= reach * size
            and sum(captured.size[value] for value in sources - anchors) < size
            and arithmetic <= rule.flops * size
        )
        asked = op.node.meta.get("block", ("",))[0] in rule.blocks and leave_their_block.isdisjoint(op.makes)
        if free or cheap or asked:
            recipes[op] = _Recipe(sources, ops, free)
    return recipes


def _order(segment: Segment, native: list[Op], captured: Capture) -> None:
    """The segment's own calls in their traced order, and each recomputed one as late as possible."""
    ready = set(segment.arrivals)
    todo = [captured.maker[value] for value in segment.departures if value not in ready] + native[::-1]
    while todo:
        op = todo[-1]
        if missing := [value for value in op.reads if value not in ready]:
            todo.append(captured.maker[missing[0]])
            continue
        todo.pop()
        if op.is_sink or not ready.issuperset(op.makes):
            segment.ops.append(op)
            ready.update(op.makes)


def _overwriting(segment: Segment, captured: Capture) -> set[Op]:
    """The in-place calls whose argument nothing else needs. Never an input's: on the CPU that is the batch itself."""
    last_use = last_uses(segment, captured)
    return {
        op
        for op in segment.ops
        if is_in_place(op.node)
        and last_use.get(target := op.reads[0]) is op
        and target not in segment.departures
        and target.op != "call_method"
        and target not in captured.hoisted
        and all(captured.base[other] is not target for other in op.reads[1:])
    }


def _turn_peak(segment: Segment, captured: Capture) -> int:
    """Follow one turn from when its arrivals are there, freeing all but its departures at their last use."""
    last_use, staying = last_uses(segment, captured), set(segment.departures)
    peak = live = sum(captured.size[value] for value in segment.arrivals)
    for op in segment.ops:
        peak = max(peak, live + (0 if op in segment.overwriting else op.new_bytes))
        dying = {base for value in op.reads if last_use[base := captured.base[value]] is op and base not in staying}
        live += sum(captured.size[value] for value in op.makes if value in last_use or value in staying)
        live -= sum(captured.size[value] for value in dying)
    return peak


def last_uses(segment: Segment, captured: Capture) -> dict[fx.Node, Op]:
    return {captured.base[value]: op for op in segment.ops for value in op.reads}
