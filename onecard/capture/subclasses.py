"""Placeholders that are also of the user's own class, such as MONAI's `MetaTensor` or torchvision's `Image`.

Such a class turns each result into its own by `as_subclass`. A placeholder then gets a class that derives from both.
"""

from functools import cache
from typing import Any

from torch import Tensor

OWN_ATTRIBUTES = "tensor_spec", "lazy_storage"
# Those attributes, by the tensor's id. They cannot be in its `__dict__`, which MONAI copies from tensor to tensor.
_attributes: dict[int, dict[str, Any]] = {}


def as_both(placeholder: Tensor, cls: type[Tensor]) -> Tensor:
    """Change a new placeholder's class in place, and return it."""
    _attributes[id(placeholder)] = {name: vars(placeholder).pop(name) for name in OWN_ATTRIBUTES}
    placeholder.__class__ = _derived(cls, type(placeholder))
    return placeholder


@cache
def _derived(cls: Any, placeholder_class: Any) -> Any:
    class LikeTheUsersClass(type(cls)):  # type: ignore[misc]
        """Makes `type(x)` equal to the user's class, as the keys of torchvision's transforms need."""

        __eq__, __hash__ = lambda own, other: other is own or other is cls, lambda _: hash(cls)
        __instancecheck__, __subclasscheck__ = lambda _, x: isinstance(x, cls), lambda _, x: issubclass(x, cls)

    class Both(cls, placeholder_class, metaclass=LikeTheUsersClass):  # type: ignore[misc]
        user_class = cls
        tensor_spec, lazy_storage = map(_kept_outside, OWN_ATTRIBUTES)

        def __new__(_, *args: Any, **kwargs: Any) -> Any:
            return cls(*args, **kwargs)

        def __del__(self, forget: Any = _attributes.pop) -> None:
            forget(id(self), None)

        @staticmethod
        def __torch_function__(function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            types = tuple(getattr(each, "user_class", each) for each in types)
            return cls.__torch_function__(function, types, args, kwargs or {})

        @property
        def __torch_dispatch__(self) -> Any:
            """PyTorch asks for this when `real.as_subclass(type(x))` makes a tensor, which is no placeholder."""
            if id(self) not in _attributes:
                self.__class__ = cls
            return (placeholder_class if id(self) in _attributes else cls).__torch_dispatch__

    Both.__name__ = Both.__qualname__ = cls.__name__
    return Both


def _kept_outside(name: str) -> property:
    return property(
        lambda self: _attributes[id(self)][name], lambda self, new: _attributes[id(self)].update({name: new})
    )
