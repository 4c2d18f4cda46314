"""Deciding, once for each op and each signature of its arguments, whether and how it is deferred."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tag, Tensor
from torch.utils.flop_counter import flop_registry

from onecard._torch import (
    FAKE_LOGGER,
    DispatchKey,
    DispatchKeySet,
    FakeTensorMode,
    dispatch_keys,
    is_alias,
    is_composite,
    no_modes,
    schema_of,
    suggest_memory_format,
)
from onecard.capture.miniature import real_results
from onecard.capture.operators import Dispatched, Slot, fill
from onecard.capture.placeholder import Placeholder
from onecard.capture.specs import CHANNELS_LAST, HALVES, SMALL, TensorSpec, dense, is_channels_last, spec, spec_of
from onecard.capture.table import facts_of
from onecard.capture.values import LOCK, Value

aten, _default_dtype = torch.ops.aten, torch.get_default_dtype
_MOST_SIGNATURES = 2**17  # shapes that depend on the data would otherwise fill the RAM
_NUMBERS, _TENSORS = (int, float, bool), (Value, Tensor)
_ATOMS = frozenset([int, bool, type(None)])


class OpKind(Enum):
    """What a call does, which decides how it is recorded."""

    COMPUTE = auto()  # makes new tensors
    WRITE = auto()  # changes its first argument
    VIEW = auto()
    RESTRIDE = auto()  # changes its first argument's shape or strides
    FILL = auto()  # makes a tensor of one number, and reads no data
    DRAW = auto()  # makes random numbers, and reads no data
    NOW = auto()  # cannot wait
    COMPOSITE = auto()  # calls other ops. Autograd has done that already, except in inference mode.


class Signature(NamedTuple):
    """What is known of an op for arguments of given shapes, strides and types."""

    kind: OpKind
    operator: Any = None
    results: Sequence[Any] = ()  # a spec for each view. A result that is not a tensor is known without data.
    is_single: bool = True
    starts_recording: bool = False  # whether it is worth deferring although all its arguments are real
    device: torch.device | None = None  # of the results, if they can be deferred
    number: float | None = None  # that a fill is of, unless it is an argument
    reads_flags: bool = False  # whether `kernel_flags` may change its results


class _OpInfo:
    def __init__(self, op: Any) -> None:
        self.op, self.name = op, op.overloadpacket.__name__
        self.facts = facts_of(self.name)
        schema = schema_of(op).arguments
        # Flash attention's backward pass draws its mask again, by the samples' places, and is not tagged.
        self.is_random = Tag.nondeterministic_seeded in op.tags or any(each.name == "dropout_p" for each in schema)
        # On CUDA these write without ending copy-on-write, or on a stream that would not wait for that copy.
        is_fused = schema_of(op).is_mutable and self.name.startswith(("_foreach", "_fused", "_amp"))
        self.needs_own_memory = is_fused or op.namespace == "c10d"
        has_tensors = any("Tensor" in str(each.type) for each in schema) or self.name == "full"
        # A number that is an operand does not go into the signature, so it may change without a new plan.
        operands = {each.name for each in schema if re.search("number|Tensor|float", str(each.type))}
        if "upsample" in self.name:  # its scales say which rows it reads
            operands = set()
        operands -= {"ord"}  # it says how a norm's parts are merged
        self.operands = operands if has_tensors and not self.is_random else set()
        self.names = [each.name for each in schema]
        self.is_operand = [name in self.operands for name in self.names]
        self.written = [index for index, each in enumerate(schema) if each.alias_info and each.alias_info.is_write]
        self.is_composite = is_composite(op)


_infos: dict[int, _OpInfo] = {}
_signatures: dict[tuple[Any, ...], Signature] = {}


def info_of(op: Any) -> _OpInfo:
    """Return what an op's schema and tags say, whatever its arguments."""
    return _infos.get(id(op)) or _infos.setdefault(id(op), _OpInfo(op))


def signature_of(
    op: Any, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Any], numbers: list[Any]
) -> Signature:
    """Return a call's signature. Its tensors and its changeable numbers are appended to `tensors` and `numbers`."""
    info = _infos.get(id(op)) or info_of(op)
    key: list[Any] = [info, _default_dtype(), *kwargs]
    given, is_operand = args, info.is_operand
    if kwargs:
        given = (*args, *kwargs.values())
        is_operand = is_operand[: len(args)] + [n in info.operands for n in kwargs]
    for each, may_change in zip(given, is_operand):  # noqa: B905 (this loop is most of the recording's time)
        kind = type(each)
        if kind is Placeholder:
            tensors.append(each)
            key.append(each.tensor_spec)
        elif kind is Value:
            tensors.append(each)
            key.append(each.spec)
        elif kind is list or kind is tuple:
            key.append(tuple(each) if each and type(each[0]) in _NUMBERS else _key_of_list(each, tensors))
        elif may_change and kind in _NUMBERS:
            numbers.append(each)
            key.append(kind)
        elif kind in _ATOMS:
            key.append(each)
        elif isinstance(each, Tensor):
            tensors.append(each)
            key.append(_spec_if_plain(each))
        else:  # 1.0 equals 1, and a key would keep a storage alive
            key.append(kind if kind is torch.UntypedStorage else (kind, each))
    try:
        return _signatures[whole := tuple(key)]
    except KeyError:
        if len(_signatures) > _MOST_SIGNATURES:
            _signatures.clear()
        with LOCK, no_modes(), torch.inference_mode(False):
            return _signatures.setdefault(whole, _classify(info, args, kwargs, tensors, numbers))
    except TypeError:  # an argument is an object that only the kernel understands
        return Signature(OpKind.NOW)


def _key_of_list(items: Sequence[Any], tensors: list[Any]) -> tuple[Any, ...]:
    key = []
    for each in items:
        if isinstance(each, _TENSORS):
            tensors.append(each)
            each = _spec_if_plain(each)
        key.append(each)
    return tuple(key)


def _spec_if_plain(tensor: Any) -> TensorSpec | type:
    """Return a tensor's spec. For one that is sparse or has its own dispatch, return its type, which no op takes."""
    kind = type(tensor)
    if kind is Value or issubclass(kind, Placeholder):
        return tensor.spec if kind is Value else tensor.tensor_spec
    if dispatch_keys(tensor).raw_repr() not in _PLAIN_KEYS:
        return kind
    return spec(tensor.shape, tensor.stride(), 0, tensor.dtype, tensor.device)


def is_strided(tensor: Tensor) -> bool:
    """Return whether it is an ordinary dense tensor, and neither sparse nor a subclass."""
    return isinstance(_spec_if_plain(tensor), TensorSpec)


def _plain_keys() -> set[int]:
    """Return the dispatch keys of ordinary tensors on the CPU and on CUDA, made in inference mode or not."""
    keys, found = DispatchKey, set()
    for name in ("CPU", "CUDA"):
        own = DispatchKeySet(getattr(keys, name)) | DispatchKeySet(getattr(keys, f"Autocast{name}"))
        autograd = own | DispatchKeySet(getattr(keys, f"Autograd{name}"))
        found |= {own.raw_repr(), (autograd | DispatchKeySet(keys.ADInplaceOrView)).raw_repr()}
    return found


_PLAIN_KEYS = _plain_keys()


def _classify(
    info: _OpInfo, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Any], numbers: list[Any]
) -> Signature:
    op = info.op
    name = info.name
    specs = [_spec_if_plain(each) for each in tensors]
    inputs = [each for each in specs if isinstance(each, TensorSpec)]
    if info.is_composite:
        return Signature(OpKind.COMPOSITE)
    # Anybody else's op may run their Python, which must run once and now.
    is_known = op.namespace in ("aten", "onecard", "torchvision") and not info.facts.runs_now
    if len(inputs) < len(specs) or not is_known or info.written not in ([], [0]):
        return Signature(OpKind.NOW)
    if info.written and Tag.inplace_view not in op.tags and inputs[0].may_overlap:  # a copy would not overlap
        return Signature(OpKind.NOW)
    arguments = _with_slots(dict(zip(info.names, args, strict=False)) | kwargs, info.operands, len(tensors))
    if info.is_random and not ("attention" in name and not arguments.get("dropout_p")):
        is_like = len(inputs) == 1 and (name.endswith(("_", "_like")) or op is aten.bernoulli.p)
        return Signature(OpKind.DRAW if is_like else OpKind.NOW)

    try:
        with _quiet(), _fake_mode():
            fakes = [_fake(each) for each in inputs]
            result = Dispatched(op, arguments, len(args), inputs, ()).function(None, {})(*fakes, *numbers)
            is_single = not isinstance(result, tuple | list)
            results = [result] if is_single else list(result)
            source = info.facts.layout_of  # a later dropout would draw in another order if the layout were wrong
            if source is not None and results[0] is not None and results[0].is_cpu:
                layout = suggest_memory_format(fakes[source])
                results[0] = torch.empty_like(results[0], memory_format=layout)
            if name == "_scaled_dot_product_flash_attention_for_cpu":  # in torch 2.11 its fake sums are always float32
                results[1] = results[1].to(torch.promote_types(fakes[0].dtype, torch.float32))
            results = list(as_on_a_card(op, fakes, results))
    except Exception:  # the result depends on the data, or the arguments are wrong and the real op will say so
        return Signature(OpKind.NOW)
    made = [each for each in results if isinstance(each, Tensor)]
    if not made or any(x.layout is not torch.strided or x.is_conj() or x.is_neg() for x in made):
        return Signature(OpKind.NOW)
    outputs = [spec_of(each, each.storage_offset()) if isinstance(each, Tensor) else each for each in results]  # type: ignore[arg-type]
    if Tag.inplace_view in op.tags:
        return Signature(OpKind.RESTRIDE, None, outputs)
    if not info.written and (op.is_view or any(is_alias(a, b) for a in made for b in fakes)):
        is_simple = all(is_alias(each, fakes[0]) and each.dtype == fakes[0].dtype for each in made)
        return Signature(OpKind.VIEW, None, outputs, is_single) if is_simple else Signature(OpKind.NOW)
    is_large = sum(each.nbytes for each in made) > SMALL
    device = made[0].device
    if info.facts.is_fill:
        number = None if "full" in name else int("ones" in name)
        return Signature(OpKind.FILL, fill(outputs[0], name == "ones_like"), outputs, True, is_large, device, number)
    own: Any = [spec_of(each) if isinstance(each, Tensor) else None for each in results]
    if not info.is_random and not (own := real_results(Dispatched(op, arguments, len(args), inputs, own), numbers)):
        return Signature(OpKind.NOW)  # so that the error comes from the user's line
    own = [dense(inputs[0])] if info.written else own  # it will work on a copy
    starts = not info.written and (is_large or op.overloadpacket in flop_registry or info.facts.starts_recording)
    operator = Dispatched(op, arguments, len(args), inputs, own)
    reads_flags = starts or made[0].dtype not in [each.dtype for each in inputs]  # the default dtype is among those
    kind = OpKind.WRITE if info.written else OpKind.COMPUTE
    return Signature(kind, operator, outputs, is_single, starts, device, None, reads_flags)


def _with_slots(arguments: dict[str, Any], operands: set[str], tensors: int) -> dict[str, Any]:
    """Replace the tensors and the numbers that may change, in the order in which `signature_of` lists them."""
    tensor_slots, number_slots = (map(Slot, range(start, 2**31)) for start in (0, tensors))

    def slotted(each: Any, is_operand: bool) -> Any:
        if isinstance(each, Tensor | Value):
            return next(tensor_slots)
        if type(each) in (list, tuple):
            return [slotted(item, False) for item in each]
        return next(number_slots) if is_operand and type(each) in _NUMBERS else each

    return {name: slotted(each, name in operands) for name, each in arguments.items()}


_fake_mode = cache(FakeTensorMode)  # meta tensors would get some strides wrong, since those depend on the device


def _fake(like: TensorSpec) -> Tensor:
    """Make a fake tensor. Its storage is huge, since `as_strided` may read beyond the view."""
    memory = torch.empty(2**40, dtype=like.dtype, device=like.device)
    return memory.as_strided(like.shape, like.stride, like.offset)


@contextmanager
def _quiet() -> Iterator[None]:
    """Fake tensors log the errors that they raise."""
    logger = logging.getLogger(FAKE_LOGGER)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def as_on_a_card(op: Any, inputs: Sequence[Any], results: Sequence[Any]) -> Sequence[Any]:
    """Keep a half-precision convolution channels last, as cuDNN does. A CPU's answer depends on its instructions."""
    if op.overloadpacket not in (aten.convolution, aten.convolution_backward) or inputs[0].dtype not in HALVES:
        return results
    operands = inputs[:2] if op.overloadpacket is aten.convolution else inputs[1:3]
    if not any(is_channels_last(each) and not each.is_contiguous() for each in operands):
        return results
    layout = CHANNELS_LAST[inputs[0].ndim]
    return [each if each is None or each.ndim < 2 else torch.empty_like(each, memory_format=layout) for each in results]
