"""A planned chunk as code: a generated Python function for each segment, which frees values at their last use."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from onecard.memory.scheduled.attention import ANY_DEVICE
from onecard.memory.scheduled.graph import Capture, aten, is_in_place
from onecard.memory.scheduled.norm import FUNCTIONS
from onecard.memory.scheduled.norm_kernels import ON_CUDA
from onecard.memory.scheduled.segments import Cut, Segment

# A real kernel may choose other strides than the fake one did, and then a view would fail.
_SUBSTITUTES: dict[Any, Any] = {
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
}
# These trust their caller to have checked the layout, and would misread any other than the traced one.
_TRUSTING = re.compile(r"aten\.(_scaled_dot_product|native_group_norm|_cdist|_fft|view_as_complex|view\.dtype)")


@dataclass(frozen=True)
class Program:
    """Each function takes a Turn. Values go by their node's name."""

    segments: list[Callable[[Any], dict[str, Tensor]]]  # each returns what must outlive it
    hoisted: dict[str, Callable[[Any], Tensor]]
    constants: dict[str, Tensor]
    effects: Callable[[Any], dict[str, Tensor]]


def compile_program(plan: Cut, device: torch.device, cuda_norm: bool) -> Program:
    captured = plan.captured
    targets = _SUBSTITUTES | {op: ON_CUDA.get(each, each) if cuda_norm else each for op, each in FUNCTIONS.items()}
    if device.type != "cpu":
        targets |= ANY_DEVICE
    return Program(
        [_function(captured, segment, device, targets) for segment in plan.segments],
        {node.name: partial(_evaluate, node, device, targets) for node in captured.hoisted},
        {name: value.to(device) for name, value in captured.traced.constants.items()},
        _effects(captured.traced.effects, device, targets),
    )


def _function(
    captured: Capture, segment: Segment, device: torch.device, targets: dict[Any, Any]
) -> Callable[[Any], dict[str, Tensor]]:
    graph = fx.Graph()
    turn = graph.placeholder("turn")
    values = {value: graph.call_method("take", (turn, value.name)) for value in segment.arrivals}

    def translated(argument: Any) -> Any:
        if isinstance(argument, fx.Node):
            return turn if argument.op == "placeholder" else values[argument]
        return device if isinstance(argument, torch.device) else argument

    def as_traced(value: fx.Node) -> fx.Node:
        return graph.call_function(restrided, (values[value], value.meta["val"].stride()))

    for op in segment.ops:
        node = op.node
        if node in captured.hoisted:
            values[node] = graph.call_method("hoisted", (turn, node.name))
            continue
        args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), translated)
        if _TRUSTING.match(str(node.target)):
            args = fx.node.map_arg(node.args, as_traced)
        if is_in_place(node) and op not in segment.overwriting:
            args = (graph.call_function(aten.clone.default, args[:1]), *args[1:])
        values[node] = graph.create_node(node.op, targets.get(node.target, node.target), args, kwargs, name=node.name)
        for item in op.makes:
            if item is not node:
                values[item] = graph.node_copy(item, translated)
            if item.target == "input" or item.meta.get("restride"):
                values[item] = as_traced(item)
    graph.output({value.name: values[value] for value in segment.departures})
    return fx.GraphModule(nn.Module(), graph).forward


def restrided(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """With the strides that it had in the trace."""
    agree = all(a == b or side == 1 for a, b, side in zip(tensor.stride(), strides, tensor.shape, strict=True))
    return tensor if agree else tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def _effects(traced: fx.Graph, device: torch.device, targets: dict[Any, Any]) -> Callable[[Any], dict[str, Tensor]]:
    graph = fx.Graph()
    graph.output(graph.graph_copy(traced, {}))
    for node in list(graph.nodes):
        node.args, node.kwargs = fx.node.map_aggregate(
            (node.args, node.kwargs), lambda each: device if isinstance(each, torch.device) else each
        )
        if is_in_place(node):  # the old values may still be read
            with graph.inserting_before(node):
                node.update_arg(0, graph.call_function(aten.clone.default, node.args[:1]))
        node.target = targets.get(node.target, node.target)
    return fx.GraphModule(nn.Module(), graph).forward


def _evaluate(node: Any, device: torch.device, targets: dict[Any, Any], turn: Any) -> Any:
    """A hoisted value, from the shared ones. These are few and made once, so they are not worth generating code for."""
    if not isinstance(node, fx.Node):
        return device if isinstance(node, torch.device) else node
    if node.target == "shared":
        return turn.shared(node.args[1])
    args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), lambda each: _evaluate(each, device, targets, turn))
    return targets.get(node.target, node.target)(*args, **kwargs)
