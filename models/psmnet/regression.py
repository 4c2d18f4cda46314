"""Disparity regression: enlarge the logits, take a softmax over disparities, and return its mean."""

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from onecard.models.marks import Rewritten
from onecard.models.numerics import at_least_fp32, bilinear


class DisparityRegression(Rewritten):
    """Logits [N, 1, D/4, H/4, W/4] -> disparity [N, 1, H, W] in pixels.

    Always in at least float32: above 128 px, bfloat16 has steps of a whole pixel.
    """

    strip_cells = 2**23  # 32 MiB of float32, enough to keep a GPU busy

    def __init__(self, max_disparity: int, align_corners: bool) -> None:
        super().__init__()
        self.max_disparity = max_disparity
        self.align_corners = align_corners

    def forward(self, logits: Tensor, height: int, width: int) -> Tensor:
        logits = at_least_fp32(logits)
        if self.rewrite:
            return self._in_strips(logits, height, width)
        size = (self.max_disparity, height, width)
        volume = F.interpolate(logits, size, mode="trilinear", align_corners=self.align_corners)
        return _expected_index(volume)

    def _in_strips(self, logits: Tensor, height: int, width: int) -> Tensor:
        """The same, without ever holding the D x H x W volume.

        Trilinear resizing is separable. Once the height is enlarged the rows are independent, so each
        strip of them is enlarged along the other two axes, reduced, and redone in backward.
        """
        tall = bilinear(logits.squeeze(1), (height, logits.shape[-1]), self.align_corners)
        rows = tall.transpose(1, 2)  # [N, H, D/4, W/4]

        def regress(strip: Tensor) -> Tensor:
            return _expected_index(bilinear(strip.contiguous(), (self.max_disparity, width), self.align_corners))

        most = self.strip_cells // (len(rows) * self.max_disparity * width)
        strips = rows.split(max(1, min(most, height // 2)), dim=1)  # always several, so that small checks meet a seam
        if torch.is_grad_enabled():
            results = [checkpoint(regress, strip, use_reentrant=False, preserve_rng_state=False) for strip in strips]
        else:
            results = [regress(strip) for strip in strips]
        return torch.cat(results, dim=1).unsqueeze(1)


def _expected_index(logits: Tensor) -> Tensor:
    """The mean index along axis 2 under the softmax along it. That axis is removed."""
    index = torch.arange(logits.shape[2], device=logits.device, dtype=logits.dtype)
    return (logits.softmax(dim=2) * index.view(-1, *[1] * (logits.ndim - 3))).sum(dim=2)
