"""What a forward pass does in Python beside its tensor operations. A trace would do it once, or never."""

import random
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from onecard.memory.hooks import KINDS, is_traceable
from onecard.memory.scheduled.reads import OF_EVERY_MODULE, Code, as_text, items_in
from onecard.memory.scheduled.refusal import Unschedulable

_DEPTH = 3  # of containers and objects within an attribute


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


def require_copied(model: nn.Module, copy: nn.Module, code: Code) -> None:
    """A class may leave something out of its copies, as a Lightning module does its trainer."""
    names = {name for each in code for name in each.co_names}
    for (name, module), twin in zip(model.named_modules(), copy.modules(), strict=False):
        for key in vars(module).keys() & names - OF_EVERY_MODULE - {"process_group"}:
            if vars(module)[key] is not None and vars(twin).get(key) is None:
                what = f"a forward pass that reads {_path(name, key)}, which a copy of the model lacks"
                raise Unschedulable(what, "Pass what it needs as an argument, or wrap the network inside.")


class PythonState:
    """Taken before a fake copy's forward pass, to find afterwards what else that changed."""

    def __init__(self, model: nn.Module) -> None:
        self.modules = dict(model.named_modules())
        self.values = dict(self._values())
        self.buffers = {name: dict(module._buffers) for name, module in self.modules.items()}
        self.generators = random.getstate(), np.random.get_state()  # noqa: NPY002 (the global one is what is watched)

    def require_unchanged(self, has_samples: Callable[[Tensor], bool]) -> None:
        """A tensor that was assigned anew is changed in place instead, which the trace then has. Caches may fill."""
        python, numpy = self.generators
        if python != random.getstate() or not all(map(np.array_equal, numpy, np.random.get_state())):  # noqa: NPY002
            what = "a forward pass that draws from Python's or NumPy's generator, whose numbers a trace would freeze"
            raise Unschedulable(what, "Draw tensors with torch.")
        for path, new in self._values():
            old = self.values.get(path)
            if isinstance(new, Tensor):
                is_lost = new is not old and (new.grad_fn is not None or has_samples(new))
            else:
                is_lost = isinstance(old, str) and old != new
            if is_lost:
                what = f"a forward pass that sets {path}, which would keep its old value"
                raise Unschedulable(what, "Return that value from forward, or set it outside.")
            if isinstance(new, Tensor) and isinstance(old, Tensor) and _takes_its_place(new, old):
                old.copy_(new)
        for name, buffers in self.buffers.items():
            for key, old in buffers.items():
                new = self.modules[name]._buffers.get(key)
                if old is not None and new is not None and new is not old and new.shape == old.shape:
                    old.copy_(new.detach())
                elif new is not old and (old is not None or (new is not None and has_samples(new))):
                    what = f"a forward pass that replaces the buffer {_path(name, key)} by one of another shape"
                    raise Unschedulable(what, "If it is a cache, fill it with one call before wrapping.")

    def _values(self) -> Iterator[tuple[str, Any]]:
        for name, module in self.modules.items():
            # PyTorch's hooks for weight normalisation and pruning compute a weight anew for each pass.
            hooks = module._forward_pre_hooks.values()
            derived = {getattr(hook, key, None) for hook in hooks for key in ("name", "_tensor_name")}
            for key in vars(module).keys() - OF_EVERY_MODULE - derived:
                yield from _leaves(_path(name, key), vars(module)[key], _DEPTH)


def _takes_its_place(new: Tensor, old: Tensor) -> bool:
    return new is not old and (new.shape, new.dtype) == (old.shape, old.dtype)


def _leaves(path: str, value: Any, depth: int) -> Iterator[tuple[str, Tensor | str]]:
    """The tensors within a value, and its numbers as text."""
    if isinstance(value, Tensor):
        yield path, value
    elif value is not None and (text := as_text(value)) is not None:
        yield path, text
    elif depth and not isinstance(value, nn.Module | ModuleType | type):
        for key, each in items_in(value) or getattr(value, "__dict__", {}).items():
            yield from _leaves(_path(path, key), each, depth - 1)


def _path(name: str, key: Any) -> str:
    return f"{name}.{key}".lstrip(".")
