"""PSMNet's loss: smooth L1 of each head, averaged over the valid pixels of the whole batch."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

HEAD_WEIGHTS = (0.5, 0.7, 1.0)  # a network with one head takes the last


def disparity_loss(
    heads: Sequence[Tensor], truth: Tensor, valid: Tensor, batch_pixels: Tensor, weights: Sequence[float] = HEAD_WEIGHTS
) -> dict[str, Tensor]:
    """Return one replica's share of the loss, and of each head's unweighted term.

    Args:
        heads: Disparities, each [N, 1, H, W].
        truth: [N, 1, H, W]; anything at all where it is not valid.
        valid: [N, 1, H, W], boolean.
        batch_pixels: The number of valid pixels in all replicas together. With none, the loss is 0.
    """
    truth = torch.where(valid, truth, 0)  # before any arithmetic, since 0 * inf is NaN
    terms = [
        torch.where(valid, F.smooth_l1_loss(head, truth, reduction="none"), 0).sum() / batch_pixels.clamp(min=1)
        for head in heads
    ]
    weighted = [weight * term for weight, term in zip(weights[-len(terms) :], terms, strict=True)]
    return {"loss": torch.stack(weighted).sum()} | {f"head{i}": term for i, term in enumerate(terms, start=1)}
