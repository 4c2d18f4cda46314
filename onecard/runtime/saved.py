"""The eager step with offloading: ordinary autograd, while the earliest saved tensors wait in RAM.

    with saved.offloading(Offloading(excess=3 * GIB), room=2 * GIB, host=8 * GIB):
        loss = model(x).mean()  # takes about 2 GiB more of the card, however much it saves
    loss.backward()             # fetches what has left, ahead of its use

Only a storage that autograd alone refers to is moved, so nobody can read it or change it meanwhile. It is shrunk to no
bytes, and later grown and filled again. Its tensors keep their shapes, strides and version counters.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from onecard._torch import (
    base_of,
    is_copy_on_write,
    never_compiled,
    next_sequence_number,
    no_subclass_functions,
    on_setting_data,
    sequence_number,
    use_count,
    version_of,
)
from onecard.capture.signatures import is_strided
from onecard.capture.values import LOCK
from onecard.device.reserving import in_use, take_gaps
from onecard.planner.eager import Offloading
from onecard.runtime.offloading import Offloader, Transfer

_BETWEEN_LOOKS = 1 / 128  # of the room, in saved bytes. Asking the allocator takes as long as launching a kernel.
_OF_WHAT_IS_LEFT = 1 / 8  # below the limit. So much may be saved between looks, while no copy waits to be started.
_GAPS = 2  # for the largest tensor, that must be free: for an operation's result, and for its workspace or a sum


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


class _User:
    """Lives as long as autograd keeps one tensor of a `_Memory`."""

    def __init__(self, memory: _Memory) -> None:
        self.memory = memory
        memory.users += 1

    def __del__(self) -> None:
        self.memory.users -= 1


class _Original(weakref.ref[Tensor]):
    """The tensor that was saved. Autograd would see `x.data = y` on an operation's input, and our alias does not."""

    next_node: int  # autograd's number, when it was saved
    data: Tensor | None = None


def _before_setting_data(tensor: Tensor, data: Tensor) -> None:
    for each in weakref.getweakrefs(tensor):
        if type(each) is _Original and not (tensor.grad_fn and sequence_number(tensor.grad_fn)() == each.next_node - 1):
            each.data = data.detach()


_watch_data = cache(partial(on_setting_data, _before_setting_data, of_any=True))
Saved = tuple[Tensor, int, _User | None, _Original | None]  # in a tensor's place: first an alias, and its version then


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
        self._limit = self._excess = self._smallest = self._largest = self._between_looks = self._until_a_look = 0
        self._waste = 0  # the bytes that have turned out to be lost in small gaps, beyond the headroom
        self._slack = 0  # that fetching ahead leaves below the limit, or the next gradients would send its tensors back
        self._overlap = True
        self._stream: Any = None

    @contextmanager
    def offloading(self, plan: Offloading, room: int, host: int, overlap: bool = True) -> Iterator[None]:
        """Manage what autograd saves meanwhile, until the backward pass has used it.

        The copies of the plan's excess start at once, so that nothing need wait for them. More follow if need be.

        Args:
            room: How many more bytes of the card may be in use.
            host: The most bytes in RAM.
        """
        pool = self.offloader.pool
        with LOCK:
            _watch_data()
            self._limit = self._level() + room - plan.headroom - self._waste
            self._slack = min(plan.headroom, (room - plan.headroom) // 3)
            self._smallest, self._largest = plan.smallest, plan.largest
            self._between_looks, self._until_a_look = int(_BETWEEN_LOOKS * room), 0
            self._excess = plan.excess + self._waste * bool(plan.excess) - sum(each.size for each in self._leaving)
            self._overlap, self._stream, pool.limit = overlap, self._current_stream(), host
            pool.reserve(min(self._excess, host - pool.used))
        with torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack):
            yield
        self._look()

    def _level(self) -> int:
        """The allocator also knows what the user's code holds. A CPU only stands in for a card."""
        return in_use(self.device) if self.device.type == "cuda" else self.on_card

    def _current_stream(self) -> Any:
        return torch.accelerator.current_stream(self.device.index) if self.device.type == "cuda" else None

    @never_compiled
    def _pack(self, tensor: Tensor) -> Saved:
        with no_subclass_functions():
            if isinstance(tensor, nn.Parameter):
                return tensor, version_of(tensor), None, None
            alias, version, base = Tensor.detach(tensor), version_of(tensor), base_of(tensor)
        size = alias.numel() * alias.itemsize if type(alias) is Tensor else -1
        user = self._user_of(alias) if size >= self._smallest and not isinstance(base, nn.Parameter) else None
        self._until_a_look -= size
        if self._until_a_look < 0:
            self._look()
        (original := _Original(tensor)).next_node = next_sequence_number()
        return alias, version, user, original

    def _look(self) -> None:
        """Start the copies that are expected, and make room if the card is beyond its limit."""
        with LOCK:
            while self._excess > 0 and self._start_to_leave():
                pass
            self._keep_within_limit(is_copying=self._excess > 0)
            self._gaps()

    def _keep_within_limit(self, is_copying: bool) -> int:
        """Make room if the card is beyond its limit, and choose when to look again. Return the bytes left below it."""
        if (left := self._limit - self._level()) < 0:
            self.free(-left)
        self._until_a_look = max(self._between_looks, 0 if is_copying else int(_OF_WHAT_IS_LEFT * left))
        return left

    def _gaps(self) -> list[Tensor]:
        """Take the gaps that the next operations may need, and free saved tensors until the allocator has them.

        An operation of the user's cannot be called again, so a failure has to come here. Later steps leave more room.
        """
        while self._stream and self._away and self._largest:
            if gaps := take_gaps(self.device, [self._largest] * _GAPS):
                return gaps
            before, step = self.on_card, self._largest // 4
            self._waste, self._limit = self._waste + step, self._limit - step
            self.free(self._largest)
            if self.on_card == before:
                break
        return []

    def _user_of(self, tensor: Tensor) -> _User | None:
        if tensor.device != self.device or not is_strided(tensor):
            return None
        with LOCK:
            memory = self._known.get(id(storage := tensor.untyped_storage()))
            if not memory and storage.nbytes() and storage.resizable() and self._current_stream() == self._stream:
                memory = self._known[id(storage)] = _Memory(storage, self)
                self._waiting[memory] = None
            return _User(memory) if memory else None

    @never_compiled
    def _unpack(self, saved: Saved) -> Tensor:
        tensor, version, user, original = saved
        if version_of(tensor) != version:  # with hooks, PyTorch leaves this check out
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"[{tensor.type()} {list(tensor.shape)}] is at version {version_of(tensor)}; "
                f"expected version {version} instead."
            )
        with LOCK:
            if user:
                memory, tensor = user.memory, tensor.detach()  # which keeps it on the card while it is in use
                if memory.in_ram is not None:
                    self.free(self._level() + memory.size - self._limit)
                    self._gaps()
                    self._fetch(memory)
                memory.wait()
                if self._leaving.pop(memory, True) is None:  # there was room for it after all
                    self._waiting[memory] = None
            self._until_a_look -= tensor.numel() * tensor.itemsize
            if self._until_a_look < 0:
                # The weights' gradients may outgrow what backward frees.
                self._fetch_ahead(self._keep_within_limit(is_copying=bool(self._away)) - self._slack)
        return tensor if original is None or original.data is None else original.data

    def _fetch_ahead(self, room: int) -> None:
        """Start the copies back that fit so many bytes. What left last is needed first."""
        limit, gaps = self._limit, self._gaps()  # which are held meanwhile, so that no copy lands in them
        room -= limit - self._limit
        with suppress(torch.OutOfMemoryError):  # no other gap holds it yet
            while self._away:
                latest, _ = self._away.popitem()
                self._away[latest] = None
                if (room := room - latest.size) < 0:
                    break
                self._fetch(latest)
        del gaps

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
        in_ram = self.offloader.pool.limit - self.offloader.pool.used
        for _ in range(len(self._waiting)):
            if (memory := next(iter(self._waiting), None)) is None or memory.size > in_ram:
                return False
            del self._waiting[memory]
            memory.wait()
            # `.numpy()` fixes a storage's size for good, also after it was saved.
            is_ours = use_count(memory.storage) == memory.users + 1 and memory.storage.resizable()
            if is_ours and not is_copy_on_write(source := memory.as_bytes()):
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
