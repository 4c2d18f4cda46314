"""Leaving the user's tensors as they came.

A recorded operation reads a snapshot, which makes the real tensor copy-on-write. PyTorch ignores `record_stream` for
such a tensor, cannot grow it, and copies it on the default stream. So the sharing ends when a call returns.
"""

import gc
import weakref
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from onecard._torch import address_of, before_writing, is_copy_on_write
from onecard.capture.specs import SMALL
from onecard.capture.values import ON_CARD, Value, break_copy_on_write

_ALIGNED = 16  # elements, so that a copy suits the same kernels


_borrowers = weakref.WeakSet[object]()
_guards: list[torch.library.Library] = []


def guard_snapshots(borrower: object, device: torch.device) -> None:
    """Make CUDA's kernels for lists of tensors end copy-on-write before they write, as all others do.

    An optimiser may step while a pass that will recompute from the old weights waits for backward.
    """
    if device.type == "cuda":
        _borrowers.add(borrower)
        _guards[:] = _guards or [before_writing(r"_(foreach|fused|amp)_\w+", break_copy_on_write)]


def release_guard() -> None:
    """Undo `guard_snapshots`, if none of its borrowers is left."""
    for _ in range(2 * bool(_borrowers)):  # what one pass frees may hold more from C++, unseen by it
        gc.collect()
    if not _borrowers:
        _guards.clear()


class Loans:
    """The real tensors that snapshots have made copy-on-write, and the values that hold those snapshots."""

    def __init__(self) -> None:
        self._values = weakref.WeakKeyDictionary[torch.UntypedStorage, list[weakref.ref[Value]]]()

    def note(self, tensor: Tensor, value: Value) -> None:
        """Call this before the snapshot is taken. A tensor that came as copy-on-write is left so."""
        if (storage := tensor.untyped_storage()) in self._values or not is_copy_on_write(tensor):
            self._values.setdefault(storage, []).append(weakref.ref(value))

    def give_back(self, offload: Callable[[Value], object]) -> int:
        """Give the snapshots that are still needed memory of their own, and make the real tensors ordinary again.

        Parameters are too large for that. They stay shared until the backward pass has let go of them.

        Args:
            offload: Counts a value, and moves it to the host if there is room.

        Returns:
            The bytes of the other copies, which stay on the card.
        """
        copied = 0
        for storage, references in list(self._values.items()):
            values = [value for each in references if (value := each()) and value.pieces]
            if any(value.weight is not None for value in values):
                self._values[storage] = list(map(weakref.ref, values))
                continue
            sharing = defaultdict(list)
            for value in values:
                if is_copy_on_write(_piece(value)):
                    sharing[address_of(_piece(value)), value.spec.dtype].append(value)
            copied += sum(_copy_out(each, offload) for each in sharing.values())
            del self._values[storage]
            storage.data_ptr()  # which copies nothing, now that no other tensor shares it
        return copied


def _copy_out(values: list[Value], offload: Callable[[Value], object]) -> int:
    """Make one copy of the memory that these views of one tensor cover. Return its bytes, unless `offload` has it."""
    first = values[0]
    if is_offered := len(values) == 1 and first.spec.is_dense and first.spec.nbytes > SMALL:
        first.stored = ON_CARD
        offload(first)
        if first.stored.on_host[0]:
            return 0
    offsets = [int(_piece(value).storage_offset()) for value in values]
    start = min(offsets) // _ALIGNED * _ALIGNED
    stop = max(offset + value.spec.span for offset, value in zip(offsets, values, strict=True))
    memory = _piece(first).as_strided([stop - start], [1], start).clone()
    for offset, value in zip(offsets, values, strict=True):
        value.pieces = [memory.as_strided(value.spec.shape, value.spec.stride, offset - start)]
    return 0 if is_offered else memory.nbytes


def _piece(value: Value) -> Tensor:
    assert value.pieces is not None
    return value.pieces[0]
