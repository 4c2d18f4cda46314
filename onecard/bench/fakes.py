"""Fake tensors have shapes but no data, so counting a trick's step on them takes seconds and no memory."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from onecard._torch import FakeTensorMode
from onecard.capture.signatures import as_on_a_card
from onecard.device.precision import Precision


class FakeMode(FakeTensorMode):
    """PyTorch's mode for fake tensors, but a convolution's result has the layout that it would have on a card."""

    def __init__(self) -> None:
        super().__init__(allow_non_fake_inputs=True)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result: Any = super().__torch_dispatch__(op, types, args, kwargs or {})
        if "convolution" not in op.name():
            return result
        with self:
            if isinstance(result, Tensor):
                return as_on_a_card(op, args, [result])[0]
            return tuple(as_on_a_card(op, args, result))


def fake_copy(model: nn.Module, precision: Precision, mode: FakeTensorMode, device: torch.device) -> nn.Module:
    """Copy a model, with fake tensors for its parameters, its buffers and those that its modules hold."""
    held = [each for module in model.modules() for each in vars(module).values() if isinstance(each, Tensor)]
    stand_ins = {}
    with mode:
        for real in [*model.parameters(), *model.buffers(), *held]:
            fake = torch.empty_strided(real.shape, real.stride(), dtype=precision.dtype_for(real), device=device)
            stand_ins[id(real)] = nn.Parameter(fake, real.requires_grad) if isinstance(real, nn.Parameter) else fake
    return copy.deepcopy(model, stand_ins)
