"""What a rehearsed call would need under each way of running it. The driver chooses between these."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from onecard.planner.allocator import Reserved
from onecard.planner.budget import Budget
from onecard.planner.eager import Footprint, Offloading, graph_needs
from onecard.planner.plan import Strategy
from onecard.planner.rates import Rates
from onecard.planner.search import Options, Planner
from onecard.planner.work import Work, total
from onecard.step.explanations import Trace, why_it_does_not_fit
from onecard.step.plans import planned
from onecard.step.rehearsal import Rehearsal

# Times the largest tensor. What leaves the card leaves gaps that are too small for it: up to 3.6 were seen.
_LOST_IN_GAPS = 3.75


class Estimate(NamedTuple):
    """One way to run a call. Sizes are in bytes. Work, seconds and `moved` are for all its repeats in a step."""

    strategy: Strategy | None  # None for the eager step
    peak: int
    reserved: Reserved
    work: Work
    seconds: float
    pool: int = 0  # of RAM, for offloaded values
    idle: int = 0  # of RAM, for the optimiser's state
    moved: float = 0
    bottleneck: str = ""  # why it does not fit, in words
    traces: Sequence[Trace] = ()
    offloading: Offloading | None = None  # of the eager step


def eager_estimate(rehearsal: Rehearsal, rates: Rates) -> Estimate:
    """Price ordinary autograd."""
    count = rehearsal.eager
    fixed = rehearsal.fixed
    work = rehearsal.eager.work * rehearsal.repeats
    return Estimate(None, fixed + count.peak, count.reserved(fixed), work, rates.seconds(work))


def offloading_estimate(rehearsal: Rehearsal, rates: Rates, budget: Budget) -> Estimate | None:
    """Price ordinary autograd with the earliest saved tensors in RAM. Return None if that may not fit."""
    if budget.card is None or not rehearsal.may_offload:
        return None
    footprint = Footprint(rehearsal.eager.peak, rehearsal.kept, can_retry=True)
    plain = eager_estimate(rehearsal, rates)
    for graph in (*(trace.graph for trace in rehearsal.earlier_traces), rehearsal.pending.graph):
        footprint.add(graph_needs(graph))
    waste = max(plain.reserved.total - plain.peak, int(_LOST_IN_GAPS * footprint.needs.tensor))
    peak = min(budget.card, budget.reserved - waste) if budget.reserved else budget.card
    offloading = footprint.offloading(peak - rehearsal.fixed, budget.host, rates)
    if not (offloading and offloading.excess):
        return None
    return plain._replace(
        peak=peak,
        reserved=plain.reserved._replace(total=peak + waste),
        work=plain.work + Work(traffic=2 * offloading.excess) * rehearsal.repeats,
        seconds=plain.seconds + offloading.waits * rehearsal.repeats,
        pool=offloading.excess,
        moved=2 * offloading.excess * rehearsal.repeats,
        # The gaps are allowed for already, and such a step can be taken again.
        offloading=offloading._replace(headroom=offloading.headroom + budget.card - peak, largest=0),
    )


def scheduled_estimate(rehearsal: Rehearsal, options: Options, budget: Budget, is_guest: bool) -> Estimate:
    """Search for the quickest plan within `budget`, and add the host's time for recording and launching to it."""
    plan_within = partial(planned, Planner(rehearsal.pending.graph, options))
    repeats = rehearsal.repeats
    budget = budget.without_gaps() if is_guest else budget
    last = Trace.of(rehearsal.pending, plan := plan_within(budget._replace(fixed=rehearsal.fixed)))
    plans = [*rehearsal.earlier_plans, plan]
    usages = [each.now for each in plans]
    work = total([each.work for each in usages])
    computing = sum(each.seconds for each in usages)
    recording = rehearsal.operations * options.rates.recording
    launching = work.launches * options.rates.launch
    if is_guest:  # the user's loop need not wait for the card
        seconds = max(computing, recording + launching) * repeats
    elif rehearsal.earlier_plans:  # the code has waited for a value
        seconds = (recording + max(computing, launching)) * repeats
    else:
        wait = recording
        if rehearsal.runs_ahead and not plan.program.sources:
            wait = min(wait, _longest_wait(last, recording + launching))
        seconds = pipelined_seconds(repeats, recording, launching, computing, wait)
    # A guest's forward pass has a plan of its own, which is the one that chooses what to recompute.
    main = max(plans, key=lambda each: (is_guest and each.strategy.rule.max_read_ratio, each is plan))
    return Estimate(
        main.strategy,
        max(each.fixed + each.now.card for each in plans),
        plan.reserved,
        work * repeats + Work(copied=2 * plan.idle.size),
        seconds + plan.idle.seconds * repeats,
        max(each.host for each in usages),
        plan.idle.size,
        sum(each.moved for each in usages) * repeats + 2 * plan.idle.size,
        why_it_does_not_fit(last, plan_within) if budget.card is not None and plan.excess()[1] else "",
        [*rehearsal.earlier_traces, last],
    )


def _longest_wait(trace: Trace, on_host: float) -> float:
    """Return the seconds that a plan which runs ahead waits for a host that needs `on_host` seconds for all of it."""
    ready = trace.plan.entries_needed(trace.graph) / len(trace.graph.entries) * on_host
    return float(np.max(ready - np.cumsum([0, *trace.plan.turn_seconds])[: len(ready)], initial=0))


def pipelined_seconds(groups: float, recording: float, launching: float, computing: float, first_wait: float) -> float:
    """Return the time for several groups of replicas, when the host records one while the card computes another.

    Args:
        groups: How many there are. Unequal replicas make a fraction.
        recording: The host's seconds for a group, before the card can begin with it.
        launching: The host's seconds for then running its plan.
        computing: The card's seconds for it.
        first_wait: When the card can begin with the first group.
    """
    host_done = card_done = 0.0
    for group in range(math.ceil(groups)):
        start = host_done + recording if group else first_wait
        host_done += recording + launching
        card_done = max(max(card_done, start) + computing, host_done)
    return card_done * groups / math.ceil(groups)
