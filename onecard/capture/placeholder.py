"""The tensor that the user's code gets in place of a result that has not been computed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from onecard._torch import (
    DATA,
    DISABLED_TORCH_FUNCTION,
    dispatch_modes,
    in_backward,
    make_wrapper_subclass,
    never_compiled,
    no_function_modes,
    no_subclass_functions,
    on_setting_data,
    refuse_address,
    tree_leaves,
)
from onecard.capture.specs import TensorSpec, spec_of
from onecard.capture.subclasses import OWN_ATTRIBUTES, as_both
from onecard.capture.values import Storage


def lacked_memory(error: BaseException | None) -> bool:
    """Return whether an error says that compiled code has asked for a placeholder's address."""
    return any(each in str(error) for each in ("Cannot access data pointer", "data is not allocated yet"))


def _on_its_values(name: str) -> Callable[..., Any]:
    """Make a method that only reads, and that PyTorch runs without the dispatcher."""

    @never_compiled
    def method(self: "Placeholder", *args: Any, **kwargs: Any) -> Any:
        return getattr(self.lazy_storage.session.read(self), name)(*args, **kwargs)

    return method


def _on_its_memory(name: str) -> Callable[..., Any]:
    """Make a method that hands out the memory itself, which may then be written to."""

    @never_compiled
    def method(self: "Placeholder", *args: Any, **kwargs: Any) -> Any:
        real = self.lazy_storage.session.materialize(self)
        return getattr(real.requires_grad_(self.requires_grad), name)(*args, **kwargs)

    return method


class Placeholder(Tensor):
    """A tensor with a shape, strides and an autograd history. Its data is computed when something needs it."""

    tensor_spec: TensorSpec
    lazy_storage: Storage
    __torch_function__ = DISABLED_TORCH_FUNCTION

    @classmethod
    @never_compiled
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first = args[0] if args and isinstance(args[0], Placeholder) else placeholders_in((args, kwargs))[0]
        with no_subclass_functions():
            return first.lazy_storage.session.record(op, args, kwargs or {})

    @property
    def data(self) -> Tensor:
        return self._detached(DATA.__get__(self))

    @data.setter
    def data(self, other: Tensor) -> None:
        if not isinstance(other, Placeholder):
            return self.become(other)
        with no_function_modes():
            DATA.__set__(self, other)
        self.tensor_spec, self.lazy_storage = other.tensor_spec, other.lazy_storage
        return None

    def detach(self) -> Tensor:
        return self._detached(super().detach())

    def _detached(self, alias: Tensor) -> Tensor:
        """Give a result that the loop keeps its memory, so that it lets go of all that it was made from."""
        if isinstance(alias, Placeholder) and not in_backward() and not running_session():
            storage = alias.lazy_storage
            if not storage.session.backend.is_large(storage.nbytes):
                storage.session.materialize(alias)
        return alias

    def as_subclass(self, cls: Any) -> Any:
        """Return this tensor as another class. One with slots or its own `__torch_dispatch__` needs the data."""
        cls = getattr(cls, "user_class", cls)
        is_plain = cls.__torch_dispatch__ in (Tensor.__torch_dispatch__, Placeholder.__torch_dispatch__)
        if not is_plain or cls.__basicsize__ != Tensor.__basicsize__:
            return in_its_memory(self).as_subclass(cls)
        with no_subclass_functions():
            alias = torch.ops.aten.alias.default(self)
        if not isinstance(alias, Placeholder):
            return alias.as_subclass(Tensor if cls is Placeholder else cls)
        return alias if cls in (Tensor, Placeholder) else as_both(alias, cls)

    def become(self, real: Tensor) -> None:
        """Stand for a real tensor from now on."""
        self.tensor_spec = spec_of(real, real.storage_offset())  # type: ignore[arg-type]
        self.lazy_storage = Storage(self.lazy_storage.session, None, real.detach())
        self.point_at(real)

    def point_at(self, real: Tensor) -> None:
        """Take the real tensor's address, for code that reads it without the dispatcher."""
        with no_function_modes():
            DATA.__set__(self, real)

    item, tolist, __bool__, __int__, __index__, __float__, __complex__, __format__ = map(
        _on_its_values, ("item", "tolist", "__bool__", "__int__", "__index__", "__float__", "__complex__", "__format__")
    )
    numpy, data_ptr, untyped_storage, __dlpack__, apply_ = map(
        _on_its_memory, ("numpy", "data_ptr", "untyped_storage", "__dlpack__", "apply_")
    )

    const_data_ptr = _on_its_memory("const_data_ptr")

    def _as_leaf(self) -> Tensor:
        leaf = self.lazy_storage.session.read(self).clone().as_subclass(getattr(self, "user_class", Tensor))
        vars(leaf).update({key: each for key, each in vars(self).items() if key not in OWN_ATTRIBUTES})
        return leaf.requires_grad_(self.requires_grad)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        if self.grad_fn is None:
            return repr(self._as_leaf())
        return f"{repr(self.lazy_storage.session.read(self))[:-1]}, grad_fn=<{type(self.grad_fn).__name__}>)"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_leaf().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not self.is_leaf:
            return super().__deepcopy__(memo)  # which raises
        return memo.setdefault(id(self), self._as_leaf())


class _InItsMemory(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Placeholder) -> Tensor:
        return tensor.lazy_storage.session.materialize(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def in_its_memory(tensor: Placeholder) -> Tensor:
    """Return an ordinary tensor with a placeholder's memory and history."""
    return _InItsMemory.apply(tensor)


def _before_setting_data(tensor: Tensor, data: Tensor) -> None:
    """Give a placeholder its memory before a real tensor takes that for its own."""
    if isinstance(data, Placeholder) and not isinstance(tensor, Placeholder):
        data.lazy_storage.session.materialize(data)


on_setting_data(_before_setting_data)


def placeholder(like: TensorSpec, storage: Storage) -> Placeholder:
    """Return a placeholder with this layout, as a view of `storage`."""
    tensor: Any = make_wrapper_subclass(
        Placeholder, like.shape, like.stride, like.offset, None, like.dtype, torch.strided, like.device
    )
    tensor.tensor_spec, tensor.lazy_storage = like, storage
    refuse_address(tensor)
    return tensor


def placeholders_in(tree: Any) -> list[Placeholder]:
    """Return the placeholders in nested lists, tuples and dicts."""
    return [each for each in tree_leaves(tree) if isinstance(each, Placeholder)]


def running_session() -> Any:
    """Return the session that this thread's operations go to, or None."""
    modes = dispatch_modes()
    return next((mode.onecard_session for mode in modes if hasattr(mode, "onecard_session")), None)
