"""The differentiable matching layer, which softly assigns N templates to P proposals. It has no parameters.

Clips differ in N and P. Their matrices are padded to one size and solved together, because the solver is thousands
of tiny operations: `valid` marks each clip's own part. Nothing here may run in half precision.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

IOU_SHARE = 0.3  # of the similarity; the rest is the features' cosine
STEP_SIZE, ROUNDS = 0.1, 5
TRAINING_STEPS, INFERENCE_STEPS = 10, 40
LEAST_WEIGHT = 0.01


@dataclass(frozen=True)
class Match:
    """Of one clip in one frame."""

    cosine: Tensor  # [N, P]
    similarity: Tensor  # [N, P]
    weights: Tensor  # [N, max(P, N + 1)]: the assignment, without its small entries
    masks: Tensor  # [N, H, W], which can exceed 1


def match(
    templates: Sequence[Tensor],
    previous: Sequence[Tensor],
    features: Sequence[Tensor],
    proposals: Sequence[Tensor],
    training: bool,
) -> list[Match]:
    """Match each clip's objects to its proposals.

    `templates` and `previous` are the objects' [N, F] features and [N, H, W] last masks. `features` and `proposals` are
    the same of the P proposals.
    """
    with torch.autocast(templates[0].device.type, enabled=False):
        cosines = [_unit(one) @ _unit(other).T for one, other in zip(templates, features, strict=True)]
        similarities = [
            (1 - IOU_SHARE) * cosine + IOU_SHARE * hard_iou(before, offered)
            for cosine, before, offered in zip(cosines, previous, proposals, strict=True)
        ]
        # Empty proposals are added until there are more columns than rows.
        widened = [F.pad(each, (0, max(0, len(each) + 1 - each.shape[1]))) for each in similarities]
        cost, valid = _stacked([-each for each in widened])
        assignment = torch.stack(list(iterates(cost, valid, TRAINING_STEPS if training else INFERENCE_STEPS))).mean(0)
        kept = assignment > LEAST_WEIGHT if training else assignment == assignment.amax(2, keepdim=True)
        weights = [own[: len(like), : like.shape[1]] for own, like in zip(assignment * kept, widened, strict=True)]
        return [
            Match(cosine, similarity, own, torch.tensordot(own[:, : len(offered)], offered, 1))
            for cosine, similarity, own, offered in zip(cosines, similarities, weights, proposals, strict=True)
        ]


def hard_iou(first: Tensor, second: Tensor) -> Tensor:
    """Return the [N, P] IoU of [N, H, W] and [P, H, W] masks, each thresholded at a half."""
    one, other = ((each > 0.5).flatten(1).to(second.dtype) for each in (first, second))
    with torch.autocast(second.device.type, enabled=False):
        both = one @ other.T
    return both / (one.sum(1, keepdim=True) + other.sum(1) - both + 1e-6)


def greedy_start(cost: Tensor, valid: Tensor) -> Tensor:
    """Return a greedy assignment for [B, N, M] costs.

    Each column goes to its cheapest row, and each row picks the cheapest of its columns, or column 0.
    """
    cost = cost.detach()
    worst = cost.masked_fill(~valid, -torch.inf).amax((1, 2), keepdim=True)
    rows, columns = (torch.arange(side, device=cost.device) for side in cost.shape[1:])
    won = rows[:, None] == cost.masked_fill(~valid, torch.inf).argmin(1, keepdim=True)
    picked = torch.where(won, cost, worst).masked_fill(~valid, torch.inf).argmin(2, keepdim=True)
    return ((columns == picked) & valid).to(cost.dtype)


def iterates(cost: Tensor, valid: Tensor, steps: int) -> Iterator[Tensor]:
    """Minimise sum(cost * x) by projected gradient descent, where x >= 0, rows sum to 1 and columns to at most 1.

    As in the authors' code, each iterate is given out before its projection, and the three corrections of
    Dykstra's algorithm are never reset.
    """
    inside = valid.to(cost.dtype)
    per_row, per_column = (inside / inside.sum(axis, keepdim=True).clamp(min=1) for axis in (1, 2))
    x, descent = greedy_start(cost, valid), STEP_SIZE * cost
    negative = column_excess = row_excess = torch.zeros_like(x)
    yield x
    for step in range(steps):
        for _ in range(ROUNDS if step else 0):
            z = x + negative
            x = z.relu()
            negative = z - x

            z = x + column_excess
            column_excess = (z.sum(1, keepdim=True) - 1).relu() * per_row
            x = z - column_excess

            z = x + row_excess
            row_excess = (z.sum(2, keepdim=True) - 1) * per_column
            x = z - row_excess
        x = x - descent
        yield x


def _unit(features: Tensor) -> Tensor:
    return F.normalize(features, dim=1, eps=1e-8)


def _stacked(matrices: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Pad matrices to one size and stack them. Also return which entries are their own."""
    rows, columns = (max(1, *(each.shape[axis] for each in matrices)) for axis in (0, 1))

    def padded(matrix: Tensor) -> Tensor:
        return F.pad(matrix, (0, columns - matrix.shape[1], 0, rows - len(matrix)))

    valid = [padded(torch.ones_like(each, dtype=torch.bool)) for each in matrices]
    return torch.stack([padded(each) for each in matrices]), torch.stack(valid)
