"""The layout of VGG-16, which both encoders have, and how its ImageNet weights enter them."""

import re

from torch import nn
from torch.nn import functional as F

from onecard.models.weights import StateDict

# The channels before and after each convolution, pool by pool. The fourth input channel is the trimap.
VGG16 = ((4, 64, 64), (64, 128, 128), (128, 256, 256, 256), (256, 512, 512, 512), (512, 512, 512, 512))
CONVOLUTIONS = 13


def from_vgg(model: nn.Module, vgg: StateDict) -> StateDict:
    """Return the encoder's part of `model`'s state dict, from torchvision's or timm's VGG-16 or VGG-16-BN.

    As in the paper, the trimap channel starts at zero, so that the encoder at first sees what VGG-16 sees.

    Raises:
        ValueError: The tensors do not suit `model`; the message says why.
    """
    positions = sorted(int(match[1]) for key in vgg if (match := re.fullmatch(r"features\.(\d+)\.weight", key)))
    convolutions = [f"features.{i}." for i in positions if vgg[f"features.{i}.weight"].ndim == 4]
    norms = [f"features.{i}." for i in positions if f"features.{i}.running_mean" in vgg]
    if len(convolutions) != CONVOLUTIONS:
        raise ValueError(f"it has {len(convolutions)} convolutions under features.*, not {CONVOLUTIONS}")

    state: StateDict = {}
    for kind, sources in ((nn.Conv2d, convolutions), (nn.BatchNorm2d, norms)):
        targets = [name for name, module in model.named_modules() if isinstance(module, kind)]
        if len(targets) < len(sources):
            raise ValueError("it has BatchNorm layers, and this network has none")
        for source, target in zip(sources, targets, strict=False):  # the encoder's layers come first
            state |= {f"{target}.{key.removeprefix(source)}": vgg[key] for key in vgg if key.startswith(source)}
    first = next(key for key in state if key.endswith("weight"))
    return state | {first: F.pad(state[first], (0, 0, 0, 0, 0, 1))}
