"""A detector's proposals for one frame, and making them into masks and boxes at the network's size."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.nn import functional as F

from onecard.data.images import Array, Size
from onecard.data.video.masks import tight_boxes

MOST_PROPOSALS = 50
MASK_SIDE = 28
_MOST_OVERLAP = 0.4
_BOTH_ENDS = np.array([0.0, 0, 1, 1])


@dataclass(frozen=True)
class Detections:
    boxes: Array  # [P, 4] as (x0, y0, x1, y1)
    scores: Array  # [P]
    masks: Array  # [P, 28, 28] probabilities, each within its box
    size: Array  # the (width, height) of the frame that the boxes are in


@dataclass(frozen=True)
class Proposals:
    boxes: Array  # [P, 4], tight
    scores: Array
    masks: Array  # [P, H, W], soft

    def survivors(self) -> list[int]:
        """Return the indices that class-blind non-maximum suppression keeps, in order. Boxes include both ends."""
        from torchvision.ops import nms  # slow to import

        kept = nms(torch.tensor(self.boxes + _BOTH_ENDS), torch.tensor(self.scores).double(), _MOST_OVERLAP)
        return sorted(kept.tolist())[:MOST_PROPOSALS]

    def suppressed(self) -> "Proposals":
        """Return the proposals that non-maximum suppression keeps."""
        kept = self.survivors()
        return Proposals(self.boxes[kept], self.scores[kept], self.masks[kept])

    def with_masks(self, masks: Array) -> "Proposals":
        """Return the proposals with warped masks and their new boxes. A mask that has left the frame keeps its box."""
        return replace(self, masks=masks, boxes=tight_boxes(masks > 0.5, self.boxes))


def pasted(found: Detections, size: Size) -> Proposals:
    """Paste each small mask into a frame of `size`, as maskrcnn-benchmark does.

    Each mask gets a border of zeros, and its box grows to match.
    """
    height, width = size
    boxes = found.boxes * np.tile(np.divide((width, height), found.size), 2).astype(found.boxes.dtype)
    centres = (boxes[:, 2:] + boxes[:, :2]) / 2
    halves = (boxes[:, 2:] - boxes[:, :2]) / 2 * (1 + 2 / MASK_SIDE)
    corners = np.concatenate([centres - halves, centres + halves], 1).astype(int).tolist()
    small = F.pad(
        torch.tensor(found.masks, dtype=torch.float64 if found.masks.itemsize == 8 else torch.float32), [1] * 4
    )
    masks = small.new_zeros(len(small), height, width)
    for mask, source, (x0, y0, x1, y1) in zip(masks, small, corners, strict=True):
        top, left, bottom, right = max(y0, 0), max(x0, 0), min(y1 + 1, height), min(x1 + 1, width)
        if top < bottom and left < right:
            large = F.interpolate(source[None, None], (y1 - y0 + 1, x1 - x0 + 1), mode="bilinear")[0, 0]
            mask[top:bottom, left:right] = large[top - y0 : bottom - y0, left - x0 : right - x0]
    # The authors' box for an empty mask has its sides swapped, and their weights were trained so.
    return Proposals(tight_boxes(masks.numpy() > 0.4, (0, 0, height, width)), found.scores, masks.numpy())


def from_truth(masks: Array) -> Proposals:
    """Return boolean masks [S, H, W] as proposals of equal score, before suppression."""
    height, width = masks.shape[1:]
    return Proposals(tight_boxes(masks, (0, 0, width - 1, height - 1)), np.ones(len(masks)), masks.astype(np.float32))
