"""Matting's pools with indices of a byte.

PyTorch remembers an int64 index into the whole image. Its lowest byte, or two, is enough to tell a window's four
pixels apart. Unpooling here also keeps to the layout that it is given, which PyTorch's does not.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from onecard.models import is_channels_last
from onecard.models.dim.pooling import Pool, Unpool
from onecard.trainer.task import rewrite


class ByteSwitches(NamedTuple):
    places: Tensor  # the lowest bits of the indices
    height: int
    width: int

    @property
    def indices(self) -> Tensor:
        """Return PyTorch's int64 indices, for a layer that is not rewritten."""
        corners = _indices(self.places.long(), self.width).transpose(1, 2).flatten(2)
        return (corners * (corners.to(self.places.dtype) == self.places[..., None])).sum(-1)


@rewrite(Pool, "forward", "c5c77cc4d5a4")
def _pool(layer: Pool, x: Tensor) -> tuple[Tensor, Any]:
    if x.shape[3] >= 2**16 - 1:  # two bytes would not be enough
        return Pool.forward(layer, x)
    pooled, places = _BytePool.apply(x)
    return pooled, ByteSwitches(places, *x.shape[2:])


@rewrite(Unpool, "forward", "0adf1b26744e")
def _unpool(layer: Unpool, x: Tensor, switches: Any) -> Tensor:
    return _ByteUnpool.apply(x, *switches) if isinstance(switches, ByteSwitches) else Unpool.forward(layer, x, switches)


class _BytePool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        ctx.size = x.shape[2:]
        pooled, indices = F.max_pool2d(x, 2, return_indices=True)
        # A window's indices are i, i + 1, i + width and i + width + 1.
        places = indices.to(torch.int16 if (x.shape[3] + 1) % 256 < 3 else torch.uint8)
        ctx.save_for_backward(places)
        ctx.mark_non_differentiable(places)
        return pooled, places

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> Tensor:
        return _spread(gradient, ctx.saved_tensors[0], *ctx.size)


class _ByteUnpool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, places: Tensor, height: int, width: int) -> Tensor:
        ctx.save_for_backward(places)
        return _spread(x, places, height, width)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        (places,) = ctx.saved_tensors
        rows, columns = places.shape[2:]
        windows = gradient[:, :, : 2 * rows, : 2 * columns].unflatten(3, (columns, 2)).unflatten(2, (rows, 2))
        corners = _indices(places, gradient.shape[3])
        picked = windows[:, :, :, 0, :, 0]
        for row, column in ((0, 1), (1, 0), (1, 1)):
            picked = torch.where(places == corners[:, row, :, column], windows[:, :, :, row, :, column], picked)
        return picked, None, None, None


def _indices(places: Tensor, width: int) -> Tensor:
    """Return what `places` would hold for each pixel of each window, [H // 2, 2, W // 2, 2]."""
    rows, columns = (torch.arange(2 * side, device=places.device).view(side, 2) for side in places.shape[2:])
    return (width * rows[:, :, None, None] + columns).to(places.dtype)


def _spread(x: Tensor, places: Tensor, height: int, width: int) -> Tensor:
    """Unpool `x` to `height` by `width`, in the layout of `places`."""
    rows, columns = x.shape[2:]
    indices = _indices(places, width)
    if is_channels_last(places):
        x, places = (each.permute(0, 2, 3, 1)[:, :, None, :, None] for each in (x, places))
        spread = torch.where(places == indices[..., None], x, 0).flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)
    else:
        x, places = (each[:, :, :, None, :, None] for each in (x, places))
        spread = torch.where(places == indices, x, 0).flatten(4, 5).flatten(2, 3)
    margins = 0, width - 2 * columns, 0, height - 2 * rows
    return F.pad(spread, margins) if any(margins) else spread


REWRITES = _pool, _unpool
