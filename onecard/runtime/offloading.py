"""Copies between the card and the host.

On CUDA the copies run on a side stream for each direction, and two rules order them against the computation:

1. A copy starts after all that the main stream has been given so far. So its source is complete, and the earlier
   users of its destination's memory are done.
2. Its tensors stay referenced until `Transfer.finish` has made the main stream wait for it. So the main stream
   neither reads a destination early nor reuses a source's memory early, and `record_stream` is not needed.

The executor finishes a value's copy to the host before it starts the one back, and that before it reuses the place, so
the same rules protect the host buffer. On the CPU the copies are made at once, but they are made, so that the same
memory is needed and the same code is tested.
"""

import mmap
import sys
import weakref
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from onecard.capture.specs import dense, spec_of
from onecard.device.measuring import wait_for
from onecard.messages import notice_once
from onecard.planner.allocator import allocated

_GROWTH = 32  # when no gap is large enough, the pool grows by at least its size over this


@dataclass
class Transfer:
    """A copy that has been started."""

    source: Tensor
    copy: Tensor
    done: torch.Event | None = None  # a `torch.Stream` would silently not wait for a `torch.cuda.Event`

    def finish(self) -> Tensor:
        """Hand over the copy. The caller then lets go of the transfer, and with it of the source."""
        if self.done is not None:
            torch.accelerator.current_stream(self.done.device.index).wait_event(self.done)
        return self.copy


class OffloadBufferPool:
    """Pinned host memory, in a few large buffers. A tensor's place is free again when nothing refers to it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.limit = sys.maxsize  # beyond which it grows by no more than it must
        self.buffers: list[Tensor] = []
        self._gaps: list[tuple[int, int, int]] = []  # (buffer, start, stop), in order
        self._returned: deque[tuple[int, int, int]] = deque()  # by the garbage collector, at any time

    @property
    def size(self) -> int:
        """All its bytes."""
        return sum(each.nbytes for each in self.buffers)

    @property
    def free(self) -> int:
        """The bytes that are not in use."""
        self._merge_gaps()
        return sum(stop - start for _, start, stop in self._gaps)

    @property
    def used(self) -> int:
        """The other bytes."""
        return self.size - self.free

    def reserve(self, size: int) -> None:
        """Have at least this many bytes free."""
        if size <= (free := self.free):
            return
        if free == self.size:  # one buffer fragments less than two
            self.release()
        self._grow(size - self.free)

    def release(self) -> None:
        """Give the memory back to the system, if none of it is in use."""
        if self.buffers and self.free == self.size:
            wait_for(self.device)
            self.buffers, self._gaps = [], []

    def empty_like(self, tensor: Tensor) -> Tensor:
        """Return a place for a tensor, in the same layout. The pool grows if no gap holds it."""
        size = allocated(tensor.nbytes)
        self._merge_gaps()
        place = next((place for place, (_, start, stop) in enumerate(self._gaps) if stop - start >= size), -1)
        if place < 0:  # so it goes into the new gap, which comes last
            self._grow(max(size, allocated(min(self.size // _GROWTH, (self.limit - self.size) // 2))))
        buffer, start, stop = self._gaps[place]
        self._gaps[place] = buffer, start + size, stop
        strides = dense(spec_of(tensor)).stride  # the same order, so one plain copy does it
        result = self.buffers[buffer][start : start + size].view(tensor.dtype).as_strided(tensor.shape, strides)
        weakref.finalize(result, self._returned.append, (buffer, start, start + size)).atexit = False
        return result

    def _merge_gaps(self) -> None:
        if not self._returned:
            return
        gaps = sorted([*self._gaps, *(self._returned.pop() for _ in range(len(self._returned)))])
        self._gaps = []
        for buffer, start, stop in gaps:
            if self._gaps and self._gaps[-1][::2] == (buffer, start):
                start = self._gaps.pop()[1]
            self._gaps.append((buffer, start, stop))

    def _grow(self, size: int) -> None:
        pages = mmap.mmap(-1, size)
        if self.device.type == "cuda" and hasattr(mmap, "MADV_DONTFORK"):  # a fork may copy pinned pages at once
            pages.madvise(mmap.MADV_DONTFORK)
        with torch.inference_mode(False):
            self.buffers.append(buffer := torch.frombuffer(pages, dtype=torch.uint8))
        self._gaps.append((len(self.buffers) - 1, 0, size))
        if self.device.type == "cuda":
            _pin(buffer, self.device)


class Offloader:
    """Starts copies. Without `overlap` the main stream makes them, in order with all else."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.pool = device, OffloadBufferPool(device)
        self._streams: dict[str, Any] = {}

    def offload(self, tensor: Tensor, overlap: bool) -> Transfer:
        """Start a copy to the host."""
        return self._start(Transfer(tensor, self.pool.empty_like(tensor)), "out" if overlap else None)

    def fetch(self, offloaded: Tensor, overlap: bool, target: Tensor | None = None) -> Transfer:
        """Start a copy to the card, into memory of the main stream's."""
        target = torch.empty_like(offloaded, device=self.device) if target is None else target
        return self._start(Transfer(offloaded, target), "in" if overlap else None)

    def drain(self) -> None:
        """Wait for all copies."""
        if self.pool.buffers:
            wait_for(self.device)

    def _start(self, transfer: Transfer, direction: str | None) -> Transfer:
        if direction is None or self.device.type != "cuda":
            _copy(transfer)
            return transfer
        stream = self._streams.get(direction) or self._streams.setdefault(direction, torch.Stream(self.device))
        stream.wait_stream(torch.accelerator.current_stream(self.device.index))
        with stream:
            _copy(transfer)
        transfer.done = stream.record_event()
        return transfer


def _copy(transfer: Transfer) -> None:
    transfer.copy.copy_(transfer.source, non_blocking=True)


def _pin(buffer: Tensor, device: torch.device) -> None:
    """Page-lock memory that we already have: `pin_memory=True` would round its size up to a power of two."""
    runtime = torch.cuda.cudart()
    if not int(runtime.cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0)):
        weakref.finalize(buffer, runtime.cudaHostUnregister, buffer.data_ptr()).atexit = False
        return
    with suppress(RuntimeError):  # CUDA keeps the error for the next launch, which must not be the run's own
        torch.ones(1, device=device)
    notice_once(
        "The system would not pin more RAM, so offloading goes on in pageable memory, which is slower. With a smaller "
        "memory.host the plan would recompute more instead."
    )
