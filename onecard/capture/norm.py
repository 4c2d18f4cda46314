"""BatchNorm as what each chunk computes, a sync point of all chunks, and what each chunk then finishes.

    forward    chunk_moments -> statistics -> normalise
    backward   gradient_sums ->               input_gradient

The parts are ops, so that a graph shows each as one node, whatever kernels will run it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from onecard.capture import norm_kernels as kernels
from onecard.capture.norm_kernels import map_for, vector_for

# Each op's own function. A running segment calls that, or CUDA's, directly to spare the dispatch.
PORTABLE: dict[Any, Callable[..., Any]] = {}


def as_op(function: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Register a function as `torch.ops.onecard.NAME`, and return that op. `fake` gives its results' shapes."""
    torch.library.custom_op(f"onecard::{function.__name__}", function, mutates_args=()).register_fake(fake)
    op = getattr(torch.ops.onecard, function.__name__).default
    PORTABLE[op] = function
    return op


def _fake_statistics(mean: Tensor, variance: Tensor, running: list[Tensor], *_: Any) -> list[Tensor]:
    return [vector_for(variance[None]), *(each.new_empty(each.shape) for each in running)]


CHUNK_MOMENTS = as_op(kernels.chunk_moments, lambda x: (vector_for(x), vector_for(x)))
STATISTICS = as_op(kernels.statistics, _fake_statistics)
NORMALISE = as_op(kernels.normalise, lambda x, *_: map_for(x))
FROZEN_NORM = as_op(kernels.frozen_norm, lambda x, *_: map_for(x))
GRADIENT_SUMS = as_op(kernels.gradient_sums, lambda dy, *_: tuple(vector_for(dy) for _ in range(3)))
INPUT_GRADIENT = as_op(kernels.input_gradient, lambda dy, x, *_: map_for(x))


def kernels_for(use_cuda_kernels: bool) -> dict[Any, Callable[..., Any]]:
    """Return the function that runs each part of BatchNorm."""
    return {
        op: kernels.ON_CUDA.get(function, function) if use_cuda_kernels else function
        for op, function in PORTABLE.items()
    }
