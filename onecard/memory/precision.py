"""Number formats: which one a card should use, and what it means for weights, inputs and autocast."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from onecard.step_types import map_tensors

_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Precision:
    name: str

    @property
    def dtype(self) -> torch.dtype:
        """Of weights, inputs and losses. Half precision exists only inside autocast."""
        return torch.float64 if self.name == "fp64" else torch.float32

    @property
    def width(self) -> int:
        """The bytes of a number in an activation."""
        return 2 if self.is_half else self.dtype.itemsize

    @property
    def is_half(self) -> bool:
        return self.name in _HALVES

    def autocast(self, device: torch.device) -> torch.autocast:
        # The cache would keep a half copy of every weight alive, even in recomputed blocks.
        half = _HALVES.get(self.name, torch.bfloat16)
        return torch.autocast(device.type, half, enabled=self.is_half, cache_enabled=False)

    def send(self, tree: Any, device: torch.device) -> Any:
        """Copy the tensors in `tree` to `device`, floats in this precision's dtype."""

        def send(tensor: Tensor) -> Tensor:
            moved = tensor.to(device, non_blocking=True)
            return moved.to(self.dtype) if moved.is_floating_point() else moved

        return map_tensors(send, tree)


def native_precision(capability: tuple[int, int] | None) -> Precision:
    """What `memory.precision=auto` means for a CUDA compute capability, or for the CPU (None).

    `torch.cuda.is_bf16_supported()` is no guide, since it counts emulation.
    """
    if capability is None or capability < (7, 0):  # Pascal has no tensor cores
        return Precision("fp32")
    return Precision("bf16" if capability >= (8, 0) else "fp16")
