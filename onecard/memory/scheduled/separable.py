"""Checking that a replica may be cut into chunks: no operation but BatchNorm lets one sample affect another.

A maximum over the batch, say, would silently become a maximum over the chunk. So the forward pass is followed
with the samples on the first axis. An operation along that axis must be a sum, and a sum over the samples may
only be scaled and added to others on its way into the loss.
"""

from enum import Enum
from typing import Any

from torch import Tag, fx

from onecard.memory.scheduled.graph import Capture, Unschedulable, aten, in_words
from onecard.memory.scheduled.norm import CHUNK_MOMENTS
from onecard.step_types import tensors_in


class Kind(Enum):
    SAME = "the same for every chunk"
    ROWS = "rows that each belong to one sample"
    SUM = "a sum over the chunk's samples"


_AXIS_ARGUMENTS = ("dim", "dims", "dim0", "dim1", "dimension")
_SUM_REDUCTION = 2  # in the `reduction` argument of ATen's losses
_SUMS_TO_SUM = {aten.add, aten.sub, aten.neg, aten.sum, aten.stack, aten.cat, aten.view, aten.unsqueeze, aten._to_copy}
# The arguments whose first axis these do not treat as a batch.
_NOT_A_BATCH = {
    aten.mm: ("mat2",),
    aten.addmm: ("mat2",),
    aten.mv: ("vec",),
    aten.t: ("self",),
    aten.convolution: ("weight", "bias"),
    aten.index: ("self",),
    aten.index_put: ("self", "indices", "values"),
    aten.repeat: ("self",),
    aten.embedding: ("weight",),
    aten.native_batch_norm: ("weight", "bias"),
}


def require_separable(captured: Capture, samples: int) -> None:
    """`captured` must be of two or more samples: with one, a flattened batch looks like any other row."""
    kinds: dict[fx.Node, Kind] = {}
    for op in captured.ops:
        node = op.node
        if node.target == "report" and kinds.get(op.reads[0]) is not Kind.SUM:
            raise _refusal(f"the loss term '{node.args[1]}', which is not a sum over the samples")
        if node.target == "input":
            kinds[node] = Kind.ROWS
        elif node.op == "call_function" and node.meta.get("forward") and node.target is not CHUNK_MOMENTS:
            kind = _kind_of(node, {value: kinds.get(value, Kind.SAME) for value in op.reads}, samples)
            if kind is None:
                raise _refusal(f"{in_words(node)}, which works across samples")
            kinds |= dict.fromkeys(op.makes, kind)


def _refusal(what: str) -> Unschedulable:
    return Unschedulable(f"{what}, on less than a whole replica", "Leave memory.chunk unset.")


def _kind_of(node: fx.Node, reads: dict[fx.Node, Kind], samples: int) -> Kind | None:
    target: Any = node.target
    arguments = {each.name: each.default_value for each in target._schema.arguments}
    arguments |= dict(zip(arguments, node.args, strict=False)) | dict(node.kwargs)
    if Kind.SUM in reads.values():
        return Kind.SUM if _is_linear(node, reads) else None
    rows = [value for value, kind in reads.items() if kind is Kind.ROWS]
    if not rows:
        return Kind.SAME

    result, source = tensors_in(node.meta["val"])[0], rows[0].meta["val"]
    if target.overloadpacket is aten.sum and (result.ndim == 0 or _works_along_samples(node, arguments, source.ndim)):
        return Kind.SUM
    if arguments.get("reduction") == _SUM_REDUCTION:
        return Kind.SUM
    misused = [arguments[name] for name in _NOT_A_BATCH.get(target.overloadpacket, ())]
    if target is aten.index.Tensor and arguments["indices"][0] is None:
        misused = []
    broadcast = Tag.pointwise in target.tags or target.overloadpacket is aten.expand
    mixes = (
        result.ndim == 0
        or len(result) % samples
        or _works_along_samples(node, arguments, source.ndim)
        or any(value in rows for each in misused for value in (each if isinstance(each, list) else [each]))
        or (broadcast and any(value.meta["val"].ndim != result.ndim for value in rows))
        or (broadcast and any(_differs_by_row(value, result) for value in reads if value not in rows))
        or (target is aten.native_batch_norm.default and arguments["training"])
    )
    return None if mixes else Kind.ROWS


def _works_along_samples(node: fx.Node, arguments: dict[str, Any], axes: int) -> bool:
    if node.target is aten.permute.default:
        return bool(arguments["dims"][0] % axes)
    if node.target is aten.slice.Tensor and node.meta["val"].shape == node.all_input_nodes[0].meta["val"].shape:
        return False
    if node.target in (aten.unsqueeze.default, aten.stack.default):
        axes += 1
    for name in arguments.keys() & set(_AXIS_ARGUMENTS):
        named = [arguments[name]] if isinstance(arguments[name], int) else arguments[name]
        if not named or any(axis % axes == 0 for axis in named):  # naming no axis means all of them
            return True
    return False


def _differs_by_row(constant: fx.Node, result: Any) -> bool:
    """Such as `arange(len(batch))`, which would start again in every chunk. A filled tensor is harmless."""
    value = constant.meta["val"]
    filled = getattr(constant.target, "overloadpacket", None) in (aten.zeros, aten.ones, aten.full)
    return value.ndim == result.ndim and len(value) > 1 and not filled


def _is_linear(node: fx.Node, reads: dict[fx.Node, Kind]) -> bool:
    packet = getattr(node.target, "overloadpacket", None)
    if packet in (aten.mul, aten.div):
        first, second = (reads.get(each, Kind.SAME) if isinstance(each, fx.Node) else Kind.SAME for each in node.args)
        return (first, second) == (Kind.SUM, Kind.SAME) or (
            packet is aten.mul and (first, second) == (Kind.SAME, Kind.SUM)
        )
    # A constant that is added would be added once for every chunk. Python's sum() starts from a harmless 0.
    adds_a_number = packet in (aten.add, aten.sub) and not isinstance(node.args[1], fx.Node) and node.args[1] != 0
    return packet in _SUMS_TO_SUM and set(reads.values()) == {Kind.SUM} and not adds_a_number
