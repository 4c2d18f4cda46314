"""Calling a fused instruction's compiled kernel."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from onecard._torch import address_of, is_copy_on_write, storage_at
from onecard.capture.norm_formulas import FORMULAS
from onecard.capture.operators import Dispatched, Kernels
from onecard.capture.pieces import piece_spec
from onecard.capture.specs import TensorSpec, same_strides, spec
from onecard.planner.program import Instruction, Var
from onecard.runtime import inductor

Numbers = Sequence[Sequence[Any]]  # each entry's Python operands
Unfused = Callable[[list[Any], Numbers, int], list[Tensor]]
_ALIGNMENT = 16  # bytes. Triton's code loads so many at once, from any input that was aligned when it was written.


class FusedFunction:
    """Runs a fused instruction on the chunk or tile of this number, and on any other of its size.

    The code is made for the operands and the layouts of the first call. A call with others runs the parts one by one.
    Other operands also make the backend plan again, so only a run that is ahead of its recording meets those.

    Args:
        unfused: Makes the function that does so, from a set of kernels for BatchNorm.
    """

    def __init__(
        self, instruction: Instruction, piece: int, kernels: Kernels, unfused: Callable[[Kernels], Unfused]
    ) -> None:
        self.instruction = instruction
        self.device = instruction.makes[0].spec.device
        self._make_unfused = unfused
        self.inputs, self.outputs = (
            [_spec_of(var, piece) for var in side] for side in (instruction.reads, instruction.makes)
        )
        self.entries = [part.entry for part in instruction.parts]
        self.numbers: list[Sequence[Any]] = []
        self.built: inductor.Built | None = None
        self._unfused: Unfused | None = None
        self._kernels, self._strides = kernels, [each.stride for each in self.inputs]
        self._alignments = [_ALIGNMENT if not each.offset and self.device.type == "cuda" else 1 for each in self.inputs]

    def __call__(self, tensors: list[Tensor], numbers: Numbers) -> Sequence[Tensor]:
        if self.built and [numbers[entry] for entry in self.entries] == self.numbers:
            given = []
            for tensor, stride, alignment in zip(tensors, self._strides, self._alignments, strict=True):
                if address_of(tensor) % alignment or tensor.storage_offset() * tensor.itemsize % alignment:
                    break
                if tensor.stride() != stride and not same_strides(tensor.shape, tensor.stride(), stride):
                    break
                given.append(_read_only(tensor) if is_copy_on_write(tensor) else tensor)
            else:
                return self.launch(given)
        return self.unfused(list(tensors), numbers)  # it empties the list, and may be called again

    def launch(self, tensors: list[Tensor]) -> Sequence[Tensor]:
        """Run the compiled kernel. It empties the list."""
        assert self.built is not None
        return self.built(tensors)

    def unfused(self, tensors: list[Tensor], numbers: Numbers) -> list[Tensor]:
        """Run its parts one by one."""
        self._unfused = self._unfused or self._make_unfused(self._kernels)
        return self._unfused(tensors, numbers, 0)

    def key(self, numbers: Numbers) -> str:
        """Describe what it computes, without its place in the graph."""
        self.numbers = [numbers[entry] for entry in self.entries]
        places = {var: place for place, var in enumerate(self.instruction.reads)}
        lines = []
        for part, own in zip(self.instruction.parts, self.numbers, strict=True):
            assert isinstance(part.operator, Dispatched)
            lines.append((part.operator.op.name(), part.operator.arguments, [places[var] for var in part.reads], own))
            places |= {var: len(places) + place for place, var in enumerate(part.makes)}
        layouts = [each.key for each in self.inputs + self.outputs]
        return repr((lines, [places[var] for var in self.instruction.makes], layouts))

    @property
    def operands(self) -> Any:
        """The Python numbers that the code is made for, by entry."""
        return dict(zip(self.entries, self.numbers, strict=True))

    def source(self) -> str:
        """Have Inductor write its code."""
        function = self._make_unfused(FORMULAS)
        return inductor.source_of(lambda tensors: function(tensors, self.operands, 0), self.inputs, self.outputs)


def _spec_of(var: Var, piece: int) -> TensorSpec:
    """Return a piece's spec, with an offset of 1 if it may not be aligned, and otherwise of 0."""
    like = piece_spec(var.spec, var.cuts, var.chunks.boxes[piece]) if var.cuts and var.chunks else var.spec
    starts = [like.offset]
    if var.viewed and var.chunks and var.viewed.chunks is None:  # each chunk is a slice of one tensor
        cuts = zip(var.cuts, var.chunks.largest, strict=True)
        starts += [var.spec.stride[cut.axis] * cut.inner * span.count for cut, span in cuts if cut]
    offset = int(any(each * like.dtype.itemsize % _ALIGNMENT for each in starts))
    return spec(like.shape, like.stride, offset, like.dtype, like.device)


def _read_only(snapshot: Tensor) -> Tensor:
    """Return a tensor in the same memory. Compiled code asks for a writable address, which would copy a snapshot."""
    memory = storage_at(address_of(snapshot), snapshot.device, snapshot.untyped_storage().nbytes())
    return snapshot.new_empty(0).set_(memory, snapshot.storage_offset(), snapshot.shape, snapshot.stride())
