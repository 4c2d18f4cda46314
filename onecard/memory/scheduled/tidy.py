"""From a functional trace to a graph whose values never change, so that each may be offloaded or recomputed."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn

from onecard.memory.scheduled.draws import Draw
from onecard.memory.scheduled.functional import origin_of
from onecard.memory.scheduled.graph import SINKS, Capture, Traced, aten, base_of, is_in_place
from onecard.memory.scheduled.norm import SYNC
from onecard.memory.scheduled.refusal import Unschedulable, in_words
from onecard.memory.scheduled.sync_points import HANDOVER, SyncPoint
from onecard.memory.work import HALVES


@torch.library.custom_op("onecard::given", mutates_args=())
def _given(like: Tensor, key: str) -> Tensor:
    """Stands in a trace for an input whose shape is known only after the forward pass."""
    raise RuntimeError("This can be traced but not called.")


_given.register_fake(lambda like, key: torch.empty_like(like))
GIVEN = torch.ops.onecard.given.default


@dataclass
class Trace:
    """The names of the traced function's arguments and results, in order."""

    shared: list[str]
    inputs: list[str]
    has_loss: bool  # if not, the results are outputs, and the caller hands back their gradients
    inputs_on_the_host: bool
    results: list[str] = field(default_factory=list)
    gradients: list[str] = field(default_factory=list)
    calls: list[tuple[str, int]] = field(default_factory=list)


def sync_key(index: int, item: int) -> str:
    return f"<sync point {index}.{item}>"


def gradient_key(name: str) -> str:
    return f"<gradient of {name}>"


def tidy(traced: fx.GraphModule, trace: Trace) -> Capture:
    return _Tidier(traced, trace).capture()


class _Tidier:
    def __init__(self, traced: fx.GraphModule, trace: Trace) -> None:
        self.traced, self.graph, self.trace = traced, traced.graph, trace
        self.arguments = list(self.graph.find_nodes(op="placeholder"))
        with self.graph.inserting_before(self.arguments[0]):
            self.turn = self.graph.placeholder("turn")
        self.constants: dict[str, Tensor] = {}
        self.sync_points: list[SyncPoint] = []
        self.draws: dict[str, Draw] = {}

    def capture(self) -> Capture:
        sources = [("shared", key) for key in self.trace.shared] + [("input", key) for key in self.trace.inputs]
        for node, (method, key) in zip(self.arguments, sources, strict=True):
            self._become(node, method, key)
            node.meta["on_the_host"] = self.trace.inputs_on_the_host
        output = next(iter(reversed(self.graph.nodes)))
        for node in list(self.graph.nodes):
            self._translate(node)
        results: Any = output.args[0]
        self._add_sinks(results)
        self.graph.erase_node(output)
        effects = self._effects()
        for node in reversed(list(self.graph.nodes)):
            if not node.users and node.target not in SINKS and node is not self.turn:
                self.graph.erase_node(node)
        for node in self.graph.nodes:
            _require_portable(node)
        return Capture(Traced(self.graph, self.sync_points, self.constants, self.draws, effects, self.trace.calls))

    def _become(self, node: fx.Node, method: str, *args: Any) -> None:
        node.op, node.target, node.args, node.kwargs = "call_method", method, (self.turn, *args), {}

    def _translate(self, node: fx.Node) -> None:
        if getattr(node.meta.get("val"), "is_sparse", False):
            raise Unschedulable(f"{in_words(node)}, which makes a sparse tensor", "Set sparse=False.")
        if node.op == "get_attr":
            value = self.constants[f"<{node.name}>"] = node.meta["val"] = getattr(self.traced, str(node.target))
            if value.requires_grad or isinstance(value, nn.Parameter):
                what = f"{in_words(next(iter(node.users)))}, on a weight that is no part of the model"
                raise Unschedulable(what, "Register it on the model, or pass it as an argument.")
            self._become(node, "shared", f"<{node.name}>")
        elif node.target is SYNC:
            first, second, count, *others = node.args
            value = first.meta["val"]  # type: ignore[union-attr]
            for item in list(node.users):
                self._become(item, "shared", sync_key(len(self.sync_points), item.args[1]))  # type: ignore[arg-type]
            self.sync_points.append(SyncPoint(*others, len(value), value.dtype))  # type: ignore[arg-type, call-arg]
            self._become(node, "contribute", count, first, second)
            del node.meta["val"]
        elif node.target is GIVEN:
            if HANDOVER not in self.sync_points:
                self._hand_over(before=node)
            self._become(node, "input", node.args[1])
            node.meta["on_the_host"] = False
        elif draw := node.meta.pop("draw", None):
            self.draws[key := f"<draw {len(self.draws)}>"] = draw
            with self.graph.inserting_before(node):
                kept = self.graph.call_method("input", (self.turn, key))
            kept.meta = node.meta | {"val": node.meta["val"].to(draw.dtype), "on_the_host": draw.host_bytes > 0}
            node.target, node.args, node.kwargs = aten._to_copy.default, (kept,), {"dtype": draw.like.dtype}

    def _hand_over(self, before: fx.Node) -> None:
        self.sync_points.append(HANDOVER)
        with self.graph.inserting_before(before):
            self.graph.call_method("contribute", (self.turn,))

    def _add_sinks(self, results: list[fx.Node]) -> None:
        trace = self.trace
        for name, result in zip(trace.results, results, strict=False):
            self._sink(result, "report" if trace.has_loss else "output", name).meta["forward"] = True
        for name, gradient in zip(trace.gradients, results[len(trace.results) :], strict=True):
            if name in trace.inputs:
                self._sink(gradient, "output", gradient_key(name))
                continue
            for term in _terms(gradient):
                self._sink(_uncast(term), "add_gradient", name).meta["bytes"] = gradient.meta["val"].nbytes

    def _sink(self, value: fx.Node, method: str, key: str) -> fx.Node:
        with self.graph.inserting_after(value):
            return self.graph.call_method(method, (self.turn, key, value))

    def _effects(self) -> fx.Graph:
        """A graph of its own for the new values of the buffers that change, such as running statistics."""
        changes = {origin_of(node): node for node in self.graph.nodes if is_in_place(node)}
        changes = {origin: node for origin, node in changes.items() if origin.op == "call_method"}
        for origin, node in changes.items():
            name = origin.args[1]
            if origin.target == "shared" and any(each.target == "input" for each in _ancestors([node])):
                what = f"{in_words(node)}, which would change {name} once for every chunk"
                raise Unschedulable(what, "Change it outside the step.")
            if name in self.constants:
                raise Unschedulable(f"{in_words(node)}, which changes a tensor outside the model", "Make it a buffer.")
            if origin.target == "input" and name in self.trace.inputs and not self.trace.has_loss:
                raise Unschedulable(f"{in_words(node)}, which changes an input in place", "Change a copy of it.")
        changes = {origin: node for origin, node in changes.items() if origin.target == "shared"}
        for node in [node for node in self.graph.nodes if node.target is aten.copy_.default]:
            source: Any = node.args[1]
            same = all(
                getattr(source.meta["val"], each) == getattr(node.meta["val"], each) for each in ("shape", "dtype")
            )
            if same and node.meta["val"].ndim < 2 and not source.users.keys() - {node}:  # the copy is the value itself
                changes = {origin: source if each is node else each for origin, each in changes.items()}
                node.replace_all_uses_with(source)
        effects, needed = fx.Graph(), _ancestors(changes.values())
        copies = {self.turn: effects.placeholder("turn")}
        for node in self.graph.nodes:
            if node in needed and node is not self.turn:
                copies[node] = effects.node_copy(node, copies.__getitem__)
        effects.output({str(origin.args[1]): copies[node] for origin, node in changes.items()})
        return effects


def _ancestors(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    found, todo = set(), list(nodes)
    while todo:
        if (node := todo.pop()) not in found:
            found.add(node)
            todo += node.all_input_nodes
    return found


def _terms(gradient: fx.Node) -> list[fx.Node]:
    """The terms of a shared weight's gradient. Each goes into `.grad` where it arises, so that none has to wait."""
    terms: Any = gradient.args
    shape = gradient.meta["val"].shape
    if gradient.target is not aten.add.Tensor or gradient.kwargs or len(gradient.users) > 1:
        return [gradient]
    if not all(isinstance(term, fx.Node) and term.meta["val"].shape == shape for term in terms):
        return [gradient]
    return [each for term in terms for each in _terms(term)]


def _uncast(term: fx.Node) -> fx.Node:
    """Adding to `.grad` widens a half-precision term by itself, so the cast would only be one more pass."""
    source = term.all_input_nodes[0] if term.target is aten._to_copy.default else term
    return source if source.meta["val"].dtype in HALVES else term


def _require_portable(node: fx.Node) -> None:
    if re.search("mkldnn|(?<!attention_)for_cpu", str(node.target)):
        raise Unschedulable(f"{in_words(node)}, whose traced kernel exists on the CPU only", "Use the eager step.")
    if node.target is aten.native_batch_norm.default and node.args[5] and node.args[3] is not None:
        what = f"{in_words(node)}, which moves running statistics that are not BatchNorm's"
        raise Unschedulable(what, "Set track_running_stats=False.")
    if "as_strided" in str(node.target):  # which reads memory, so that must be laid out as it was traced
        base_of(node.all_input_nodes[0]).meta["restride"] = True
