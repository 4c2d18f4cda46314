"""The channels-last layout, in which tensor cores do convolutions without transposing."""

import torch
from torch import nn

from onecard._torch import ConvNd
from onecard.capture.specs import CHANNELS_LAST
from onecard.device.precision import Precision

_QUICK_GROUP_WIDTHS = (1, 4, 8, 16, 32)  # the channels in a group for which cuDNN has channels-last kernels
_SLOWER_NORMS = nn.GroupNorm, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d


def wants_channels_last(setting: bool | str, model: nn.Module, precision: Precision, tensor_cores: bool) -> bool:
    """Resolve `memory.channels_last`. Published timings show it slower with some norms and with odd groups."""
    if isinstance(setting, bool):
        return setting
    convolutions = [module for module in model.modules() if isinstance(module, ConvNd)]
    return (
        precision.is_half
        and tensor_cores
        and any(each.weight.ndim in CHANNELS_LAST for each in convolutions)
        and all(each.groups == 1 or each.in_channels // each.groups in _QUICK_GROUP_WIDTHS for each in convolutions)
        and not any(isinstance(module, _SLOWER_NORMS) for module in model.modules())
    )


def lay_out(model: nn.Module, channels_last: bool) -> None:
    """Give the kernels a layout. A convolution's output follows its kernel, so the activations do too."""
    for parameter in model.parameters():
        if layout := CHANNELS_LAST.get(parameter.ndim):
            parameter.data = parameter.data.to(memory_format=layout if channels_last else torch.contiguous_format)
