"""A 3D U-Net on whole volumes, where one usually trains on patches. `wrap` cuts each volume into tiles, exactly.

python -m examples.whole_volumes [SIDE] [CARD]

The volumes are made up: a bright ball in noise, which the network must outline.
On a GPU, try `256 4GB`.
"""

import sys
from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import onecard


def convolutions(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        *(
            nn.Conv3d(inputs, outputs, 3, stride, 1, bias=False),
            nn.InstanceNorm3d(outputs, affine=True),
            nn.LeakyReLU(),
        ),
        *(nn.Conv3d(outputs, outputs, 3, 1, 1, bias=False), nn.InstanceNorm3d(outputs, affine=True), nn.LeakyReLU()),
    )


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...], classes: int = 2) -> None:
        super().__init__()
        steps = list(pairwise(widths))
        self.first = convolutions(1, widths[0])
        self.down = nn.ModuleList(convolutions(fine, coarse, stride=2) for fine, coarse in steps)
        self.up = nn.ModuleList(nn.ConvTranspose3d(coarse, fine, 2, 2) for fine, coarse in reversed(steps))
        self.merge = nn.ModuleList(convolutions(2 * fine, fine) for fine, _ in reversed(steps))
        self.head = nn.Conv3d(widths[0], classes, 1)

    def forward(self, volume: Tensor) -> Tensor:
        """[N, 1, D, H, W] -> logits, [N, classes, D, H, W]."""
        x, skips = self.first(volume), []
        for down in self.down:
            skips.append(x)
            x = down(x)
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([up(x), skips.pop()], 1))
        return self.head(x)


def dice_and_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Dice needs sums over the whole volume, so no average over patches gives it."""
    found = logits.softmax(1)[:, 1]
    return F.cross_entropy(logits, labels) + 1 - 2 * (found * labels).sum() / (found.sum() + labels.sum())


def volumes(side: int, count: int) -> Iterator[tuple[Tensor, Tensor]]:
    generator, steps = torch.Generator().manual_seed(0), torch.linspace(0, 1, side)
    for _ in range(count):
        z, y, x = ((steps - centre).square() for centre in 0.3 + 0.4 * torch.rand(3, generator=generator))
        labels = (z[:, None, None] + y[:, None] + x < 0.25**2).long()[None]
        yield (labels + torch.randn(labels.shape, generator=generator))[None], labels


def train(model: nn.Module, side: int, steps: int) -> list[float]:
    optimizer, losses, weight = torch.optim.Adam(model.parameters(), 0.01), [], next(model.parameters())
    for volume, labels in volumes(side, steps):
        with torch.autocast("cuda", torch.bfloat16, enabled=weight.is_cuda):
            loss = dice_and_cross_entropy(model(volume.to(weight)), labels.to(weight.device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main(side: str = "48", card: str = "min") -> None:
    torch.manual_seed(0)
    model = UNet((16, 32, 64)).to("cuda" if torch.cuda.is_available() else "cpu")
    losses = train(onecard.wrap(model, card=card), int(side), steps=10)
    print(model.extra_repr())
    print(f"In ten steps the loss went from {losses[0]:.2f} to {losses[-1]:.2f}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
