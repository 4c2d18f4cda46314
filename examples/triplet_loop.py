"""A plain loop with a batch-hard triplet loss, which needs the whole batch's embeddings at once.

python -m examples.triplet_loop
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import onecard


def network() -> nn.Module:
    """In float64, so that the wrapped and the plain run can be seen to agree."""
    torch.manual_seed(0)
    units = [(nn.Conv2d(width, 16, 3, bias=False), nn.BatchNorm2d(16), nn.ReLU()) for width in (3, 16)]
    return nn.Sequential(*units[0], *units[1], nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 8)).double()


def batches(seed: int = 0) -> list[tuple[Tensor, Tensor]]:
    images = torch.randn(3, 12, 3, 16, 16, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    return [(each, torch.arange(12) % 4) for each in images]


def batch_hard_triplet(embeddings: Tensor, labels: Tensor) -> Tensor:
    distances, alike = (embeddings[:, None] - embeddings).square().sum(2), labels[:, None] == labels
    return F.softplus(distances.where(alike, 0).amax(1) - distances.where(~alike, torch.inf).amin(1)).mean()


def train(wrapped: bool) -> dict[str, Tensor]:
    model = network()
    if wrapped:
        onecard.wrap(model, chunk=4)  # with a network of real size: card="8GB"
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for images, labels in batches():
        batch_hard_triplet(model(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def largest_difference(one: dict[str, Tensor], other: dict[str, Tensor]) -> float:
    return max((one[name] - other[name]).abs().max().item() for name in one)


if __name__ == "__main__":
    print(f"The wrapped and the plain run end {largest_difference(train(True), train(False)):.0e} apart.")
