"""The regular stream: the paper's WiderResNet-38, a dilated ResNet, or any other network of timm's.

A ResNet's stem, enlarged to the image's size, feeds the shape stream. `layer1` feeds the decoder, and `layer2` to
`layer4` feed the gates.
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from onecard.models import block
from onecard.models.backbones import RESNETS, Features, units
from onecard.models.gscnn.layers import Norm, conv

WIDER_RESNET = "wider_resnet38"
SHAPE_WIDTH = 64


# A chain of named stages, and the widths of the five whose outputs are read. These taps feed, in order: the shape
# stream, the decoder, and the three gates. The last one also feeds ASPP.
Stages = tuple[dict[str, nn.Module], dict[str, int]]


def build_backbone(name: str, norm: Norm, dropout: Sequence[float]) -> Stages:
    """Build the regular stream. `name` may end in the tag of a set of timm's weights, as in resnet50.a1_in1k."""
    if name == WIDER_RESNET:
        return _wider_resnet38(norm, dropout)
    if name.partition(".")[0] in RESNETS:
        return _resnet(name.partition(".")[0], norm)
    taps = Taps(name)
    return {"backbone": taps}, dict(zip("01234", taps.widths, strict=True))


class Taps(nn.Module):
    """Any other network of timm's, as one stage that gives all five maps. With fewer, its first serves again."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.features = Features(name)
        for unit in units(self.features.base):
            block(unit)
        self.levels = [max(0, level) for level in range(len(self.features.widths) - 5, len(self.features.widths))]
        first, *others = (self.features.widths[level] for level in self.levels)
        self.to_shape = nn.Identity() if first == SHAPE_WIDTH else conv(first, SHAPE_WIDTH, 1)
        self.widths = [SHAPE_WIDTH, *others]

    def forward(self, image: Tensor) -> list[Tensor]:
        maps = self.features(image)
        first, *others = (maps[level] for level in self.levels)
        return [self.to_shape(first), *others]


class WiderBlock(nn.Module):
    """A pre-activation residual block. Two widths give two 3x3 convolutions; three give 1x1, 3x3 and 1x1."""

    def __init__(
        self, inputs: int, widths: Sequence[int], norm: Norm, stride: int, dilation: int, dropout: float
    ) -> None:
        super().__init__()

        def activation(width: int) -> nn.Sequential:
            return nn.Sequential(norm(width), nn.ReLU(inplace=True))

        is_bottleneck = len(widths) == 3
        layers: OrderedDict[str, nn.Module] = OrderedDict(
            conv1=conv(inputs, widths[0], 1 if is_bottleneck else 3, stride, 1 if is_bottleneck else dilation),
            bn2=activation(widths[0]),
            conv2=conv(widths[0], widths[1], 3, dilation=dilation),
        )
        if is_bottleneck:
            layers.update(bn3=activation(widths[1]), dropout=nn.Dropout2d(dropout), conv3=conv(widths[1], widths[2], 1))
        self.bn1 = activation(inputs)
        self.convs = nn.Sequential(layers)
        self.proj_conv = conv(inputs, widths[-1], 1, stride) if inputs != widths[-1] else None

    def forward(self, x: Tensor) -> Tensor:
        active = self.bn1(x)
        return self.convs(active) + (x if self.proj_conv is None else self.proj_conv(active))


def _wider_resnet38(norm: Norm, dropout: Sequence[float]) -> Stages:
    def module(
        blocks: int, inputs: int, widths: Sequence[int], stride: int = 1, dilation: int = 1, rate: float = 0.0
    ) -> nn.Sequential:
        chain = [WiderBlock(inputs, widths, norm, stride, dilation, rate)]
        chain += [WiderBlock(widths[-1], widths, norm, 1, dilation, rate) for _ in range(blocks - 1)]
        return nn.Sequential(OrderedDict((f"block{i}", block(each)) for i, each in enumerate(chain, start=1)))

    stages = {
        "mod1": nn.Sequential(OrderedDict(conv1=conv(3, 64, 3))),
        "pool2": nn.MaxPool2d(3, stride=2, padding=1),
        "mod2": module(3, 64, (128, 128)),
        "pool3": nn.MaxPool2d(3, stride=2, padding=1),
        "mod3": module(3, 128, (256, 256)),
        "mod4": module(6, 256, (512, 512), stride=2),
        "mod5": module(3, 512, (512, 1024), dilation=2),
        "mod6": module(1, 1024, (512, 1024, 2048), dilation=4, rate=dropout[0]),
        "mod7": module(1, 2048, (1024, 2048, 4096), dilation=4, rate=dropout[1]),
    }
    return stages, {"mod1": 64, "mod2": 128, "mod3": 256, "mod4": 512, "mod7": 4096}


def _resnet(name: str, norm: Norm) -> Stages:
    import timm  # slow to import, and the paper's backbone does without it

    resnet = timm.create_model(name, output_stride=8, norm_layer=norm, num_classes=0)
    stages = {name: stage for name, stage in resnet.named_children() if name not in ("global_pool", "fc")}
    for residual in units(resnet):
        block(residual)
    features: list[dict[str, Any]] = vars(resnet)["feature_info"]  # the stem and the four layers
    return stages, {tap["module"]: tap["num_chs"] for tap in features}
