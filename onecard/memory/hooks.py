"""Telling the hooks that only compute from those that may watch. Planning fires none of the second kind."""

import dis
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, ModuleType
from typing import Any

import torch
from torch import nn

KINDS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
PLAIN = (int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)


@dataclass(frozen=True)
class Silenced:
    """What a copy for planning has in place of a hook that may watch."""

    __code__: CodeType | None  # for messages

    def __call__(self, /, *args: Any) -> None:
        pass


def has_hooks(module: nn.Module) -> bool:
    return any(getattr(module, kind) or getattr(nn.modules.module, f"_global{kind}") for kind in KINDS)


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
