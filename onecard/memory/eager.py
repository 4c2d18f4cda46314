"""The eager step: ordinary autograd on one replica after another, with chosen blocks recomputed in backward."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from onecard.memory.dropout import KeyedDropout
from onecard.memory.patching import replaced_forwards
from onecard.memory.precision import Precision
from onecard.memory.statistics import held_statistics
from onecard.models.marks import blocks_of
from onecard.step_types import Loss, Replica, Totals


class EagerRunner:
    def __init__(
        self, model: nn.Module, precision: Precision, recompute: Sequence[str] = (), compile: bool = False
    ) -> None:
        self.model = model
        self.precision = precision
        self.blocks = [model.get_submodule(name) for name in recompute]
        # Block by block, so that recomputation and the handling of statistics stay outside what is compiled.
        self.compiled = {
            each: torch.compile(each.forward, dynamic=False) for each in blocks_of(model).values() if compile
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
        dropout = KeyedDropout(self.model, torch.tensor(replica.seeds))
        with ExitStack() as stack:
            stack.enter_context(_seeded(replica.seeds[0], self.device))
            if replica.index > 0:  # DataParallel and DDP both keep the first GPU's statistics alone
                stack.enter_context(held_statistics(self.model))
            stack.enter_context(dropout.active())
            if self.compiled:  # blocks share their code, and each shape of one is a compilation of it
                stack.enter_context(torch._dynamo.config.patch(recompile_limit=256))
                stack.enter_context(replaced_forwards(self.compiled))
            stack.enter_context(replaced_forwards({block: _recomputed(block, dropout) for block in self.blocks}))
            with self.precision.autocast(self.device):
                terms = loss(self.model, self.precision.send(replica.inputs, self.device), totals)
            (terms["loss"] * scale).backward()
        return {name: term.detach() for name, term in terms.items()}


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """For any randomness that is neither dropout nor part of the batch. The generators are put back afterwards."""
    on_cuda = device.type == "cuda"
    with torch.random.fork_rng(devices=[device] if on_cuda else []):
        torch.default_generator.manual_seed(seed)
        if on_cuda:
            torch.cuda.manual_seed(seed)
        yield


def _recomputed(block: nn.Module, dropout: KeyedDropout) -> Callable[..., Any]:
    """`block.forward` under stock checkpointing, whose replay would otherwise move the running statistics again."""
    forward = block.forward

    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        calls = dropout.calls.copy()

        @contextmanager
        def replay() -> Iterator[None]:
            with held_statistics(block), dropout.rewound(calls):
                yield

        return checkpoint(forward, *args, use_reentrant=False, context_fn=lambda: (nullcontext(), replay()), **kwargs)

    return checkpointed
