"""The cost volume."""

import torch
from torch import Tensor
from torch.nn import functional as F


def cost_volume(left: Tensor, right: Tensor, planes: int) -> Tensor:
    """Return the [N, 2C, planes, h, w] volume of two [N, C, h, w] maps.

    Plane d holds left(x) beside right(x - d). Where x < d, both halves are zero.
    """
    width = left.shape[-1]
    plane = torch.arange(planes, device=left.device).view(-1, 1, 1)
    in_view = torch.arange(width, device=left.device) >= plane
    # Window x holds right(x - planes + 1) to right(x). ONNX fixes a window's size, so that must not be the width.
    moved = F.pad(right, (planes - 1, 0)).unfold(3, planes, 1).movedim(4, 2).flip(2)
    return torch.cat([torch.where(in_view, left.unsqueeze(2), 0), moved], dim=1)
