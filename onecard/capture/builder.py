"""Turning operations on tensors, which change, into nodes on values, which do not; and reading values back as tensors.

    (doubled,) = builder.apply(aten.mul.Tensor, x, 2)  # a value, whose node reads a snapshot of x
    builder.assign(x, doubled)                         # a pending write, since x is a real tensor
    builder.commit()                                   # the backend computes the value, and writes it to x

`recorder.py` decides which operations come here.
"""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import call
from typing import Any

import torch
from torch import Tensor, nn

from onecard._torch import (
    address_of,
    base_of,
    has_storage,
    no_dispatch_modes,
    no_function_modes,
    storage_address,
    tree_leaves,
    whole_dispatcher,
)
from onecard.capture import operators
from onecard.capture.operators import Operator
from onecard.capture.origins import Origin
from onecard.capture.placeholder import Placeholder, placeholder, running_session
from onecard.capture.signatures import OpKind, Signature, signature_of
from onecard.capture.specs import TensorSpec, restrided, spec_of
from onecard.capture.values import BORROWED, LOCK, ON_CARD, Node, Role, Storage, Value, snapshot

_reference = weakref.ref


class Backend:
    """What a session asks to compute its values. This one computes nothing: `step/backend.py` has the real one."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.pending: list[weakref.ref[Node]] = []  # the nodes that have not run

    def compute(
        self,
        session: Any,
        wanted: Sequence[Value],
        writes: Sequence["PendingWrite"] = (),
        everything: bool = False,
    ) -> None:
        """Make the wanted values whole on the card, and do the writes. `everything` adds all pending nodes."""

    def may_tile(self, tensor: Tensor) -> bool:
        """Return whether a plan might cut this map into tiles."""
        return False

    def is_large(self, size: int) -> bool:
        """Return whether a tensor of so many bytes should stay in pieces for as long as it can."""
        return False

    def keep(self, value: Value, is_idle: bool = False) -> Value:
        """Count a value that was made outside a plan, and return it. An idle one may go to the host."""
        return value

    def borrow(self, tensor: Tensor, value: Value) -> None:
        """Note that a value is about to get a snapshot of a real tensor."""

    def give_back(self, session: Any) -> None:
        """Leave the tensors that were borrowed as they came."""

    def make_room(self, session: Any, size: int) -> None:
        """Offload waiting values until `size` bytes of the card are free."""

    # Calls a function on the arguments that follow. A backend may free memory and call it again.
    with_room: Any = call

    def run_ahead(self) -> None:
        """Run the segments of the last step's plan that are ready. This is called every 32 operations."""

    def join_backward(self, session: Any) -> None:
        """Note that the running backward pass has recorded something, which must be computed before it ends."""


class PendingWrite:
    """A change to a real tensor that has been recorded but not made. `old` is the tensor's snapshot until then."""

    def __init__(self, storage: Storage, old: Value) -> None:
        self.storage, self.old = storage, weakref.ref(old)


class GraphBuilder:
    """Makes one call's nodes, and keeps its pending writes.

    Args:
        samples: The size of the batch, if it is known.
        fixed: The bytes on the card that are this call's own and in no graph, such as its inputs.
    """

    def __init__(self, backend: Backend, samples: int | None, fixed: int) -> None:
        self.backend = backend
        self.device = backend.device
        self.samples = samples
        self.fixed = fixed
        self.live = self.peak = 0  # the bytes that the same code would hold if it ran eagerly
        self.writes: dict[int, PendingWrite] = {}  # by the address of a real tensor's storage
        self.learning: dict[int, weakref.ref[Tensor]] = {}  # the real tensors that will get gradients, by id
        self._copies = weakref.WeakValueDictionary[tuple[int, TensorSpec], Tensor]()  # the snapshots that were not free
        self._role = Role()
        self._origin: Origin | None = None

    def gradient_bytes(self) -> int:
        """Return the size of the gradients of the leaves that it has read."""
        tensors = [tensor for each in list(self.learning.values()) if (tensor := each()) is not None]
        return sum(each.numel() * each.itemsize for each in tensors if each.is_leaf)

    # Making nodes

    def apply(self, op: Any, *args: Any, **kwargs: Any) -> list[Any]:
        """Record an op on tensors or values, and return its values."""
        tensors: list[Any] = []
        numbers: list[Any] = []
        return self._emit_call(signature_of(op, args, kwargs, tensors, numbers), tensors, numbers)

    def _emit_call(self, signature: Signature, tensors: list[Any], numbers: list[Any]) -> list[Any]:
        operator = signature.operator
        if signature.kind is OpKind.FILL:
            return self.emit(operator, (), numbers if signature.number is None else (signature.number,))
        values = self.emit(operator, list(map(self.value_of, tensors, operator.inputs)), numbers)
        if None not in values:
            return values
        return [known if value is None else value for value, known in zip(values, signature.results, strict=True)]

    def emit(self, operator: Operator, inputs: Sequence[Value], numbers: Sequence[Any] = ()) -> list[Any]:
        """Add a node, and return the values that it will make."""
        node = Node(operator, inputs, numbers, self._role, origin := self._origin)
        values = [Value(like, None, ON_CARD, node, origin) if like else None for like in operator.outputs]
        node.outputs = [_reference(value) if value else None for value in values]
        self.backend.pending.append(_reference(node))
        return values

    def rename(self, value: Value, promised: Value) -> None:
        """Let the node that makes `value` make `promised` in its place, which other nodes read already."""
        assert value.node is not None
        promised.node, value.node.outputs = value.node, [weakref.ref(promised)]

    def holding(self, value: Value) -> Placeholder:
        """Return a placeholder for a value."""
        return placeholder(value.spec, Storage(self, value))

    def value_of(self, tensor: Any, like: TensorSpec | None = None) -> Value:
        """Return what a tensor holds now. `like` is its spec without the offset, if that is at hand."""
        kind = type(tensor)
        if kind is Value:
            return tensor
        if issubclass(kind, Placeholder):
            base, like = tensor.lazy_storage.value, tensor.tensor_spec
            if base is None:
                return self.value_of(real_if_it_is(tensor))
        else:
            root = tensor if (viewed := base_of(tensor)) is None or not viewed.requires_grad else viewed
            if learns := root.requires_grad:
                self.learning[id(root)] = _reference(root)
            if (
                viewed is not None
                and self.samples is None
                and tensor.ndim == 2 < viewed.ndim
                and not isinstance(viewed, nn.Parameter)
            ):
                self.samples = len(viewed)  # a linear layer gets the samples and their tokens as one axis
            if not (write := self._write_to(tensor)):
                value = Value(like or spec_of(tensor), None, BORROWED)
                self.backend.borrow(tensor, value)
                value.pieces = [self._snapshot(tensor, value.spec)]
                if type(tensor if viewed is None else viewed) is nn.Parameter:
                    value.weight = learns
                return value
            base, like = write.storage.value, spec_of(tensor, tensor.storage_offset())
        for view in () if like is base.spec else operators.views(base.spec, like):
            (base,) = self.emit(view, [base])
        return base

    def _snapshot(self, tensor: Tensor, like: TensorSpec) -> Tensor:
        """Return a copy of a real tensor. One that is not free, as of a mapped file, serves until the values change."""
        key = address_of(tensor), like
        if (copy := self._copies.get(key)) is not None and torch.equal(*map(_as_bytes, (copy, tensor))):
            return copy
        if address_of(copy := snapshot(tensor)) != key[0]:
            self._copies[key] = copy
            self.fixed += copy.untyped_storage().nbytes() * (copy.device == self.device)
        return copy

    def _write_to(self, tensor: Tensor) -> PendingWrite | None:
        """Return the write that waits for a real tensor's memory. One of another dtype is made now."""
        write = self.writes.get(storage_address(tensor))
        return self.commit() if write and write.storage.real.dtype != tensor.dtype else write  # type: ignore[union-attr, func-returns-value]

    def assign(self, tensor: Tensor, value: Value) -> None:
        """Give a tensor, and so its views, a new value. The old one stays for the nodes that read it."""
        tensor = real_if_it_is(tensor)
        if isinstance(tensor, Placeholder):
            storage, like, is_shared = tensor.lazy_storage, tensor.tensor_spec, False
        else:
            like, memory = spec_of(tensor, tensor.storage_offset()), tensor.untyped_storage()  # type: ignore[arg-type]
            write = self._write_to(tensor) or self._new_write(tensor, like, memory, value)
            storage, is_shared = write.storage, not memory.resizable()
        base = storage.value
        assert base is not None
        is_all = like is base.spec or (storage.real is None and like.is_dense and like.span == base.spec.span)
        if value.spec is not like or not is_all:
            (value,) = self.emit(operators.write_view(base.spec, like, value.spec), [base, value])
        storage.assign(value)
        if is_shared:  # NumPy may read it unseen
            self.commit()

    def _new_write(self, tensor: Tensor, like: TensorSpec, memory: torch.UntypedStorage, new: Value) -> PendingWrite:
        real = tensor.detach()  # which stays with this memory, even if the tensor's `.data` is replaced
        if not (like.is_dense and like.nbytes == memory.nbytes()):
            old = self.value_of(real := real.as_strided([memory.nbytes() // real.itemsize], [1], 0))
        elif new.node is not None and new.node.operator.is_in_place:
            old = new.node.inputs[0]
        else:
            old = new if new.spec is like else self.value_of(real, like)  # all of it is replaced
        return self.writes.setdefault(storage_address(real), PendingWrite(Storage(self, old, real), old))

    def _is_stale(self, tensor: Tensor) -> bool:
        return has_storage(tensor) and storage_address(tensor) in self.writes

    # Computing values

    def _take_writes(self) -> list[PendingWrite]:
        writes, self.writes = list(self.writes.values()), {}
        return writes

    def commit(self, only_for: Any = None) -> None:
        """Do the pending writes to real tensors. If tensors are given, do so only if one of those is affected."""
        with LOCK, unrecorded():
            tensors = (each for each in tree_leaves(only_for) if isinstance(each, Tensor))
            if only_for is None or any(map(self._is_stale, tensors)):
                self.backend.compute(self, (), self._take_writes())

    def finish(self, wanted: Sequence[Placeholder] = ()) -> None:
        """Compute all that is pending. The wanted tensors end whole on the card."""
        with LOCK, unrecorded():
            values = [each.lazy_storage.value for each in wanted if each.lazy_storage.value is not None]
            self.backend.compute(self, values, self._take_writes(), everything=True)

    def read(self, tensor: Placeholder) -> Tensor:
        """Return a placeholder's values as a real tensor, which must not be written to."""
        running = running_session()
        with LOCK, unrecorded(), whole_dispatcher():
            if (value := (tensor := self._no_more_than(tensor)).lazy_storage.value) is None:
                (running or self).commit(real := real_if_it_is(tensor))
                return real
            self.backend.compute(self, [value])
            return _strided(whole(value), tensor.tensor_spec)

    def _no_more_than(self, tensor: Placeholder) -> Placeholder:
        """Return a small view of a large value as a copy, so that reading it leaves the rest in pieces."""
        base, like = tensor.lazy_storage.value, tensor.tensor_spec
        if base and self.backend.is_large(base.spec.nbytes) and 2 * like.numel < base.spec.numel:
            return self.holding(*self.apply(torch.ops.aten.clone.default, tensor))
        return tensor

    def materialize(self, tensor: Placeholder) -> Tensor:
        """Give a placeholder and its views real memory for good, and return a real tensor in that memory."""
        with LOCK, unrecorded():
            storage = tensor.lazy_storage
            if (value := storage.value) is not None:
                self.backend.compute(self, [value])
                storage.real = snapshot(whole(value))
                storage.assign(None)
            tensor.point_at(real := self.read(tensor))
            return real


@contextmanager
def unrecorded() -> Iterator[None]:
    """Run operations without recording them. Other people's modes stay on, unless ours is among them."""
    with no_function_modes():
        if running_session():
            with no_dispatch_modes():
                yield
        else:
            yield


def whole(value: Value) -> Tensor:
    """Return the data of a value that is in one piece."""
    assert value.pieces is not None
    return restrided(value.pieces[0], value.spec.stride)


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.detach()[..., None].view(torch.uint8)


def _strided(base: Tensor, like: TensorSpec) -> Tensor:
    return base.as_strided(like.shape, like.stride, like.offset).detach()


def real_if_it_is(tensor: Any) -> Tensor:
    """Return a real tensor in place of a placeholder that has been materialised, and anything else as it is."""
    if not isinstance(tensor, Placeholder) or tensor.lazy_storage.value is not None:
        return tensor
    return _strided(tensor.lazy_storage.real, tensor.tensor_spec)  # type: ignore[arg-type]
