"""Freeing a trace of changes in place that something else can see.

A call such as `relu_`, whose argument nothing reads afterwards, may stay: it is treated as making a new value, and
saves memory where it may overwrite. Any other has the whole trace functionalised by PyTorch.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx

from onecard.memory.scheduled.draws import Draw, is_random
from onecard.memory.scheduled.graph import aten, base_of, is_in_place, is_item, is_view

_LABELS = ("forward", "module", "line", "block")


def functional(traced: fx.GraphModule, arguments: Sequence[Tensor]) -> fx.GraphModule:
    """Call this under the trace's FakeTensorMode. Changes to the arguments stay, each as one call in place."""
    for node in list(traced.graph.nodes):
        if node.target in (
            aten.detach.default,
            aten.alias.default,
            aten.detach_.default,
        ):  # there is no autograd any more
            node.replace_all_uses_with(node.all_input_nodes[0])
            traced.graph.erase_node(node)
        elif is_random(node):
            node.meta["draw"] = Draw.of(node)
    if not _is_seen(traced.graph):
        return traced
    with torch.no_grad():
        return make_fx(torch.func.functionalize(_Relabelling(traced).run))(*(each.detach() for each in arguments))


def _is_seen(graph: fx.Graph) -> bool:
    position = {node: index for index, node in enumerate(graph.nodes)}
    aliases: dict[fx.Node, list[fx.Node]] = defaultdict(list)
    for node in graph.nodes:
        if is_in_place(node):
            target: Any = node.target
            changed = [each.alias_info is not None and each.alias_info.is_write for each in target._schema.arguments]
            if any(changed[1:]) or torch.Tag.inplace_view in target.tags or not isinstance(node.args[0], fx.Node):
                return True
            base = base_of(node.args[0])
            later = [user for alias in aliases[base] for user in alias.users if position[user] > position[node]]
            # Through a view, an argument's new value would be in no node.
            if any(not is_item(user) for user in later) or (
                is_view(node.args[0]) and origin_of(base).op == "placeholder"
            ):
                return True
        aliases[base_of(node)].append(node)
    return False


def origin_of(node: fx.Node) -> fx.Node:
    """The value whose memory this one had in the traced pass."""
    while is_in_place(node) or is_view(node):
        node = node.all_input_nodes[0]
    return node


class _Relabelling(fx.Interpreter):
    """Runs a trace under another tracer, whose nodes inherit the labels."""

    def run_node(self, node: fx.Node) -> Any:
        graph = get_proxy_mode().tracer.graph  # type: ignore[union-attr]
        new = next(iter(reversed(graph.nodes)))
        result = super().run_node(node)
        if node.op == "output":
            return result
        while (new := new.next).op != "root":
            new.meta |= {key: node.meta[key] for key in _LABELS if key in node.meta}
            if is_random(new):
                new.meta["draw"] = node.meta["draw"]
        return result
