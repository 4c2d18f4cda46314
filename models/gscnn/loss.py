"""Gated-SCNN's four losses, each on one replica. Class balance and the maxima tie a replica's images together.

Logits are [N, K, H, W] in at least float32, and labels are [N, H, W]. A label outside 0 .. K - 1 is ignored.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

EDGE_THRESHOLD = 0.8  # above this probability, a pixel also counts in the attention loss


def segmentation_losses(logits: Tensor, labels: Tensor, edges: Tensor) -> tuple[Tensor, Tensor]:
    """Return the cross-entropy over all pixels, and over those that `edges`, [N, 1, H, W], takes for boundaries.

    Each image weighs a class by 2 minus its share of the pixels. The images' means are summed, not averaged,
    and an image with no such pixel adds 0.
    """
    classes, valid = _classes(labels, logits.shape[1])
    one_hot = _one_hot(classes, logits.shape[1])
    surprise = -logits.log_softmax(1).gather(1, classes).flatten(1)

    def balanced(counted: Tensor) -> Tensor:
        pixels = (one_hot & counted).sum((2, 3)).to(logits.dtype)
        class_weights = 2 - pixels / pixels.sum(1, keepdim=True).clamp(min=1)
        weights = class_weights.gather(1, classes.flatten(1)) * counted.flatten(1)
        return ((weights * surprise).sum(1) / weights.sum(1).clamp(min=1)).sum()  # no weight is between 0 and 1

    return balanced(valid), balanced(valid & (edges > EDGE_THRESHOLD))


def edge_loss(logits: Tensor, target: Tensor, weight: float = 20) -> Tensor:
    """Return the binary cross-entropy, with each side weighed by the other's share.

    `target` is boolean, [N, 1, H, W].
    """
    share = target.to(logits.dtype).mean()
    weights = torch.where(target, 1 - share, share)
    return weight * (weights * F.softplus(torch.where(target, -logits, logits))).mean()


def dual_task_loss(logits: Tensor, labels: Tensor, uniform: Tensor, temperature: float, spatial: bool) -> Tensor:
    """Return the L1 distance between the boundaries of a Gumbel-softmax sample and those of the truth.

    Args:
        uniform: Noise between 0 and 1, of the logits' shape.
        spatial: Whether boundaries are spatial derivatives, as in the paper. The released code skips that step,
            and so compares the masks themselves.
    """
    classes, valid = _classes(labels, logits.shape[1])
    gumbel = -torch.log(1e-10 - torch.log(uniform + 1e-10))
    sample = ((torch.where(valid, logits, 0) + gumbel) / temperature).softmax(1)
    truth = _one_hot(classes, logits.shape[1]).to(logits.dtype)
    return (_magnitude(sample, spatial) - _magnitude(truth, spatial)).abs().mean()


def _classes(labels: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return indices with 0 for an ignored pixel, and which pixels are valid. Both are [N, 1, H, W]."""
    indices = labels[:, None].long()
    valid = (indices >= 0) & (indices < count)
    return torch.where(valid, indices, 0), valid


def _one_hot(classes: Tensor, count: int) -> Tensor:
    return classes == torch.arange(count, device=classes.device).view(-1, 1, 1)


def _magnitude(masks: Tensor, spatial: bool) -> Tensor:
    if spatial:
        padded = F.pad(_smoothed(masks), (1, 1, 1, 1))
        dx, dy = padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2], padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]
        squares = (dx * dx + dy * dy) / 4
    else:
        squares = 2 * masks * masks
    magnitude = (squares + 1e-6).sqrt()
    return magnitude / magnitude.amax()


def _smoothed(x: Tensor) -> Tensor:
    """Apply a triangle filter of radius 4, which is two box filters, over a mirrored border."""
    for axis in (2, 3):
        x = torch.cat([x.narrow(axis, 0, 4).flip(axis), x, x.narrow(axis, -4, 4).flip(axis)], axis)
    return F.avg_pool2d(F.avg_pool2d(x, 5, stride=1), 5, stride=1)
