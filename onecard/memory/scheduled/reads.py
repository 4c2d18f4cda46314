"""The Python values that a trace has frozen: attributes, globals and closures. It is stale once one of them changes."""

import dis
import gc
import inspect
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import CodeType, ModuleType
from typing import Any
from unittest.mock import patch

import numpy as np
from torch import Tensor, nn

from onecard.memory.hooks import KINDS, PLAIN, reach_of
from onecard.memory.rewriting import Applied
from onecard.memory.scheduled.refusal import is_user_s

OF_EVERY_MODULE = vars(nn.Module()).keys() - {"training"} | {"forward"}
Code = dict[CodeType, dict[str, Any]]  # the user's functions that ran, each with its globals
_NOTING: ContextVar["Reads | None"] = ContextVar("noting", default=None)


@dataclass
class Reads:
    """By name. What a trace never read, such as a count of steps, cannot make it stale."""

    of_modules: set[str] = field(default_factory=set)
    of_objects: set[str] = field(default_factory=lambda: {"__call__"})
    of_globals: dict[tuple[int, str], dict[str, Any]] = field(default_factory=dict)


@contextmanager
def reads_noted() -> Iterator[Reads]:
    def noted(module: nn.Module, name: str) -> Any:
        reads.of_modules.add(name)
        return object.__getattribute__(module, name)

    token = _NOTING.set(reads := Reads())
    try:
        with patch.object(nn.Module, "__getattribute__", noted):
            yield reads
    finally:
        _NOTING.reset(token)


def note(code: Code) -> None:
    if reads := _NOTING.get():
        for each, scope in code.items():
            reads.of_objects.update(each.co_names, (text for text in each.co_consts if isinstance(text, str)))
            names = (step.argval for step in dis.get_instructions(each) if step.opname == "LOAD_GLOBAL")
            reads.of_globals |= {(id(scope), name): scope for name in names}


def fingerprint(model: nn.Module, function: Callable[..., Any] | None, reads: Reads) -> object:
    """All that a trace of `function(model, ...)` depends on, but for the values of the model's tensors."""
    read, summary = reads.of_modules - OF_EVERY_MODULE, _Summary(reads.of_objects, model.modules())
    modules = tuple(
        (
            name,
            type(module),
            not isinstance(forward := vars(module).get("forward"), Applied | None) and id(forward),
            *((key, summary.of_attribute(value)) for key, value in vars(module).items() if key in read),
            *((key, summary.of_attribute(value)) for key, value in (module._parameters | module._buffers).items()),
            *((key, reach_of(hook)) for kind in KINDS for key, hook in getattr(module, kind).items()),
        )
        for name, module in model.named_modules(remove_duplicate=False)
    )
    return (
        modules,
        *(summary(each) for each in (function, *dict.fromkeys(map(type, model.modules())))),
        *(summary(scope.get(name)) for (_, name), scope in reads.of_globals.items()),
        *(tuple(getattr(nn.modules.module, f"_global{kind}")) for kind in KINDS),
    )


def as_text(value: Any) -> str | None:
    """Of a value that its text describes whole: a number, or a container of another kind, such as OmegaConf's."""
    is_foreign = isinstance(value, Mapping | Sequence) and items_in(value) is None
    return repr(value) if is_foreign or isinstance(value, (*PLAIN, np.generic)) else None


def items_in(value: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(value, dict):
        return value.items()
    return enumerate(value) if isinstance(value, list | tuple | set | deque) else None


class _Summary:
    """Follows the attributes that have one of `names`, and visits each object once."""

    def __init__(self, names: set[str], modules: Iterable[nn.Module]) -> None:
        self.names, self.seen = names, {id(each): each for each in modules}

    def of_attribute(self, value: Any) -> object:
        """A module's own tensor is an argument of the trace, so its value is free to change."""
        if isinstance(value, Tensor):
            return value.shape, value.stride(), value.dtype, value.device, value.requires_grad
        return self(value)

    def __call__(self, value: Any) -> object:
        if (text := as_text(value)) is not None:
            return text
        if isinstance(value, Tensor):
            return id(value), isinstance(value, nn.Parameter) or value.is_inference() or value._version
        if isinstance(value, np.ndarray):
            return hash(value.tobytes())
        value = getattr(value, "__func__", value) if inspect.ismethod(value) else value
        if id(value) in self.seen:
            return type(value)
        self.seen[id(value)] = value
        return callable(value) and id(value), *((key, self(each)) for key, each in self._inside(value))

    def _inside(self, value: Any) -> Iterable[tuple[Any, Any]]:
        if (items := items_in(value)) is not None:
            return items
        if inspect.isfunction(value):
            cells = (value.__closure__ or ()) if is_user_s(value.__code__.co_filename) else ()
            return enumerate(each for cell in cells for each in gc.get_referents(cell))  # a cell may be empty
        if isinstance(value, ModuleType) and not is_user_s(getattr(value, "__file__", None) or "<frozen>"):
            return []
        own = getattr(value, "__dict__", {})
        classes = value.__bases__ if isinstance(value, type) else (type(value),)
        return [*((key, own[key]) for key in sorted(own.keys() & self.names)), *enumerate(classes)]
