"""PSMNet without its two largest tensors: the cost volume, and the logits at full size.

Plane d of the volume repeats the left features, and holds the right ones moved by d. So a 3D convolution of it
mostly repeats two 2D convolutions. Only near the volume's borders do some of the kernel's taps meet zeros, and there
are few such cases. Each case is a 2D convolution with the remaining taps summed, and every cell looks up its own.
That is a tenth of the arithmetic, and nothing the size of the volume is kept for backward.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from onecard.models import at_least_fp32, bilinear, is_channels_last
from onecard.models.psmnet.aggregation import VolumeEntry
from onecard.models.psmnet.regression import DisparityRegression, expected_index
from onecard.trainer.task import rewrite

STRIP_CELLS = 2**23  # 32 MiB of float32, enough to keep a GPU busy
_DIAGONAL_CASES = 5  # x - d is -2, -1, 0, 1, or more. Further left, every tap meets zeros.


@rewrite(DisparityRegression, "forward", "c78db55abd0d")
def _in_strips(layer: DisparityRegression, logits: Tensor, height: int, width: int) -> Tensor:
    """Regress a strip of rows at a time.

    Trilinear resizing is separable. Once the height is enlarged the rows are independent, so each strip of them is
    enlarged along the other two axes, reduced, and recomputed in backward.
    """
    tall = bilinear(at_least_fp32(logits).squeeze(1), (height, logits.shape[-1]), layer.align_corners)
    rows = tall.transpose(1, 2)  # [N, H, D/4, W/4]

    def regress(strip: Tensor) -> Tensor:
        return expected_index(bilinear(strip.contiguous(), (layer.max_disparity, width), layer.align_corners))

    most = STRIP_CELLS // (len(rows) * layer.max_disparity * width)
    strips = rows.split(max(1, min(most, height // 2)), dim=1)  # always several, so that small checks meet a seam
    results = [checkpoint(regress, strip, use_reentrant=False, preserve_rng_state=False) for strip in strips]
    return torch.cat(results, dim=1).unsqueeze(1)


@rewrite(VolumeEntry, "forward", "0bd1250c1297", bypassed=lambda entry: [entry[0], entry[0][0]])
def _without_the_volume(entry: Any, left: Tensor, right: Tensor, planes: int) -> Tensor:
    (convolution, *norm), *rest = entry
    x = convolved_volume(left, right, planes, convolution.weight)
    for layer in (*norm, *rest):
        x = layer(x)
    return x


def convolved_volume(left: Tensor, right: Tensor, planes: int, weight: Tensor) -> Tensor:
    """Return `F.conv3d(cost_volume(left, right, planes), weight, padding=1)`, for a [O, 2C, 3, 3, 3] weight."""
    width = left.shape[-1]

    def steps(start: int, stop: int, axes_after: int) -> Tensor:
        return torch.arange(start, stop, device=left.device).view(-1, *[1] * axes_after)

    # Which taps count, as [plane case, column case, tap along d, tap along x, column of the 2D kernel].
    plane_case, along_d, along_x = steps(0, 3, 4), steps(-1, 2, 2), steps(-1, 2, 1)
    first, last = plane_case == 0, (plane_case == 2) | (planes == 1)
    in_range = ~(first & (along_d < 0)) & ~(last & (along_d > 0))
    left_taps = in_range & (steps(-2, _DIAGONAL_CASES - 2, 3) + along_x >= along_d) & (steps(-1, 2, 0) == along_x)
    right_taps = in_range & (steps(0, 2, 3) + along_x < 2) & (steps(-2, 3, 0) == along_x - along_d)

    # Each cell's cases, as [d, x]. Both tables are padded on the left so that their column 0 is zero.
    d, x = steps(0, planes, 1), steps(0, width, 0)
    plane = torch.where(d == 0, 0, torch.where(d == planes - 1, 2, 1))
    left_case = plane * _DIAGONAL_CASES + (x - d + 2).clamp(0, _DIAGONAL_CASES - 1)
    right_case = plane * 2 + (x == width - 1)

    for_left, for_right = weight.chunk(2, dim=1)
    left_table = _table(left, for_left, left_taps, margin=2)
    right_table = _table(right, for_right, right_taps, margin=3)
    cells = _look_up(left_table, left_case, torch.where(x - d < -2, 0, x + 2))
    cells += _look_up(right_table, right_case, (x - d + 3).clamp(min=0))
    layout = torch.channels_last_3d if is_channels_last(weight) else torch.contiguous_format
    volume = cells.unflatten(2, (planes, width)).permute(0, 4, 2, 1, 3)
    return volume.to(left_table.dtype, memory_format=layout, copy=True)


def _table(features: Tensor, weight: Tensor, taps: Tensor, margin: int) -> Tensor:
    """Convolve once for every case, with `margin` more columns on the left: [N, h, columns, case, O]."""
    kernels = (weight[:, :, :, :, :, None] * taps.flatten(0, 1)[:, None, None, :, None]).sum((3, 5))
    reach = taps.shape[-1] // 2
    table = F.conv2d(F.pad(features, (reach + margin, reach, 1, 1)), kernels.flatten(0, 1))
    return table.permute(0, 2, 3, 1).unflatten(3, (-1, len(weight)))


def _look_up(table: Tensor, case: Tensor, column: Tensor) -> Tensor:
    """Return each cell's entry, [N, h, d * x, O].

    It is in at least float32, since backward sums many cells by atomic adds.
    """
    return at_least_fp32(table).flatten(2, 3).index_select(2, (column * table.shape[3] + case).flatten())


REWRITES = _in_strips, _without_the_volume
