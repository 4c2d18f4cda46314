"""The channels-last layout, in which tensor cores and oneDNN do convolutions without transposing."""

import torch
from torch import nn

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def to_channels_last(model: nn.Module) -> None:
    """Lay the kernels out so. A convolution's output follows its kernel, so the activations do too."""
    for parameter in model.parameters():
        if layout := _FORMATS.get(parameter.ndim):
            parameter.data = parameter.data.to(memory_format=layout)
