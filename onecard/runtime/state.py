"""What all users of one device share: its memory, the work that is pending, and the passes that wait for backward."""

import atexit
import time
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from onecard._torch import kernels_only
from onecard.capture.values import LOCK, Node, Value
from onecard.planner.allocator import allocated
from onecard.runtime.loans import Loans
from onecard.runtime.offloading import Offloader
from onecard.runtime.saved import SavedTensors


@dataclass(eq=False)
class Pass:
    """A forward pass whose backward pass has not run yet. It lives as long as its autograd graph."""

    session: Any  # None for a plain pass
    real: int  # the bytes that it holds in real tensors, which cannot be moved
    on_later: Callable[[int], None]  # is told of `later`
    later: int = 0  # the bytes that the passes after it would hold meanwhile, if they ran eagerly

    def followed_by(self, size: int) -> None:
        """Note another forward pass, which would hold `size` bytes."""
        self.later += size
        self.on_later(self.later)


class DeviceState:
    """One device's. Get it from `device_state`."""

    def __init__(self, device: torch.device) -> None:
        self.offloader = Offloader(device)
        self.pending: list[weakref.ref[Node]] = []
        self.values: weakref.WeakKeyDictionary[Value, None] = weakref.WeakKeyDictionary()  # with data, oldest first
        self.models: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # each one's weights and reserve
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()  # the state of those that wrap was given
        self.watched: Any = None  # a backend, and the meter with which it measures the loop
        self.loans, self.saved = Loans(), SavedTensors(self.offloader)
        self.passes: weakref.WeakSet[Pass] = weakref.WeakSet()
        self.backward_passes: set[int] = set()  # that will compute what is pending when they end
        if device.type == "cuda":
            # Autograd's thread needs the GIL to free a finished pass with our callbacks. If Python is shutting down by
            # then, the process aborts. A busy machine may not have let that thread run since the last backward pass.
            atexit.register(time.sleep, 0.1)

    def idle(self, busy: Collection[Value | None] = ()) -> tuple[list[Value], int, int]:
        """Return the values with data that are not among `busy`, and their bytes on the card and on the host."""
        with LOCK:
            values = [value for value in self.values if value.pieces and value not in busy]
            sizes = [0, 0]
            for value in values:
                for piece, on_host in zip(value.pieces or (), value.stored.on_host, strict=True):
                    sizes[on_host] += allocated(piece.nbytes)
        return values, sizes[False], sizes[True]

    def evict(self, values: list[Value], size: int) -> None:
        """Move at least `size` bytes of these values to the host. The oldest go first: backward needs them last."""
        with kernels_only():
            for value in values:
                if size <= 0 or not value.pieces or all(value.stored.on_host):
                    continue
                for chunk in (chunk for chunk, on_host in enumerate(value.stored.on_host) if not on_host):
                    size -= allocated(value.pieces[chunk].nbytes)
                    value.pieces[chunk] = self.offloader.offload(value.pieces[chunk], overlap=False).finish()
                value.stored = value.stored._replace(on_host=(True,) * len(value.pieces))


device_state = cache(DeviceState)
