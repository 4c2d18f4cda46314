"""Counting live tensor bytes and the work done on them. It works on real tensors, fake ones and placeholders."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onecard._torch import TorchDispatchMode
from onecard.capture.placeholder import Placeholder
from onecard.capture.specs import tensors_in
from onecard.planner.allocator import FIXED, Event, Reserved, allocated, reserved_for
from onecard.planner.work import Work, cost_of


class CountedRun(NamedTuple):
    """What some code needs if it runs eagerly, beside what was there before."""

    peak: int = 0
    work: Work = Work()
    events: Sequence[Event] = ()

    def reserved(self, fixed: int) -> Reserved:
        """Return what the allocator needs for it, beside `fixed` bytes."""
        return reserved_for([(FIXED, max(1, fixed)), *self.events])


class Counter(TorchDispatchMode):
    """Adds up the storages that are made under it, for as long as each lives.

    `events` is what the allocator would be asked, which includes the kernels' workspace.
    """

    def __init__(self) -> None:
        super().__init__()
        self.live = 0
        self.peak = 0
        self.work = Work()
        self.events: list[Event] = []
        self._sizes: dict[int, int] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Stay on under `torch.compile`."""
        return True  # or torch.compile would step aside, and its saving would not be counted

    def count(self) -> CountedRun:
        """Return what has been counted so far."""
        return CountedRun(self.peak, self.work, list(self.events))

    def restart(self) -> None:
        """Begin a new measurement. What is alive stays counted."""
        self.peak, self.work, self.events = self.live, Work(), list(self._sizes.items())

    def adopt(self, tensor: Tensor) -> None:
        """Count a tensor's storage from now on, unless it is counted already."""
        storage = _storage_of(tensor)
        if id(storage) not in self._sizes and (size := allocated(_bytes_of(storage))):
            self._sizes[id(storage)] = size
            self.events.append((id(storage), size))
            self.live += size
            self.peak = max(self.peak, self.live)
            weakref.finalize(storage, self._release, id(storage))

    def _release(self, key: int) -> None:
        self.live -= self._sizes.pop(key)
        self.events.append((key, 0))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        if op is torch.ops.prim.device.default:  # two thirds of all calls on fake tensors
            return args[0].fake_device
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        is_alias = op.is_view or op is torch.ops.aten._lazy_clone.default
        if is_alias or any(each.layout is not torch.strided for each in tensors_in((args, result))):
            return result
        if made := tensors_in(result):
            given = {id(_storage_of(tensor)) for tensor in tensors_in((args, kwargs))}
            for tensor in made:
                if id(_storage_of(tensor)) not in given:
                    self.adopt(tensor)
        work, workspace = cost_of(op, args, kwargs, result)
        self.work += work
        if workspace:
            self.events += [("workspace", workspace), ("workspace", 0)]
        return result


def _storage_of(tensor: Tensor) -> Any:
    return tensor.lazy_storage if isinstance(tensor, Placeholder) else tensor.untyped_storage()


def _bytes_of(storage: Any) -> int:
    return storage.nbytes() if isinstance(storage, torch.UntypedStorage) else storage.nbytes
