"""Taking a nest of arguments or results apart, and putting it together again around other tensors."""

import dataclasses
from collections.abc import Callable, Iterator
from enum import Enum
from functools import partial
from types import SimpleNamespace
from typing import Any

from torch import Size, Tensor
from torch.utils._pytree import tree_flatten

from onecard.memory.hooks import PLAIN


class Nest:
    """It holds on to no tensor. PyTorch's trees know the containers, and plain dataclasses are added here."""

    def __init__(self, tree: Any, tensors: list[Tensor]) -> None:
        """The tensors are appended to `tensors`, in order."""
        self.constants: list[Any] = []
        self._build = self._taken_apart(tree, tensors)

    @property
    def opaque(self) -> list[Any]:
        """The objects that might hide a tensor, or change."""
        return [each for each in self.constants if not isinstance(each, (*PLAIN, Enum, Size, slice, bytes))]

    def around(self, tensors: list[Tensor], constant: Callable[[Any], Any] = lambda each: each) -> Any:
        return self._build(iter(tensors), constant)

    def _taken_apart(self, tree: Any, tensors: list[Tensor]) -> Callable[[Iterator[Tensor], Any], Any]:
        leaves, spec = tree_flatten(tree, is_leaf=lambda each: isinstance(each, Size))
        self.constants.append(str(spec))
        builders: list[Callable[..., Any]] = []
        for leaf in leaves:
            if isinstance(leaf, Tensor):
                tensors.append(leaf)
                self.constants.append("tensor")
                builders.append(lambda given, _: next(given))
            elif (
                (dataclasses.is_dataclass(leaf) or isinstance(leaf, SimpleNamespace))
                and not isinstance(leaf, type)
                and hasattr(leaf, "__dict__")
            ):
                builders.append(partial(_with_fields, type(leaf), self._taken_apart(dict(vars(leaf)), tensors)))
            else:
                self.constants.append(leaf)
                builders.append(lambda _, constant, leaf=leaf: constant(leaf))
        return lambda given, constant: spec.unflatten([build(given, constant) for build in builders])


def _with_fields(kind: Any, fields: Callable[..., dict[str, Any]], *arguments: Any) -> Any:
    instance = kind.__new__(kind)
    vars(instance).update(fields(*arguments))
    return instance
