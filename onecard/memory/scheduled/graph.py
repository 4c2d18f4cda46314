"""A captured chunk: a `torch.fx` graph of ATen calls, and a view of its nodes that suits planning.

The graph has one placeholder, the runner's `Turn`. All that enters or leaves does so by a method of it:

    shared(key)               a weight, buffer, total, constant, or the result of an earlier sync point
    input(key)                one of the chunk's inputs, copied from the host
    contribute(count, *two)   the chunk's part of a sync point; this ends a phase
    add_gradient(name, value), report(name, value)
    output(key, value)        the chunk's part of an output, or of an input's gradient

A phase is all that lies between two sync points. A long one is cut into several segments, which a chunk runs one after
the other, so that its values too can be recomputed or offloaded.
"""

import operator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, fx

from onecard.memory.allocator import allocated
from onecard.memory.scheduled.sync_points import SyncPoint
from onecard.memory.work import Work, cost_of
from onecard.step_types import tensors_in

aten = torch.ops.aten

SINKS = ("contribute", "add_gradient", "report", "output")
_SEGMENT_VALUES = 6  # a segment ends once it has made this many times the bytes of the chunk's largest value
_SMALL_CONSTANT = 2**16  # bytes


def is_item(node: fx.Node) -> bool:
    return node.target is operator.getitem


def is_view(node: fx.Node) -> bool:
    """Whether the result shares the memory of the first argument, unchanged."""
    if is_item(node):
        return is_view(node.all_input_nodes[0])
    return getattr(node.target, "is_view", False) or node.target is aten._unsafe_view.default


def is_in_place(node: fx.Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    return schema is not None and schema.is_mutable


def base_of(node: fx.Node) -> fx.Node:
    """The value that owns this one's memory."""
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


@dataclass(frozen=True, eq=False)
class Op:
    """One call. A value is a node too: the call itself or, if it returns several tensors, an item of it."""

    node: fx.Node
    reads: tuple[fx.Node, ...]
    makes: tuple[fx.Node, ...]
    segment: int
    work: Work
    new_bytes: int  # all that it allocates, unused results included
    workspace: int

    @property
    def is_sink(self) -> bool:
        return self.node.target in SINKS


@dataclass(frozen=True)
class Traced:
    graph: fx.Graph
    sync_points: list[SyncPoint]  # sync point i lies between phases i and i + 1
    constants: dict[str, Tensor]
    draws: dict[str, Any]  # the inputs that are random, each a `Draw`, in order
    effects: fx.Graph  # gives the new values of the buffers that change, from shared values
    calls: list[tuple[str, int]]  # of the forward pass in Python


class Capture:
    """With `hoist`, what is the same for every chunk is made once in a phase, and to a chunk it is `shared`."""

    def __init__(self, traced: Traced, hoist: bool = False) -> None:
        self.traced, self.sync_points, graph = traced, traced.sync_points, traced.graph
        calls = [node for node in graph.nodes if node.op in ("call_function", "call_method") and not is_item(node)]
        self.hoisted = _same_for_every_chunk(calls) if hoist else {}
        self.ops: list[Op] = []
        longest = _SEGMENT_VALUES * max(map(own_bytes, calls))
        starts, segment, made = [0], 0, 0
        for node in calls:
            # Where it can, a segment ends as a phase does: with a convolution, whose result is worth keeping.
            is_full = made > longest and (self.ops[-1].work.flops > 0 or made > 2 * longest)
            if (is_full and node.target not in SINKS) or (
                node.target is aten.native_batch_norm_backward.default and made
            ):
                segment, made = segment + 1, 0
            self.ops.append(_op_of(node, segment, node in self.hoisted))
            made += own_bytes(node)
            if node.target == "contribute":
                segment, made = segment + 1, 0
                starts.append(segment)
        self.phases = [range(start, stop) for start, stop in pairwise([*starts, segment + 1])]
        self.maker = {value: op for op in self.ops for value in op.makes}
        self.base = {value: base_of(value) for value in self.maker}
        self.size = {value: 0 if value in self.hoisted else own_bytes(value) for value in self.maker}

    @cached_property
    def hoisting(self) -> "Capture":
        return Capture(self.traced, hoist=True)

    @cached_property
    def shared(self) -> set[str]:
        """The keys of all that it reads from the model and the runner."""
        return {str(op.node.args[1]) for op in self.ops if op.node.target == "shared"}

    @cached_property
    def changed(self) -> list[str]:
        """The keys of the buffers that a step changes."""
        return list(self.traced.effects.output_node().args[0])  # type: ignore[arg-type]

    @cached_property
    def ports(self) -> dict[tuple[str, str], fx.Node]:
        """The value that goes by each `input` or `output` and its key."""
        ports = [op.node for op in self.ops if op.node.target in ("input", "output")]
        return {
            (str(each.target), str(each.args[1])): each.all_input_nodes[-1] if each.target == "output" else each
            for each in ports
        }

    @cached_property
    def sources(self) -> dict[str, frozenset[str]]:
        """For each gradient and output, the keys of the inputs that it is made from."""
        by_node: dict[fx.Node, frozenset[str]] = {}
        by_key: dict[str, frozenset[str]] = {}
        for node in self.traced.graph.nodes:
            own = frozenset([str(node.args[1])] if node.target == "input" else [])
            by_node[node] = own.union(*(by_node[each] for each in node.all_input_nodes))
            if node.target in ("add_gradient", "output"):
                by_key[str(node.args[1])] = by_node[node].union(by_key.get(str(node.args[1]), ()))
        return by_key

    @cached_property
    def gradients(self) -> dict[str, tuple[int, int]]:
        """For each parameter that learns: the segment that first adds to its gradient, and that gradient's bytes."""
        sinks = [op for op in reversed(self.ops) if op.node.target == "add_gradient"]
        return {str(op.node.args[1]): (op.segment, allocated(op.node.meta["bytes"])) for op in sinks}


def own_bytes(node: fx.Node) -> int:
    if is_view(node) or node.target == "shared":
        return 0
    return sum(allocated(tensor.nbytes) for tensor in tensors_in(node.meta.get("val")))


def _same_for_every_chunk(calls: list[fx.Node]) -> dict[fx.Node, Work]:
    """Casts of weights and the like, with all the work of making each. None is larger than what it is made from."""
    constant: dict[fx.Node, tuple[int, Work]] = {}
    for node in calls:
        reads, value = node.all_input_nodes, node.meta.get("val")
        if node.target == "shared":
            constant[node] = value.nbytes, Work()  # type: ignore[union-attr]
        elif node.op == "call_function" and isinstance(value, Tensor) and all(each in constant for each in reads):
            sources = sum(constant[each][0] for each in reads)
            if not (is_in_place(node) or node.meta.get("restride")) and own_bytes(node) <= max(
                allocated(sources), _SMALL_CONSTANT
            ):
                constant[node] = sources, sum((constant[each][1] for each in reads), _cost(node)[0])
    return {node: work for node, (_, work) in constant.items() if own_bytes(node)}


def _cost(node: fx.Node) -> tuple[Work, int]:
    if "cost" not in node.meta:
        node.meta["cost"] = Work(), 0
        if node.op == "call_function" and not is_view(node):
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda value: value.meta["val"])
            node.meta["cost"] = cost_of(node.target, args, dict(kwargs), node.meta["val"])
        elif node.target == "add_gradient":
            term = node.all_input_nodes[1].meta["val"]
            node.meta["cost"] = Work(traffic=term.nbytes + 2 * node.meta["bytes"], launches=1), 0
        elif node.target == "output":
            node.meta["cost"] = Work(traffic=2 * node.all_input_nodes[1].meta["val"].nbytes, launches=1), 0
        elif node.target == "input":
            node.meta["cost"] = Work(launches=1, copied=node.meta["val"].nbytes * node.meta["on_the_host"]), 0
    return node.meta["cost"]


def _op_of(node: fx.Node, segment: int, is_hoisted: bool) -> Op:
    if is_hoisted:
        return Op(node, (), (node,), segment, Work(), 0, 0)
    reads = tuple(value for value in node.all_input_nodes if value.op != "placeholder")
    several = isinstance(node.meta.get("val"), tuple | list)
    makes = () if node.target in SINKS else tuple(node.users) if several else (node,)
    work, workspace = _cost(node)
    return Op(node, reads, makes, segment, work, own_bytes(node), workspace)
