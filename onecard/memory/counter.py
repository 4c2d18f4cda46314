"""Counting live tensor bytes, arithmetic and memory traffic. It works on real tensors and on fake ones."""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from onecard.step_types import tensors_in

_ALLOCATION_STEP = 512  # CUDA's caching allocator rounds every tensor up to this
# A mid-range card. Only the ratio matters: it ranks savings, and no time is promised from it.
FLOPS_PER_SECOND = 25e12
BYTES_PER_SECOND = 400e9
# Kernels that go over their first argument more than once, which a comparison of the two steps must not overlook.
_EXTRA_PASSES = {
    **dict.fromkeys(("aten::native_batch_norm", "aten::cudnn_batch_norm"), 1),
    **dict.fromkeys(("aten::native_batch_norm_backward", "onecard::input_gradient"), 2),
}


def allocated(size: int) -> int:
    return size + -size % _ALLOCATION_STEP


@dataclass(frozen=True)
class Work:
    flops: int = 0  # in convolutions and matrix products, 2 for each multiply-add
    traffic: int = 0  # bytes read and written

    def __add__(self, other: "Work") -> "Work":
        return Work(self.flops + other.flops, self.traffic + other.traffic)

    @property
    def seconds(self) -> float:
        return self.flops / FLOPS_PER_SECOND + self.traffic / BYTES_PER_SECOND


def work_of(op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Work:
    """The cost of one ATen call."""
    written = tensors_in(result)
    if not written or op.is_view:
        return Work()
    formula = flop_registry.get(op.overloadpacket)
    flops = formula(*args, **kwargs, out_val=result) if formula else 0
    read = tensors_in((args, kwargs))
    again = read[0].nbytes * _EXTRA_PASSES.get(op.name(), 0) if read else 0
    return Work(flops, sum(tensor.nbytes for tensor in read + written) + again)


class Counter(TorchDispatchMode):
    """Adds up the storages that are made under it, for as long as each lives. Kernels' own workspace is not seen."""

    def __init__(self) -> None:
        super().__init__()
        self.live = 0
        self.peak = 0
        self.work = Work()
        self._sizes: dict[int, int] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or torch.compile would step aside, and its saving would not be counted

    def restart(self) -> None:
        """Begin a new measurement. What is alive stays counted."""
        self.peak, self.work = self.live, Work()

    def adopt(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if id(storage) not in self._sizes:
            self._sizes[id(storage)] = size = allocated(storage.nbytes())
            self.live += size
            self.peak = max(self.peak, self.live)
            weakref.finalize(storage, self._release, id(storage))

    def _release(self, key: int) -> None:
        self.live -= self._sizes.pop(key)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        if op is torch.ops.prim.device.default:  # two thirds of all calls on fake tensors
            return args[0].fake_device
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        if made := tensors_in(result):
            given = {id(tensor.untyped_storage()) for tensor in tensors_in((args, kwargs))}
            for tensor in made:
                if id(tensor.untyped_storage()) not in given:
                    self.adopt(tensor)
            self.work += work_of(op, args, kwargs, result)
        return result
