"""Running an operator that is given functions, such as `cond` or `flex_attention`, as a join."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor

from onecard._torch import disable_dynamo, no_dispatch_modes, swap_impls, tree_map_only
from onecard.capture.placeholder import Placeholder, in_its_memory
from onecard.capture.recorder import Session
from onecard.capture.specs import tensors_in


@disable_dynamo
def run_as_a_join(session: Session, op: Any, args: Any, kwargs: Any) -> Any:
    """Run the operator on real tensors. As in PyTorch, Dynamo finds the tensors that its functions close over."""
    session.commit()
    _accept_placeholders(op)
    args = args[:7] if op.name() == "flex_attention" else args  # the others are those tensors, and Dynamo adds them
    with ExitStack() as stack:
        for tensor in _placeholders_within_reach(args, kwargs):
            stack.enter_context(_made_ordinary(tensor))
        with no_dispatch_modes():
            results = torch.compile(lambda: op(*args, **kwargs), backend="eager", fullgraph=True)()
    for result in (each for each in tensors_in(results) if each.requires_grad):
        result.register_hook(lambda each: in_its_memory(each) if isinstance(each, Placeholder) else None)
    return results


@cache
def _accept_placeholders(op: Any) -> None:
    """Its backward pass calls it again, with objects that are placeholders once more."""
    op.py_impl(Placeholder)(lambda *args: op(*tree_map_only(Placeholder, in_its_memory, args)))


def _placeholders_within_reach(*roots: Any) -> list[Placeholder]:
    """Search containers, attributes and closures, but neither globals nor our own objects."""
    found, waiting = {}, list(roots)
    while waiting:
        if id(each := waiting.pop()) not in found:
            found[id(each)] = each
            if isinstance(each, FunctionType):
                waiting += each.__closure__, each.__defaults__
            elif not isinstance(each, Tensor | type | ModuleType) and not type(each).__module__.startswith("onecard."):
                waiting += gc.get_referents(each)
    return [each for each in found.values() if isinstance(each, Placeholder)]


@contextmanager
def _made_ordinary(tensor: Placeholder) -> Iterator[None]:
    """Let this very object be an ordinary tensor with the same memory and history, since Dynamo takes no other."""
    with torch.enable_grad():
        other, cls = in_its_memory(tensor), type(tensor)
    swap_impls(tensor, other)
    tensor.__class__ = Tensor  # type: ignore[assignment]
    try:
        yield
    finally:
        swap_impls(tensor, other)
        tensor.__class__ = cls
