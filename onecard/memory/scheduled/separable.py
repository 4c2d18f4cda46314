"""Checking that a batch may be cut into chunks: no operation but BatchNorm lets one sample affect another.

A maximum over the batch, say, would silently become a maximum over the chunk. So the step is traced for two batch
sizes. The axis whose length differs between them is the one that holds a value's samples, wherever views have moved
or folded it, and any other number that differs was taken from the batch's size. No operation may work along that axis
but a sum, which may then only be scaled and added to others on its way out.
"""

import math
import re
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import Tag, Tensor, fx

from onecard.memory.scheduled.graph import Capture, Op, aten, is_view
from onecard.memory.scheduled.norm import CHUNK_MOMENTS
from onecard.memory.scheduled.refusal import Unschedulable, in_words
from onecard.memory.scheduled.tidy import gradient_key


class Rows(NamedTuple):
    """Where a tensor's samples are: `axis` is [any number, the samples, `inner`], flattened."""

    axis: int
    inner: int

    def of(self, whole: Tensor, samples: int, start: int, count: int) -> Tensor:
        """A view of some of its samples, with that axis unflattened."""
        return whole.unflatten(self.axis, (-1, samples, self.inner)).narrow(self.axis + 1, start, count)


class Whole(Enum):
    SAME = "the same for every chunk"
    SUM = "a sum over the chunk's samples"


Layout = Rows | Whole
_AXIS_ARGUMENTS = ("dim", "dims", "dimension", "dim1", "dim2")
_SIZE_ARGUMENTS = {
    *("size", "shape", "sizes", "input_size", "input_sizes", "self_size", "N", "repeats", "groups", "bias_sizes"),
    *("start", "end", "split_size", "split_sizes", "stride", "storage_offset"),
}
_NO_REDUCTION, _SUM_REDUCTION = 0, 2  # in the `reduction` argument of ATen's losses
_RESHAPES = (aten.view, aten._unsafe_view, aten._reshape_alias)
_MOVES_AXES = (aten.permute, aten.transpose, aten.t, aten.squeeze, aten.unsqueeze, aten.stack, aten.expand)
_IN_BLOCKS = (aten.cat, aten.slice, aten.split, aten.split_with_sizes, aten.unsafe_split, aten.slice_scatter)
_FILLED = re.compile(r"(new_)?(zeros|ones|full|empty)(_like|_strided)?|zero_?")
_SUMS_TO_SUM = {aten.add, aten.sub, aten.neg, aten.sum, aten.stack, aten.cat, aten.view, aten.unsqueeze, aten._to_copy}
# Beside pointwise operations, views and those that name their axes: how many of the last axes these work along.
# Any other operation is refused, since it might mix samples. Sizes that are arguments are checked as such.
_SPANS = {
    r"(add|b|badd)?b?mm|mv|_to_copy|copy|clone|fill|masked_fill|where|floor_divide|repeat|embedding|normalise"
    r"|.*_loss|nll_loss(2d)?_forward|binary_cross_entropy.*|_prelu_kernel|hard(swish|sigmoid|tanh)|leaky_relu|[cg]?elu"
    r"|log_sigmoid_forward|softplus|mish|threshold|native_(group|layer)_norm|_fused_rms_norm|keep_mask|_unsafe_index"
    r"|constant_pad_nd|index|index_put|(soft|hard)shrink|view_as_(real|complex)|complex|polar": 0,
    r"(upsample_|_upsample_|.*_pad).*1d.*": 1,
    r".*pool2d.*|(upsample_|_upsample_|.*_pad).*2d.*|tri[lu]|_scaled_dot_product_flash_attention_for_cpu": 2,
    r".*pool3d.*|(upsample_|_upsample_|.*_pad).*3d.*|pixel_(un)?shuffle|im2col|grid_sampler_2d|channel_shuffle": 3,
    r"col2im|_cdist_forward": 2,
    r"grid_sampler_3d": 4,
}
_LINEAR_IN_BACKWARD = re.compile(
    r".*backward.*|add|sub|neg|mul|div|where|masked_fill|clone|copy|fill|zero|_to_copy|conj.*"
)
_SUMS_IN_BACKWARD = re.compile(
    r".*backward.*|sum|(add|b|badd)?b?mm|mv|dot|_?(unsafe_)?index_(add|put)|scatter_add|chunk_sums"
)


def sample_layouts(captured: Capture, samples: int, other: Capture, others: int) -> dict[tuple[str, str], Layout]:
    """Where the samples are in each of `captured.ports`, given traces of two batch sizes.

    Both must be of two or more: with one, views that need a copy for any other size do not.

    Raises:
        Unschedulable: Samples may interact.
    """
    analysis = _Analysis(captured, samples, other, others)
    for op, twin in zip(captured.ops, other.ops, strict=False):
        if op.node.target != twin.node.target or len(op.makes) != len(twin.makes):
            raise _refusal(f"{in_words(op.node)}, which is another operation for another batch size")
        analysis.follow(op, twin)
    if len(captured.ops) != len(other.ops):
        raise _refusal("a step whose operations depend on the batch size")
    for ours, theirs in zip(captured.traced.effects.nodes, other.traced.effects.nodes, strict=False):
        if _without_nodes((ours.args, ours.kwargs)) != _without_nodes((theirs.args, theirs.kwargs)):
            raise _refusal(f"{in_words(ours)}, which changes a buffer by a number that depends on the batch size")
    layouts = {key: analysis.layout(value) for key, value in captured.ports.items()}
    outputs = [(key, each) for (port, key), each in layouts.items() if port == "output"]
    return layouts | {("input", gradient_key(key)): each for key, each in outputs}


def require_same_calls(captured: Capture, whole: Capture, samples: int) -> None:
    """For any other size of chunk, above all a single sample, of which `squeeze()` would drop the axis."""
    for ours, theirs in zip([*captured.traced.calls, None], [*whole.traced.calls, None], strict=False):
        if ours != theirs:
            name = (ours or theirs or ("",))[0]
            what = f"a chunk of {samples} sample(s), for which the call of {name} differs from the whole batch's"
            raise Unschedulable(what, "Name the axes to squeeze, or choose a memory.chunk that divides the batch.")


def _refusal(what: str) -> Unschedulable:
    return Unschedulable(
        f"{what}, in chunks", "Move it out of the model and into the loss, or leave memory.chunk unset."
    )


@dataclass(eq=False)
class _Inner:
    """Shared by values whose samples lie alike. For random or filled ones it is open until they meet another."""

    size: int | None = None
    merged_into: "_Inner | None" = None

    @property
    def root(self) -> "_Inner":
        return self.merged_into.root if self.merged_into else self


class _Analysis:
    def __init__(self, captured: Capture, samples: int, other: Capture, others: int) -> None:
        self.captured, self.samples, self.other, self.others = captured, samples, other, others
        self.axis: dict[fx.Node, int] = {}  # of the values that have samples
        self.inner: dict[fx.Node, _Inner] = {}
        self.sums: set[fx.Node] = set()

    def layout(self, value: fx.Node) -> Layout:
        if value not in self.axis:
            return Whole.SUM if value in self.sums else Whole.SAME
        return Rows(self.axis[value], self._settled(value))

    def follow(self, op: Op, twin: Op) -> None:
        node = op.node
        if node.target == "report" and op.reads[0] not in self.sums:
            raise _refusal(f"the loss term '{node.args[1]}', which is not a sum over the samples")
        for value, counterpart in zip(op.makes, twin.makes, strict=True):
            self._find_axis(node, value, counterpart)
        if node.target == "shared" and (key := str(node.args[1])) in self.captured.traced.constants:
            ours, theirs = self.captured.traced.constants[key], self.other.traced.constants[str(twin.node.args[1])]
            if ours.shape != theirs.shape or not torch.allclose(ours, theirs, 0, 0, equal_nan=True):
                raise _refusal(f"{in_words(next(iter(node.users)))}, on a constant that depends on the batch size")
        if node.op != "call_function":
            return
        arguments, twins = _arguments(node), _arguments(twin.node)
        for name in arguments.keys() - _SIZE_ARGUMENTS:
            if _without_nodes(arguments[name]) != _without_nodes(twins[name]):
                raise _refusal(f"{in_words(node)}, which is given a number that depends on the batch size")
        check = self._forward if node.meta.get("forward") else self._backward
        if not check(op, arguments) or arguments.get("scale_grad_by_freq"):  # which counts over the batch
            raise _refusal(f"{in_words(node)}, which may work across samples")

    def _find_axis(self, node: fx.Node, value: fx.Node, counterpart: fx.Node) -> None:
        ours, theirs = value.meta.get("val"), counterpart.meta.get("val")
        if not isinstance(ours, Tensor) or not isinstance(theirs, Tensor) or ours.shape == theirs.shape:
            return
        axes = [axis for axis, pair in enumerate(zip(ours.shape, theirs.shape, strict=False)) if pair[0] != pair[1]]
        if (
            len(axes) != 1
            or ours.shape[axes[0]] * self.others != theirs.shape[axes[0]] * self.samples
            or ours.shape[axes[0]] % self.samples
        ):
            raise _refusal(f"{in_words(node)}, which may work across samples")
        self.axis[value] = axes[0]
        self.inner[value] = _Inner(1 if self._each(value) == 1 else None)

    def _each(self, value: fx.Node) -> int:
        """A sample's entries along its axis."""
        return value.meta["val"].shape[self.axis[value]] // self.samples

    def _settled(self, value: fx.Node) -> int:
        inner = self.inner[value].root
        inner.size = inner.size or self._each(value)
        return inner.size

    def _unite(self, values: list[fx.Node]) -> bool:
        """Whether their samples lie alike, as from now on they must."""
        first, *rest = dict.fromkeys(self.inner[each].root for each in values)
        sizes = {each.size for each in (first, *rest)} - {None}
        for each in rest:
            each.merged_into = first
        first.size = next(iter(sizes), None)
        return len(sizes) < 2 and all(self._each(each) % (first.size or 1) == 0 for each in values)

    def _forward(self, op: Op, arguments: dict[str, Any]) -> bool:
        target: Any = op.node.target
        packet, name = target.overloadpacket, target.overloadpacket.__name__.removesuffix("_")
        rows, made = ([each for each in values if each in self.axis] for values in (op.reads, op.makes))
        if _FILLED.fullmatch(name):
            return True
        if self.sums.intersection(op.reads):
            self.sums.update(op.makes)
            return not rows and not made and _is_linear(op.node, self.sums)
        if not rows:
            return not made or packet is aten.expand or (packet is aten.repeat and self._tiles(op.reads[0], made[0]))
        if target is CHUNK_MOMENTS:
            return self.axis[rows[0]] != 1
        # Without a reduction, nll_loss's total weight is a constant.
        if len(made) < len(op.makes) and not (made and arguments.get("reduction") == _NO_REDUCTION):
            self.sums.update(op.makes)
            return packet is aten.sum or arguments.get("reduction") == _SUM_REDUCTION
        if packet in _RESHAPES:
            return self._reshaped(rows[0], made[0])
        if packet is aten.convolution:
            return self._convolved(op, arguments)
        if name in ("native_layer_norm", "native_group_norm") or packet is aten.native_batch_norm:
            return self._normalised(name, rows, made, arguments)
        if not self._unite(rows + made):
            return False
        source = op.reads[0] if op.reads[0] in self.axis else None
        if source and packet not in _MOVES_AXES and _names_axis(arguments, self.axis[source], source.meta["val"].ndim):
            block = self.samples * self._settled(source)
            return packet in _IN_BLOCKS and (arguments.get("start") or 0) % block == 0 and arguments.get("step", 1) == 1
        if len({self._each(each) for each in rows + made}) > 1 and packet is not aten.repeat:
            return False
        if packet is aten.as_strided or (
            source and _reaches(name, arguments, self.axis[source], source.meta["val"].ndim)
        ):
            return False
        if Tag.pointwise in target.tags or is_view(op.node) or arguments.keys() & set(_AXIS_ARGUMENTS):
            return True
        span = next((span for pattern, span in _SPANS.items() if re.fullmatch(pattern, name)), None)
        return span is not None and all(self.axis[each] < each.meta["val"].ndim - span for each in rows)

    def _tiles(self, source: fx.Node, result: fx.Node) -> bool:
        """Whether repeating it gives every sample the same."""
        period = (1, *source.meta["val"].shape)[
            max(0, self.axis[result] - result.meta["val"].ndim + source.meta["val"].ndim + 1)
        ]
        return period == 1 or self._settled(result) % period == 0

    def _reshaped(self, source: fx.Node, result: fx.Node) -> bool:
        before, after = (math.prod(each.meta["val"].shape[self.axis[each] + 1 :]) for each in (source, result))
        if before == after and self._each(source) == self._each(result):
            return self._unite([source, result])
        inner, rest = divmod(self._settled(source) * before, after)
        self.inner[result] = _Inner(inner)
        return inner > 0 and not rest and self._each(result) % inner == 0

    def _convolved(self, op: Op, arguments: dict[str, Any]) -> bool:
        x, weight, result = arguments["input"], arguments["weight"], op.makes[0]
        if weight not in self.axis:
            return self.axis.get(x) == self.axis[result] == 0 and self._unite([x, result])
        # A kernel for each sample, with the samples as groups of channels.
        operands = [each for each in (*op.reads, result) if each in self.axis]
        axes = self.axis.get(x), self.axis[weight], self.axis[result]
        in_groups = arguments["groups"] % self.samples == 0 and all(
            self._settled(each) == self._each(each) for each in operands
        )
        return axes == (1, 0, 1) and in_groups

    def _normalised(self, name: str, rows: list[fx.Node], made: list[fx.Node], arguments: dict[str, Any]) -> bool:
        """Training BatchNorm is left only where it is an instance norm, whose samples are channels."""
        allowed = {"native_layer_norm": True, "native_group_norm": self.axis[rows[0]] == 0}
        return allowed.get(name, self.axis[rows[0]] == 1 or not arguments.get("training")) and self._unite(rows + made)

    def _backward(self, op: Op, arguments: dict[str, Any]) -> bool:
        """Autograd's formulas follow from the forward pass. A custom one may not, so the plainest signs are sought."""
        target: Any = op.node.target
        name = target.overloadpacket.__name__.removesuffix("_")
        rows = [each for each in op.reads if each in self.axis]
        wholes = [each for each in op.makes if each not in self.axis]
        if _FILLED.fullmatch(name):
            return True
        if self.sums.intersection(op.reads):
            self.sums.update(wholes)
            return len(wholes) == len(op.makes) and (
                Tag.pointwise not in target.tags or bool(_LINEAR_IN_BACKWARD.fullmatch(name))
            )
        if rows and wholes:
            self.sums.update(wholes)
            return bool(_SUMS_IN_BACKWARD.fullmatch(name))
        along = (
            rows[:1] == list(op.reads[:1])
            and rows
            and _names_axis(arguments, self.axis[rows[0]], rows[0].meta["val"].ndim)
        )
        return not along or target.overloadpacket in _MOVES_AXES + _IN_BLOCKS or "backward" in name


def _arguments(node: fx.Node) -> dict[str, Any]:
    target: Any = node.target
    arguments = {each.name: each.default_value for each in target._schema.arguments}
    return arguments | dict(zip(arguments, node.args, strict=False)) | dict(node.kwargs)


def _without_nodes(argument: Any) -> str:
    return repr(fx.node.map_arg(argument, lambda _: None))


def _names_axis(arguments: dict[str, Any], axis: int, axes: int) -> bool:
    for name in arguments.keys() & set(_AXIS_ARGUMENTS):
        named = [arguments[name]] if isinstance(arguments[name], int) else arguments[name]
        if not named or any(each % axes == axis for each in named):  # naming no axis means all of them
            return True
    return False


def _reaches(name: str, arguments: dict[str, Any], axis: int, axes: int) -> bool:
    """Whether indices or padding apply to the samples' axis."""
    if name == "constant_pad_nd":
        return any(arguments["pad"][2 * (axes - 1 - axis) :][:2])
    indices = arguments.get("indices") if "index" in name else None
    return name == "embedding" or (indices is not None and axis < len(indices) and indices[axis] is not None)


def _is_linear(node: fx.Node, sums: set[fx.Node]) -> bool:
    packet = getattr(node.target, "overloadpacket", None)
    if packet in (aten.mul, aten.div):
        first, second = (each in sums for each in node.args[:2])
        return first != second and (first or packet is aten.mul)
    # A constant that is added would be added once for every chunk. Python's sum() starts from a harmless 0.
    adds_a_number = packet in (aten.add, aten.sub) and not isinstance(node.args[1], fx.Node) and node.args[1] != 0
    return packet in _SUMS_TO_SUM and sums.issuperset(node.all_input_nodes) and not adds_a_number
