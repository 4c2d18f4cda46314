"""Keeping maps in the layout that they come in, where PyTorch would fall back to channels first."""

from collections.abc import Sequence

import torch
from torch import Tensor


def is_channels_last(x: Tensor) -> bool:
    """Return whether the channels of [N, C, ...] lie next to each other in memory."""
    return x.shape[1] > 1 and x.stride(1) == 1


def cat_channels(maps: Sequence[Tensor]) -> Tensor:
    """Return `torch.cat(maps, 1)` in the maps' layout.

    By itself, `cat` gives channels first if any map has one channel, or is expanded.
    """
    if any(is_channels_last(each) and each.stride(-1) for each in maps):
        return torch.cat([each.movedim(1, -1) for each in maps], -1).movedim(-1, 1)
    return torch.cat(list(maps), 1)
