"""Layers whose kernels need a whole map, written with sums and maxima that tiles can merge.

The stock kernels are quicker, so they stay for every map that will not be tiled.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from onecard._torch import has_saved_tensors_hooks, suggest_memory_format
from onecard.capture.specs import HALVES


def overrides(may_tile: Callable[[Tensor], bool]) -> dict[Any, Callable[..., Any]]:
    """Return a stand-in for each of these layers. It uses the tileable form on the maps that `may_tile` picks."""

    def either(stock: Callable[..., Any], form: Callable[..., Any], input: Tensor, *args: Any, **kwargs: Any) -> Any:
        # Under checkpointing, backward runs the stock layer again and must find the same tensors saved.
        is_a_map = input.ndim > 2 and input.numel() and math.prod(input.shape[2:]) > 1 and input.is_floating_point()
        result = (
            form(input, *args, **kwargs) if is_a_map and may_tile(input) and not has_saved_tensors_hooks() else None
        )
        return stock(input, *args, **kwargs) if result is None else result

    return {stock: partial(either, stock, form) for stock, form in _FORMS.items()}


def _group_norm(
    x: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, cudnn_enabled: bool = True
) -> Tensor | None:
    """Compute GroupNorm as a BatchNorm whose channels are the samples' groups, in the stock dtype and layout."""
    if (
        num_groups < 1
        or x.shape[1] % num_groups
        or any(v is not None and v.shape != x.shape[1:2] for v in (weight, bias))
    ):
        return None  # the stock kernel says what is wrong
    if x.dtype in HALVES and torch.is_autocast_enabled("cuda") and torch.is_autocast_enabled(x.device.type):
        x = x.float()  # only CUDA's rules widen it
    layout = suggest_memory_format(x) if x.is_cpu else torch.contiguous_format
    grouped = x.contiguous().view(1, len(x) * num_groups, -1, *x.shape[3:])
    y = torch.batch_norm(grouped, None, None, None, None, True, 0.0, eps, False).view(x.shape)
    along_channels = -1, *[1] * (x.ndim - 2)
    y = y if weight is None else y * weight.view(along_channels)
    y = y if bias is None else y + bias.view(along_channels)
    return y.to(x.dtype).contiguous(memory_format=layout)


def _global_max_pool(rank: int, x: Tensor, output_size: Any, return_indices: bool = False) -> Tensor | None:
    """Take each map's maximum.

    The first of equal maxima gets all of the gradient, as in the stock kernel and unlike in `amax`.
    """
    sides = {output_size} if isinstance(output_size, int) else set(output_size)
    if sides != {1} or return_indices or x.ndim != rank + 2:
        return None
    axes, values, count = list(range(2, x.ndim)), x.detach(), math.prod(x.shape[2:])
    places = torch.arange(count, device=x.device).view(x.shape[2:])
    is_largest = (values == values.amax(axes, keepdim=True)) | values.isnan()
    return x.where(places == places.where(is_largest, count).amin(axes, keepdim=True), 0).sum(axes, True).to(x.dtype)


def _pool_of_all(
    rank: int, is_max: bool, x: Tensor, kernel_size: Any, stride: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """Global pooling that is written with the map's size for a kernel."""
    kernel = (kernel_size,) * rank if isinstance(kernel_size, int) else tuple(kernel_size)
    others = kwargs | {"dilation": kwargs.get("dilation", 1) != 1, "count_include_pad": False}
    if kernel != x.shape[2:] or x.ndim != rank + 2 or any(args) or any(others.values()):
        return None
    return _global_max_pool(rank, x, 1) if is_max else x.mean(list(range(2, x.ndim)), keepdim=True)


def spread(
    is_std: bool, with_mean: bool, x: Tensor, dim: Any = None, unbiased: Any = True, keepdim: bool = False, **more: Any
) -> Any:
    """Compute `torch.var`, `torch.std` or their forms that return the mean too, in two passes."""
    if isinstance(dim, bool) or more.keys() - {"correction"}:
        return None
    wide, correction = x.to(torch.promote_types(x.dtype, torch.float32)), more.get("correction")
    mean = wide.mean(dim, keepdim=True)
    degrees = max(0, x.numel() // mean.numel() - (unbiased if correction is None else correction))
    result = (wide - mean).square().sum(dim, keepdim) / degrees
    if is_std:  # whose gradient PyTorch takes for 0 at 0
        result = result.masked_fill(result == 0, 1).sqrt().masked_fill(result == 0, 0)
    return (result.to(x.dtype), mean.view(result.shape).to(x.dtype)) if with_mean else result.to(x.dtype)


_FORMS: dict[Any, Callable[..., Any]] = {
    F.group_norm: _group_norm,
    torch.group_norm: _group_norm,
    **{getattr(F, f"adaptive_max_pool{rank}d"): partial(_global_max_pool, rank) for rank in (1, 2, 3)},
    **{getattr(F, f"avg_pool{rank}d"): partial(_pool_of_all, rank, False) for rank in (1, 2, 3)},
    **{getattr(F, f"max_pool{rank}d"): partial(_pool_of_all, rank, True) for rank in (1, 2, 3)},
    **{
        getattr(owner, name): partial(spread, name == "std", False)
        for owner in (torch, Tensor)
        for name in ("var", "std")
    },
    torch.var_mean: partial(spread, False, True),
    torch.std_mean: partial(spread, True, True),
}
