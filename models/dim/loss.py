"""The matting losses. Each returns one replica's share of a mean over the unknown pixels of the whole batch.

Mattes are [N, H, W] and colours [N, 3, H, W], all from 0 to 1. `unknown` is boolean, and `batch_pixels` is its sum
over all replicas. Everything is in at least float32: the epsilon below is 0 in float16.
"""

import torch
from torch import Tensor


def charbonnier(difference: Tensor) -> Tensor:
    """Return the paper's differentiable absolute value, with its epsilon of 1e-6."""
    return (difference.square() + 1e-12).sqrt()


def default_loss(predicted: Tensor, alpha: Tensor, unknown: Tensor, batch_pixels: Tensor) -> Tensor:
    """Return the default network's alpha loss. It masks before the root, so each known pixel adds a constant 1e-6."""
    return charbonnier(torch.where(unknown, predicted - alpha, 0)).sum() / (batch_pixels + 1e-6)


def alpha_loss(predicted: Tensor, alpha: Tensor, unknown: Tensor, batch_pixels: Tensor) -> Tensor:
    return torch.where(unknown, charbonnier(predicted - alpha), 0).sum() / (batch_pixels + 1e-12)


def compositional_loss(
    predicted: Tensor, foreground: Tensor, background: Tensor, image: Tensor, unknown: Tensor, batch_pixels: Tensor
) -> Tensor:
    """Return how far the true layers, blended by the predicted alpha, are from the image."""
    opacity = predicted.unsqueeze(1)
    errors = charbonnier(opacity * foreground + (1 - opacity) * background - image)
    return torch.where(unknown.unsqueeze(1), errors, 0).sum() / (3 * batch_pixels + 1e-12)
