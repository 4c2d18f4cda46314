"""A plan in the terms of the user's own code: its modules and its lines."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from onecard.capture.graph import Graph, Recording
from onecard.capture.origins import Origin
from onecard.messages import gib
from onecard.planner.budget import WITHOUT_GAPS, Budget
from onecard.planner.plan import Plan
from onecard.planner.program import Action, Instruction

_ANY_RAM = 2**50
_MOST_SEARCHED = 100  # instructions


class Trace(NamedTuple):
    """A graph with its plan, and where its parts come from. Unlike a recording, it keeps no tensor alive."""

    graph: Graph
    plan: Any  # a `Plan`, or None for a step that runs eagerly
    origins: list[Origin | None]  # of each value
    entry_origins: list[Origin | None]
    numbers: list[Sequence[Any]]  # each entry's Python operands

    @classmethod
    def of(cls, recording: Recording, plan: Plan | None) -> "Trace":
        """Take what is needed from a recording."""
        origins = [value.origin if value else None for value in recording.values]
        nodes = recording.nodes
        by_entry = [node.origin if node else None for node in nodes]
        return cls(recording.graph, plan, origins, by_entry, [node.numbers if node else () for node in nodes])


def tiled_layers(*traces: Trace) -> list[str]:
    """Return the modules whose results are made or kept in tiles, in the order in which they ran."""
    modules = []
    for trace in traces:
        program = trace.plan.program
        made = (
            var
            for instruction in program.instructions
            if instruction.action is Action.CALL
            for var in instruction.makes
        )
        tiled = (var for var in (*program.sources, *made) if var.chunks and var.chunks.directions)
        origins = (trace.origins[number] for number in sorted(var.number for var in tiled if var.number is not None))
        modules += [origin.module for origin in origins if origin and origin.module]
    return list(dict.fromkeys(modules))


def why_it_does_not_fit(trace: Trace, plan_within: Callable[[Budget], Plan]) -> str:
    """Name the operation that sets the floor, and say what more RAM would do."""
    roomy = plan_within(trace.plan.budget._replace(host=_ANY_RAM))
    if roomy.fits:
        needed = math.ceil(roomy.host / WITHOUT_GAPS / 2**30 * 10) / 10
        return f"{_bottleneck(trace)} It would fit with {needed:g} GiB of RAM for offloading."
    floor = f"Even with {gib(roomy.host)} of RAM for offloading it needs {gib(roomy.peak)}."
    return f"{floor} {_bottleneck(trace._replace(plan=roomy))}".strip()


def _bottleneck(trace: Trace) -> str:
    """Name the operation that needs the most where the card is fullest, with the user's line."""
    instruction, size = trace.plan.largest_instruction()
    if instruction is None or instruction.entry < 0:
        return ""
    where = ""
    if origin := _in_the_model(trace, instruction) or trace.entry_origins[instruction.entry]:
        where = f" in {origin.module}" * bool(origin.module) + f" ({origin.code.co_filename}, line {origin.line})"
    name = (
        f"the backward pass of the operation{where}, {instruction.name},"
        if instruction.role.is_backward
        else instruction.name + where
    )
    how = "for the whole batch at once"
    if chunks := instruction.chunks:
        how = f"for one of {len(chunks)} tiles" if chunks.directions else f"for {chunks.largest[0].count} sample(s)"
    return f"At the peak {name} takes {gib(size)} {how}, with its inputs and its result {instruction.makes[0].spec}."


def _in_the_model(trace: Trace, instruction: Instruction) -> Origin | None:
    """Return the nearest origin inside a module. A loss runs whole because of the layer whose result it reads."""
    queue = [instruction]
    for each in queue:
        variables = [*each.makes, *each.reads]
        origins = (trace.origins[var.number] for var in variables if var.number is not None)
        if found := next((origin for origin in origins if origin and origin.module), None):
            return found
        queue += (var.maker for var in each.reads if var.maker and len(queue) < _MOST_SEARCHED)
    return None
