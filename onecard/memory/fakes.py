"""Fake tensors have shapes but no data, so a step on them takes seconds and no memory."""

import copy

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode

from onecard.memory.precision import Precision
from onecard.step_types import Inputs, map_tensors

CPU = torch.device("cpu")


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
