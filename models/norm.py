"""BatchNorm with the running statistics of torch-encoding 1.0's synchronised layer."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class BiasedBatchNorm2d(nn.BatchNorm2d):
    """Normalises as usual, but `running_var` follows the biased variance and `num_batches_tracked` stays 0."""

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
