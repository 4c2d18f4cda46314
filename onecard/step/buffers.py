"""Keeping BatchNorm's running statistics, and other buffers, where the published run has them."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from onecard._torch import BatchNorm, buffers_of


def norm_layers(model: nn.Module) -> list[BatchNorm]:
    """Return a model's BatchNorm layers."""
    return [module for module in model.modules() if isinstance(module, BatchNorm)]


Buffers = dict[nn.Module, dict[str, Tensor]]


def buffers_that_are_read(model: nn.Module) -> Buffers:
    """Copy the buffers that a training pass may both change and depend on, as spectral normalisation's."""
    layers = [each for each in model.modules() if each.training and not isinstance(each, BatchNorm)]
    return {
        layer: {name: each.clone() for name, each in layer.named_buffers(recurse=False)}
        for layer in layers
        if buffers_of(layer)
    }


@contextmanager
def preserve_buffers(model: nn.Module, values: Buffers | None = None) -> Iterator[None]:
    """Let the layers that are training move throwaway copies of their buffers, or of these earlier `values`.

    They still run the same kernels and save the same tensors, as a checkpoint's replay requires.
    """
    held = [(layer, dict(buffers_of(layer))) for layer in model.modules() if layer.training and buffers_of(layer)]
    for layer, buffers in held:
        given = buffers | (values or {}).get(layer, {})
        buffers_of(layer).update({name: buffer.clone() for name, buffer in given.items() if buffer is not None})
    try:
        yield
    finally:
        for layer, buffers in held:
            buffers_of(layer).update(buffers)
