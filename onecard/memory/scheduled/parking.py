"""Copies between the card and the host. This is all the CUDA-specific code of the scheduled step.

On CUDA the copies run on a side stream, and two rules order them against the computation:

1. A batch of copies starts after all that the main stream has been given so far. So its sources are complete,
   and the earlier users of its destinations' memory are done.
2. Its tensors stay referenced until `Transfer.finish` has made the main stream wait for it. So the main stream
   neither reads a destination early nor reuses a source's memory early, and `record_stream` is not needed.

Only the side stream ever touches the host buffer, so its order protects that. On the CPU the copies are
made at once, but they are made, so that the same memory is needed and the same code is tested.
"""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from onecard.messages import UserError, gib


@dataclass
class Transfer:
    copies: dict[str, Tensor] = field(default_factory=dict)
    originals: Mapping[str, Tensor] = field(default_factory=dict)
    done: Any = None  # a CUDA event

    def finish(self) -> dict[str, Tensor]:
        """Hand over the copies, and let go of everything."""
        if self.done is not None:
            torch.cuda.current_stream().wait_event(self.done)
        copies, self.copies, self.originals, self.done = self.copies, {}, {}, None
        return copies


class Parking:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.buffer = torch.empty(0, dtype=torch.uint8)
        self._stream: Any = None

    def reserve(self, size: int) -> None:
        """Make `buffer` at least this many bytes."""
        if size <= len(self.buffer):
            return
        self.drain()
        self.buffer = self.buffer.new_empty(0)  # the old one goes first
        self.buffer = torch.empty(size, dtype=torch.uint8)
        if self.device.type == "cuda":
            self._stream = self._stream or torch.cuda.Stream(self.device)
            _pin(self.buffer)

    def park(self, values: Mapping[str, Tensor], places: Mapping[str, Tensor]) -> Transfer:
        """Start copying each value into its place, a slice of `buffer`."""
        copies = {}
        for name, value in values.items():
            strides = torch.empty_like(value, device="meta").stride()  # the same order, so one plain copy does it
            copies[name] = (
                places[name].view(value.dtype)[: value.numel()].view(value.numel()).as_strided(value.shape, strides)
            )
        return self._start(Transfer(copies, values))

    def fetch(self, parked: Mapping[str, Tensor]) -> Transfer:
        """Start copying parked values back, into memory of the main stream's."""
        copies = {name: torch.empty_like(value, device=self.device) for name, value in parked.items()}
        return self._start(Transfer(copies, parked))

    def drain(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()

    def _start(self, transfer: Transfer) -> Transfer:
        if self._stream is None or not transfer.copies:
            _copy(transfer)
            return transfer
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            _copy(transfer)
        transfer.done = self._stream.record_event()
        return transfer


def _copy(transfer: Transfer) -> None:
    for name, copy in transfer.copies.items():
        copy.copy_(transfer.originals[name], non_blocking=True)


def _pin(buffer: Tensor) -> None:
    """Page-lock memory that we already have: `pin_memory=True` would round its size up to a power of two."""
    runtime = torch.cuda.cudart()
    if int(runtime.cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0)):
        raise UserError(
            f"The system would not pin {gib(buffer.nbytes)} of RAM (Windows allows about half of it). "
            "Set a smaller memory.host, and the plan will recompute more instead."
        )
    weakref.finalize(buffer, runtime.cudaHostUnregister, buffer.data_ptr()).atexit = False
