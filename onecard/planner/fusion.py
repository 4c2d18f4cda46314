"""Choosing which steps share a kernel, so that the values between them are never written to memory.

The planner draws each kernel's borders itself, and Inductor only writes its code. So a plan knows the kernels that will
run, the bytes that they move and the buffers that they fill. A *fused* step is pointwise steps on one shape, which may
end in one reduction. There are two passes:

1. `inline`, on the program: a value is computed inside each kernel that reads it, if that reads no more than before.
2. `fuse`, on each segment: neighbouring steps are merged.
"""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import torch

from onecard.capture.operators import Dispatched, Operator
from onecard.capture.pieces import piece_spec
from onecard.capture.specs import TensorSpec
from onecard.planner.program import Action, Step, Var
from onecard.planner.work import Work

# Inductor writes these as code of its own. For others it may call ATen's kernels, in buffers that no plan has counted.
POINTWISE = re.compile(
    r"add|r?sub|mul|div|neg|abs|sgn|sign|reciprocal|r?sqrt|pow|exp|log|log1p|sin|cos|erf|lerp|addcmul|addcdiv"
    r"|clamp(_min|_max)?|maximum|minimum|where|masked_fill|eq|ne|[gl][te]|(logical|bitwise)_(and|or|not)"
    r"|relu|threshold(_backward)?|(sigmoid|tanh|silu|gelu|elu|mish|softplus|leaky_relu|hard(swish|tanh))(_backward)?"
    r"|hardsigmoid"  # not its backward, whose ATen kernel rounds 1/6 to float32 even in float64
    r"|_to_copy|clone|native_dropout_backward|normalise|frozen_norm|input_gradient|statistics"
)
REDUCTIONS = re.compile(r"sum|mean|chunk_moments|gradient_sums")
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.bool)
_INTEGERS = (torch.uint8, torch.int16, torch.int32, torch.int64)
_COMPARISONS = re.compile(r"eq|ne|[gl][te]")
_READS_INTEGERS = re.compile(r"eq|ne|[gl][te]|_to_copy")
_MOST_STEPS = 24  # in a kernel, beyond which it would run short of registers and be slow to compile
_MOST_INLINED = 6  # steps behind one value
# Inductor cuts a reduction in two, and gives each sum a second kernel, unless it is short or has many results.
_SHORT, _MANY_RESULTS = {True: 8192, False: 128}, {True: 56, False: 1792}  # by whether it runs along memory


@lru_cache(2**16)
def shape_of(operator: Operator | None) -> tuple[int, ...] | None:
    """Return the shape that an operator's kernel loops over, or None if it is not fused."""
    if not isinstance(operator, Dispatched) or not operator.inputs or operator.arguments.get("rounding_mode"):
        return None
    name, tensors = operator.name.removesuffix("_"), [*operator.inputs, *filter(None, operator.outputs)]
    # Generated code does not wrap integers around as ATen does, so it may only compare or convert them.
    numbers = tensors[len(operator.inputs) :] if _READS_INTEGERS.fullmatch(name) else tensors
    if len({each.device for each in tensors}) > 1 or any(each.dtype not in _DTYPES for each in numbers):
        return None
    if any(each.dtype not in _DTYPES + _INTEGERS for each in tensors):
        return None
    if not all(each.is_dense for each in operator.outputs if each):
        return None
    like = operator.inputs[0] if REDUCTIONS.fullmatch(name) else operator.outputs[0]
    is_known = POINTWISE.fullmatch(name) or REDUCTIONS.fullmatch(name)
    return like.shape if like and like.numel > 1 and is_known else None


def _shape(step: Step) -> tuple[int, ...] | None:
    return shape_of(step.operator) if step.action is Action.CALL and not step.role.varies else None


def _reduces(step: Step) -> bool:
    return REDUCTIONS.fullmatch(step.name) is not None


def _is_pointwise(step: Step | None) -> bool:
    return step is not None and _shape(step) is not None and len(step.makes) == 1 and not _reduces(step)


def compares(step: Step) -> bool:
    """Whether it may test a map against its own maximum or the like. One made again might be rounded otherwise."""
    return bool(_COMPARISONS.fullmatch(step.name)) and sum(var.spec.dtype.is_floating_point for var in step.reads) == 2


def _share_a_loop(first: Step, second: Step) -> bool:
    return _shape(first) == _shape(second) and (first.chunks, _cut(first)) == (second.chunks, _cut(second))


def _cut(step: Step) -> object:
    return (step.reads if _reduces(step) else step.makes)[0].cuts


def _bytes(var: Var) -> int:
    """Of one chunk. An expanded tensor is read from the cache."""
    like = piece_spec(var.spec, var.cuts, var.chunks.largest) if var.chunks and var.cuts else var.spec
    return _elements(like) * like.dtype.itemsize


@lru_cache(2**16)
def _elements(like: TensorSpec) -> int:
    return math.prod(side for side, step in zip(like.shape, like.stride, strict=True) if step)


def _inlined_steps(step: Step) -> list[Step]:
    """Return the inlined steps that a step's kernel runs first, in order, and then the step."""
    makers = (var.maker for var in step.reads if var.maker and var.maker.is_inlined)
    return list(dict.fromkeys([*(each for maker in makers for each in _inlined_steps(maker)), step]))


def _maps(step: Step) -> set[Var]:
    """Return the values of a step's full shape that its kernel reads from memory."""
    elements = math.prod(_shape(step) or ())
    reads = (var for each in _inlined_steps(step) for var in each.reads)
    return {var for var in reads if not (var.maker and var.maker.is_inlined) and _elements(var.spec) == elements}


def inline(steps: Sequence[Step]) -> list[Step]:
    """Mark the steps that are run again inside each kernel that reads their result, so that it is never stored.

    BatchNorm's backward pass shows both cases. It reads the layer's input `x` in any case. So ReLU's mask is made from
    `x`, although the next convolution needs ReLU's result stored. And then ReLU's gradient is not stored either.
    """
    readers: dict[Var, list[Step]] = defaultdict(list)
    for step in steps:
        for var in dict.fromkeys(step.reads):
            readers[var].append(step)
    result: list[Step] = []
    for step in steps:
        users = readers[made := step.makes[0]] if _is_pointwise(step) else []
        if users and not made.is_wanted and all(_share_a_loop(step, user) for user in users):
            at_hand = [_maps(user) - {made} for user in users]
            result += _made_again(step, set.intersection(*at_hand))
            needs = _maps(step)
            is_free = all(sum(map(_bytes, needs - each)) <= _bytes(made) for each in at_hand)
            step.is_inlined = is_free and len(_inlined_steps(step)) <= _MOST_INLINED
        result.append(step)
    return result


def _made_again(reader: Step, at_hand: set[Var]) -> list[Step]:
    """Give a step copies of the steps that make one of its inputs from values that its kernel reads anyway."""
    copies: list[Step] = []

    def again(var: Var, budget: int) -> Var | None:
        step = var.maker
        if var in at_hand or _elements(var.spec) < reader.makes[0].spec.numel:
            return var
        if step is None or not budget or compares(step) or not (_is_pointwise(step) and _share_a_loop(step, reader)):
            return None
        reads = [again(each, budget - 1) for each in step.reads]
        if None in reads:
            return None
        copy = replace(step, reads=tuple(reads), makes=(replace(var, number=None, is_wanted=False),))  # type: ignore[arg-type]
        copy.is_inlined, copy.segment = True, reader.segment
        copies.append(copy)
        return copy.makes[0]

    reader.reads = tuple(
        again(var, _MOST_INLINED // 2) or var if at_hand and not compares(reader) else var for var in reader.reads
    )
    needed = set(_inlined_steps(reader))
    return [each for each in copies if each in needed]


def fuse(steps: Sequence[Step], departures: Sequence[Var]) -> list[Step]:
    """Merge a segment's steps into fused ones. Each runs where the last of its parts did."""
    groups: list[list[Step]] = []  # in reverse order, and each from its last step
    read_by: dict[Var, list[int]] = defaultdict(list)  # groups, the earliest last
    barrier = 0  # no step waits beyond the group of this number, which would keep its inputs alive meanwhile
    leaving = set(departures)
    for step in reversed(steps):
        if step.is_inlined:
            continue
        parts, users = _inlined_steps(step)[::-1], read_by.get(step.makes[0]) if _is_pointwise(step) else None
        place = max(users) if users else -1
        if place >= barrier and _may_join(step, groups[place], len(set(users or ())) > 1 or step.makes[0] in leaving):
            groups[place] = [*(each for each in groups[place] if each not in parts), *parts]
        else:
            place = len(groups)
            groups.append(parts)
            barrier = place if step.work.flops or step.action is Action.PREDICTED else barrier
        for part in parts:
            for var in part.reads:
                read_by[var].append(place)
    for place, parts in enumerate(groups):
        made = (var for part in reversed(parts) if not part.is_inlined for var in part.makes)
        stored = [var for var in made if var in leaving or var in parts[0].makes or set(read_by[var]) - {place}]
        if _shape(parts[0]) and (len(parts) > 1 or parts[0].work.launches > 1):
            parts[:] = [_fused(tuple(reversed(parts)), tuple(stored))]
    return [step for (step,) in reversed(groups)]


def _may_join(step: Step, group: list[Step], is_stored: bool) -> bool:
    """In channels last, Inductor would give a stored value a kernel of its own beside a reduction."""
    return _share_a_loop(step, group[0]) and len(group) < _MOST_STEPS and not (is_stored and _reduces(group[0]))


def _fused(parts: tuple[Step, ...], stored: tuple[Var, ...]) -> Step:
    made, last = {var for part in parts for var in part.makes}, parts[-1]
    reads = tuple(dict.fromkeys(var for part in parts for var in part.reads if var not in made))
    work = Work(traffic=sum(map(_bytes, reads + stored)), launches=1 + _further_kernels(last))
    return Step(Action.FUSED, reads, stored, last.chunks, work, last.role, last.entry, last.operator, parts=parts)


def _further_kernels(step: Step) -> int:
    if not _reduces(step):
        return int(len(step.makes) > 1)  # the running mean shares no input with the other statistics
    source, result = step.reads[0], step.makes[0]
    results, shape = _bytes(result) // result.spec.dtype.itemsize, source.spec.shape
    length = math.prod(shape) // result.spec.numel
    if source.chunks and not result.cuts:
        length = round(length * source.chunks.share)
    innermost = min((axis for axis, side in enumerate(shape) if side > 1), key=source.spec.stride.__getitem__)
    assert isinstance(step.operator, Dispatched)
    summed = step.operator.arguments.get("dim") or range(len(shape))
    is_inner = innermost != 1 if len(step.makes) > 1 else innermost in [axis % len(shape) for axis in summed]
    if length <= _SHORT[is_inner] or results >= _MANY_RESULTS[is_inner]:
        return 0
    return 2 if step.name == "gradient_sums" else 1
