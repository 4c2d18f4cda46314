"""The units of a network that may be recomputed: those that it marks, or else those that its structure suggests."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import nn

from onecard.capture.recorder import Session
from onecard.messages import UserError, some
from onecard.step.patching import replaced_forwards

_CONTAINERS = nn.Sequential | nn.ModuleList | nn.ModuleDict
_MOST_LAYERS = 16  # with weights. A larger unit would itself be the peak when it is recomputed.


def blocks_in(model: nn.Module) -> dict[str, nn.Module]:
    """Return a model's blocks by name."""
    marked = {name: module for name, module in model.named_modules() if vars(module).get("is_block")}
    return marked or dict(_units(model, ""))


def _units(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """Yield the outermost parts that have a few layers, such as a ResNet's residual blocks."""
    for name, child in module.named_children():
        inner = list(_units(child, f"{prefix}{name}."))
        layers = [each for each in child.modules() if next(each.parameters(recurse=False), None) is not None]
        is_called = not isinstance(child, torch.jit.ScriptModule) and type(child).forward is not nn.Module.forward
        first = next((each for each in child.modules() if not list(each.children())), None)
        # Checkpointing, which the benchmark applies to the same blocks, needs a block's input as it was.
        if is_called and len(layers) > 1 and not getattr(first, "inplace", False):
            is_a_list = isinstance(child, _CONTAINERS) and len(inner) > 1
            if not inner or (len(layers) <= _MOST_LAYERS and not is_a_list):
                inner = [(prefix + name, child)]
        yield from inner


def named_blocks(model: nn.Module, setting: str | Sequence[str]) -> list[str]:
    """Return the blocks that `memory.recompute` names: all, none, or those that match shell-style patterns."""
    if isinstance(setting, str):
        return list(blocks_in(model)) if setting == "all" else []
    blocks = list(blocks_in(model))
    for pattern in setting:
        if not any(fnmatchcase(name, pattern) for name in blocks):
            raise UserError(f"{pattern} in memory.recompute matches no block. The blocks are {some(blocks, 60)}.")
    return [name for name in blocks if any(fnmatchcase(name, pattern) for pattern in setting)]


def enter_module(session: Session | None, name: str, is_block: bool) -> None:
    """Label what is recorded from now on. Each call of a block that is to be recomputed gets a number."""
    if session is not None:
        session.labels.append((session.module, session.block))
        session.blocks += is_block
        session.module = name
        session.block = session.blocks if is_block else session.block


def leave_module(session: Session | None) -> None:
    """Go back to the labels from before `enter_module`."""
    if session is not None:
        session.module, session.block = session.labels.pop()


@contextmanager
def labelled(session: Session | None, model: nn.Module, recomputed: Sequence[str]) -> Iterator[None]:
    """Label a model's blocks for one pass."""

    def call(name: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        enter_module(session, name, name in recomputed)
        try:
            return forward(*args, **kwargs)
        finally:
            leave_module(session)

    blocks = {model.get_submodule(name): name for name in recomputed}
    with replaced_forwards({block: partial(call, name, block.forward) for block, name in blocks.items()}):
        yield
