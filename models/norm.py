"""BatchNorm layers whose running statistics move otherwise than PyTorch's."""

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
        y, mean, invstd = torch.native_batch_norm(x, self.weight, self.bias, None, None, True, 0.0, self.eps)
        mean, invstd = (each.detach().to(self.running_mean.dtype) for each in (mean, invstd))  # fake ones may be half
        self.running_mean.lerp_(mean, self.momentum)
        self.running_var.lerp_((invstd.square().reciprocal() - self.eps).clamp(min=0), self.momentum)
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
