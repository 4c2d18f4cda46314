"""How long a scheduled update takes, when the host records one group of replicas while the card computes another."""

import math

import numpy as np

from onecard.capture.graph import Graph
from onecard.planner.placement import Placement, entries_needed


def longest_wait(placement: Placement, graph: Graph, on_host: float) -> float:
    """Return the seconds that a plan which runs ahead waits for a host that needs `on_host` seconds for all of it."""
    ready = entries_needed(placement, graph) / len(graph.entries) * on_host
    return float(np.max(ready - np.cumsum([0, *placement.seconds])[: len(ready)], initial=0))


def update_seconds(groups: float, recording: float, launching: float, computing: float, first_wait: float) -> float:
    """Return the time from the first group's start to the last one's end.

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
