"""A backend for `torch.compile` that estimates what Inductor would make of each graph, by the model of our own plans.

PyTorch's partitioner chooses what backward keeps and what it recomputes. `planner/fusion.py` then says which operations
share a kernel. BatchNorm is split into the same parts for both, so that it fuses here as it does in our step.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, fx

from onecard._torch import boxed, compiler_module, dispatch_modes, schema_of, tree_leaves
from onecard.capture import norm
from onecard.capture.operators import Dispatched
from onecard.capture.specs import spec_of, tensors_in
from onecard.capture.values import Role
from onecard.planner.allocator import allocated
from onecard.planner.counter import Counter
from onecard.planner.fusion import fuse, inline
from onecard.planner.program import Action, Instruction, Var
from onecard.planner.segments import Segment, count
from onecard.planner.work import cost_of

aten, partitioners = torch.ops.aten, compiler_module("functorch.partitioners")


def _batch_norm(x: Tensor, weight: Any, bias: Any, *others: Any) -> tuple[Tensor, ...]:
    *running, training, momentum, eps = others
    if not training:
        return norm.FROZEN_NORM(x, weight, bias, *running, eps), x.new_empty(0), x.new_empty(0), *running
    mean, variance = norm.CHUNK_MOMENTS(x)
    invstd, *moved = norm.STATISTICS(mean, variance, running, x.numel() // x.shape[1], momentum, eps)
    return norm.NORMALISE(x, mean, invstd, weight, bias), mean, invstd, *moved


def _batch_norm_backward(dy: Tensor, x: Tensor, weight: Any, *others: Any) -> tuple[Tensor | None, ...]:
    running_mean, running_var, mean, invstd, training, eps, wanted = others
    if not training:
        mean, (invstd,) = running_mean, norm.STATISTICS(running_mean, running_var, [], 0, 0.0, eps)
    sum_dy, sum_dy_xmu, sum_dy_x_hat = norm.GRADIENT_SUMS(dy, x, mean, invstd)
    if training:
        dx = norm.INPUT_GRADIENT(dy, x, mean, invstd, weight, sum_dy, sum_dy_xmu, x.numel() // x.shape[1])
    else:
        dx = norm.NORMALISE(dy, torch.zeros_like(invstd), invstd, weight, None)
    return tuple(each if want else None for each, want in zip((dx, sum_dy_x_hat, sum_dy), wanted, strict=True))


_DECOMPOSITIONS = {
    aten._native_batch_norm_legit_functional.default: _batch_norm,
    aten._native_batch_norm_legit.no_stats: _batch_norm,
    aten._native_batch_norm_legit_no_training.default: lambda *args: _batch_norm(*args[:5], False, *args[5:])[:3],
    aten.native_batch_norm_backward.default: _batch_norm_backward,
}


def _partition(module: fx.GraphModule, inputs: Any, **options: Any) -> Any:
    """Split a graph into forward and backward. BatchNorm's parts count as pointwise, as Inductor's own would."""
    kinds, parts = partitioners.get_default_op_list(), [norm.NORMALISE, norm.FROZEN_NORM, norm.INPUT_GRADIENT]
    for ops in (kinds.fusible_ops, kinds.recomputable_ops):
        ops.update(each.overloadpacket for each in parts)
    with patch.object(partitioners, "get_default_op_list", lambda: kinds):
        return partitioners.min_cut_rematerialization_partition(module, inputs, "inductor", **options)


def _as_a_segment(graph: fx.Graph, frees_inputs: bool) -> Segment:
    """Turn an FX graph into one of the planner's segments, fused and counted."""
    made: dict[fx.Node, Any] = {}  # a value, or one for each of several results
    segment, instructions = Segment(), []

    def var_for(tensor: Any, viewed: Var | None = None) -> Var | None:
        if not isinstance(tensor, Tensor):
            return None
        return Var(like := spec_of(tensor), 0 if viewed else allocated(like.nbytes), viewed=viewed)

    for node in graph.nodes:
        result = node.meta.get("val")
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda each: each.meta.get("val"))
        reads = tuple(
            filter(None, (made[each] for each in tree_leaves((node.args, node.kwargs)) if isinstance(each, fx.Node)))
        )
        if node.op == "output":
            segment.departures = [var.base for var in reads]
        elif node.op != "call_function":
            made[node] = var_for(result)
            segment.arrivals += [made[node]] if frees_inputs and made[node] and "primals" not in node.name else []
        elif node.target is operator.getitem:
            made[node] = reads[0][args[1]]
        else:
            op, is_single = node.target, isinstance(result, Tensor)
            is_alias = op.is_view or op is aten._unsafe_view.default or schema_of(op).is_mutable
            makes = [
                var_for(each, reads[0].base if is_alias else None) for each in ([result] if is_single else result or ())
            ]
            named = dict(zip((each.name for each in schema_of(op).arguments), args, strict=False)) | kwargs
            call = Dispatched(op, named, len(args), [var.spec for var in reads], [var and var.spec for var in makes])
            work, workspace = cost_of(op, args, kwargs, result)
            own = tuple(filter(None, makes))
            instructions.append(
                Instruction(Action.CALL, reads, own, None, work, Role(), operator=None if is_alias else call)
            )
            instructions[-1].workspace, made[node] = workspace, makes[0] if is_single else makes
    for var in segment.departures:
        var.is_wanted = True
    segment.instructions = fuse(inline(instructions), segment.departures)
    count(segment)
    return segment


def _estimated(module: fx.GraphModule, inputs: Any, frees_inputs: bool) -> Callable[[list[Any]], Any]:
    """Return a function that runs the graph. Under a `Counter`, it is counted as if it were fused."""

    def call(arguments: list[Any]) -> Any:
        counter = next((mode for mode in dispatch_modes() if isinstance(mode, Counter)), None)
        if counter is None:
            return module(*arguments)
        segment = _as_a_segment(module.graph, frees_inputs)
        counter.add(segment.work, segment.peak - sum(var.size for var in segment.arrivals))
        with counter.paused():
            results = module(*arguments)
        given = {each.untyped_storage() for each in tensors_in(arguments)}
        new = [each for each in tensors_in(results) if each.untyped_storage() not in given]
        del given
        arguments.clear()
        for tensor in new:
            counter.adopt(tensor)
        return results

    return boxed(call)


estimating = compiler_module("dynamo.backends.common").aot_autograd(
    fw_compiler=partial(_estimated, frees_inputs=False),
    bw_compiler=partial(_estimated, frees_inputs=True),
    partition_fn=_partition,
    decompositions=_DECOMPOSITIONS,
    keep_inference_input_mutations=True,
)
