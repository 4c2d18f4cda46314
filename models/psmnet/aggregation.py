"""The 3D part: the layers that regularise the cost volume. Volumes are [N, C, D/4, H/4, W/4]."""

from torch import Tensor, nn
from torch.nn import functional as F

from onecard.models.psmnet.features import relu
from onecard.models.psmnet.volume import cost_volume


def conv_bn_3d(channels_in: int, channels_out: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv3d(channels_in, channels_out, 3, stride, 1, bias=False), nn.BatchNorm3d(channels_out))


def _deconv_bn_3d(channels_in: int, channels_out: int) -> nn.Sequential:
    convolution = nn.ConvTranspose3d(channels_in, channels_out, 3, stride=2, padding=1, output_padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm3d(channels_out))


class VolumeEntry(nn.Sequential):
    """Builds the cost volume from two feature maps and takes it from 64 channels to 32."""

    def __init__(self) -> None:
        super().__init__(conv_bn_3d(64, 32), relu(), conv_bn_3d(32, 32), relu())

    def forward(self, left: Tensor, right: Tensor, planes: int) -> Tensor:  # type: ignore[override]
        return super().forward(cost_volume(left, right, planes))


class Residual3d(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(conv_bn_3d(32, 32), relu(), conv_bn_3d(32, 32))

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + x


class Hourglass(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Sequential(conv_bn_3d(32, 64, stride=2), relu())
        self.conv2 = conv_bn_3d(64, 64)
        self.conv3 = nn.Sequential(conv_bn_3d(64, 64, stride=2), relu())
        self.conv4 = nn.Sequential(conv_bn_3d(64, 64), relu())
        self.conv5 = _deconv_bn_3d(64, 64)
        self.conv6 = _deconv_bn_3d(64, 32)

    def forward(
        self, x: Tensor, cost: Tensor, earlier_pre: Tensor | None = None, earlier_post: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the output, to which `cost` is added, and the half-size volumes before and after the waist."""
        pre = self.conv2(self.conv1(x))
        pre = F.relu(pre if earlier_post is None else pre + earlier_post)
        waist = self.conv4(self.conv3(pre))
        post = F.relu(self.conv5(waist) + (pre if earlier_pre is None else earlier_pre))
        return self.conv6(post) + cost, pre, post


def head() -> nn.Sequential:
    """Build the layers that turn a volume of 32 channels into one logit for each cell."""
    return nn.Sequential(conv_bn_3d(32, 32), relu(), nn.Conv3d(32, 1, 3, padding=1, bias=False))
