"""The decoder."""

import torch
from torch import Tensor, nn

from onecard.models.gscnn.layers import Norm, conv, conv_norm_relu, enlarge

FINE, CONTEXT = 48, 256  # channels


class Decoder(nn.Sequential):
    def __init__(self, classes: int, norm: Norm) -> None:
        super().__init__(
            *conv_norm_relu(FINE + CONTEXT, 256, 3, norm), *conv_norm_relu(256, 256, 3, norm), conv(256, classes, 1)
        )
        for layer in self:
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight)

    def forward(self, fine: Tensor, context: Tensor) -> Tensor:  # type: ignore[override]
        """[N, 48, H, W] and a smaller [N, 256, h, w] -> class logits, [N, K, H, W]."""
        return super().forward(torch.cat([fine, enlarge(context, fine.shape[-2:])], 1))
