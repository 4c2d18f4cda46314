"""Telling the hooks that only compute from those that may watch. Planning fires none of the second kind."""

import dis
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

KINDS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
PLAIN = (int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)


def is_traceable(kind: str, hook: Callable[..., Any]) -> bool:
    """PyTorch's own are those of weight normalisation and pruning."""
    is_pytorch_s = type(hook).__module__.startswith("torch.nn.utils")
    return is_pytorch_s or ("forward" in kind and reach_of(hook) is not None)


def reach_of(hook: Callable[..., Any]) -> tuple[Any, ...] | None:
    """The outside values that a function uses, or None if it might change something or show it."""
    if not inspect.isfunction(hook):
        return None
    found = inspect.getclosurevars(hook)
    values = *found.nonlocals.values(), *found.globals.values(), *(hook.__defaults__ or ())
    stores = any(each.opname in ("STORE_DEREF", "STORE_GLOBAL", "STORE_ATTR") for each in dis.get_instructions(hook))
    nests = any(inspect.iscode(each) for each in hook.__code__.co_consts)  # whose reach is not listed
    is_harmless = all(
        isinstance(each, PLAIN)
        or (isinstance(each, ModuleType) and each.__name__.partition(".")[0] in ("torch", "math"))
        for each in values
    )
    return (
        values
        if is_harmless and not (stores or nests or found.builtins.keys() & {"print", "open", "setattr"})
        else None
    )
