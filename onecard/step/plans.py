"""Remembering plans: in RAM for the graphs that come again, and on disk for the next start."""

import hashlib
import json
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import torch

from onecard.capture.graph import Call, Graph
from onecard.device.cache import Entry
from onecard.planner.budget import Budget
from onecard.planner.plan import Plan, Strategy
from onecard.planner.search import Options, Planner
from onecard.planner.segments import RecomputeRule
from onecard.runtime.executor import Executable

_MOST_ENTRIES = 2**17  # in the graphs whose plans are kept, or shapes that depend on the data would fill the RAM
_FEWEST_GRAPHS = 8  # that are kept however large they are, since one step may have as many
_SIMILAR = 1.1  # a plan is used again for up to this many times the room that it was made for
_ALIKE = 1.05  # and a strategy from the disk for budgets that are this near to its own
WORTH_KEEPING = 200  # entries. A smaller graph is planned in a moment.
_MOST_IN_A_FILE = 16  # strategies, for different budgets


class GraphPlans:
    """One graph's plans, and what its runs have shown of whether fusing it would pay."""

    def __init__(self, graph: Graph, device: torch.device) -> None:
        self.graph, self.device, self._planned = graph, device, graph
        self.executables: list[Executable] = []
        self.runs, self.saved, self.is_fused = 0, 0.0, False  # `saved` is the seconds that fusing would have
        self._planner: Planner | None = None

    def find(
        self, options: Options, hint: Strategy | None, on_new: Callable[[Plan], None], fused: bool, budget: Budget
    ) -> Executable:
        """Return a plan that suits the budget. A new one is made if need be, and handed to `on_new`."""
        for executable in self.executables:
            if (options.forced or executable.plan.strategy.fused == fused) and _suits(executable.plan, budget):
                return executable
        if self._planner is None or self._planner.options.fused != fused:
            self._planner = Planner(self._planned, replace(options, fused=fused))
        on_new(plan := planned(self._planner, budget, hint))
        self.executables.append(Executable(self.graph, plan, self.device))
        return self.executables[-1]

    def leave_unfused(self, places: set[int]) -> None:
        """Plan again, with these entries outside the fused kernels."""
        entries = (
            entry._replace(role=entry.role._replace(varies=True))
            if isinstance(entry, Call) and place in places
            else entry
            for place, entry in enumerate(self._planned.entries)
        )
        self._planned = self._planned._replace(entries=tuple(entries))
        self._planner = None
        self.executables = []

    def forget_planner(self) -> None:
        """Free the planner, which holds every schedule that it has tried."""
        self._planner = None


class Plans:
    """The plans of the graphs that have run most recently."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._by_graph = device, OrderedDict[Graph, GraphPlans]()
        self.made = 0  # graphs that were new

    def __contains__(self, graph: Graph) -> bool:
        return graph in self._by_graph

    def of(self, graph: Graph) -> GraphPlans:
        """Return a graph's plans. Those of the oldest graphs are dropped when there are too many."""
        if plans := self._by_graph.get(graph):
            self._by_graph.move_to_end(plans.graph)
            return plans
        self.made += 1
        entries = sum(len(each.graph.entries) * len(each.executables) for each in self._by_graph.values())
        while entries > _MOST_ENTRIES and len(self._by_graph) > _FEWEST_GRAPHS:
            _, oldest = self._by_graph.popitem(last=False)
            entries -= len(oldest.graph.entries) * len(oldest.executables)
        return self._by_graph.setdefault(graph, GraphPlans(graph, self.device))


def _suits(plan: Plan, budget: Budget) -> bool:
    """Whether a plan that was made for another budget fits this one, and is about as quick as one for this would be."""
    idle = budget.idle.size * plan.strategy.offload_idle  # nothing, once the plan has run
    if plan.predicted.host + idle > max(0, budget.host) and plan.budget.host != budget.host:
        return False
    if budget.card is None or plan.budget.card is None:
        return True
    room = budget.card - budget.fixed + idle - budget.between
    room_then = plan.budget.card - plan.fixed - plan.budget.between
    fits = room >= room_then or plan.peak + room_then - room <= budget.card // 2
    return room == room_then or (fits and plan.fits and (plan.keeps_all or room <= _SIMILAR * room_then))


def planned(planner: Planner, budget: Budget, hint: Strategy | None = None) -> Plan:
    """Return `planner.plan(budget, hint)`, without the search if an earlier run has done that.

    The file is named after the recorded graph itself, so it follows any change in the user's code. It only holds the
    strategy, from which the plan is counted anew.
    """
    graph, options = planner.flow.graph, planner.options
    if options.forced or len(graph.entries) < WORTH_KEEPING:
        return planner.plan(budget, hint)
    entry = Entry("plans", (_digest(graph), options, hint))
    stored = json.loads(entry.read() or b"[]")
    for then, fields in stored:
        if _are_alike(Budget(*then), budget):
            typed = {"rule": RecomputeRule(**fields["rule"]), "grid": tuple(fields["grid"])}
            plan = planner.placed(Strategy(**fields | typed), budget)
            if json.loads(json.dumps(budget)) == then or (budget.card is not None and plan.fits):
                return plan
    plan = planner.plan(budget, hint)
    if not plan.saves_nothing:  # which is found at once
        entry.write(json.dumps([(budget, asdict(plan.strategy)), *stored][:_MOST_IN_A_FILE]).encode())
    return plan


def _are_alike(then: Budget, now: Budget) -> bool:
    """Return whether two budgets are nearly equal. What is free differs a little at each start."""
    pairs: Any = zip(then[:-1], now[:-1], strict=True)  # without `idle`
    return all(a == b or (a and b and max(a, b) <= _ALIKE * min(a, b)) for a, b in pairs)


def _digest(graph: Graph) -> str:
    """Return a hash of a graph that is the same in another process."""
    numbers: dict[object, int] = {}
    entries = [
        (numbers.setdefault(entry.operator, len(numbers)), *entry[1:])
        if isinstance(entry, Call)
        else (numbers.setdefault(entry.spec, len(numbers)), *entry[1:])
        for entry in graph.entries
    ]
    return hashlib.sha256(repr(([each.key for each in numbers], entries, graph[1:])).encode()).hexdigest()  # type: ignore[attr-defined]
