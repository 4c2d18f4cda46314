"""Keeping BatchNorm's running statistics where the published run has them."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm


def norm_layers(model: nn.Module) -> list[_BatchNorm]:
    return [module for module in model.modules() if isinstance(module, _BatchNorm)]


@contextmanager
def held_statistics(model: nn.Module) -> Iterator[None]:
    """Let the layers that are training move throwaway copies of their buffers.

    They still run the same kernels and save the same tensors, as a checkpoint's replay requires.
    """
    held = [(layer, dict(layer._buffers)) for layer in norm_layers(model) if layer.training]
    for layer, buffers in held:
        layer._buffers.update({name: buffer.clone() for name, buffer in buffers.items() if buffer is not None})
    try:
        yield
    finally:
        for layer, buffers in held:
            layer._buffers.update(buffers)
