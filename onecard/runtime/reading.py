"""The instructions that give a piece of a value in another form than the one in which it is kept.

Each function takes its instruction, the tensors that the instruction reads, and the piece's number.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from onecard._torch import is_dense
from onecard.capture.pieces import blank, in_common, overlap, paste
from onecard.capture.specs import same_strides
from onecard.device.measuring import wait_for
from onecard.planner.program import Action, Instruction


def _slice(instruction: Instruction, whole: Tensor, piece: int) -> Tensor:
    (cut,), chunks = instruction.makes[0].form
    assert cut is not None
    assert chunks is not None
    return cut.take(whole, *chunks.boxes[piece][0])


def _window(instruction: Instruction, *operands: Any) -> Tensor:
    (source, *seams), (own, *bands, piece) = instruction.reads, operands
    cuts, chunks = instruction.makes[0].form
    assert chunks is not None
    target = blank(instruction.makes[0].spec, cuts, box := chunks.boxes[piece])
    paste(target, box, own, source.chunks.boxes[piece] if source.chunks else chunks.whole, cuts)
    for var, tensor in zip(seams, bands, strict=True):
        assert var.seams is not None
        for band, band_box in var.seams.near(tensor, box):
            paste(target, box, band, band_box, cuts)
    return target


def _load(instruction: Instruction, pieces: list[Tensor], piece: int) -> Tensor:
    """Copy a stored value, or a piece of it, into one new tensor on the card."""
    stored, result = instruction.reads[0].stored, instruction.makes[0]
    assert stored is not None
    cuts, kept, wanted = in_common(instruction.reads[0].spec, stored.form, result.form)  # type: ignore[misc]
    target = blank(result.spec, cuts, box := wanted.boxes[piece if result.chunks else 0])
    for index in kept.overlapping(box):
        if views := overlap(target, box, pieces[index], kept.boxes[index], cuts):
            _fetch(*views, stored.is_owned)
    return target


def _fetch(target: Tensor, part: Tensor, may_be_in_flight: bool) -> Tensor:
    """Copy `part` to the card.

    Unless one plain copy does it, the host itself rearranges `part`, so its offloading must be over.
    """
    is_strided = may_be_in_flight and part.is_cpu and not part.is_contiguous()
    if is_strided and not (is_dense(part) and same_strides(part.shape, part.stride(), target.stride())):
        wait_for(target.device)
    return target.copy_(part, non_blocking=True)


READERS: dict[Action, Callable[..., Tensor]] = {Action.SLICE: _slice, Action.WINDOW: _window, Action.LOAD: _load}
