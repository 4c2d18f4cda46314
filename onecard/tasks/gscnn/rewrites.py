"""The first convolution of Gated-SCNN's decoder, computed without enlarging the context to full height.

Enlarging the height mixes rows and a convolution's kernel rows each keep to one row, so the two commute. Each kernel
row is applied to the short map, which is a quarter of the arithmetic. One matrix product then enlarges the three
results, moves them by a row each, and adds them.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from onecard.models import is_channels_last
from onecard.models.gscnn.layers import Decoder, enlarge
from onecard.trainer.task import rewrite

_MOST_ROWS = 256  # of the context. The product grows with their square, and from here on it costs more than it saves.


@rewrite(Decoder, "forward", "29ce8c63082e", bypassed=lambda decoder: [decoder[0]])
def _with_a_short_context(decoder: Any, fine: Tensor, context: Tensor) -> Tensor:
    if not decoder.training or context.shape[2] > _MOST_ROWS:
        return Decoder.forward(decoder, fine, context)
    first, *rest = decoder
    x = convolved_join(fine, context, first.weight)
    for layer in rest:
        x = layer(x)
    return x


def convolved_join(fine: Tensor, context: Tensor, weight: Tensor) -> Tensor:
    """Return `F.conv2d(torch.cat([fine, enlarge(context, fine.shape[-2:])], 1), weight, padding=1)` for 3x3 weights."""
    (height, width), rows = fine.shape[2:], context.shape[2]
    for_fine, for_context = weight.split([fine.shape[1], context.shape[1]], 1)
    wide = enlarge(context, (rows, width))
    short = torch.cat([F.conv2d(wide, row, padding=(0, 1)) for row in for_context.split(1, 2)], 2)

    identity = torch.eye(rows, dtype=weight.dtype, device=weight.device)
    shares = F.pad(F.interpolate(identity[None], height, mode="linear", align_corners=True)[0], (1, 1))
    mixing = torch.cat([shares[:, start : start + height] for start in range(3)]).T.to(short.dtype)  # [H, 3h]

    x = F.conv2d(fine, for_fine, padding=1)
    if is_channels_last(x):
        x, short = x.permute(0, 2, 3, 1), short.permute(0, 2, 3, 1)
        return x.flatten(2).baddbmm(mixing.expand(len(x), -1, -1), short.flatten(2)).view(x.shape).permute(0, 3, 1, 2)
    planes = x.flatten(0, 1)
    return planes.baddbmm(mixing.expand(len(planes), -1, -1), short.flatten(0, 1)).view(x.shape)


REWRITES = (_with_a_short_context,)
