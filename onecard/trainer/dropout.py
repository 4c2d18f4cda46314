"""Dropout whose mask depends only on the sample's seed and the layer, so that no memory saving can change it."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from onecard.data.seeds import Seeds, seeded_generators
from onecard.step.patching import replaced_forwards

_CHANNEL_DROPOUT = nn.Dropout1d | nn.Dropout2d | nn.Dropout3d


@torch.library.custom_op("onecard::keep_mask", mutates_args=())
def keep_mask(seeds: Tensor, site: str, shape: list[int], rate: float, device: torch.device) -> Tensor:
    """Return a boolean mask of [len(seeds), *shape], in which each value is true with probability 1 - rate.

    It is a custom operator, so that it is recorded and can be run again for any chunk.
    """
    generator = torch.Generator(device)
    mask = torch.empty(len(seeds), *shape, dtype=torch.bool, device=device)
    for row, seed in zip(mask, seeds.tolist(), strict=True):
        row.bernoulli_(1 - rate, generator=generator.manual_seed(Seeds(seed).at(site).value))
    return mask


@keep_mask.register_fake
def _(seeds: Tensor, site: str, shape: list[int], rate: float, device: torch.device) -> Tensor:
    return torch.empty(len(seeds), *shape, dtype=torch.bool, device=device)


class KeyedDropout:
    """Replaces a model's dropout modules for one pass. Each call of each module, a *site*, gets its own masks.

    Args:
        seeds: An integer for each sample, on the host.
    """

    def __init__(self, model: nn.Module, seeds: Tensor) -> None:
        self.seeds = seeds
        self.calls: Counter[str] = Counter()
        self.layers = {
            name: module
            for name, module in model.named_modules()
            if isinstance(module, nn.Dropout | _CHANNEL_DROPOUT) and module.training and 0 < module.p < 1
        }

    def active(self) -> AbstractContextManager[None]:
        """Return a context in which the dropout modules use these masks."""
        return replaced_forwards({layer: partial(self._drop, name) for name, layer in self.layers.items()})

    def _drop(self, name: str, x: Tensor) -> Tensor:
        layer, samples = self.layers[name], len(self.seeds)
        if not x.numel() or not x.ndim or len(x) % samples:  # its rows are not the samples', as with a detector's boxes
            return type(layer).forward(layer, x)  # type: ignore[arg-type]
        shape = [x.shape[1], *[1] * (x.ndim - 2)] if isinstance(layer, _CHANNEL_DROPOUT) else list(x.shape[1:])
        self.calls[name] += 1
        mask = keep_mask(self.seeds, f"{name}#{self.calls[name]}", [len(x) // samples, *shape], layer.p, x.device)
        return x * mask.flatten(0, 1) / (1 - layer.p)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators of the host and of `device`, and restore them afterwards.

    This covers any randomness that is neither dropout nor part of the batch.
    """
    cards = [device] if device.type == "cuda" else []
    with seeded_generators(seed), torch.random.fork_rng(devices=cards):
        if cards:
            torch.cuda.manual_seed(seed)
        yield
