"""Leaner forms of layers, applied from outside and only to a layer that is still the one they were proved for.

A rewrite holds a digest of the code and the layers that it stands in for. An edit to that code, a subclass, another
kernel size or a hook gives another digest, and then the layer runs as it is written.
"""

import ast
import hashlib
import inspect
import textwrap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from types import CodeType
from typing import Any

from torch import nn

from onecard._torch import WATCHER_STORES, disable_dynamo
from onecard.messages import notice
from onecard.step.patching import own_forward
from onecard.step.pickling import Hook

_GEOMETRY = ("kernel_size", "stride", "padding", "dilation", "groups", "padding_mode", "align_corners")


@dataclass(frozen=True)
class Rewrite:
    """`lean(layer, ...)` stands in for `layer.method(...)`, and so for `bypassed(layer)` too."""

    layer: type[nn.Module]
    method: str
    lean: Callable[..., Any]
    proved_for: tuple[str, ...]
    bypassed: Callable[[Any], Iterable[nn.Module]] = lambda layer: ()

    def digest(self, layer: nn.Module) -> str:
        """Hash the code and the parts of `layer` that this rewrite stands in for."""
        facts: list[Any] = [type(layer).__qualname__, *_code_of(type(layer), self.method)]
        for part in self.bypassed(layer):
            facts += [type(part).__qualname__, *_code_of(type(part), "forward"), has_hooks(part)]
            facts += [getattr(part, name, None) for name in _GEOMETRY] + [getattr(part, "bias", None) is None]
            facts.append(isinstance(own_forward(part), Applied | None))
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]

    @disable_dynamo
    def holds_for(self, layer: nn.Module) -> bool:
        """Return whether `layer` is still one that this rewrite was proved for."""
        try:
            return self.digest(layer) in self.proved_for
        except (AttributeError, LookupError, TypeError, OSError):  # it lacks a part, or its source cannot be read
            return False


def rewrite(layer: type[nn.Module], method: str, *proved_for: str, **options: Any) -> Callable[[Any], Rewrite]:
    """Return a decorator that makes a function the lean form of `layer.method`."""
    return lambda lean: Rewrite(layer, method, lean, proved_for, **options)


@dataclass(eq=False)
class Applied:
    """In a layer's `__dict__`. It looks at the layer at each call, since a hook may come at any time."""

    rewrite: Rewrite
    layer: nn.Module
    has_said: bool = False  # that the rewrite does not hold

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return getattr(type(self.layer), self.rewrite.method).__get__(self.layer)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.rewrite.holds_for(self.layer):
            return self.rewrite.lean(self.layer, *args, **kwargs)
        if not self.has_said:
            notice(f"{type(self.layer).__name__} is altered or hooked, so it runs as written, without its rewrite.")
            self.has_said = True
        return self.__wrapped__(*args, **kwargs)


def matches(model: nn.Module, rewrites: Iterable[Rewrite]) -> list[tuple[Any, nn.Module]]:
    """Return each rewrite with each layer of `model` that has its class."""
    return [(each, layer) for each in rewrites for layer in model.modules() if isinstance(layer, each.layer)]


def set_rewrites(model: nn.Module, rewrites: Iterable[Rewrite]) -> bool:
    """Make these the only rewrites that the model's layers have. Return whether any of them found a layer."""
    for layer in model.modules():
        for name in [name for name, each in vars(layer).items() if isinstance(each, Applied)]:
            del vars(layer)[name]
    for each, layer in (found := matches(model, rewrites)):
        vars(layer).setdefault(each.method, Applied(each, layer))  # unless somebody else has replaced the method
    return bool(found)


def has_hooks(module: nn.Module) -> bool:
    """Return whether a hook that is not onecard's would run when `module` does."""
    stores = [
        store
        for kind in WATCHER_STORES
        for store in (getattr(module, kind), getattr(nn.modules.module, f"_global{kind}"))
    ]
    return any(not isinstance(hook, Hook) for store in stores for hook in store.values())


def is_repeatable(network: nn.Module) -> bool:
    """Return whether its layers are stock ones that draw no random numbers, and no hook counts their calls."""
    return all(
        type(each).__module__.startswith(("torch.nn.modules", "timm.", "onecard.models"))
        and not (each.training and "drop" in type(each).__name__.lower())
        and not (has_hooks(each) or own_forward(each))
        for name, each in network.named_modules()
        if name
    )


def _code_of(kind: type, method: str) -> Iterator[Any]:
    """Yield the source of a method, and the functions, methods and constants that it names, except torch's."""
    waiting, seen = [getattr(kind, method)], set()
    # This runs at every call of the layer, for which `inspect.getattr_static` is too slow.
    attributes = {name: each for base in reversed(kind.__mro__) for name, each in vars(base).items()}
    while waiting:
        found = waiting.pop()
        if isinstance(found, int | float | str | tuple):
            yield found
        elif inspect.isfunction(found) and found not in seen and not found.__module__.startswith("torch"):
            seen.add(found)
            source, names = _parsed(found.__code__)
            yield source
            waiting += [found.__globals__.get(name, attributes.get(name)) for name in names]


@cache
def _parsed(code: CodeType) -> tuple[str, list[str]]:
    """Return a function's source without comments and layout, and the names in it."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    names = {getattr(node, "id", None) or getattr(node, "attr", "") for node in ast.walk(tree)}
    return ast.unparse(tree), sorted(name for name in names if not name.startswith("__"))
