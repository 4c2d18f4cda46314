"""Fake tensors have shapes but no data, so a step on them takes seconds and no memory."""

import copy
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from onecard.memory.precision import Precision
from onecard.step_types import Inputs, map_tensors

CPU = torch.device("cpu")
_PLAIN = (int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)


class FakeMode(FakeTensorMode):
    """Remembers the layout of each call's result. PyTorch does too, but its general key doubles a plan's time."""

    def __init__(self) -> None:
        super().__init__(allow_non_fake_inputs=True)
        self._layouts: dict[Hashable, tuple[torch.Size, tuple[int, ...], torch.dtype]] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.prim.device.default or op.is_view or op._schema.is_mutable:
            return super().__torch_dispatch__(op, types, args, kwargs or {})
        key = _key((op.name(), args, *(kwargs or {}).items()))
        if layout := self._layouts.get(key):
            return FakeTensor(self, torch.empty_strided(*layout[:2], dtype=layout[2], device="meta"), CPU)
        result: Any = super().__torch_dispatch__(op, types, args, kwargs or {})
        if key and isinstance(result, FakeTensor) and _key(result) and op is not torch.ops.aten._unsafe_view.default:
            self._layouts[key] = result.shape, result.stride(), result.dtype
        return result


def _key(value: Any) -> Hashable | None:
    """All of an argument that a result's layout can depend on, or None if that is not known."""
    if isinstance(value, FakeTensor):
        is_ordinary = value.constant is None and value.fake_device == CPU
        return (value.shape, value.stride(), value.dtype) if is_ordinary else None
    if isinstance(value, list | tuple):
        parts = tuple(map(_key, value))
        return None if None in parts else parts
    return repr(value) if isinstance(value, _PLAIN) else None


def fake_like(tensor: Tensor, precision: Precision) -> Tensor:
    """Call this under a FakeTensorMode."""
    dtype = precision.dtype if tensor.is_floating_point() else tensor.dtype
    if isinstance(tensor, nn.Parameter):  # its layout decides the activations'
        return nn.Parameter(torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype), tensor.requires_grad)
    return torch.empty(tensor.shape, dtype=dtype)


def fake_model(model: nn.Module, precision: Precision, mode: FakeTensorMode) -> nn.Module:
    """A copy whose weights and buffers are fake, and on the CPU."""
    with mode:
        stand_ins = {id(tensor): fake_like(tensor, precision) for tensor in [*model.parameters(), *model.buffers()]}
    return copy.deepcopy(model, stand_ins)


def fake_inputs(inputs: Inputs, precision: Precision) -> Inputs:
    """Call this under a FakeTensorMode."""
    return map_tensors(lambda tensor: fake_like(tensor, precision), inputs)
