"""All that a placed group asks of the allocator, in order, without running it."""

from collections.abc import Iterator

from onecard.memory.allocator import Event
from onecard.memory.scheduled.graph import Capture, own_bytes
from onecard.memory.scheduled.placement import Placement
from onecard.memory.scheduled.segments import Segment, last_uses


def allocations(placement: Placement, borrows: bool) -> Iterator[Event]:
    """With `borrows` the gradients are made on the way. Without, they are there from the start."""
    cuts, turns, errands = placement.cuts, placement.turns, placement.errands
    within = {plan: [list(_turn(segment, plan.captured)) for segment in plan.segments] for plan in set(cuts)}
    gradients: dict[int, list[Event]] = {}
    for name, (index, size) in cuts[0].captured.gradients.items():
        gradients.setdefault(turns.when[0][index] if borrows else 0, []).append((name, size))
    for phase, span in enumerate(turns.phases):
        hoisted = sorted(cuts[0].hoisted[phase], key=str)
        yield from ((node, own_bytes(node)) for node in hoisted)
        for turn in span:
            chunk, index = turns.order[turn]
            yield from ((held, 0) for held in errands.written.get(turn, ()))
            yield from (((k, value), cuts[k].captured.size[value]) for k, value in errands.fetched.get(turn, ()))
            yield from gradients.get(turn, ())
            yield from (((chunk, key), size) for key, size in within[cuts[chunk]][index])
            yield from ((held, 0) for held in errands.dropped.get(turn, ()))
        yield from ((node, 0) for node in hoisted)


def _turn(segment: Segment, captured: Capture) -> Iterator[Event]:
    last_use, staying = last_uses(segment, captured), set(segment.departures)
    for op in segment.ops:
        made = [value for value in op.makes if captured.size[value]]
        unused = op.new_bytes - sum(captured.size[value] for value in made)
        bases = dict.fromkeys(captured.base[value] for value in op.reads)
        dying = [base for base in bases if last_use[base] is op and base not in staying and captured.size[base]]
        if op in segment.overwriting and dying:  # its result takes the argument's place
            yield dying.pop(0), 0
        yield from ((value, captured.size[value]) for value in made)
        passing = [(key, size) for key, size in (("unused", unused), ("workspace", op.workspace)) if size > 0]
        yield from passing
        yield from ((key, 0) for key, _ in passing)
        yield from (
            (value, 0) for value in dying + [each for each in made if each not in last_use and each not in staying]
        )
