"""A planned chunk as code: a generated Python function for each segment, which frees values at their last use."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from onecard.memory.scheduled.graph import Capture, aten, is_in_place
from onecard.memory.scheduled.norm import FUNCTIONS
from onecard.memory.scheduled.placement import Placement
from onecard.memory.scheduled.segments import Cut, Segment

# A real kernel may choose other strides than the fake one did, and then a view would fail.
_SUBSTITUTES: dict[Any, Any] = {
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
}


@dataclass(frozen=True)
class Stage:
    """One segment. Values go by their node's name."""

    fetch: list[str]  # from the host, before the turn
    run: Callable[[Any], dict[str, Tensor]]  # takes a Turn, and returns what must outlive it
    park: dict[str, slice]  # after the turn, to these bytes of the chunk's host buffer


@dataclass(frozen=True)
class Program:
    captured: Capture
    stages: list[Stage]
    host_bytes: int  # for one chunk


def compile_program(plan: Cut, placement: Placement, chunks: int, device: torch.device) -> Program:
    captured = plan.captured
    leaving = {(wait.value, wait.start) for wait in placement.parked}
    returning = {(wait.value, wait.end) for wait in placement.parked}
    on_host: set[fx.Node] = set()
    stages = []
    for index, segment in enumerate(plan.segments):
        parked = [value for value in segment.departures if (value, index) in leaving]
        # A value that was parked before still has its copy on the host, so this one is just dropped.
        results = [value for value in segment.departures if not (value in parked and value in on_host)]
        offsets = {value: placement.offsets[value] for value in parked if value not in on_host}
        on_host.update(parked)
        stages.append(
            Stage(
                fetch=[value.name for value in segment.arrivals if (value, index) in returning],
                run=_function(segment, results, device),
                park={value.name: slice(start, start + captured.size[value]) for value, start in offsets.items()},
            )
        )
    return Program(captured, stages, placement.host // chunks)


def _function(segment: Segment, results: list[fx.Node], device: torch.device) -> Callable[[Any], dict[str, Tensor]]:
    graph = fx.Graph()
    turn = graph.placeholder("turn")
    values = {value: graph.call_method("take", (turn, value.name)) for value in segment.arrivals}

    def translated(argument: Any) -> Any:
        if isinstance(argument, fx.Node):
            return turn if argument.op == "placeholder" else values[argument]
        return device if isinstance(argument, torch.device) else argument

    for op in segment.ops:
        node = op.node
        args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), translated)
        if is_in_place(node) and op not in segment.overwriting:
            args = (graph.call_function(aten.clone.default, args[:1]), *args[1:])
        target = (FUNCTIONS | _SUBSTITUTES).get(node.target, node.target)
        values[node] = graph.create_node(node.op, target, args, kwargs, name=node.name)
        for item in op.makes:
            if item is not node:
                values[item] = graph.node_copy(item, translated)
    graph.output({value.name: values[value] for value in results})
    return fx.GraphModule(nn.Module(), graph).forward
