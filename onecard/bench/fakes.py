"""Fake tensors have shapes but no data, so counting a trick's step on them takes seconds and no memory."""

import copy
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from onecard.capture.signatures import as_on_a_card
from onecard.device.precision import Precision

PLAIN = (int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)


class FakeMode(FakeTensorMode):
    """Remembers the layout of each call's result. PyTorch does too, but its general key doubles a count's time."""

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
        if "convolution" in op.name():
            with self:
                results = as_on_a_card(op, args, [result] if isinstance(result, Tensor) else result)
            result = results[0] if isinstance(result, Tensor) else tuple(results)
        if key and isinstance(result, FakeTensor) and _key(result) and op is not torch.ops.aten._unsafe_view.default:
            self._layouts[key] = result.shape, result.stride(), result.dtype, result.fake_device
        return result


def _key(value: Any) -> Hashable | None:
    """All of an argument that a result's layout can depend on, or None if that is not known."""
    if isinstance(value, FakeTensor):
        is_ordinary = value.constant is None and value.fake_device.type == "cpu"
        return (value.shape, value.stride(), value.dtype, value.fake_device) if is_ordinary else None
    if isinstance(value, list | tuple):
        parts = tuple(map(_key, value))
        return None if None in parts else parts
    return repr(value) if isinstance(value, PLAIN) else None


def fake_copy(model: nn.Module, precision: Precision, mode: FakeTensorMode, device: torch.device) -> nn.Module:
    """Copy a model, with fake tensors for its parameters, its buffers and those that its modules hold."""
    held = [each for module in model.modules() for each in vars(module).values() if isinstance(each, Tensor)]
    stand_ins = {}
    with mode:
        for real in [*model.parameters(), *model.buffers(), *held]:
            fake = torch.empty_strided(real.shape, real.stride(), dtype=precision.dtype_for(real), device=device)
            stand_ins[id(real)] = nn.Parameter(fake, real.requires_grad) if isinstance(real, nn.Parameter) else fake
    return copy.deepcopy(model, stand_ins)
