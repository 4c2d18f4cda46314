"""Disparity regression: enlarge the logits, take a softmax over disparities, and return its mean."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from onecard.models import at_least_fp32


class DisparityRegression(nn.Module):
    """Logits [N, 1, D/4, H/4, W/4] -> disparity [N, 1, H, W] in pixels.

    Always in at least float32: above 128 px, bfloat16 has steps of a whole pixel.
    """

    def __init__(self, max_disparity: int, align_corners: bool) -> None:
        super().__init__()
        self.max_disparity = max_disparity
        self.align_corners = align_corners

    def forward(self, logits: Tensor, height: int, width: int) -> Tensor:
        size = (self.max_disparity, height, width)
        volume = F.interpolate(at_least_fp32(logits), size, mode="trilinear", align_corners=self.align_corners)
        return expected_index(volume)


def expected_index(logits: Tensor) -> Tensor:
    """Return the mean index along axis 2 under the softmax along it. That axis is removed."""
    index = torch.arange(logits.shape[2], device=logits.device, dtype=logits.dtype)
    return (logits.softmax(dim=2) * index.view(-1, *[1] * (logits.ndim - 3))).sum(dim=2)
