"""Random numbers in a traced step.

Each is drawn once for the whole batch, before the step, by the call and in the order that the plain step would draw
it. To a chunk it is then one more input. So it is the same under any plan, and whenever it is read again.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from onecard.memory.allocator import allocated
from onecard.memory.scheduled.graph import aten
from onecard.memory.scheduled.refusal import Unschedulable, in_words

_MOST_ON_THE_CARD = 2**20  # bytes of one draw. A larger one waits on the host.


def is_random(node: fx.Node) -> bool:
    if node.target is aten._scaled_dot_product_flash_attention_for_cpu.default:  # which takes no dropout
        return False
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


@dataclass(frozen=True, eq=False)
class Draw:
    """A random call that takes at most one tensor, and that for its layout alone."""

    op: Any
    args: Any
    kwargs: Any
    like: Tensor  # what it makes
    is_dropout: bool

    @classmethod
    def of(cls, node: fx.Node) -> "Draw":
        op: Any = node.target
        name = op.overloadpacket.__name__
        reads_values = not (name.endswith(("_", "_like")) or op is aten.bernoulli.p) or "rrelu" in name
        if len(node.all_input_nodes) > (not reads_values) or node.kwargs.get("generator") is not None:
            what = f"{in_words(node)}, whose random numbers depend on a tensor's values or on a generator of its own"
            raise Unschedulable(what, "Compute it from torch.rand or torch.randn.")
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
        return cls(op, args, kwargs, node.meta["val"], node.meta.get("dropout", False))

    @property
    def dtype(self) -> torch.dtype:
        """In which it is kept."""
        return torch.bool if "bernoulli" in self.op.name() else self.like.dtype

    @property
    def host_bytes(self) -> int:
        size = self.like.numel() * self.dtype.itemsize
        return size if size > _MOST_ON_THE_CARD else 0

    @property
    def card_bytes(self) -> int:
        return 0 if self.host_bytes else allocated(self.like.numel() * self.dtype.itemsize)

    def __call__(self, device: torch.device) -> Tensor:
        def real(each: Any) -> Any:
            if isinstance(each, Tensor):
                return torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device=device)
            return device if isinstance(each, torch.device) else each

        args, kwargs = fx.node.map_aggregate((self.args, self.kwargs), real)
        if self.is_dropout and device.type == "cuda":  # which draws for it in a kernel of its own
            drawn = torch.native_dropout(args[0], 1 - (args[1] if len(args) > 1 else 0.5), True)[1]
        else:
            drawn = self.op(*args, **kwargs).to(self.dtype)
        if not self.host_bytes or device.type == "cpu":
            return drawn
        # This copy blocks, since the host itself gathers a chunk whose samples are not on the first axis.
        return torch.empty_like(drawn, device="cpu", pin_memory=device.type == "cuda").copy_(drawn)
