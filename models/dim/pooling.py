"""2x2 max pooling that remembers where each maximum was, and the unpooling that puts values back there."""

from typing import NamedTuple

from torch import Tensor, nn
from torch.nn import functional as F

SMALLEST_SIDE = 32  # five pools leave one pixel of it


class Switches(NamedTuple):
    """All that unpooling needs to know of a pool."""

    indices: Tensor  # [N, C, H // 2, W // 2], into H x W
    height: int
    width: int


class Pool(nn.Module):
    def forward(self, x: Tensor) -> tuple[Tensor, Switches]:
        pooled, indices = F.max_pool2d(x, 2, return_indices=True)
        return pooled, Switches(indices, *x.shape[2:])


class Unpool(nn.Module):
    def forward(self, x: Tensor, switches: Switches) -> Tensor:
        """Return a map of the size before the pool, with `x` where the maxima were and zeros elsewhere."""
        return F.max_unpool2d(x, switches.indices, [2, 2], output_size=[switches.height, switches.width])
