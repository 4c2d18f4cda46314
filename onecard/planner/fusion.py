"""Choosing which instructions share a kernel, so that the values between them are never written to memory.

The planner draws each kernel's borders itself, and Inductor only writes its code. So a plan knows the kernels that will
run, the bytes that they move and the buffers that they fill. A *fused* instruction is pointwise instructions on one
shape, which may end in one reduction. There are two passes:

1. `inline`, on the program: a value is computed inside each kernel that reads it, if that reads no more than before.
2. `fuse`, on each segment: neighbouring instructions are merged.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import torch

from onecard.capture.operators import Dispatched, Operator
from onecard.capture.pieces import piece_spec
from onecard.capture.specs import TensorSpec
from onecard.planner.program import Action, Instruction, Var
from onecard.planner.work import Work

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.bool)
_INTEGERS = (torch.uint8, torch.int16, torch.int32, torch.int64)
_MOST_INSTRUCTIONS = 24  # in a kernel, beyond which it would run short of registers and be slow to compile
_MOST_INLINED = 6  # instructions behind one value
# Inductor cuts a reduction in two, and gives each sum a second kernel, unless it is short or has many results.
_SHORT, _MANY_RESULTS = {True: 8192, False: 128}, {True: 56, False: 1792}  # by whether it runs along memory


@lru_cache(2**16)
def fused_shape(operator: Operator | None) -> tuple[int, ...] | None:
    """Return the shape that an operator's kernel loops over, or None if it is not fused."""
    if not isinstance(operator, Dispatched) or not operator.inputs or operator.arguments.get("rounding_mode"):
        return None
    facts, tensors = operator.facts, [*operator.inputs, *filter(None, operator.outputs)]
    # Generated code does not wrap integers around as ATen does, so it may only compare or convert them.
    numbers = tensors[len(operator.inputs) :] if facts.compares or operator.name == "_to_copy" else tensors
    if len({each.device for each in tensors}) > 1 or any(each.dtype not in _DTYPES for each in numbers):
        return None
    if any(each.dtype not in _DTYPES + _INTEGERS for each in tensors):
        return None
    if not all(each.is_dense for each in operator.outputs if each):
        return None
    like = operator.inputs[0] if facts.fuses_as == "reduction" else operator.outputs[0]
    return like.shape if like and like.numel > 1 and facts.fuses_as else None


def _shape(instruction: Instruction) -> tuple[int, ...] | None:
    return (
        fused_shape(instruction.operator) if instruction.action is Action.CALL and not instruction.role.varies else None
    )


def _reduces(instruction: Instruction) -> bool:
    return instruction.facts.fuses_as == "reduction"


def _is_pointwise(instruction: Instruction | None) -> bool:
    return (
        instruction is not None
        and _shape(instruction) is not None
        and len(instruction.makes) == 1
        and not _reduces(instruction)
    )


def compares(instruction: Instruction) -> bool:
    """Whether it may test a map against its own maximum or the like. One made again might be rounded otherwise."""
    return instruction.facts.compares and sum(var.spec.dtype.is_floating_point for var in instruction.reads) == 2


def _share_a_loop(first: Instruction, second: Instruction) -> bool:
    return _shape(first) == _shape(second) and (first.chunks, _cut(first)) == (second.chunks, _cut(second))


def _cut(instruction: Instruction) -> object:
    return (instruction.reads if _reduces(instruction) else instruction.makes)[0].cuts


def _bytes(var: Var) -> int:
    """Return the bytes of one chunk. An expanded tensor is read from the cache, so its repeats do not count."""
    like = piece_spec(var.spec, var.cuts, var.chunks.largest) if var.chunks and var.cuts else var.spec
    return _elements(like) * like.dtype.itemsize


@lru_cache(2**16)
def _elements(like: TensorSpec) -> int:
    return math.prod(side for side, stride in zip(like.shape, like.stride, strict=True) if stride)


def _inlined_instructions(instruction: Instruction) -> list[Instruction]:
    """Return the inlined instructions that an instruction's kernel runs first, in order, and then the instruction."""
    makers = (var.maker for var in instruction.reads if var.maker and var.maker.is_inlined)
    return list(dict.fromkeys([*(each for maker in makers for each in _inlined_instructions(maker)), instruction]))


def _maps(instruction: Instruction) -> set[Var]:
    """Return the values of an instruction's full shape that its kernel reads from memory."""
    elements = math.prod(_shape(instruction) or ())
    reads = (var for each in _inlined_instructions(instruction) for var in each.reads)
    return {var for var in reads if not (var.maker and var.maker.is_inlined) and _elements(var.spec) == elements}


def inline(instructions: Sequence[Instruction]) -> list[Instruction]:
    """Mark the instructions that are run again inside each kernel that reads their result, so that it is never stored.

    BatchNorm's backward pass shows both cases. It reads the layer's input `x` in any case. So ReLU's mask is made from
    `x`, although the next convolution needs ReLU's result stored. And then ReLU's gradient is not stored either.
    """
    readers: dict[Var, list[Instruction]] = defaultdict(list)
    for instruction in instructions:
        for var in dict.fromkeys(instruction.reads):
            readers[var].append(instruction)
    result: list[Instruction] = []
    for instruction in instructions:
        users = readers[made := instruction.makes[0]] if _is_pointwise(instruction) else []
        if users and not made.is_wanted and all(_share_a_loop(instruction, user) for user in users):
            at_hand = [_maps(user) - {made} for user in users]
            result += _made_again(instruction, set.intersection(*at_hand))
            needs = _maps(instruction)
            is_free = all(sum(map(_bytes, needs - each)) <= _bytes(made) for each in at_hand)
            instruction.is_inlined = is_free and len(_inlined_instructions(instruction)) <= _MOST_INLINED
        result.append(instruction)
    return result


def _made_again(reader: Instruction, at_hand: set[Var]) -> list[Instruction]:
    """Let `reader` make an input again inside its kernel, from values that it reads anyway. Return the copies."""
    copies: list[Instruction] = []

    def again(var: Var, budget: int) -> Var | None:
        instruction = var.maker
        if var in at_hand or _elements(var.spec) < reader.makes[0].spec.numel:
            return var
        if (
            instruction is None
            or not budget
            or compares(instruction)
            or not (_is_pointwise(instruction) and _share_a_loop(instruction, reader))
        ):
            return None
        reads = [again(each, budget - 1) for each in instruction.reads]
        if None in reads:
            return None
        copy = replace(instruction, reads=tuple(reads), makes=(replace(var, number=None, is_wanted=False),))  # type: ignore[arg-type]
        copy.is_inlined, copy.segment = True, reader.segment
        copies.append(copy)
        return copy.makes[0]

    reader.reads = tuple(
        again(var, _MOST_INLINED // 2) or var if at_hand and not compares(reader) else var for var in reader.reads
    )
    needed = set(_inlined_instructions(reader))
    return [each for each in copies if each in needed]


def fuse(instructions: Sequence[Instruction], departures: Sequence[Var]) -> list[Instruction]:
    """Merge a segment's instructions into fused ones. Each runs where the last of its parts did."""
    groups: list[list[Instruction]] = []  # in reverse order, and each from its last instruction
    read_by: dict[Var, list[int]] = defaultdict(list)  # groups, the earliest last
    barrier = 0  # no instruction waits beyond the group of this number, which would keep its inputs alive meanwhile
    leaving = set(departures)
    for instruction in reversed(instructions):
        if instruction.is_inlined:
            continue
        parts = _inlined_instructions(instruction)[::-1]
        users = read_by.get(instruction.makes[0]) if _is_pointwise(instruction) else None
        place = max(users) if users else -1
        if place >= barrier and _may_join(
            instruction, groups[place], len(set(users or ())) > 1 or instruction.makes[0] in leaving
        ):
            groups[place] = [*(each for each in groups[place] if each not in parts), *parts]
        else:
            place = len(groups)
            groups.append(parts)
            barrier = place if instruction.work.flops or instruction.action is Action.PREDICTED else barrier
        for part in parts:
            for var in part.reads:
                read_by[var].append(place)
    for place, parts in enumerate(groups):
        made = (var for part in reversed(parts) if not part.is_inlined for var in part.makes)
        stored = [var for var in made if var in leaving or var in parts[0].makes or set(read_by[var]) - {place}]
        if _shape(parts[0]) and (len(parts) > 1 or parts[0].work.launches > 1):
            parts[:] = [_fused(tuple(reversed(parts)), tuple(stored))]
    return [instruction for (instruction,) in reversed(groups)]


def _may_join(instruction: Instruction, group: list[Instruction], is_stored: bool) -> bool:
    """Return whether an instruction may join a kernel.

    In channels last, Inductor would give a stored value a kernel of its own beside a reduction.
    """
    return (
        _share_a_loop(instruction, group[0])
        and len(group) < _MOST_INSTRUCTIONS
        and not (is_stored and _reduces(group[0]))
    )


def _fused(parts: tuple[Instruction, ...], stored: tuple[Var, ...]) -> Instruction:
    made = {var for part in parts for var in part.makes}
    last = parts[-1]
    reads = tuple(dict.fromkeys(var for part in parts for var in part.reads if var not in made))
    work = Work(traffic=sum(map(_bytes, reads + stored)), launches=1 + _further_kernels(last))
    return Instruction(
        Action.FUSED, reads, stored, last.chunks, work, last.role, last.entry, last.operator, parts=parts
    )


def _further_kernels(instruction: Instruction) -> int:
    if not _reduces(instruction):
        return int(len(instruction.makes) > 1)  # the running mean shares no input with the other statistics
    source, result = instruction.reads[0], instruction.makes[0]
    results, shape = _bytes(result) // result.spec.dtype.itemsize, source.spec.shape
    length = math.prod(shape) // result.spec.numel
    if source.chunks and not result.cuts:
        length = round(length * source.chunks.share)
    innermost = min((axis for axis, side in enumerate(shape) if side > 1), key=source.spec.stride.__getitem__)
    assert isinstance(instruction.operator, Dispatched)
    summed = instruction.operator.arguments.get("dim") or range(len(shape))
    is_inner = innermost != 1 if len(instruction.makes) > 1 else innermost in [axis % len(shape) for axis in summed]
    if length <= _SHORT[is_inner] or results >= _MANY_RESULTS[is_inner]:
        return 0
    return 2 if instruction.name == "gradient_sums" else 1
