"""The usual ways to save memory, which the benchmark sets beside our plans."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import flop_registry

from onecard._torch import compiler_module, is_fake, tree_flatten, tree_map
from onecard.bench.trick import SubBatch, Trick
from onecard.step.blocks import blocks_in
from onecard.step.buffers import buffers_that_are_read, preserve_buffers
from onecard.step.patching import replaced_forwards


class Rewrites(Trick):
    """Our exact rewrites of a family's layers, with nothing scheduled."""

    def step(self, batch: SubBatch) -> None:
        """Apply the task's rewrites, and take the plain step."""
        batch.task.apply_rewrites(batch.model)
        super().step(batch)


@dataclass
class Accumulation(Trick):
    """Gradient accumulation: each BatchNorm group runs in several parts."""

    parts: int

    def backward(self, samples: SubBatch) -> None:
        """Run forward and backward on each part in turn."""
        for part in samples.split(self.parts):
            super().backward(part)


@dataclass
class Checkpoint(Trick):
    """Activation checkpointing of the network's blocks, and autograd's offloading. `share=0` only offloads."""

    share: float = 1  # of the blocks, from the first: those have the largest activations
    holds_buffers: bool = True  # in the replay. Stock checkpointing moves BatchNorm's statistics a second time.
    selective: bool = False  # keep what convolutions, matrix products and attention make
    offload: bool = False  # all that is still saved

    def model(self, model: nn.Module) -> nn.Module:
        """Turn in-place layers off, if the checkpointing is selective."""
        for module in model.modules() if self.selective else ():
            if getattr(module, "inplace", False):  # a result that is kept may not be overwritten
                vars(module)["inplace"] = False
        return model

    @contextmanager
    def around(self, model: nn.Module) -> Iterator[None]:
        """Checkpoint the chosen blocks for one pass, and offload the saved tensors if that is asked for."""
        blocks = list(blocks_in(model).values())
        chosen = blocks[: round(self.share * len(blocks))]
        with (
            replaced_forwards({block: partial(self._call, block, block.forward) for block in chosen}),
            save_on_cpu(pin_memory=True) if self.offload else nullcontext(),
        ):
            yield

    def _call(self, block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        first, again = create_selective_checkpoint_contexts(_is_costly) if self.selective else [nullcontext()] * 2
        held = preserve_buffers(block, buffers_that_are_read(block)) if self.holds_buffers else nullcontext()

        @contextmanager
        def replay() -> Iterator[None]:
            with held, again:
                yield

        return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, context_fn=lambda: (first, replay()))


def _is_costly(context: Any, op: Any, *args: Any, **kwargs: Any) -> bool:
    return op.overloadpacket in flop_registry or "scaled_dot_product" in op.name()


@dataclass
class Compile(Trick):
    """`torch.compile` of the network and its loss. `budget` is the share of the usual activations that it keeps.

    Inductor runs only when the step is timed. It is counted and checked with the backend `aot_eager`, which keeps
    and recomputes what Inductor would, but fuses nothing. So its estimated time is too long.
    """

    budget: float

    def model(self, model: nn.Module) -> nn.Module:
        """Clear what earlier rows have compiled."""
        torch.compiler.reset()
        return model

    def backward(self, samples: SubBatch) -> None:
        """Run forward and backward with the loss compiled."""
        is_timed = not is_fake(samples.totals["samples"]) and samples.precision.name != "fp64"
        backend = "inductor" if is_timed else "aot_eager"
        function = torch.compile(samples.function, backend=backend, dynamic=False)
        joined = torch.compile(samples.joined, backend=backend, dynamic=False)
        with (
            compiler_module("functorch.config").patch(activation_memory_budget=self.budget),
            compiler_module("dynamo.config").patch(recompile_limit=256),
            # Unlike Inductor, aot_eager saves running statistics to recompute BatchNorm, which does not depend on them.
            # Hooks turn off the check that they have not moved since.
            nullcontext() if is_timed else saved_tensors_hooks(Tensor.detach, Tensor.detach),
        ):
            super().backward(replace(samples, function=function, joined=joined))


@dataclass
class GradCache(Trick):
    """GradCache (Gao et al., 2021), written as reentrant checkpointing of each part of the batch.

    The network runs on each part without a graph, and the loss on all their outputs. Then each part runs again, with
    its outputs' gradients.
    """

    parts: int
    inside: bool = False

    def backward(self, samples: SubBatch) -> None:
        """Run forward and backward with each call of the network cut into parts."""
        parts = len(samples.split(self.parts))
        networks = [each for each in samples.model.modules() if len(list(each.parameters())) > 2]
        with replaced_forwards({each: partial(self._call, each, each.forward, parts) for each in networks}):
            super().backward(samples)

    def _call(self, network: nn.Module, forward: Callable[..., Any], parts: int, /, *args: Any, **kwargs: Any) -> Any:
        """Call a module in parts. Only the outermost call is cut, which is usually that of the whole network."""
        if self.inside:
            return forward(*args, **kwargs)
        leaves, structure = tree_flatten((args, kwargs))
        given = [each for each in leaves if isinstance(each, Tensor)]
        results: list[Any] = []

        def run(_: Tensor, *tensors: Tensor) -> tuple[Any, ...]:
            own = iter(tensors)
            args, kwargs = structure.unflatten(next(own) if torch.is_tensor(x) else x for x in leaves)
            self.inside = True
            with preserve_buffers(network) if torch.is_grad_enabled() and results else nullcontext():
                outputs, found = tree_flatten(forward(*args, **kwargs))
            self.inside = False
            results.append(found)
            return tuple(outputs)

        pieces = zip(*(each.tensor_split(min(parts, len(each))) for each in given), strict=True)
        learns = torch.ones((), device=given[0].device, requires_grad=True)  # or the replay would be skipped
        sources = (*given, *network.parameters())  # all frozen in a generator, during its discriminator's update
        with torch.set_grad_enabled(torch.is_grad_enabled() and any(each.requires_grad for each in sources)):
            outputs = [checkpoint(run, learns, *piece, use_reentrant=True) for piece in pieces]
        return results[0].unflatten(
            tree_map(lambda *each: torch.cat(each) if torch.is_tensor(each[0]) else each[0], *outputs)
        )
