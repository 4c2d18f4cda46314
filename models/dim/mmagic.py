"""The three-stage network (open-mmlab/mmagic): the paper's encoder-decoder and refiner, without BatchNorm."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from onecard.models import at_least_fp32, block
from onecard.models.dim.pooling import SMALLEST_SIDE, Pool, Switches, Unpool
from onecard.models.dim.vgg import VGG16


def _conv(inputs: int, outputs: int, kernel: int) -> nn.Conv2d:
    conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2)
    nn.init.xavier_normal_(conv.weight)
    nn.init.zeros_(conv.get_parameter("bias"))
    return conv


def _layer(channels: tuple[int, ...]) -> nn.Sequential:
    """Build one of VGG-16's five groups of layers. Its output is that of its pool."""
    pairs = [(_conv(inputs, outputs, 3), nn.ReLU(inplace=True)) for inputs, outputs in pairwise(channels)]
    return block(nn.Sequential(*(module for pair in pairs for module in pair), Pool()))


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer1, self.layer2, self.layer3, self.layer4, self.layer5 = map(_layer, VGG16)
        self.conv6 = _conv(512, 512, 1)

    def forward(self, x: Tensor) -> tuple[Tensor, list[Switches]]:
        pools = []
        for layer in (self.layer1, self.layer2, self.layer3, self.layer4, self.layer5):
            x, switches = layer(x)
            pools.append(switches)
        return self.conv6(x).relu_(), pools


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.deconv6_1 = _conv(512, 512, 1)
        self.deconv5_1, self.deconv4_1, self.deconv3_1, self.deconv2_1, self.deconv1_1 = (
            _conv(inputs, outputs, 5) for inputs, outputs in pairwise((512, 512, 256, 128, 64, 64))
        )
        self.deconv1 = _conv(64, 1, 5)
        self.unpool = Unpool()

    def forward(self, x: Tensor, pools: list[Switches]) -> Tensor:
        x = self.deconv6_1(x).relu_()
        convs = (self.deconv5_1, self.deconv4_1, self.deconv3_1, self.deconv2_1, self.deconv1_1)
        for conv, switches in zip(convs, reversed(pools), strict=True):
            x = self.unpool(x, switches)
            x = conv(x).relu_()
        return self.deconv1(x)


class Backbone(nn.Module):
    """[N, 4, H, W] -> alpha's logit, [N, 1, H, W]."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = Encoder()
        self.decoder = block(Decoder())

    def forward(self, x: Tensor) -> Tensor:
        return at_least_fp32(self.decoder(*self.encoder(x)))


class Refiner(nn.Module):
    """Normalised RGB and the backbone's alpha -> a correction to its logit, [N, 1, H, W]."""

    def __init__(self) -> None:
        super().__init__()
        self.refine_conv1, self.refine_conv2, self.refine_conv3 = _conv(4, 64, 3), _conv(64, 64, 3), _conv(64, 64, 3)
        self.refine_pred = _conv(64, 1, 3)

    def forward(self, rgb: Tensor, alpha: Tensor) -> Tensor:
        x = torch.cat([rgb, alpha], dim=1)
        for conv in (self.refine_conv1, self.refine_conv2, self.refine_conv3):
            x = conv(x).relu_()
        return at_least_fp32(self.refine_pred(x))


class ThreeStageNetwork(nn.Module):
    """[N, 4, H, W] -> alpha [N, H, W], refined if there is a refiner, for any H and W of at least 32."""

    def __init__(self, refiner: bool) -> None:
        super().__init__()
        self.backbone = Backbone()
        self.refiner = block(Refiner()) if refiner else None

    def forward(self, x: Tensor, every_stage: bool = False) -> Tensor | list[Tensor]:
        """Return alpha. With `every_stage`, return a list: the backbone's alpha, then the refiner's if there is one."""
        height, width = x.shape[2:]
        if not self.training:
            x = F.pad(x, (0, -width % SMALLEST_SIDE, 0, -height % SMALLEST_SIDE), mode="reflect")
        logit = self.backbone(x)
        mattes = [logit.sigmoid()]
        if self.refiner is not None:
            mattes.append((logit + self.refiner(x.narrow(1, 0, 3), mattes[0])).sigmoid())
        mattes = [matte.squeeze(1).narrow(1, 0, height).narrow(2, 0, width) for matte in mattes]
        return mattes if every_stage else mattes[-1]
