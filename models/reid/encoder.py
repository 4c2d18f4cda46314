"""The image encoder: a convolutional network from timm, averaged over its last map."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from onecard.messages import UserError
from onecard.models.marks import block
from onecard.models.numerics import at_least_fp32


class Encoder(nn.Module):
    """timm's ResNet-50 has torchvision's layers and key names, which are the authors'."""

    def __init__(self, backbone: str) -> None:
        super().__init__()
        base: Any = _create(backbone)
        self.base = base
        self.width: int = base.num_features
        # Never run. It stays because the authors' checkpoints have it, and their code expects it.
        base.get_classifier().requires_grad_(False)
        for unit in _units(self.base):
            block(unit)
            _open_if_downsampling(unit)

    def forward(self, images: Tensor) -> Tensor:
        """Normalised [N, 3, H, W] of any size -> [N, width] in at least float32, not L2-normalised."""
        return at_least_fp32(self.base.forward_features(images)).mean((2, 3))


def _create(backbone: str) -> nn.Module:
    import timm  # slow to import, and other families do without it

    wanted = "Name a convolutional network of timm.list_models(), such as resnet50.tv_in1k or resnet18."
    if not timm.is_model(backbone):
        raise UserError(f"model.backbone={backbone} is unknown to timm. {wanted}")
    try:
        network: Any = timm.create_model(backbone)
    except RuntimeError as error:  # the part after the dot names no weights
        raise UserError(f"model.backbone={backbone} is unknown to timm ({error}). {wanted}") from error
    if not (isinstance(network, timm.models.ResNet) or _makes_a_map(network)):
        raise UserError(f"model.backbone={backbone} does not turn images of any size into a feature map. {wanted}")
    return network


@torch.no_grad()
def _makes_a_map(network: Any) -> bool:
    try:
        features = network.eval().forward_features(torch.zeros(1, 3, 256, 128))
    except (AssertionError, RuntimeError):  # how timm's transformers refuse a size
        return False
    finally:
        network.train()
    return isinstance(features, Tensor) and features.ndim == 4 and features.shape[1] == network.num_features


def _units(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost parts with several layers, looking through `Sequential`s: a ResNet's residual blocks."""
    for child in module.children():
        if isinstance(child, nn.Sequential | nn.ModuleList):
            yield from _units(child)
        elif any(list(layer.parameters()) for layer in child.children()):
            yield child


def _open_if_downsampling(unit: Any) -> None:
    """timm starts every residual branch at zero, which leaves a strided shortcut blind to three pixels in four."""
    if getattr(unit, "downsample", None) is not None:
        for layer in unit.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.reset_parameters()
