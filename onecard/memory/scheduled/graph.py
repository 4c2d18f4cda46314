"""A captured chunk: a `torch.fx` graph of ATen calls, and a view of its nodes that suits planning.

The graph has one placeholder, the runner's `Turn`. All that enters or leaves does so by a method of it:

    shared(key)               a weight, buffer, total, constant, or the result of an earlier meeting
    input(key)                one of the chunk's inputs, copied from the host
    contribute(part)          the chunk's part of a meeting; this ends a segment
    add_gradient(name, value), report(name, value)
"""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from onecard.memory.counter import Work, allocated, work_of
from onecard.messages import UserError
from onecard.step_types import tensors_in

aten = torch.ops.aten

SINKS = ("contribute", "add_gradient", "report")


class Unschedulable(UserError):
    """The scheduled step could not run this network or loss exactly."""

    def __init__(self, what: str, remedy: str) -> None:
        super().__init__(f"The scheduled step cannot run {what}. {remedy}")


def in_words(node: fx.Node) -> str:
    """An operation, and the innermost module that ran it."""
    return f"{node.target} in {node.meta.get('module') or 'the loss or the top-level forward'}"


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


@dataclass(frozen=True)
class Meeting:
    layer: str
    forward: bool
    passes: int  # how often it moves the running statistics
    shape: tuple[int, ...]  # of each part, and of the result
    dtype: Any


@dataclass(frozen=True, eq=False)
class Op:
    """One call. A value is a node too: the call itself or, if it returns several tensors, an item of it."""

    node: fx.Node
    reads: tuple[fx.Node, ...]
    makes: tuple[fx.Node, ...]
    segment: int
    work: Work
    new_bytes: int  # all that it allocates, unused results included

    @property
    def is_sink(self) -> bool:
        return self.node.target in SINKS


class Capture:
    def __init__(self, graph: fx.Graph, meetings: list[Meeting], constants: dict[str, Tensor]) -> None:
        self.graph = graph
        self.meetings = meetings  # meeting i lies between segments i and i + 1
        self.constants = constants
        self.ops: list[Op] = []
        segment = 0
        for node in graph.nodes:
            if node.op in ("call_function", "call_method") and not is_item(node):
                self.ops.append(_op_of(node, segment))
                segment += node.target == "contribute"
        self.maker = {value: op for op in self.ops for value in op.makes}
        self.base = {value: base_of(value) for value in self.maker}
        self.size = {value: _own_bytes(value) for value in self.maker}


def _own_bytes(node: fx.Node) -> int:
    if is_view(node) or node.target == "shared":
        return 0
    return sum(allocated(tensor.nbytes) for tensor in tensors_in(node.meta.get("val")))


def _op_of(node: fx.Node, segment: int) -> Op:
    reads = tuple(value for value in node.all_input_nodes if value.op != "placeholder")
    several = isinstance(node.meta.get("val"), tuple | list)
    makes = () if node.target in SINKS else tuple(node.users) if several else (node,)
    work = Work()
    if node.op == "call_function" and not is_view(node):
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda value: value.meta["val"])
        work = work_of(node.target, args, dict(kwargs), node.meta["val"])
    elif node.target == "add_gradient":
        work = Work(traffic=3 * reads[0].meta["val"].nbytes)
    return Op(node, reads, makes, segment, work, _own_bytes(node))
