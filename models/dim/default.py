"""The default network (foamliu/Deep-Image-Matting-PyTorch): a SegNet with BatchNorm and a linear decoder."""

from itertools import pairwise

from torch import Tensor, nn

from onecard.models import at_least_fp32, block
from onecard.models.dim.pooling import Pool, Switches, Unpool
from onecard.models.dim.vgg import CONVOLUTIONS, VGG16


class Unit(nn.Module):
    """A convolution, its BatchNorm and perhaps a ReLU."""

    def __init__(self, inputs: int, outputs: int, kernel: int, relu: bool) -> None:
        super().__init__()
        self.cbr_unit = nn.Sequential(nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2), nn.BatchNorm2d(outputs))
        if relu:
            self.cbr_unit.append(nn.ReLU(inplace=True))

    def forward(self, x: Tensor) -> Tensor:
        return self.cbr_unit(x)


class Down(nn.Sequential):
    """A group of VGG-16's convolutions, and its pool. The output is the pool's: the map and its switches."""

    def __init__(self, channels: tuple[int, ...]) -> None:
        super().__init__()
        for number, (inputs, outputs) in enumerate(pairwise(channels), start=1):
            self.add_module(f"conv{number}", Unit(inputs, outputs, 3, relu=True))
        self.pool = Pool()


class Up(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.unpool = Unpool()
        self.conv = Unit(inputs, outputs, 5, relu=False)

    def forward(self, x: Tensor, switches: Switches) -> Tensor:
        return self.conv(self.unpool(x, switches))


class DefaultNetwork(nn.Module):
    """[N, 4, H, W] -> alpha [N, H, W], for any H and W of at least 32."""

    def __init__(self) -> None:
        super().__init__()
        self.down1, self.down2, self.down3, self.down4, self.down5 = (block(Down(channels)) for channels in VGG16)
        self.up5, self.up4, self.up3, self.up2, self.up1 = (
            block(Up(inputs, outputs)) for inputs, outputs in pairwise((512, 512, 256, 128, 64, 1))
        )
        # The released code copies these from a torchvision VGG-16 that was never trained.
        for conv in [module for module in self.modules() if isinstance(module, nn.Conv2d)][1:CONVOLUTIONS]:
            nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
            nn.init.zeros_(conv.get_parameter("bias"))

    def forward(self, x: Tensor) -> Tensor:
        pools = []
        for down in (self.down1, self.down2, self.down3, self.down4, self.down5):
            x, switches = down(x)
            pools.append(switches)
        for up in (self.up5, self.up4, self.up3, self.up2, self.up1):
            x = up(x, pools.pop())
        return at_least_fp32(x).sigmoid().squeeze(1)
