"""DMM-Net's three losses for one frame of one replica."""

import torch
from torch import Tensor

from onecard.models.dmmnet.matching import greedy_start, hard_iou


def match_loss(cosine: Tensor, truth: Tensor, proposals: Tensor) -> Tensor:
    """Compare one clip's [N, P] cosines with the greedy assignment of its true masks.

    If N or P is 0, so is the loss.
    """
    if not cosine.numel():
        return cosine.sum()
    cost = -hard_iou(truth[: len(cosine)], proposals)[None]
    return (cosine - greedy_start(cost, torch.ones_like(cost, dtype=torch.bool))[0]).square().mean()


def soft_iou_loss(masks: Tensor, truth: Tensor, listed: Tensor) -> Tensor:
    """Compare [B, K, H, W] masks with the truth's first K slots, and average over the objects that are listed.

    `listed` is [B, S]. A listed object that is not in the frame costs 1.
    """
    truth, listed = truth[:, : masks.shape[1]], listed[:, : masks.shape[1]]
    both = torch.where(truth, masks, 0).sum((2, 3))
    losses = 1 - both / (masks.sum((2, 3)) + truth.sum((2, 3)) - both + 1e-6)
    counted = listed | ~listed.any()
    return (losses * counted).sum() / counted.sum()
