"""FD-GAN's loss terms. Each is these pairs' share of a mean over the whole batch."""

import torch
from torch import Tensor
from torch.nn import functional as F


def adversarial_loss(logits: Tensor, label: Tensor | float, batch_pairs: Tensor) -> Tensor:
    """Return the binary cross-entropy against one label.

    It takes logits, which unlike the authors' sigmoid cannot saturate.
    """
    labels = torch.zeros_like(logits) + label
    return _share(F.binary_cross_entropy_with_logits(logits, labels, reduction="none"), batch_pairs)


def reconstruction_loss(drawn: Tensor, targets: Tensor, batch_pairs: Tensor) -> Tensor:
    return _share((drawn - targets).abs(), batch_pairs)


def same_pose_loss(drawn: Tensor, same: Tensor, batch_positives: Tensor) -> Tensor:
    """Return how far apart a positive pair's two images are. It is 0 in a batch without one."""
    gaps = (drawn[:, 0] - drawn[:, 1]).abs().flatten(1)
    return _share(torch.where(same[:, None] == 1, gaps, 0), batch_positives.clamp(min=1))


def _share(values: Tensor, count: Tensor) -> Tensor:
    return values.flatten(1).mean(1).sum() / count
