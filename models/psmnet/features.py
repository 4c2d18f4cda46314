"""The 2D part: a residual CNN and spatial pyramid pooling, giving 32 features at a quarter of the size."""

import torch
from torch import Tensor, nn

from onecard.models import bilinear, block

LARGEST_POOL = 64  # in features; four times as many pixels


def conv_bn(
    channels_in: int, channels_out: int, kernel: int = 3, stride: int = 1, padding: int = 1, dilation: int = 1
) -> nn.Sequential:
    convolution = nn.Conv2d(channels_in, channels_out, kernel, stride, padding, dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(channels_out))


def relu() -> nn.ReLU:
    return nn.ReLU(inplace=True)


class ResidualBlock(nn.Module):
    """ResNet's basic block, but without a ReLU after the sum."""

    def __init__(self, channels_in: int, channels_out: int, stride: int, dilation: int) -> None:
        super().__init__()
        self.conv1 = nn.Sequential(conv_bn(channels_in, channels_out, 3, stride, dilation, dilation), relu())
        self.conv2 = conv_bn(channels_out, channels_out, 3, 1, dilation, dilation)
        same_shape = stride == 1 and channels_in == channels_out
        self.downsample = nn.Identity() if same_shape else conv_bn(channels_in, channels_out, 1, stride, padding=0)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv2(self.conv1(x)) + self.downsample(x)


def _layer(channels_in: int, channels_out: int, depth: int, stride: int = 1, dilation: int = 1) -> nn.Sequential:
    first = ResidualBlock(channels_in, channels_out, stride, dilation)
    rest = [ResidualBlock(channels_out, channels_out, 1, dilation) for _ in range(depth - 1)]
    return nn.Sequential(*map(block, [first, *rest]))


def _branch(window: int, padding: int) -> nn.Sequential:
    return nn.Sequential(nn.AvgPool2d(window), conv_bn(128, 32, kernel=1, padding=padding), relu())


class FeatureExtraction(nn.Module):
    """[N, 3, H, W] -> [N, 32, H/4, W/4]."""

    def __init__(self, align_corners: bool, spp_padding: int) -> None:
        super().__init__()
        self.align_corners = align_corners
        self.firstconv = block(
            nn.Sequential(conv_bn(3, 32, stride=2), relu(), conv_bn(32, 32), relu(), conv_bn(32, 32), relu())
        )
        self.layer1 = _layer(32, 32, depth=3)
        self.layer2 = _layer(32, 64, depth=16, stride=2)
        self.layer3 = _layer(64, 128, depth=3)
        self.layer4 = _layer(128, 128, depth=3, dilation=2)
        self.branch1 = _branch(LARGEST_POOL, spp_padding)
        self.branch2 = _branch(32, spp_padding)
        self.branch3 = _branch(16, spp_padding)
        self.branch4 = _branch(8, spp_padding)
        self.lastconv = block(nn.Sequential(conv_bn(320, 128), relu(), nn.Conv2d(128, 32, 1, bias=False)))

    def forward(self, image: Tensor) -> Tensor:
        shallow = self.layer2(self.layer1(self.firstconv(image)))
        deep = self.layer4(self.layer3(shallow))
        pyramid = [
            bilinear(branch(deep), deep.shape[-2:], self.align_corners)
            for branch in (self.branch4, self.branch3, self.branch2, self.branch1)
        ]
        return self.lastconv(torch.cat([shallow, deep, *pyramid], dim=1))
