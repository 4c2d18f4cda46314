"""2x2 max pooling that remembers where each maximum was, and the unpooling that puts values back there.

PyTorch remembers an int64 index into the whole image. The rewrite keeps its lowest byte, or two, which is enough to
tell a window's four pixels apart. It also keeps to the layout that it is given, which PyTorch's unpooling does not.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from onecard.models.layout import is_channels_last
from onecard.models.marks import Rewritten

SMALLEST_SIDE = 32  # five pools leave one pixel of it
REACH = 224  # pixels that either network looks across: 90 down, 31 in a window, at most 69 up, rounded up


class Switches(NamedTuple):
    """All that unpooling needs to know of a pool."""

    places: Tensor  # [N, C, H // 2, W // 2]: indices into H x W, or their lowest bits
    height: int
    width: int


class Pool(Rewritten):
    def forward(self, x: Tensor) -> tuple[Tensor, Switches]:
        is_narrow = self.rewrite and x.shape[3] < 2**16 - 1  # or two bytes would not be enough
        pooled, places = _BytePool.apply(x) if is_narrow else F.max_pool2d(x, 2, return_indices=True)
        return pooled, Switches(places, *x.shape[2:])


def unpool(x: Tensor, switches: Switches) -> Tensor:
    """Back to the size before the pool: `x` where the maxima were, and zeros elsewhere."""
    if switches.places.dtype != torch.int64:
        return _ByteUnpool.apply(x, *switches)
    return F.max_unpool2d(x, switches.places, [2, 2], output_size=[switches.height, switches.width])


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
    """What `places` would hold for each pixel of each window, [H // 2, 2, W // 2, 2]."""
    rows, columns = (torch.arange(2 * side, device=places.device).view(side, 2) for side in places.shape[2:])
    return (width * rows[:, :, None, None] + columns).to(places.dtype)


def _spread(x: Tensor, places: Tensor, height: int, width: int) -> Tensor:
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
