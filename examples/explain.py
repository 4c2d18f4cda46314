"""Print what each stage makes of a small network. docs/code.md follows this output: python -m examples.explain"""

import torch
from torch import Tensor, nn

import onecard


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(3, 16, 1, bias=False), nn.BatchNorm2d(16), nn.Conv2d(16, 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv(x)
        x = self.norm(x).relu()
        return self.head(x)


if __name__ == "__main__":
    model = onecard.wrap(Net(), card="rtx3060", chunk=2, recompute_ops=0, offload="all")
    model(torch.randn(8, 3, 128, 128)).sum().backward()
    onecard.explain(model)
