"""The eager step: ordinary autograd on one replica after another, with chosen blocks recomputed in backward."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from onecard.memory.auto_blocks import blocks_in
from onecard.memory.dropout import KeyedDropout, seeded
from onecard.memory.patching import replaced_forwards
from onecard.memory.precision import Precision
from onecard.memory.statistics import buffers_that_are_read, held_buffers
from onecard.step_types import Forward, Loss, Replica, Totals, stand_in_loss


class EagerRunner:
    def __init__(
        self, model: nn.Module, precision: Precision, recompute: Sequence[str] = (), compile: bool = False
    ) -> None:
        self.model = model
        self.precision = precision
        self.blocks = [model.get_submodule(name) for name in recompute]
        # Block by block, so that recomputation and the handling of statistics stay outside what is compiled.
        self.compiled = {
            each: torch.compile(each.forward, dynamic=False) for each in (blocks_in(model).values() if compile else ())
        }
        self.device = next(model.parameters()).device

    def __call__(self, loss: Loss, replicas: Sequence[Replica], totals: Totals, scale: Tensor) -> dict[str, Tensor]:
        """Add the gradient of `scale` times the replicas' loss to `.grad`, and return their summed terms."""
        sums: dict[str, Tensor] = {}
        with self.precision.rules(self.device):
            for replica in replicas:
                for name, term in self._run(loss, replica, totals, scale).items():
                    sums[name] = sums.get(name, 0) + term
        return sums

    def _run(self, loss: Loss, replica: Replica, totals: Totals, scale: Tensor) -> dict[str, Tensor]:
        if isinstance(loss, Forward):
            return self._run_forward(loss, replica, scale)
        dropout = KeyedDropout(self.model, torch.tensor(replica.seeds))
        with ExitStack() as stack:
            stack.enter_context(seeded(replica.seeds[0], self.device))
            if replica.index > 0:  # DataParallel and DDP both keep the first GPU's buffers alone
                stack.enter_context(held_buffers(self.model))
            stack.enter_context(dropout.active())
            stack.enter_context(self.savings(dropout))
            with self.precision.autocast(self.device):
                terms = loss(self.model, self.precision.send(replica.inputs, self.device), totals)
            (terms["loss"] * scale).backward()
        return {name: term.detach() for name, term in terms.items()}

    def _run_forward(self, forward: Forward, replica: Replica, scale: Tensor) -> dict[str, Tensor]:
        """With a stand-in loss, for counting and checking."""
        inputs, shared = self.precision.send((replica.inputs, dict(forward.shared)), self.device)
        with seeded(replica.seeds[0], self.device), torch.set_grad_enabled(forward.backward):
            with self.savings(), self.precision.autocast(self.device):
                outputs = [each for _ in range(forward.passes) for each in forward(self.model, inputs, shared).values()]
            value = stand_in_loss(outputs)
            if value.requires_grad and (learning := [each for each in self.model.parameters() if each.requires_grad]):
                (value * scale).backward(inputs=learning)
        return {"loss": value.detach()}

    @contextmanager
    def savings(self, dropout: KeyedDropout | None = None) -> Iterator[None]:
        """For a forward pass. Its backward needs nothing more."""
        with ExitStack() as stack:
            if self.compiled:  # blocks share their code, and each shape of one is a compilation of it
                stack.enter_context(torch._dynamo.config.patch(recompile_limit=256))
                stack.enter_context(replaced_forwards(self.compiled))
            stack.enter_context(replaced_forwards({block: _recomputed(block, dropout) for block in self.blocks}))
            yield


def _recomputed(block: nn.Module, dropout: KeyedDropout | None) -> Callable[..., Any]:
    """`block.forward` under stock checkpointing, whose replay would otherwise move the buffers again."""
    forward = block.forward

    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        calls, before = dropout.calls.copy() if dropout else None, buffers_that_are_read(block)

        @contextmanager
        def replay() -> Iterator[None]:
            with (
                held_buffers(block, before),
                dropout.rewound(calls) if dropout and calls is not None else nullcontext(),
            ):
                yield

        call = partial(forward, **kwargs)
        return checkpoint(call, *args, use_reentrant=False, context_fn=lambda: (nullcontext(), replay()))

    return checkpointed
