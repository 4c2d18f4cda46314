"""The layers of the shape stream and of the fusion module, and the decoder."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from onecard.models import bilinear, cat_channels

Norm = type[nn.BatchNorm2d]
FINE, CONTEXT = 48, 256  # the channels of the decoder's inputs


def conv(inputs: int, outputs: int, kernel: int, stride: int = 1, dilation: int = 1) -> nn.Conv2d:
    """Return a convolution without a bias, padded to keep the size."""
    return nn.Conv2d(inputs, outputs, kernel, stride, dilation * (kernel // 2), dilation, bias=False)


def conv_norm_relu(inputs: int, outputs: int, kernel: int, norm: Norm, dilation: int = 1) -> nn.Sequential:
    return nn.Sequential(conv(inputs, outputs, kernel, dilation=dilation), norm(outputs), nn.ReLU(inplace=True))


def enlarge(x: Tensor, size: Sequence[int]) -> Tensor:
    return x if x.shape[-2:] == tuple(size) else bilinear(x, size, align_corners=True)


class BasicBlock(nn.Module):
    def __init__(self, width: int, norm: Norm) -> None:
        super().__init__()
        self.conv1, self.bn1 = conv(width, width, 3), norm(width)
        self.conv2, self.bn2 = conv(width, width, 3), norm(width)
        for layer in (self.conv1, self.conv2):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out")

    def forward(self, x: Tensor) -> Tensor:
        branch = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)), inplace=True)))
        return F.relu(branch + x, inplace=True)


class GatedConv(nn.Module):
    """The gated convolutional layer: the regular stream tells the shape stream where boundaries matter."""

    def __init__(self, width: int, norm: Norm) -> None:
        super().__init__()
        self.weight = nn.Parameter(nn.init.xavier_normal_(torch.empty(width, width, 1, 1)))
        self._gate_conv = nn.Sequential(
            norm(width + 1),
            nn.Conv2d(width + 1, width + 1, 1),
            nn.ReLU(inplace=True),
            nn.Conv2d(width + 1, 1, 1),
            norm(1),
            nn.Sigmoid(),
        )

    def forward(self, shape: Tensor, side: Tensor) -> Tensor:
        """[N, C, H, W], and a one-channel map of the regular stream at any size -> [N, C, H, W]."""
        attention = self._gate_conv(cat_channels([shape, bilinear(side, shape.shape[-2:], align_corners=True)]))
        return F.conv2d(shape * (1 + attention), self.weight)


class ASPP(nn.Module):
    """Atrous spatial pyramid pooling, with one more branch for the shape stream's boundaries."""

    WIDTH = 256
    DILATIONS = (12, 24, 36)
    OUTPUTS = WIDTH * (3 + len(DILATIONS))

    def __init__(self, inputs: int, norm: Norm) -> None:
        super().__init__()
        atrous = [conv_norm_relu(inputs, self.WIDTH, 3, norm, dilation) for dilation in self.DILATIONS]
        self.features = nn.ModuleList([conv_norm_relu(inputs, self.WIDTH, 1, norm), *atrous])
        self.img_conv = conv_norm_relu(inputs, self.WIDTH, 1, norm)
        self.edge_conv = conv_norm_relu(1, self.WIDTH, 1, norm)

    def forward(self, x: Tensor, boundaries: Tensor) -> Tensor:
        """[N, C, h, w] and [N, 1, H, W] -> [N, 1536, h, w]."""
        size = x.shape[-2:]
        # This BatchNorm sees one value of each image, which is why the batch cannot be cut into single images.
        pooled = self.img_conv(x.mean((2, 3), keepdim=True)).expand(-1, -1, *size)
        edges = self.edge_conv(bilinear(boundaries, size, align_corners=True))
        return cat_channels([pooled, edges, *(branch(x) for branch in self.features)])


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
