"""From `make_fx`'s trace to a graph whose values never change, so that any of them may be kept, parked or redone."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from onecard.memory.scheduled.graph import (
    SINKS,
    Capture,
    Unschedulable,
    aten,
    base_of,
    in_words,
    is_in_place,
    is_item,
)
from onecard.memory.scheduled.meetings import Meeting
from onecard.memory.scheduled.norm import MEET
from onecard.memory.work import HALVES


@dataclass
class Trace:
    """The names of the traced function's arguments and results, in order."""

    shared: list[str]
    inputs: list[str]
    terms: list[str] = field(default_factory=list)
    gradients: list[str] = field(default_factory=list)


def meeting_key(index: int, item: int) -> str:
    return f"<meeting {index}.{item}>"


def tidy(traced: fx.GraphModule, trace: Trace) -> Capture:
    graph = traced.graph
    for node in list(graph.nodes):
        if node.target in (aten.detach.default, aten.alias.default):  # there is no autograd any more
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase_node(node)
    arguments = list(graph.find_nodes(op="placeholder"))
    with graph.inserting_before(arguments[0]):
        turn = graph.placeholder("turn")

    def become(node: fx.Node, method: str, key: str) -> None:
        node.op, node.target, node.args = "call_method", method, (turn, key)

    def sink(value: fx.Node, method: str, *key: str) -> fx.Node:
        with graph.inserting_after(value):
            return graph.call_method(method, (turn, *key, value))

    sources = [("shared", key) for key in trace.shared] + [("input", key) for key in trace.inputs]
    for node, (method, key) in zip(arguments, sources, strict=True):
        become(node, method, key)

    constants: dict[str, Tensor] = {}
    meetings: list[Meeting] = []
    for node in list(graph.nodes):
        if node.op == "get_attr":
            constants[f"<{node.name}>"] = node.meta["val"] = getattr(traced, str(node.target))
            become(node, "shared", f"<{node.name}>")
        elif node.target is MEET:
            first, second, layer, forward, passes, count = node.args
            for item in list(node.users):
                become(item, "shared", meeting_key(len(meetings), item.args[1]))
            meetings.append(Meeting(layer, forward, passes, len(first.meta["val"]), first.meta["val"].dtype))
            node.op, node.target, node.args = "call_method", "contribute", (turn, count, first, second)
            del node.meta["val"]

    output = next(iter(reversed(graph.nodes)))
    results = output.args[0]
    for name, term in zip(trace.terms, results, strict=False):
        sink(term, "report", name)
    for name, gradient in zip(trace.gradients, results[len(trace.terms) :], strict=True):
        for contribution in _contributions(gradient):
            sink(_uncast(contribution), "add_gradient", name).meta["bytes"] = gradient.meta["val"].nbytes
    graph.erase_node(output)

    _refuse_the_unsafe(graph)
    for node in reversed(list(graph.nodes)):
        if not node.users and node.target not in SINKS and node is not turn:
            graph.erase_node(node)
    return Capture(graph, meetings, constants)


def _contributions(gradient: fx.Node) -> list[fx.Node]:
    """The terms of a shared weight's gradient. Each goes into `.grad` where it arises, so that none has to wait."""
    terms: Any = gradient.args
    shape = gradient.meta["val"].shape
    if gradient.target is not aten.add.Tensor or gradient.kwargs or len(gradient.users) > 1:
        return [gradient]
    if not all(isinstance(term, fx.Node) and term.meta["val"].shape == shape for term in terms):
        return [gradient]
    return [contribution for term in terms for contribution in _contributions(term)]


def _uncast(term: fx.Node) -> fx.Node:
    """Adding to `.grad` widens a half-precision term by itself, so the cast would only be one more pass."""
    source = term.all_input_nodes[0] if term.target is aten._to_copy.default else term
    return source if source.meta["val"].dtype in HALVES else term


def _refuse_the_unsafe(graph: fx.Graph) -> None:
    """An in-place call is treated as making a new value. That is exact unless something still sees the old memory."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    aliases: dict[fx.Node, list[fx.Node]] = defaultdict(list)
    for node in graph.nodes:
        if re.search("mkldnn|for_cpu", str(node.target)):
            raise Unschedulable(f"{in_words(node)}, whose traced kernel exists on the CPU only", "Use the eager step.")
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            what = f"{in_words(node)}, which would give other random numbers when redone"
            raise Unschedulable(what, "Use an nn.Dropout module, or draw the numbers into the batch.")
        if node.target is aten.native_batch_norm.default and node.args[5] and node.args[3] is not None:
            raise Unschedulable(f"{in_words(node)}, which moves running statistics", "Use a BatchNorm module.")
        if node.target is aten.as_strided.default:
            what = f"{in_words(node)}, which relies on a memory layout"
            raise Unschedulable(what, "Avoid changing views in place.")
        if is_in_place(node):
            base = base_of(node.all_input_nodes[0])
            if base.target == "shared":
                what = f"{in_words(node)}, which would change {base.args[1]} once for every chunk"
                raise Unschedulable(what, "Change it outside the step.")
            later = [user for alias in aliases[base] for user in alias.users if position[user] > position[node]]
            if any(not is_item(user) for user in later):
                what = f"{in_words(node)}, which changes a tensor that is still read through a view"
                raise Unschedulable(what, "Write it out of place: torch.cat, F.pad or torch.where for a slice.")
        aliases[base_of(node)].append(node)
