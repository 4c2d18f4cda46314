"""Applying a saving from outside: a module's `forward` is replaced for a while, and its class never knows."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn


class _Patch(partial[Any]):
    earlier: Callable[..., Any] | None


@contextmanager
def replaced_forwards(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Give some modules another `forward` meanwhile."""
    patches = {module: _Patch(forward) for module, forward in forwards.items()}
    for module, patch in patches.items():
        patch.earlier, vars(module)["forward"] = vars(module).get("forward"), patch
    try:
        yield
    finally:
        for module, patch in patches.items():
            del vars(module)["forward"]
            vars(module).update({"forward": patch.earlier} if patch.earlier else {})


def own_forward(module: nn.Module) -> Callable[..., Any] | None:
    """Return the `forward` that an instance has in place of its class's, beneath any of these replacements."""
    forward = vars(module).get("forward")
    while isinstance(forward, _Patch):
        forward = forward.earlier
    return forward
