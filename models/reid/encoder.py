"""The image encoder: a network from timm, averaged over its last map or pooled as its own classifier would."""

from typing import Any

import torch
from torch import Tensor, nn

from onecard.models import at_least_fp32, backbones, block


class Encoder(nn.Module):
    """timm's ResNet-50 has torchvision's layers and key names, which are the authors'."""

    def __init__(self, backbone: str, size: tuple[int, int]) -> None:
        super().__init__()
        try:
            options = {"img_size": size} if backbones.timm_fixes_the_size(backbone) else {}
            self.base, self.renormalise = backbones.create(backbone, **options), backbones.renormaliser(backbone)
            self.width: int = backbones.tried(self, torch.zeros(1, 3, *size)).shape[1]
        except backbones.REFUSALS as error:
            raise backbones.unsuited(backbone, f"take images of {size[0]}x{size[1]}", error) from error
        # Never run. It stays because the authors' checkpoints have it, and their code expects it.
        classifiers = self.base.get_classifier()
        for each in classifiers if isinstance(classifiers, tuple) else [classifiers]:
            each.requires_grad_(False)
        for unit in backbones.units(self.base):
            _open_if_downsampling(block(unit))

    def forward(self, images: Tensor) -> Tensor:
        """Normalised [N, 3, H, W] -> [N, width] in at least float32, not L2-normalised."""
        features = self.base.forward_features(self.renormalise(images))
        if isinstance(features, Tensor) and features.ndim == 4 and features.shape[1] == self.base.num_features:
            return at_least_fp32(features).mean((2, 3))
        return at_least_fp32(self.base.forward_head(features, pre_logits=True))


def _open_if_downsampling(unit: Any) -> None:
    """Give a downsampling block's BatchNorm layers PyTorch's own initial weights.

    timm starts every residual branch at zero, which leaves a strided shortcut blind to three pixels in four.
    """
    if getattr(unit, "downsample", None) is not None:
        for layer in unit.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.reset_parameters()
