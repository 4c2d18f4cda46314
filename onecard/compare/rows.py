"""The benchmark's rows: the plain step, the usual memory tricks, and our plans."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch._functorch.config
from torch import nn
from torch._subclasses.fake_tensor import is_fake
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint

from onecard.compare.plain import Trick
from onecard.importing import imported
from onecard.memory.auto_blocks import blocks_in
from onecard.memory.patching import replaced_forwards

COMPILE_BUDGET = 0.5  # the share of the usual activations that torch.compile may keep


@dataclass(frozen=True)
class Row:
    name: str
    card: str | None = None  # for our rows; the others are the plain step with a change
    half: bool = True  # every peer is given half precision, as our rows are
    accumulate: bool = False
    trick: str | None = None  # module:function

    def load_trick(self) -> Trick | None:
        return None if self.trick is None else imported(self.trick, "--trick")


ROWS = (
    Row("plain", half=False),
    Row("amp"),
    Row("accumulation", accumulate=True),
    Row("checkpoint", trick=f"{__name__}:checkpointed"),
    Row("save_on_cpu", trick=f"{__name__}:saved_on_cpu"),
    Row("compile", trick=f"{__name__}:compiled"),
    *(Row(f"onecard-{card}", card) for card in ("12GB", "8GB", "4GB", "min")),
)


def checkpointed(model: nn.Module) -> AbstractContextManager[None]:
    """Stock checkpointing of every block, as its documentation has it."""
    blocks = blocks_in(model).values()
    return replaced_forwards({block: partial(checkpoint, block.forward, use_reentrant=False) for block in blocks})


def saved_on_cpu(model: nn.Module) -> AbstractContextManager[Any]:
    return save_on_cpu(pin_memory=True)


_compiled: WeakKeyDictionary[nn.Module, Callable[..., Any]] = WeakKeyDictionary()


@contextmanager
def compiled(model: nn.Module) -> Iterator[None]:
    """The network's children, each compiled whole, with the partitioner's memory budget.

    Fake tensors cannot run generated kernels. They get the same partition without fusion, which overstates its peak.
    """
    backend = "aot_eager" if is_fake(next(model.parameters())) else "inductor"
    parts = [child for child in model.children() if list(child.parameters())]
    for part in parts:
        if part not in _compiled:
            _compiled[part] = torch.compile(part.forward, backend=backend, dynamic=False)
    with (
        torch._functorch.config.patch(activation_memory_budget=COMPILE_BUDGET),
        torch._dynamo.config.patch(recompile_limit=256),
        replaced_forwards({part: _compiled[part] for part in parts}),
    ):
        yield
