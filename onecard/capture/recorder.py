"""Recording tensor operations in place of running them.

The recorder works below autograd. So hooks, custom functions, `retain_graph` and second derivatives need no code here:
autograd saves placeholders for backward, and its formulas are recorded when they run, like any other operations.

Only a placeholder may be out of date. A write to a real tensor is made at the line that asks for it, and so is all that
it depends on. Two kinds of write would break the graph at every layer, and so they do wait: to the buffers that are
called `running_*`, as BatchNorm's are, and autograd's sums in `.grad`. An operation that reads those gets new values.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from onecard._torch import (
    backward_pass_id,
    base_of,
    call_composite,
    has_storage,
    is_accumulating,
    is_alias,
    kernel_flags,
    no_dispatch,
    schema_of,
    tree_leaves,
    tree_map_only,
)
from onecard.capture.builder import Backend, GraphBuilder, real_if_it_is, whole
from onecard.capture.decompositions import DECOMPOSITIONS
from onecard.capture.origins import backward_origin, forward_origin
from onecard.capture.placeholder import Placeholder, placeholder
from onecard.capture.signatures import OpKind, Signature, info_of, is_strided, signature_of
from onecard.capture.specs import SMALL, spec_of
from onecard.capture.values import LOCK, Role, Storage, Value, snapshot

aten = torch.ops.aten
RUN_AHEAD_EVERY = 32  # operations
_role = cache(Role)
_IS_SAME_SIZE, _DETACH = aten.is_same_size.default, aten.detach.default
_TENSORS = frozenset([Tensor, nn.Parameter, Placeholder])
_ORDINARY, _DECOMPOSED = _TENSORS | {int, float, bool, list, type(None)}, Signature(OpKind.COMPUTE)
COMPUTE, WRITE, VIEW, RESTRIDE, NOW = OpKind.COMPUTE, OpKind.WRITE, OpKind.VIEW, OpKind.RESTRIDE, OpKind.NOW


class Session(GraphBuilder):
    """The recording of one call, and of all that is later done with its placeholders."""

    def __init__(self, backend: Backend, samples: int | None = None, fixed: int = 0) -> None:
        super().__init__(backend, samples, fixed)
        self.recorded = 0  # operations
        self.plans: list[Any] = []  # that have run for it
        self.module, self.block = "", 0  # which are running
        self.labels: list[tuple[str, int]] = []  # those of the calls around them
        self.blocks = 0  # calls of blocks so far
        self.model: nn.Module | None = None  # while it is running
        self._statistics = weakref.WeakSet[torch.UntypedStorage]()  # of its buffers that are called `running_*`
        self.refuses_hooks = False  # on its saved tensors
        self.shared_norm: Any = None  # if BatchNorm spans more than this call's samples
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
            signature = _DECOMPOSED
            tensors = [each for each in args if type(each) in _TENSORS]
        else:
            signature = signature_of(op, args, kwargs, tensors, numbers)
            decomposition = decomposition if decomposition and all(map(is_strided, tensors)) else None
        kind = signature.kind
        is_lazy = learns = False
        for tensor in tensors:
            if isinstance(tensor, Placeholder):
                if tensor.lazy_storage.value is None and kind is not RESTRIDE and kind is not NOW:
                    args, kwargs = tree_map_only(Placeholder, real_if_it_is, (args, kwargs))
                    return self.record(op, args, kwargs, mode)
                is_lazy = True
            elif not is_lazy and self.writes:
                is_lazy = self._is_stale(tensor)
            learns = learns or tensor.requires_grad
        learns = learns and torch.is_grad_enabled()
        is_backward = backward_pass_id() != -1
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

    def _handed_out(self, results: Sequence[Any], is_single: bool, may_wait: bool) -> Any:
        """Wrap values as placeholders; or compute them, where no backward pass would gain from waiting."""
        if may_wait or any(type(each) is Value and self.backend.is_large(each.spec.nbytes) for each in results):
            tensors = [placeholder(x.spec, Storage(self, x)) if type(x) is Value else x for x in results]
            if self.live > self.peak:
                self.peak = self.live
        else:
            self.backend.compute(self, [each for each in results if type(each) is Value])
            tensors = [snapshot(whole(each)) if type(each) is Value else each for each in results]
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
        info = info_of(op)
        leaves = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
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

    def _deferred_again(self, result: Tensor, inputs: Any) -> Tensor:
        """Turn a result into a placeholder, so that what follows is recorded and it can be offloaded."""
        is_plain = type(result) is Tensor and is_strided(result) and result.device == self.device
        if not is_plain or not (result.is_floating_point() or result.nbytes > SMALL):
            return result
        if result.untyped_storage().nbytes() != result.nbytes or any(is_alias(result, x) for x in inputs):
            return result
        return self.holding(self.backend.keep(Value(spec_of(result), [result])))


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
