"""Number formats, and what each means for weights, inputs and autocast."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from onecard._torch import tree_map_only
from onecard.device.autocast import cuda_rules

_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Precision:
    """A value of `memory.precision`."""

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
    def half(self) -> torch.dtype | None:
        """The dtype that autocast uses, if any."""
        return _HALVES.get(self.name)

    @property
    def is_half(self) -> bool:
        """Whether autocast is on."""
        return self.name in _HALVES

    def dtype_for(self, tensor: Tensor) -> torch.dtype:
        """Return the dtype that a weight or an input gets."""
        return self.dtype if tensor.is_floating_point() else tensor.dtype

    def rules(self, device: torch.device) -> AbstractContextManager[None]:
        """Autocast follows CUDA's rules in here. A backward pass needs that too, for the blocks that it recomputes."""
        return cuda_rules() if self.is_half and device.type == "cpu" else nullcontext()

    @contextmanager
    def autocast(self, device: torch.device) -> Iterator[None]:
        """Run a forward pass in this precision."""
        # The cache would keep a half copy of every weight alive, even in recomputed blocks.
        half = self.half or torch.bfloat16
        with self.rules(device), torch.autocast(device.type, half, enabled=self.is_half, cache_enabled=False):
            yield

    def send(self, tree: Any, device: torch.device) -> Any:
        """Copy the tensors in `tree` to `device`, floats in this precision's dtype."""

        def send(tensor: Tensor) -> Tensor:
            moved = tensor.to(device, non_blocking=True)
            return moved.to(self.dtype_for(moved))

        return tree_map_only(Tensor, send, tree)
