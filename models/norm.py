"""BatchNorm layers whose running statistics move otherwise than PyTorch's. The scheduled step knows both."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class BiasedBatchNorm2d(nn.BatchNorm2d):
    """As in torch-encoding 1.0: `running_var` follows the biased variance and `num_batches_tracked` stays 0."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.running_mean is None or self.running_var is None or self.momentum is None:
            return super().forward(x)
        # With a momentum of 1, the kernel leaves the batch's own moments in these.
        mean, unbiased = torch.zeros_like(self.running_mean), torch.zeros_like(self.running_var)
        y = F.batch_norm(x, mean, unbiased, self.weight, self.bias, True, 1.0, self.eps)
        count = x.numel() // self.num_features
        self.running_mean.lerp_(mean, self.momentum)
        self.running_var.lerp_(unbiased * ((count - 1) / count), self.momentum)
        return y


class CountedBatchNorm2d(nn.BatchNorm2d):
    """An ordinary layer, except under `counted_as`."""

    passes = 1

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.passes == 1 or self.momentum is None or self.num_batches_tracked is None:
            return super().forward(x)
        self.num_batches_tracked += self.passes
        momentum = 1 - (1 - self.momentum) ** self.passes
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, True, momentum, self.eps)


@contextmanager
def counted_as(network: nn.Module, passes: int) -> Iterator[None]:
    """Let each pass move the running statistics as that many identical ones would. With 0 they stay."""
    layers = [layer for layer in network.modules() if isinstance(layer, CountedBatchNorm2d)]
    for layer in layers:
        layer.passes = passes
    try:
        yield
    finally:
        for layer in layers:
            layer.passes = 1
