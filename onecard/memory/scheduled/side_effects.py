"""What a forward pass does in Python beside its tensor operations. A trace would do it once, or never."""

import random
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
from torch import Tensor, nn

from onecard.memory.hooks import KINDS, PLAIN, is_traceable, reach_of
from onecard.memory.rewriting import Applied
from onecard.memory.scheduled.refusal import Unschedulable

_OF_EVERY_MODULE = vars(nn.Module()).keys() - {"training"} | {"forward"}


def require_traceable_hooks(model: nn.Module, with_its_own: bool) -> None:
    modules = [(name or "the model", each) for name, each in model.named_modules() if name or with_its_own]
    stores = [(name, kind, getattr(each, kind)) for name, each in modules for kind in KINDS]
    stores += [("every module", kind, getattr(nn.modules.module, f"_global{kind}")) for kind in KINDS]
    for name, kind, hook in ((name, kind, hook) for name, kind, store in stores for hook in store.values()):
        if not is_traceable(kind, hook):
            code = getattr(hook, "__code__", None)
            line = f" ({code.co_filename}, line {code.co_firstlineno})" if code else ""
            what = f"the hook on {name}{line}, which may keep or count what it sees, and would never see a whole batch"
            raise Unschedulable(what, "Remove it, or return those tensors from forward.")


@contextmanager
def attributes_read() -> Iterator[set[str]]:
    """Their names, of any module. What a trace never read, such as a count of steps, cannot make it stale."""
    names: set[str] = set()

    def noted(module: nn.Module, name: str) -> Any:
        names.add(name)
        return object.__getattribute__(module, name)

    with patch.object(nn.Module, "__getattribute__", noted):
        yield names


def fingerprint(model: nn.Module, read: set[str]) -> Hashable:
    """All of a model that a trace depends on, but for its tensors' values."""
    read = read - _OF_EVERY_MODULE
    return tuple(
        (
            name,
            type(module),
            not isinstance(forward := vars(module).get("forward"), Applied | None) and id(forward),
            *((key, _summary(value)) for key, value in vars(module).items() if key in read),
            *(
                (key, _summary(value))
                for store in (module._parameters, module._buffers)
                for key, value in store.items()
            ),
            *((key, reach_of(hook)) for kind in KINDS for key, hook in getattr(module, kind).items()),
        )
        for name, module in model.named_modules(remove_duplicate=False)
    ), *(tuple(getattr(nn.modules.module, f"_global{kind}")) for kind in KINDS)


def _summary(value: Any, depth: int = 0) -> Hashable:
    if isinstance(value, PLAIN):
        return repr(value)
    if isinstance(value, Tensor):  # one inside a list is copied into the trace, so its value matters too
        return (
            value.shape,
            value.stride(),
            value.dtype,
            value.device,
            value.requires_grad,
            depth and (id(value), value._version),
        )
    if depth > 2 or callable(value):
        return id(getattr(value, "__func__", value))
    if isinstance(value, np.ndarray):
        return hash(value.tobytes())
    items = (
        value.items()
        if isinstance(value, dict)
        else enumerate(value)
        if isinstance(value, list | tuple | set)
        else getattr(value, "__dict__", {}).items()
    )
    return tuple((key, _summary(each, depth + 1)) for key, each in items)


class PythonState:
    """Taken before a fake copy's forward pass, to find afterwards what else that changed."""

    def __init__(self, model: nn.Module) -> None:
        self.modules = dict(model.named_modules())
        self.attributes = {(name, key): _state_of(value) for name, key, value in self._attributes()}
        self.buffers = {name: dict(module._buffers) for name, module in self.modules.items()}
        self.generators = random.getstate(), np.random.get_state()  # noqa: NPY002 (the global one is what is watched)

    def require_unchanged(self, has_samples: Callable[[Tensor], bool]) -> None:
        """A buffer that was assigned anew is changed in place instead, which the trace then has."""
        python, numpy = self.generators
        if python != random.getstate() or not all(map(np.array_equal, numpy, np.random.get_state())):  # noqa: NPY002
            what = "a forward pass that draws from Python's or NumPy's generator, whose numbers a trace would freeze"
            raise Unschedulable(what, "Draw tensors with torch.")
        for name, key, value in self._attributes():
            before, held = self.attributes.get((name, key)), value if isinstance(value, list | tuple) else [value]
            held = list(value.values()) if isinstance(value, dict) else held
            keeps = any(isinstance(each, Tensor) and has_samples(each) for each in held)
            if keeps or (before is not None and isinstance(value, PLAIN) and before != _state_of(value)):
                what = f"a forward pass that sets {f'{name}.{key}'.lstrip('.')}, which would keep its old value"
                raise Unschedulable(what, "Return that value from forward, or set it outside.")
        for name, buffers in self.buffers.items():
            for key, old in buffers.items():
                new = self.modules[name]._buffers.get(key)
                if old is not None and new is not None and new is not old and new.shape == old.shape:
                    old.copy_(new.detach())
                elif new is not old and (old is not None or (new is not None and has_samples(new))):
                    what = (
                        f"a forward pass that replaces the buffer {f'{name}.{key}'.lstrip('.')} by one of another shape"
                    )
                    raise Unschedulable(what, "If it is a cache, fill it with one call before wrapping.")

    def _attributes(self) -> Iterator[tuple[str, str, Any]]:
        for name, module in self.modules.items():
            yield from ((name, key, value) for key, value in vars(module).items() if key not in _OF_EVERY_MODULE)


def _state_of(value: Any) -> str | None:
    return repr(value) if isinstance(value, PLAIN) and value is not None else None
