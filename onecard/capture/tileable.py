"""Layers whose kernels need a whole map, written with sums and maxima that tiles can merge.

The stock kernels are quicker, so they stay for every map that will not be tiled.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.nn import functional as F

from onecard.capture.specs import HALVES


def overrides(may_tile: Callable[[Tensor], bool]) -> dict[Any, Callable[..., Any]]:
    def either(
        stock: Callable[..., Any], form: Callable[..., Tensor | None], input: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        is_a_map = input.ndim > 2 and input.numel() and math.prod(input.shape[2:]) > 1 and input.is_floating_point()
        result = form(input, *args, **kwargs) if is_a_map and may_tile(input) else None
        return stock(input, *args, **kwargs) if result is None else result

    return {stock: partial(either, stock, form) for stock, form in _FORMS.items()}


def _group_norm(
    x: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, cudnn_enabled: bool = True
) -> Tensor | None:
    """As a BatchNorm whose channels are the samples' groups, in the dtype and the layout of the stock kernel."""
    if (
        num_groups < 1
        or x.shape[1] % num_groups
        or any(v is not None and v.shape != x.shape[1:2] for v in (weight, bias))
    ):
        return None  # the stock kernel says what is wrong
    if x.dtype in HALVES and torch.is_autocast_enabled("cuda") and torch.is_autocast_enabled(x.device.type):
        x = x.float()  # only CUDA's rules widen it
    layout = suggest_memory_format(x) if x.is_cpu else torch.contiguous_format
    grouped = x.contiguous().view(1, len(x) * num_groups, -1, *x.shape[2:])
    y = torch.batch_norm(grouped, None, None, None, None, True, 0.0, eps, False).view(x.shape)
    along_channels = -1, *[1] * (x.ndim - 2)
    y = y if weight is None else y * weight.view(along_channels)
    y = y if bias is None else y + bias.view(along_channels)
    return y.to(x.dtype).contiguous(memory_format=layout)


def _global_max_pool(rank: int, x: Tensor, output_size: Any, return_indices: bool = False) -> Tensor | None:
    """The first of equal maxima gets all of the gradient, as in the stock kernel and unlike in `amax`."""
    sides = {output_size} if isinstance(output_size, int) else set(output_size)
    if sides != {1} or return_indices or x.ndim != rank + 2:
        return None
    axes, values, count = list(range(2, x.ndim)), x.detach(), math.prod(x.shape[2:])
    places = torch.arange(count, device=x.device).view(x.shape[2:])
    is_largest = (values == values.amax(axes, keepdim=True)) | values.isnan()
    return x.where(places == places.where(is_largest, count).amin(axes, keepdim=True), 0).sum(axes, True).to(x.dtype)


_FORMS: dict[Any, Callable[..., Tensor | None]] = {
    F.group_norm: _group_norm,
    torch.group_norm: _group_norm,
    **{getattr(F, f"adaptive_max_pool{rank}d"): partial(_global_max_pool, rank) for rank in (1, 2, 3)},
}
