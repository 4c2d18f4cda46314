"""Saving and loading buffers with `persistent=False`. A state dict leaves them out, but training may change them."""

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from onecard.trainer.task.types import map_tensors

_as_built: WeakKeyDictionary[nn.Module, dict[str, Tensor]] = WeakKeyDictionary()


def remember_buffers(model: nn.Module) -> None:
    """Record the values that a newly built model has, with which `changed_buffers` compares."""
    _as_built[model] = _copy_non_persistent(model)


def changed_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Return the non-persistent buffers that have changed since the model was built."""
    built = _as_built[model]
    return {
        name: value
        for name, value in _copy_non_persistent(model).items()
        if name not in built or not torch.equal(value, built[name])
    }


def load_buffers(model: nn.Module, changed: Mapping[str, Tensor], may_resize: bool = True) -> None:
    """Set the non-persistent buffers to `changed`, and the others to the values that they were built with.

    Args:
        may_resize: Whether a buffer takes a value of another shape, as a cache does that has grown.
    """
    present = _copy_non_persistent(model)
    modules = dict(model.named_modules(remove_duplicate=False))
    for name, value in (_as_built[model] | dict(changed)).items():
        path, _, attribute = name.rpartition(".")
        if name in present and present[name].shape == value.shape:
            if not torch.equal(present[name], value):  # an expanded constant cannot be written to
                model.get_buffer(name).copy_(value)
        elif may_resize and path in modules:
            device = next(model.parameters()).device
            modules[path].register_buffer(attribute, value.to(device, copy=True), persistent=False)


def copy_to_host(tree: Any) -> Any:
    """Return nested lists and dicts with a detached copy, on the host, in place of each tensor."""
    return map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), tree)


def _copy_non_persistent(model: nn.Module) -> dict[str, Tensor]:
    persistent, buffers = model.state_dict().keys(), model.named_buffers(remove_duplicate=False)
    return copy_to_host({name: value for name, value in buffers if name not in persistent})
