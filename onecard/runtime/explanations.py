"""A plan in the terms of the user's own code: its modules and its lines."""

import math
from collections.abc import Callable

from onecard.capture.graph import Recording
from onecard.capture.origins import in_words
from onecard.messages import gib
from onecard.planner.program import Action
from onecard.planner.search import Limits, Plan

_ANY_RAM = 2**50


def tiled_layers(plan: Plan, recording: Recording) -> list[str]:
    """Return the modules whose results are made or kept in tiles, in the order in which they ran."""
    program = plan.placement.schedule.program
    made = (var for step in program.steps if step.action is Action.CALL for var in step.makes)
    numbers = sorted(
        var.number
        for var in (*program.sources, *made)
        if var.number is not None and var.chunks and var.chunks.directions
    )
    values = (recording.values[number] for number in numbers)
    return list({value.origin[0]: None for value in values if value and value.origin and value.origin[0]})


def why_it_does_not_fit(plan: Plan, recording: Recording, plan_within: Callable[[Limits], Plan]) -> str:
    """Name the operation that sets the floor, and say what more RAM would do."""
    roomy = plan_within(plan.limits._replace(host=_ANY_RAM))
    if roomy.excess() == (0, 0):
        needed = math.ceil(roomy.host / 2**30 * 10) / 10
        return f"{_bottleneck(plan, recording)} It would fit with {needed:g} GiB of RAM for offloading."
    floor = f"Even with {gib(roomy.host)} of RAM for offloading it needs {gib(roomy.peak)}."
    return f"{floor} {_bottleneck(roomy, recording)}".strip()


def _bottleneck(plan: Plan, recording: Recording) -> str:
    """Name the operation that needs the most where the card is fullest, with the user's line."""
    step, size = plan.largest_step()
    if step is None or (node := recording.nodes[step.entry]) is None or step.operator is None:
        return ""
    # An operation of the backward pass goes by the nearest value of the forward pass that it reads.
    queue = [*(each() for each in node.outputs if each), *node.inputs]
    for value in queue:
        if value is not None and value.origin is not None:
            break
        queue += value.node.inputs if value is not None and value.node and len(queue) < 1000 else ()
    origin = in_words(value.origin) if value is not None and value.origin else ""
    name = f"the backward pass of the operation{origin}, {step.name}," if step.role.is_backward else step.name + origin
    how = "for the whole batch at once"
    if chunks := step.chunks:
        how = f"for one of {len(chunks)} tiles" if chunks.directions else f"for {chunks.largest[0].count} sample(s)"
    return f"At the peak {name} takes {gib(size)} {how}, with its inputs and its result {step.makes[0].spec}."
