"""Copies between the card and the host.

On CUDA the copies run on a side stream for each direction, and two rules order them against the computation:

1. A copy starts after all that the main stream has been given so far. So its source is complete, and the earlier
   users of its destination's memory are done.
2. Its tensors stay referenced until `Transfer.finish` has made the main stream wait for it. So the main stream
   neither reads a destination early nor reuses a source's memory early, and `record_stream` is not needed.

The runner finishes a value's copy to the host before it starts the one back, and that before it reuses the place, so
the same rules protect the host buffer. On the CPU the copies are made at once, but they are made, so that the same
memory is needed and the same code is tested.
"""

import mmap
import weakref
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from onecard.memory.rates import wait_for
from onecard.messages import UserError, gib


@dataclass
class Transfer:
    source: Tensor
    copy: Tensor
    is_leaving: bool
    done: Any = None  # a CUDA event

    @property
    def on_the_card(self) -> Tensor:
        return self.source if self.is_leaving else self.copy

    def finish(self) -> Tensor:
        """Hand over the copy. The caller then lets go of the transfer, and with it of the source."""
        if self.done is not None:
            torch.cuda.current_stream().wait_event(self.done)
        return self.copy


class Offloader:
    """Without `overlap` there are no side streams: the main one makes the copies, in order with all else."""

    def __init__(self, device: torch.device, overlap: bool = True) -> None:
        self.device, self.overlap = device, overlap
        self.buffer = torch.empty(0, dtype=torch.uint8)
        self._out: Any = None
        self._back: Any = None

    def reserve(self, size: int) -> None:
        """Make `buffer` at least this many bytes."""
        if size <= len(self.buffer):
            return
        self.drain()
        self.buffer = self.buffer.new_empty(0)  # the old one goes first
        self.buffer = _unforked(size)
        if self.device.type == "cuda":
            if self.overlap and self._out is None:
                self._out, self._back = torch.cuda.Stream(self.device), torch.cuda.Stream(self.device)
            _pin(self.buffer, self.device)

    def offload(self, value: Tensor, place: slice) -> Transfer:
        """Start copying a value to its place in `buffer`."""
        strides = torch.empty_like(value, device="meta").stride()  # the same order, so one plain copy does it
        copy = self.buffer[place].view(value.dtype).as_strided(value.shape, strides)
        return _start(Transfer(value, copy, True), self._out)

    def fetch(self, offloaded: Tensor) -> Transfer:
        """Start copying an offloaded value back, into memory of the main stream's."""
        return _start(Transfer(offloaded, torch.empty_like(offloaded, device=self.device), False), self._back)

    def drain(self) -> None:
        if len(self.buffer):
            wait_for(self.device)


def _start(transfer: Transfer, stream: Any) -> Transfer:
    if stream is None:
        _copy(transfer)
        return transfer
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        _copy(transfer)
    transfer.done = stream.record_event()
    return transfer


def _copy(transfer: Transfer) -> None:
    transfer.copy.copy_(transfer.source, non_blocking=True)


def _unforked(size: int) -> Tensor:
    """Bytes that loader workers do not inherit: forking may copy pinned pages at once."""
    pages = mmap.mmap(-1, size)
    if hasattr(mmap, "MADV_DONTFORK"):
        pages.madvise(mmap.MADV_DONTFORK)
    return torch.frombuffer(pages, dtype=torch.uint8)


def _pin(buffer: Tensor, device: torch.device) -> None:
    """Page-lock memory that we already have: `pin_memory=True` would round its size up to a power of two."""
    runtime = torch.cuda.cudart()
    if int(runtime.cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0)):
        with suppress(RuntimeError):  # CUDA keeps the error for the next launch, which must not be the run's own
            torch.ones(1, device=device)
        raise UserError(
            f"The system would not pin {gib(buffer.nbytes)} of RAM (Windows allows about half of it). "
            "Set a smaller memory.host, and the plan will recompute more instead."
        )
    weakref.finalize(buffer, runtime.cudaHostUnregister, buffer.data_ptr()).atexit = False
