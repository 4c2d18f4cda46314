"""2x2 max pooling that remembers where each maximum was, and the unpooling that puts values back there.

PyTorch remembers an int64 index into the whole image. The rewrite keeps the place within the window, 0 to 3 in
reading order, in a byte, and rebuilds the index for the moment in which it is needed.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from onecard.models.marks import Rewritten

SMALLEST_SIDE = 32  # five pools leave one pixel of it
REACH = 224  # pixels that either network looks across: 90 down, 31 in a window, at most 69 up, rounded up


class Switches(NamedTuple):
    """All that unpooling needs to know of a pool."""

    places: Tensor  # [N, C, H // 2, W // 2]: int64 indices into H x W, or uint8 places within the windows
    height: int
    width: int


class Pool(Rewritten):
    def forward(self, x: Tensor) -> tuple[Tensor, Switches]:
        pooled, places = _BytePool.apply(x) if self.rewrite else F.max_pool2d(x, 2, return_indices=True)
        return pooled, Switches(places, *x.shape[2:])


def unpool(x: Tensor, switches: Switches) -> Tensor:
    """Back to the size before the pool: `x` where the maxima were, and zeros elsewhere."""
    if switches.places.dtype == torch.uint8:
        return _ByteUnpool.apply(x, *switches)
    with torch.autocast(x.device.type, enabled=False):  # CPU autocast would widen it to float32; CUDA's does not
        return F.max_unpool2d(x, switches.places, [2, 2], output_size=[switches.height, switches.width])


class _BytePool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        height, width = ctx.size = x.shape[2:]
        pooled, indices = F.max_pool2d(x, 2, return_indices=True)
        offsets = indices.sub_(_corners(height, width, x.device))  # 0, 1, width or width + 1
        places = offsets.add_(offsets > 1, alpha=2 - width).to(torch.uint8)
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
        picked = gradient.flatten(2).gather(2, _indices(places, *gradient.shape[2:]))
        return picked.view(places.shape), None, None, None


def _corners(height: int, width: int, device: torch.device) -> Tensor:
    """The index of each window's top-left pixel, [H // 2, W // 2]."""
    rows, columns = torch.arange(height // 2, device=device), torch.arange(width // 2, device=device)
    return 2 * (width * rows.unsqueeze(1) + columns)


def _indices(places: Tensor, height: int, width: int) -> Tensor:
    """Places within windows -> indices into the flattened image, [N, C, windows]."""
    return (_corners(height, width, places.device) + places).add_(places > 1, alpha=width - 2).flatten(2)


def _spread(x: Tensor, places: Tensor, height: int, width: int) -> Tensor:
    zeros = x.new_zeros(*x.shape[:2], height * width)
    return zeros.scatter_(2, _indices(places, height, width), x.flatten(2)).unflatten(2, (height, width))
