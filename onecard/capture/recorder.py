"""Recording tensor operations in place of running them.

The recorder works below autograd. So hooks, custom functions, `retain_graph` and second derivatives need no code here:
autograd saves placeholders for backward, and its formulas are recorded when they run, like any other operations.

Only a placeholder may be out of date. A write to a real tensor is made at the line that asks for it, and so is all that
it depends on. Two kinds of write would break the graph at every layer, and so they do wait: to the buffers that are
called `running_*`, as BatchNorm's are, and autograd's sums in `.grad`. An operation that reads those gets new values.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from operator import call
from typing import Any

import torch
from torch import Tensor, nn

from onecard._torch import (
    address_of,
    backward_pass_id,
    base_of,
    call_composite,
    has_storage,
    is_accumulating,
    is_alias,
    kernel_flags,
    no_dispatch,
    no_dispatch_modes,
    no_function_modes,
    schema_of,
    storage_address,
    tree_leaves,
    tree_map_only,
    whole_dispatcher,
)
from onecard.capture import operators
from onecard.capture.decompositions import DECOMPOSITIONS
from onecard.capture.operators import Operator
from onecard.capture.origins import Origin, backward_origin, forward_origin
from onecard.capture.placeholder import Placeholder, placeholder, running_session
from onecard.capture.signatures import OpKind, Signature, info_of, is_strided, signature_of
from onecard.capture.specs import SMALL, TensorSpec, restrided, spec_of
from onecard.capture.values import BORROWED, LOCK, ON_CARD, Node, Role, Storage, Value, snapshot

aten = torch.ops.aten
RUN_AHEAD_EVERY = 32  # operations
_role = cache(Role)
_IS_SAME_SIZE, _DETACH, _reference = aten.is_same_size.default, aten.detach.default, weakref.ref
_TENSORS = frozenset([Tensor, nn.Parameter, Placeholder])
_ORDINARY, _DECOMPOSED = _TENSORS | {int, float, bool, list, type(None)}, Signature(OpKind.COMPUTE)
COMPUTE, WRITE, VIEW, RESTRIDE, FILL, NOW = map(
    OpKind.__getitem__, ("COMPUTE", "WRITE", "VIEW", "RESTRIDE", "FILL", "NOW")
)


class Backend:
    """What a session asks to compute its values. This one computes nothing: `step/backend.py` has the real one."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.pending: list[weakref.ref[Node]] = []  # the nodes that have not run

    def compute(
        self,
        session: "Session",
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

    def give_back(self, session: "Session") -> None:
        """Leave the tensors that were borrowed as they came."""

    def make_room(self, session: "Session", size: int) -> None:
        """Offload waiting values until `size` bytes of the card are free."""

    # Calls a function on the arguments that follow. A backend may free memory and call it again.
    with_room: Any = call

    def run_ahead(self) -> None:
        """Run the segments of the last step's plan that are ready. This is called every 32 operations."""

    def join_backward(self, session: "Session") -> None:
        """Note that the running backward pass has recorded something, which must be computed before it ends."""


class PendingWrite:
    """A change to a real tensor that has been recorded but not made. `old` is the tensor's snapshot until then."""

    def __init__(self, storage: Storage, old: Value) -> None:
        self.storage, self.old = storage, weakref.ref(old)


class Session:
    """The recording of one call, and of all that is later done with its placeholders."""

    def __init__(self, backend: Backend, samples: int | None = None, fixed: int = 0) -> None:
        """`fixed` is the bytes on the card that are this call's own and in no graph, such as its inputs."""
        self.fixed = fixed
        self.backend, self.device, self.samples = backend, backend.device, samples
        self.live = self.peak = 0  # the bytes that the same code would hold if it ran eagerly
        self.recorded = 0  # operations
        self.plans: list[Any] = []  # that have run for it
        self.module, self.block = "", 0  # which are running
        self.labels: list[tuple[str, int]] = []  # those of the calls around them
        self.blocks = 0  # calls of blocks so far
        self.writes: dict[int, PendingWrite] = {}  # by the address of a real tensor's storage
        self.model: nn.Module | None = None  # while it is running
        self._statistics = weakref.WeakSet[torch.UntypedStorage]()  # of its buffers that are called `running_*`
        self.learning: dict[int, weakref.ref[Tensor]] = {}  # the real tensors that will get gradients, by id
        self.refuses_hooks = False  # on its saved tensors
        self.shared_norm: Any = None  # if BatchNorm spans more than this call's samples
        self._copies = weakref.WeakValueDictionary[tuple[int, TensorSpec], Tensor]()  # the snapshots that were not free
        self._role = _role()
        self._origin: Origin | None = None
        self._flags = kernel_flags()

    def record(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], mode: Any = None) -> Any:
        """Record one operation or run it, and return what it returns.

        Args:
            mode: Given while the call is running. Later, operations on its placeholders come without it.
        """
        self.recorded += 1
        if not self.recorded % RUN_AHEAD_EVERY:
            self.backend.run_ahead()
        is_inside = mode is not None
        if op is _DETACH and (is_inside or args[0].requires_grad) and not torch.is_inference_mode_enabled():
            if not isinstance(base := args[0], Placeholder):
                return op(base)
            return placeholder(base.tensor_spec, base.lazy_storage)  # a third of all operations, so worth a shortcut
        tensors: list[Any] = []
        numbers: list[Any] = []
        decomposition = DECOMPOSITIONS.get(id(op))
        if decomposition and type(args[0]) is Placeholder and _ORDINARY.issuperset(map(type, args)):
            signature, tensors = _DECOMPOSED, [each for each in args if type(each) in _TENSORS]
        else:
            signature = signature_of(op, args, kwargs, tensors, numbers)
            decomposition = decomposition if decomposition and all(map(is_strided, tensors)) else None
        kind = signature.kind
        is_lazy = learns = False
        for tensor in tensors:
            if isinstance(tensor, Placeholder):
                if tensor.lazy_storage.value is None and kind is not RESTRIDE and kind is not NOW:
                    args, kwargs = tree_map_only(Placeholder, _real_if_it_is, (args, kwargs))
                    return self.record(op, args, kwargs, mode)
                is_lazy = True
            elif not is_lazy and self.writes:
                is_lazy = self._is_stale(tensor)
            learns = learns or tensor.requires_grad
        learns, is_backward = learns and torch.is_grad_enabled(), backward_pass_id() != -1
        may_wait = is_inside or is_backward or learns
        stays_lazy = may_wait or self._gains_from_waiting(tensors)

        if kind is VIEW or kind is RESTRIDE:
            if not isinstance(base := tensors[0], Placeholder):
                return op(*args, **kwargs)
            if stays_lazy or kind is RESTRIDE:
                return _viewed(base, signature)
        elif kind is OpKind.COMPOSITE and not any(each.is_nested for each in tensors):  # which have kernels
            with mode or nullcontext():
                return call_composite(op, *args, **kwargs)
        elif op is _IS_SAME_SIZE:
            return args[0].shape == args[1].shape
        elif kind is NOW and info_of(op).needs_own_memory:
            self.commit((args, kwargs))
            for tensor in filter(has_storage, tensors):
                tensor.data_ptr()
        if not (
            is_lazy or (is_inside and (decomposition or signature.starts_recording or (learns and kind is COMPUTE)))
        ):
            return op(*args, **kwargs)

        with LOCK:
            self._role = _role(learns, is_backward, self.block)
            self._origin = backward_origin() if is_backward else forward_origin(self.module, learns)
            if is_backward and not is_inside:
                self.backend.join_backward(self)
            if not stays_lazy:
                return self._run_now(op, args, kwargs, may_wait, shares_memory=True)
            if info_of(op).written and tensors and not self._may_write_later(tensors[0]):
                return self._run_now(op, args, kwargs, may_wait)
            if is_inside and signature.reads_flags and kernel_flags() != self._flags:  # which hold only for now
                return self._run_now(op, args, kwargs, may_wait)
            results = decomposition(self, *args) if decomposition and tensors[0].device == self.device else None
            if results is None and signature is _DECOMPOSED:
                signature = signature_of(op, args, kwargs, tensors := [], numbers)
            if results is not None:
                result = self._handed_out(results, len(results) == 1, may_wait)
            elif signature.device != self.device:
                if kind is not OpKind.DRAW or tensors[0].device != self.device:
                    return self._run_now(op, args, kwargs, may_wait)
                result = self._record_draw(op, args, kwargs, may_wait)
            elif kind is WRITE:
                self.assign(result := args[0], *self._emit_call(signature, tensors, numbers))
            else:
                result = self._handed_out(self._emit_call(signature, tensors, numbers), signature.is_single, may_wait)
            if not is_inside and self.writes:  # nothing would see a read of the stale tensor
                self.commit()
            if not may_wait:
                self.backend.give_back(self)
            return result

    def _gains_from_waiting(self, tensors: list[Tensor]) -> bool:
        """Return whether an operation outside any call and outside autograd should be recorded all the same.

        That keeps this call's large results in pieces. A sum over many calls must not wait, or it would hold them all.
        """
        sizes = (x.lazy_storage.nbytes if isinstance(x, Placeholder) else x.numel() * x.itemsize for x in tensors)
        if large := [each for each, size in zip(tensors, sizes, strict=True) if self.backend.is_large(size)]:
            return all(isinstance(each, Placeholder) and each.lazy_storage.session is self for each in large)
        return any(each.requires_grad for each in tensors)

    def _may_write_later(self, tensor: Tensor) -> bool:
        # Under a shared BatchNorm, what is written may depend on replicas that are not recorded yet.
        if isinstance(tensor, Placeholder) or self.shared_norm or is_accumulating():
            return True
        if self.model is None or not is_strided(tensor):
            return False
        if tensor.untyped_storage() not in self._statistics:  # a layer may have replaced its buffers
            named = (
                each for name, each in self.model.named_buffers() if name.rpartition(".")[2].startswith("running_")
            )
            self._statistics.update(each.untyped_storage() for each in named if type(each) is Tensor)
        return tensor.untyped_storage() in self._statistics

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
        if signature.kind is FILL:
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
                return self.value_of(_real_if_it_is(tensor))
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
        tensor = _real_if_it_is(tensor)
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

    def _handed_out(self, results: Sequence[Any], is_single: bool, may_wait: bool) -> Any:
        """Wrap values as placeholders; or compute them, where no backward pass would gain from waiting."""
        if may_wait or any(type(each) is Value and self.backend.is_large(each.spec.nbytes) for each in results):
            tensors = [placeholder(x.spec, Storage(self, x)) if type(x) is Value else x for x in results]
            if self.live > self.peak:
                self.peak = self.live
        else:
            self.backend.compute(self, [each for each in results if type(each) is Value])
            tensors = [snapshot(_whole(each)) if type(each) is Value else each for each in results]
        return tensors[0] if is_single else tuple(tensors)

    # Random numbers are drawn at once and for the whole batch, so that the generator moves as in the plain step

    def draw(self, like: Tensor, function: Callable[[Tensor], Tensor]) -> Value:
        """Return the value of a random function of a tensor's shape and strides."""
        self.backend.make_room(self, 2 * like.nbytes)
        drawn = function(self.backend.with_room(spec_of(like).empty))
        return self.backend.keep(Value(spec_of(drawn), [drawn]), is_idle=True)

    def _record_draw(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], may_wait: bool) -> Any:
        if "bernoulli" in op.name():  # a byte holds each of these
            mask = self.draw(args[0], lambda like: op(like, *args[1:], **kwargs).bool())
            (value,) = self.apply(aten._to_copy.default, mask, dtype=args[0].dtype)
        else:
            value = self.draw(args[0], lambda like: op(like, *args[1:], **kwargs))
        if not schema_of(op).is_mutable:
            return self._handed_out([value], True, may_wait)
        self.assign(args[0], value)
        return args[0]

    # Where real data is needed

    def _run_now(
        self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], may_wait: bool, shares_memory: bool = False
    ) -> Any:
        """Run an op on whole, real tensors, because Python needs its result or it cannot be recorded."""
        info, leaves = info_of(op), [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        shares_memory |= op.is_view or op.namespace not in ("aten", "torchvision")
        shares_memory |= info.name == "set_" or "batch_norm" in info.name
        named = dict(zip(info.names, args, strict=False)) | kwargs
        written = tree_leaves([named.get(info.names[index]) for index in info.written])
        lazy = [each for each in leaves if isinstance(each, Placeholder)]
        shared = {id(each) for each in (lazy if shares_memory else written)}
        needed = {id(each): each if id(each) in shared else self._no_more_than(each) for each in lazy}
        wanted = [each.lazy_storage.value for each in needed.values() if each.lazy_storage.value is not None]
        self.backend.compute(self, wanted, self._take_writes() if any(map(self._is_stale, leaves)) else ())
        for each in lazy:
            if id(each) in shared:
                self.materialize(each)
        reals = {key: self.read(each) for key, each in needed.items()}
        for leaf in leaves if may_wait else ():
            if not isinstance(leaf, Placeholder) and leaf.requires_grad:
                root = leaf if base_of(leaf) is None else base_of(leaf)
                self.learning[id(root)] = weakref.ref(root)
        # Some kernels save what backward needs only if an input requires a gradient.
        args, kwargs = tree_map_only(
            Placeholder, lambda x: reals[id(x)].requires_grad_(x.requires_grad), (args, kwargs)
        )
        # Kernels allocate before they write, but they may have drawn by then, and other people's may do anything.
        is_repeatable = op.namespace == "aten" and not info.is_random
        result = self.backend.with_room(partial(op, *args, **kwargs)) if is_repeatable else op(*args, **kwargs)
        for each in written:
            if isinstance(each, Placeholder) and info.name.startswith(("resize", "set_")) | (
                "out" in op.name().partition(".")[2]
            ):
                each.become(reals[id(each)])
        if info.written or op.is_view or not may_wait:
            return result
        return tree_map_only(Tensor, lambda each: self._deferred_again(each, reals.values()), result)

    def _no_more_than(self, tensor: Placeholder) -> Placeholder:
        """Return a small view of a large value as a copy, so that reading it leaves the rest in pieces."""
        base, like = tensor.lazy_storage.value, tensor.tensor_spec
        if base and self.backend.is_large(base.spec.nbytes) and 2 * like.numel < base.spec.numel:
            return self.holding(*self.apply(aten.clone.default, tensor))
        return tensor

    def _deferred_again(self, result: Tensor, inputs: Any) -> Tensor:
        """Turn a result into a placeholder, so that what follows is recorded and it can be offloaded."""
        is_plain = type(result) is Tensor and is_strided(result) and result.device == self.device
        if not is_plain or not (result.is_floating_point() or result.nbytes > SMALL):
            return result
        if result.untyped_storage().nbytes() != result.nbytes or any(is_alias(result, x) for x in inputs):
            return result
        return self.holding(self.backend.keep(Value(spec_of(result), [result])))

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
                (running or self).commit(real := _real_if_it_is(tensor))
                return real
            self.backend.compute(self, [value])
            return _strided(_whole(value), tensor.tensor_spec)

    def materialize(self, tensor: Placeholder) -> Tensor:
        """Give a placeholder and its views real memory for good, and return a real tensor in that memory."""
        with LOCK, unrecorded():
            storage = tensor.lazy_storage
            if (value := storage.value) is not None:
                self.backend.compute(self, [value])
                storage.real = snapshot(_whole(value))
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


def _whole(value: Value) -> Tensor:
    assert value.pieces is not None
    return restrided(value.pieces[0], value.spec.stride)


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.detach()[..., None].view(torch.uint8)


def _strided(base: Tensor, like: TensorSpec) -> Tensor:
    return base.as_strided(like.shape, like.stride, like.offset).detach()


def _real_if_it_is(tensor: Any) -> Tensor:
    if not isinstance(tensor, Placeholder) or tensor.lazy_storage.value is not None:
        return tensor
    return _strided(tensor.lazy_storage.real, tensor.tensor_spec)  # type: ignore[arg-type]


def _viewed(base: Placeholder, signature: Signature) -> Any:
    if signature.kind is OpKind.RESTRIDE:
        like = base.tensor_spec = signature.results[0]
        with no_dispatch():
            return aten.as_strided_(base, like.shape, like.stride, like.offset)
    if torch.is_inference_mode_enabled() and not base.is_inference():  # a view shares its base's version counter
        with torch.inference_mode(False):
            return _viewed(base, signature)
    if signature.is_single:
        return placeholder(signature.results[0], base.lazy_storage)
    return [placeholder(like, base.lazy_storage) for like in signature.results]
