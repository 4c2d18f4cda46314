"""The optimiser that an `optim` section describes."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from onecard.config.schema import OptimConfig


def build_optimizer(
    config: OptimConfig, parameters: Iterable[nn.Parameter] | Iterable[dict[str, Any]]
) -> torch.optim.Optimizer:
    """`parameters` may be parameter groups with rates of their own; the schedule scales them all alike."""
    # foreach is CUDA's default. Asking for it everywhere makes a count on the CPU include its temporaries.
    shared: dict[str, Any] = {"lr": config.lr, "weight_decay": config.weight_decay, "foreach": True}
    if config.name == "adam":
        return torch.optim.Adam(parameters, betas=(config.betas[0], config.betas[1]), **shared)
    return torch.optim.SGD(parameters, momentum=config.momentum, **shared)
