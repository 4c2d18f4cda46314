"""The image gradients that join the shape stream. They are computed on the host, and carry no gradient."""

from typing import Literal

import cv2
import torch
from torch import Tensor

from onecard.models import at_least_fp32
from onecard.models.backbones import IMAGENET

CannyMode = Literal["released", "plain"]

THRESHOLDS = (10, 100)


def wrapped_bytes(image: Tensor) -> Tensor:
    """Cast floats to bytes as x86 does it, on any platform: toward zero, then modulo 256."""
    return (image.to(torch.int16) % 256).to(torch.uint8)


def canny_map(image: Tensor, mode: CannyMode) -> Tensor:
    """Return the edges of a normalised [3, H, W] image as bytes, [1, H, W], on the host.

    `plain` is 1 on the picture's edges. `released` is 255 where the authors' code finds them: it casts the
    normalised image to bytes, so that all that it sees is the wrap from 0 to 255 around dark regions.
    """
    pixels = at_least_fp32(image.detach().cpu()).permute(1, 2, 0)
    if mode == "released":
        pixels = wrapped_bytes(pixels)
    else:
        mean, std = torch.tensor(IMAGENET)
        pixels = (255 * (pixels * std + mean)).round().clamp(0, 255).to(torch.uint8)
    edges = torch.from_numpy(cv2.Canny(pixels.contiguous().numpy(), *THRESHOLDS))[None]
    return edges if mode == "released" else edges // 255
