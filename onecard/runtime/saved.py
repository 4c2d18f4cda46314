"""The eager step with offloading: ordinary autograd, while the earliest saved tensors wait in RAM.

    with saved.offloading(room=2 * GIB, excess=3 * GIB, host=8 * GIB):
        loss = model(x).mean()  # takes about 2 GiB more of the card, however much it saves
    loss.backward()             # fetches what has left, ahead of its use

Only a storage that autograd alone refers to is moved, so nobody can read it or change it meanwhile. It is shrunk to no
bytes, and later grown and filled again. Its tensors keep their shapes, strides and version counters.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from onecard._torch import base_of, is_copy_on_write, never_compiled, use_count, version_of
from onecard.capture.signatures import is_strided
from onecard.capture.values import LOCK
from onecard.device.reserving import in_use
from onecard.runtime.offloading import Offloader, Transfer


class _Memory:
    """A storage that autograd has saved, through `users` tensors."""

    def __init__(self, storage: torch.UntypedStorage, owner: "SavedTensors") -> None:
        self.storage, self.size, self.owner, self.users = storage, storage.nbytes(), owner, 0
        self.in_ram: Tensor | None = None  # while it is not on the card
        self.transfer: Transfer | None = None
        owner.on_card += self.size

    def as_bytes(self) -> Tensor:
        return torch.empty(0, dtype=torch.uint8, device=self.storage.device).set_(self.storage)

    def wait(self) -> None:
        """Have the card wait for a copy that is in flight."""
        if self.transfer:
            self.transfer.finish()
            self.transfer = None

    def __del__(self) -> None:
        self.wait()
        self.owner.on_card -= self.size * (self.in_ram is None)


class _Saved:
    """What autograd keeps in place of a tensor."""

    __slots__ = ("memory", "tensor", "version")

    def __init__(self, tensor: Tensor, memory: _Memory | None) -> None:
        self.tensor, self.version, self.memory = tensor.detach(), version_of(tensor), memory
        if memory:
            memory.users += 1

    def __del__(self) -> None:
        if self.memory:
            self.memory.users -= 1


class SavedTensors:
    """One device's saved tensors, of all passes that offload and that wait for their backward pass.

    Attributes:
        on_card: Their bytes there.
    """

    def __init__(self, offloader: Offloader) -> None:
        self.offloader, self.device, self.on_card = offloader, offloader.device, 0
        self._known = weakref.WeakValueDictionary[int, _Memory]()  # by the storage's id
        # Each is oldest first.
        self._waiting, self._leaving, self._away = (weakref.WeakKeyDictionary[_Memory, None]() for _ in range(3))
        self._limit = self._excess = self._smallest = 0
        self._overlap = True
        self._stream: Any = None

    @contextmanager
    def offloading(self, room: int, excess: int, host: int, smallest: int = 0, overlap: bool = True) -> Iterator[None]:
        """Manage what autograd saves meanwhile, until the backward pass has used it.

        Args:
            room: How many more bytes of the card may be in use whenever a tensor is saved or needed.
            excess: How many are expected to leave. Their copies start at once, so that nothing need wait for them.
            host: The most bytes in RAM.
            smallest: The bytes below which a tensor stays.
        """
        pool = self.offloader.pool
        with LOCK:
            self._limit, self._excess = self._level() + room, excess - sum(each.size for each in self._leaving)
            self._smallest, self._overlap, self._stream, pool.limit = smallest, overlap, self._current_stream(), host
            pool.reserve(min(self._excess, host - pool.used))
        with torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack):
            yield
        with LOCK:
            self.free(self._level() - self._limit)

    def _level(self) -> int:
        """The allocator also knows what the user's code holds. A CPU only stands in for a card."""
        return in_use(self.device) if self.device.type == "cuda" else self.on_card

    def _current_stream(self) -> Any:
        return torch.cuda.current_stream(self.device) if self.device.type == "cuda" else None

    @never_compiled
    def _pack(self, tensor: Tensor) -> _Saved:
        if type(tensor) is not Tensor or tensor.device != self.device or isinstance(base_of(tensor), nn.Parameter):
            return _Saved(tensor, None)
        if not is_strided(tensor) or (storage := tensor.untyped_storage()).nbytes() <= self._smallest:
            return _Saved(tensor, None)
        with LOCK:
            memory = self._known.get(id(storage))
            if not memory and storage.resizable() and self._current_stream() == self._stream:
                memory = self._known[id(storage)] = _Memory(storage, self)
                self._waiting[memory] = None
                while self._excess > 0 and self._start_to_leave():
                    pass
                self.free(self._level() - self._limit)
            return _Saved(tensor, memory)

    @never_compiled
    def _unpack(self, saved: _Saved) -> Tensor:
        if version_of(saved.tensor) != saved.version:  # with hooks, PyTorch leaves this check out
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"[{saved.tensor.type()} {list(saved.tensor.shape)}] is at version {version_of(saved.tensor)}; "
                f"expected version {saved.version} instead."
            )
        if not (memory := saved.memory) or not (self._away or memory.transfer):
            return saved.tensor
        with LOCK:
            if memory in self._away:
                self.free(self._level() + memory.size - self._limit)
                self._fetch(memory)
            memory.wait()
            if self._leaving.pop(memory, True) is None:  # there was room for it after all
                self._waiting[memory] = None
            room, tensor = self._limit - self._level(), saved.tensor.detach()  # which keeps it on the card
            while self._away:
                latest, _ = self._away.popitem()
                self._away[latest] = None
                if (room := room - latest.size) < 0:
                    break
                self._fetch(latest)
            return tensor

    def free(self, size: int) -> None:
        """Give the card back so many bytes, as far as there are saved tensors that can go."""
        while size > 0 and (self._leaving or self._start_to_leave()):
            del self._leaving[memory := next(iter(self._leaving))]
            assert memory.transfer is not None
            in_ram = memory.transfer.copy
            if self._stream:  # it may have been made on another
                memory.transfer.source.record_stream(self._stream)
            memory.wait()
            memory.storage.resize_(0)
            memory.in_ram, self._away[memory] = in_ram, None
            self.on_card, size = self.on_card - memory.size, size - memory.size

    def _start_to_leave(self) -> bool:
        """Start the copy of the oldest storage that only autograd refers to. Return False if there is none."""
        pool = self.offloader.pool
        for _ in range(len(self._waiting)):
            if (memory := next(iter(self._waiting), None)) is None or pool.used + memory.size > pool.limit:
                return False
            del self._waiting[memory]
            memory.wait()
            if use_count(memory.storage) == memory.users + 1 and not is_copy_on_write(source := memory.as_bytes()):
                memory.transfer, self._leaving[memory] = self.offloader.offload(source, self._overlap), None
                self._excess -= memory.size
                return True
            self._waiting[memory] = None
        return False

    def _fetch(self, memory: _Memory) -> None:
        assert memory.in_ram is not None
        memory.storage.resize_(memory.size)
        memory.transfer = self.offloader.fetch(memory.in_ram, self._overlap, memory.as_bytes())
        memory.in_ram, self._waiting[memory] = None, self._away.pop(memory)
        self.on_card += memory.size
