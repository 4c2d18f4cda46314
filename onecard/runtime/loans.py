"""Leaving the user's tensors as they came.

A recorded operation reads a snapshot, which makes the real tensor copy-on-write. PyTorch ignores `record_stream` for
such a tensor, cannot grow it, and copies it on the default stream. So the sharing ends when a call returns.
"""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from onecard.capture.specs import SMALL
from onecard.capture.values import ON_CARD, Value, is_copy_on_write


class Loans:
    """The real tensors that snapshots have made copy-on-write, and the values that hold those snapshots."""

    def __init__(self) -> None:
        self._values = weakref.WeakKeyDictionary[torch.UntypedStorage, list[weakref.ref[Value]]]()

    def note(self, tensor: Tensor, value: Value) -> None:
        """Call this before the snapshot is taken. A tensor that came as copy-on-write is left so."""
        if (storage := tensor.untyped_storage()) in self._values or not is_copy_on_write(tensor):
            self._values.setdefault(storage, []).append(weakref.ref(value))

    def give_back(self, offload: Callable[[Value], object]) -> None:
        """Give each snapshot that is still needed memory of its own, and make the real tensors ordinary again.

        Parameters are too large for that. They stay shared until the backward pass has let go of them.

        Args:
            offload: Moves a value to the host, if there is room.
        """
        for storage, references in list(self._values.items()):
            values = [value for each in references if (value := each()) and value.pieces]
            if any(value.weight is not None for value in values):
                self._values[storage] = list(map(weakref.ref, values))
                continue
            for value in values:
                _copy_out(value, offload)
            del self._values[storage]
            storage.data_ptr()  # which copies nothing, now that no other tensor shares it


def _copy_out(value: Value, offload: Callable[[Value], object]) -> None:
    if (like := value.spec).is_dense and like.nbytes > SMALL:
        value.stored = ON_CARD
        offload(value)
    if value.pieces and not value.stored.on_host[0]:
        value.pieces = [value.pieces[0].as_strided([like.span], [1]).clone().as_strided(like.shape, like.stride)]
