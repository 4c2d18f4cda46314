"""The processes of a run. With one process every method is trivial, and no process group exists.

Gradients are summed here rather than by the DistributedDataParallel wrapper. A process may have several
replicas or, in a short batch, none; and the replicas' losses are already shares that add up.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

from onecard.messages import UserError

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    """This process's place among those of a run. The `local_` fields count only this machine's processes."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @classmethod
    def from_environment(cls) -> "World":
        """Return the world that torchrun's environment variables describe, or a single process without them."""
        if "RANK" not in os.environ:
            return cls()
        defaults = {"RANK": 0, "WORLD_SIZE": 1, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
        return cls(*(int(os.environ.get(name, default)) for name, default in defaults.items()))

    @property
    def is_main(self) -> bool:
        """Return whether this is the process that writes the run's files."""
        return self.rank == 0

    @contextmanager
    def connected(self, device: torch.device) -> Iterator[None]:
        """Join the process group for this context, if there are several processes."""
        if self.size == 1:
            yield
            return
        # This module takes the group as a default argument. If torch imported it after the group was made, the group
        # would never end, and gloo's threads could abort the process while Python shuts down.
        import torch.distributed.nn  # noqa: F401

        # Beside NCCL, gloo carries the Python objects, so that they take no memory on the card.
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo")
        yield
        dist.destroy_process_group()  # not after an error, where it could wait for ever on the other ranks

    def gather(self, value: T) -> list[T]:
        """Return every process's value, in the order of their ranks. Every process must call this."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def gather_on_main(self, value: T) -> list[T]:
        """Return every process's value in the main process, and an empty list in the others. It suits large values."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size if self.is_main else []
        dist.gather_object(value, values if self.is_main else None, dst=0)
        return values

    def from_main(self, function: Callable[[], T]) -> T:
        """Call `function` in the main process, and hand its result or its UserError to all."""
        box: list[Any] = [self.together(function if self.is_main else lambda: None)]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0)
        return box[0]

    def together(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call `function` in every process. A UserError in one is raised in all, so that none is left waiting."""
        if self.size == 1:
            return function(*arguments)
        message = None
        try:
            result = function(*arguments)
        except UserError as error:
            message = str(error)  # a subclass might not survive pickling
        if message := next(filter(None, self.gather(message)), None):
            raise UserError(message)
        return result

    def sum_(self, tensors: Iterable[Tensor]) -> None:
        """Sum each tensor over the processes, in place. No bucket is used, which would add to the planned peak."""
        for tensor in tensors if self.size > 1 else ():
            dist.all_reduce(tensor)

    def copy_from_main_(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite each tensor with the main process's."""
        for tensor in tensors if self.size > 1 else ():
            dist.broadcast(tensor.detach(), src=0)


SINGLE_PROCESS = World()
