"""The generator G and the pose discriminator D_pd."""

from collections.abc import Iterator
from typing import Literal

import torch
from torch import Tensor, nn

from onecard.models import CountedBatchNorm2d, at_least_fp32, block

SIZE = (256, 128)  # the only one at which G works
LANDMARKS, POSE_CODE, NOISE = 18, 128, 256
_INNERMOST = (8, 4)

Fusion = Literal["cat", "add"]


class Generator(nn.Module):
    """Draws the person that a feature describes, in a given pose.

    Args:
        features: The encoder's width.
        width: Of the outermost layers.
        skips: How many decoder layers, from the innermost, also see the pose encoder's map of their size.
    """

    def __init__(self, features: int, width: int, dropout: float, skips: int, fusion: Fusion) -> None:
        super().__init__()
        self.skips, self.fusion = skips, fusion
        widths = [3, *(width * factor for factor in (1, 2, 4, 8, 8))]  # at each level

        def down(layer: nn.Conv2d) -> nn.Module:
            return block(nn.Sequential(nn.LeakyReLU(0.2), layer, CountedBatchNorm2d(layer.out_channels)))

        def up(layer: nn.ConvTranspose2d, last: bool = False) -> nn.Module:
            after = [] if last else [CountedBatchNorm2d(layer.out_channels), nn.Dropout(dropout)]
            return block(nn.Sequential(nn.ReLU(), layer, *after))

        self.en_conv1 = nn.Conv2d(LANDMARKS, width, 4, 2, 1, bias=False)
        for level in range(2, 6):
            self.add_module(f"en_conv{level}", down(nn.Conv2d(widths[level - 1], widths[level], 4, 2, 1, bias=False)))
        self.en_avg = down(nn.Conv2d(widths[5], POSE_CODE, _INNERMOST, bias=False))

        joined = features + POSE_CODE + NOISE
        if fusion == "add":
            joined = features
            self.W_reid, self.W_pose, self.W_noise = (
                nn.Linear(inputs, joined, bias=False) for inputs in (features, POSE_CODE, NOISE)
            )
        self.de_avg = up(nn.ConvTranspose2d(joined, widths[5], _INNERMOST, bias=False))
        for level in range(5, 0, -1):
            inputs = widths[level] * (2 if self._has_skip(level) else 1)
            layer = nn.ConvTranspose2d(inputs, widths[level - 1], 4, 2, 1, bias=False)
            self.add_module(f"de_conv{level}", up(layer, last=level == 1))
        _initialise(self)

    def _has_skip(self, level: int) -> bool:
        return level > 5 - self.skips

    def forward(self, pose: Tensor, features: Tensor, noise: Tensor) -> Tensor:
        """[N, 18, 256, 128], [N, features] and [N, 256] -> [N, 3, 256, 128], from -1 to 1, in at least float32."""
        x, skips = pose, {}
        for level in range(1, 6):
            x = self.get_submodule(f"en_conv{level}")(x)
            if self._has_skip(level):
                skips[level] = x
        code = self.en_avg(x).flatten(1)
        if self.fusion == "add":
            x = self.W_reid(features) + self.W_pose(code) + self.W_noise(noise)
        else:
            x = torch.cat([features.to(code.dtype), code, noise.to(code.dtype)], 1)
        x = self.de_avg(x[..., None, None])
        for level in range(5, 0, -1):
            x = self.get_submodule(f"de_conv{level}")(torch.cat([x, skips[level]], 1) if level in skips else x)
        return at_least_fp32(x).tanh()


class PoseDiscriminator(nn.Module):
    """A PatchGAN that judges whether an image is a real one of the given pose."""

    def __init__(self, width: int) -> None:
        super().__init__()

        def middle() -> Iterator[nn.Module]:
            for inputs, stride in ((width, 2), (2 * width, 2), (4 * width, 1)):
                yield nn.Conv2d(inputs, 2 * inputs, 4, stride, 1, bias=False)
                yield CountedBatchNorm2d(2 * inputs)
                yield nn.LeakyReLU(0.2, inplace=True)

        first = nn.Conv2d(LANDMARKS + 3, width, 4, 2, 1), nn.LeakyReLU(0.2, inplace=True)
        self.model = block(nn.Sequential(*first, *middle(), nn.Conv2d(8 * width, 1, 4, 1, 1)))
        _initialise(self)

    def forward(self, pose: Tensor, image: Tensor) -> Tensor:
        """[N, 18, 256, 128] and [N, 3, 256, 128] -> logits, [N, 1, 30, 14], in at least float32."""
        return at_least_fp32(self.model(torch.cat([pose, image], 1)))


def _initialise(network: nn.Module) -> None:
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.Linear | nn.BatchNorm2d):
            nn.init.normal_(layer.weight, float(isinstance(layer, nn.BatchNorm2d)), 0.02)
