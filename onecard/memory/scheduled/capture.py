"""Tracing one chunk's forward and backward on fake tensors.

The trace is always made on the CPU under CUDA's autocast rules, and the same graph runs on any device. So what is
planned and tested without a GPU is, operation for operation, what a GPU runs.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from onecard.memory.dropout import KeyedDropout
from onecard.memory.fakes import CPU, FakeMode, fake_like, fake_model
from onecard.memory.patching import replaced_forwards
from onecard.memory.precision import Precision
from onecard.memory.scheduled.graph import Capture, Unschedulable
from onecard.memory.scheduled.norm import FrozenBatchNorm, SplitBatchNorm
from onecard.memory.scheduled.tidy import Trace, tidy
from onecard.models.marks import blocks_of
from onecard.models.norm import BiasedBatchNorm2d, CountedBatchNorm2d
from onecard.step_types import Inputs, Loss

SEEDS = "<seeds>"  # the input that dropout follows. It stays on the host.
SCALE = "<scale>"
_KNOWN_FORWARDS = (_BatchNorm.forward, BiasedBatchNorm2d.forward, CountedBatchNorm2d.forward)
_POOLED_AXES = {F.adaptive_avg_pool2d: 2, F.adaptive_avg_pool3d: 3}


def state_of(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def total_key(name: str) -> str:
    return f"<total {name}>"


def capture(
    model: nn.Module, loss: Loss, inputs: Inputs, totals: Sequence[str], precision: Precision, alone: bool
) -> Capture:
    """Trace `loss` for inputs of these shapes, with the model's present modes and `requires_grad` flags.

    `alone` promises that the chunk is all that its BatchNorm layers see.
    """
    mode = FakeMode()
    model = fake_model(model, precision, mode)
    with mode:
        chunk = {key: fake_like(value, precision) for key, value in inputs.items() if isinstance(value, Tensor)}
        seeds = torch.empty(len(next(iter(chunk.values()))), dtype=torch.int64)
        scalars = {key: torch.empty((), dtype=precision.dtype) for key in (SCALE, *map(total_key, totals))}
    shared, given = state_of(model) | scalars, chunk | {SEEDS: seeds}
    learning = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    trace = Trace(list(shared), list(given))

    def step(*_: Tensor) -> list[Tensor]:
        # The arguments are the very tensors that the fake model holds, so the tracer knows them when it meets them.
        with (
            replaced_forwards(_split_norms(model, alone)),
            KeyedDropout(model, seeds).active(),
            replaced_forwards(_labelling(model)),
        ):
            with precision.autocast(CPU), _AnyLayout():
                terms = loss(model, _TensorsOnly(chunk), {name: scalars[total_key(name)] for name in totals})
            for node in _graph().nodes:
                node.meta["forward"] = True
            found = torch.autograd.grad(terms["loss"] * scalars[SCALE], list(learning.values()), allow_unused=True)
        gradients = {name: each for name, each in zip(learning, found, strict=True) if each is not None}
        trace.terms, trace.gradients = list(terms), list(gradients)
        return [*terms.values(), *gradients.values()]

    try:
        with mode, torch.enable_grad(), precision.rules(CPU):
            traced = make_fx(step)(*shared.values(), *given.values())
    except (DataDependentOutputException, DynamicOutputShapeException) as error:
        what = f"{error.func}, whose result or shape depends on the data"
        raise Unschedulable(what, "Mask with torch.where, or compute it into the batch.") from error
    return tidy(traced, trace)


class _TensorsOnly(dict[str, Any]):
    def __missing__(self, key: str) -> Any:
        what = f"a loss that reads the input '{key}', which is not one tensor and would be frozen into the trace"
        raise Unschedulable(what, "Pad it into a tensor.")


def _graph() -> fx.Graph:
    mode: Any = get_proxy_mode()
    return mode.tracer.graph


class _AnyLayout(TorchFunctionMode):
    """Two functions whose traces would hold for the CPU's handling of channels last alone."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.group_norm:  # CUDA's kernel takes channels first only
            args = args[0].contiguous(), *args[1:]
        elif function in _POOLED_AXES and len(args) > 1 and args[1] in (1, (1,) * _POOLED_AXES[function]):
            return args[0].mean(tuple(range(-_POOLED_AXES[function], 0)), keepdim=True)  # without the restriding
        return function(*args, **kwargs or {})


def _split_norms(model: nn.Module, alone: bool) -> Mapping[nn.Module, Callable[..., Any]]:
    def split(name: str, layer: _BatchNorm, x: Tensor) -> Tensor:
        if type(layer).forward not in _KNOWN_FORWARDS:
            what = f"{name}, a {type(layer).__name__} whose forward is not BatchNorm's"
            raise Unschedulable(what, "Use a plain BatchNorm layer.")
        passes = layer.passes if isinstance(layer, CountedBatchNorm2d) else 1
        return SplitBatchNorm.apply(x, layer.weight, layer.bias, name, alone, passes)

    def frozen(layer: Any, x: Tensor) -> Tensor:
        invstd = (layer.running_var + layer.eps).rsqrt()
        return FrozenBatchNorm.apply(x, layer.weight, layer.bias, layer.running_mean, invstd)

    forwards: dict[nn.Module, Callable[..., Any]] = {}
    for name, layer in model.named_modules():
        if isinstance(layer, _BatchNorm) and (layer.training or layer.running_mean is None):
            forwards[layer] = partial(split, name, layer)
        elif type(layer).forward in _KNOWN_FORWARDS:
            forwards[layer] = partial(frozen, layer)
    return forwards


def _labelling(model: nn.Module) -> Mapping[nn.Module, Callable[..., Any]]:
    """Forwards that label their nodes with the innermost module, for messages, and with the block's call."""
    blocks = blocks_of(model)

    def labelled(name: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        graph = _graph()
        before = next(iter(reversed(graph.nodes)))
        result = forward(*args, **kwargs)
        for node in reversed(graph.nodes):
            if node is before:
                break
            node.meta.setdefault("module", name)
            if name in blocks:
                node.meta["block"] = (name, before.name)
        return result

    return {module: partial(labelled, name, module.forward) for name, module in model.named_modules() if name}
