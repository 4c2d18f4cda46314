"""A ResNet with two sets of heads: maps for matching boxes, and skip maps for the decoder."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from onecard.models import CountedBatchNorm2d, at_least_fp32, block
from onecard.models.backbones import renormaliser

SKIP_WIDTHS = {2: 32, 3: 64, 4: 128, 5: 128}  # by level, whose stride is 2 ** level
MATCHING_WIDTH = 128


class Encoder(nn.Module):
    def __init__(self, backbone: str) -> None:
        import timm  # slow to import, and other families do without it

        super().__init__()
        base: Any = timm.create_model(backbone.partition(".")[0], norm_layer=CountedBatchNorm2d, zero_init_last=False)
        self.base, self.renormalise = base, renormaliser(backbone)
        base.fc.requires_grad_(False)  # never run, but part of the authors' checkpoints
        for (level, width), stage in zip(SKIP_WIDTHS.items(), base.feature_info[1:], strict=True):
            for unit in base.get_submodule(stage["module"]):
                block(unit)
            self.add_module(f"sk{level}", nn.Conv2d(stage["num_chs"], width, 3, padding=1))
            self.add_module(f"bn{level}", CountedBatchNorm2d(width))
            matching = nn.Sequential(
                nn.Conv2d(stage["num_chs"], width, 3, padding=1),
                CountedBatchNorm2d(width),
                nn.ReLU(inplace=True),
                nn.Conv2d(width, MATCHING_WIDTH, 3, padding=1),
                CountedBatchNorm2d(MATCHING_WIDTH),
            )
            self.add_module(f"prop{level}", block(matching))

    def forward(self, images: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Normalised [N, 3, H, W] -> the matching maps p2 to p5 in at least float32, and the skip maps s5 to s2."""
        x = self.base.maxpool(self.base.act1(self.base.bn1(self.base.conv1(self.renormalise(images)))))
        matching, skips = [], []
        for level in SKIP_WIDTHS:
            x = self.base.get_submodule(f"layer{level - 1}")(x)
            matching.append(at_least_fp32(self.get_submodule(f"prop{level}")(x)))
            skips.append(self.get_submodule(f"bn{level}")(self.get_submodule(f"sk{level}")(x)))
        return matching, skips[::-1]


def box_features(matching: Sequence[Tensor], boxes: Sequence[Tensor]) -> list[Tensor]:
    """Return [P, 512] features for each image's [P, 4] boxes, which are (x0, y0, x1, y1)."""
    from torchvision.ops import roi_align  # as slow to import

    rois = torch.cat([nn.functional.pad(each, (1, 0), value=image) for image, each in enumerate(boxes)])
    with torch.autocast(rois.device.type, enabled=False):
        pooled = [
            roi_align(maps, rois, (14, 14), 2.0**-level, sampling_ratio=2).mean((2, 3))
            for level, maps in zip(SKIP_WIDTHS, matching, strict=True)
        ]
    return list(torch.cat(pooled, 1).split([len(each) for each in boxes]))
