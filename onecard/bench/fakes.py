"""Fake tensors have shapes but no data, so a step on them takes seconds and no memory."""

import copy
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.nn.modules.batchnorm import _BatchNorm

from onecard.memory.hooks import KINDS, PLAIN, Silenced, is_traceable
from onecard.capture.precision import Precision
from onecard.planner.work import CHANNELS_LAST, HALVES, is_channels_last
from onecard.step_types import Inputs, map_tensors

CPU = torch.device("cpu")
_CONVOLUTIONS = torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default


class FakeMode(FakeTensorMode):
    """Remembers the layout of each call's result. PyTorch does too, but its general key doubles a plan's time."""

    def __init__(self) -> None:
        super().__init__(allow_non_fake_inputs=True)
        self._layouts: dict[Hashable, tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device]] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.prim.device.default or op.is_view or op._schema.is_mutable:
            return super().__torch_dispatch__(op, types, args, kwargs or {})
        key = _key((op.name(), args, *(kwargs or {}).items()))
        if layout := self._layouts.get(key):
            return FakeTensor(self, torch.empty_strided(*layout[:2], dtype=layout[2], device="meta"), layout[3])
        result: Any = super().__torch_dispatch__(op, types, args, kwargs or {})
        if op in _CONVOLUTIONS and args[0].dtype in HALVES:
            with self:
                result = _as_cudnn_lays_out(result, args[:2] if op is _CONVOLUTIONS[0] else args[1:3])
        if key and isinstance(result, FakeTensor) and _key(result) and op is not torch.ops.aten._unsafe_view.default:
            self._layouts[key] = result.shape, result.stride(), result.dtype, result.fake_device
        return result


def _as_cudnn_lays_out(result: Any, operands: Sequence[Tensor]) -> Any:
    """PyTorch would ask this machine's CPU, whose answer depends on whether it has half-precision instructions."""
    if not any(is_channels_last(each) and not each.is_contiguous() for each in operands):
        return result
    layout = CHANNELS_LAST[operands[0].ndim]
    return map_tensors(lambda each: torch.empty_like(each, memory_format=layout) if each.ndim > 1 else each, result)


def _key(value: Any) -> Hashable | None:
    """All of an argument that a result's layout can depend on, or None if that is not known."""
    if isinstance(value, FakeTensor):
        is_ordinary = value.constant is None and value.fake_device.type == "cpu"
        return (value.shape, value.stride(), value.dtype, value.fake_device) if is_ordinary else None
    if isinstance(value, list | tuple):
        parts = tuple(map(_key, value))
        return None if None in parts else parts
    return repr(value) if isinstance(value, PLAIN) else None


def state_of(model: nn.Module) -> dict[str, Tensor]:
    """Its parameters, its buffers, and the tensors that its modules hold as plain attributes."""
    state: dict[str, Tensor] = dict(model.named_parameters()) | dict(model.named_buffers())
    known = set(map(id, state.values()))
    for name, module in model.named_modules():
        for key, value in vars(module).items():
            if isinstance(value, Tensor) and id(value) not in known:
                known.add(id(state.setdefault(f"{name}.{key}".lstrip("."), value)))
    return state


def fake_like(tensor: Tensor, precision: Precision) -> Tensor:
    """Call this under a FakeTensorMode."""
    dtype = precision.dtype_for(tensor)
    if isinstance(tensor, nn.Parameter):  # its layout decides the activations'
        return nn.Parameter(torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype), tensor.requires_grad)
    order = list(range(tensor.ndim))
    if not tensor.is_contiguous():
        order.sort(key=tensor.stride().__getitem__, reverse=True)
    return torch.empty_permuted(tensor.shape, order, dtype=dtype).requires_grad_(tensor.requires_grad)


def fake_model(model: nn.Module, precision: Precision, mode: FakeTensorMode) -> nn.Module:
    """A copy whose tensors are fake, and on the CPU."""
    with mode:
        stand_ins = {id(tensor): fake_like(tensor, precision) for tensor in state_of(model).values()}
    return private_copy(model, stand_ins)


def private_copy(model: nn.Module, stand_ins: dict[int, Any] | None = None) -> nn.Module:
    """A copy whose passes show nothing to the user's hooks or to other processes. `stand_ins` go by `id`."""
    memo: dict[int, Any] = {id(each): each.detach().clone() for each in state_of(model).values() if not each.is_leaf}
    for module in model.modules():
        for kind in KINDS:
            if store := getattr(module, kind):
                memo[id(store)] = OrderedDict(
                    (key, hook if is_traceable(kind, hook) else Silenced(getattr(hook, "__code__", None)))
                    for key, hook in store.items()
                )
        if isinstance(module, nn.SyncBatchNorm):
            memo[id(module.process_group)] = None
    memo |= stand_ins or {}
    try:
        twin = copy.deepcopy(model, dict(memo))
    except TypeError:  # it holds a lock or an open file, as a logger does. Such objects are then shared.
        attributes = [each for module in model.modules() for each in vars(module).values() if not callable(each)]
        shared = {id(each): each for each in attributes if not isinstance(each, Tensor | dict | list | tuple | set)}
        twin = copy.deepcopy(model, shared | memo)
    for module in twin.modules():
        if isinstance(module, nn.SyncBatchNorm) and not isinstance(module, _Unsynced):
            own = type(module)
            module.__class__ = _Unsynced if own is nn.SyncBatchNorm else type(own.__name__, (own, _Unsynced), {})
    return twin


class _Unsynced(nn.SyncBatchNorm):
    forward = _BatchNorm.forward


def fake_inputs(inputs: Inputs, precision: Precision) -> Inputs:
    """Call this under a FakeTensorMode."""
    return map_tensors(lambda tensor: fake_like(tensor, precision), inputs)
