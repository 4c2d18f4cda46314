"""Two images through one encoder, and a head that says whether they show the same person."""

import torch
from torch import Tensor, nn

from onecard.models.reid.encoder import Encoder

DIFFERENT, SAME = 0, 1  # the head's classes


class VerificationHead(nn.Module):
    def __init__(self, width: int, classes: int = 2) -> None:
        super().__init__()
        self.bn = nn.BatchNorm1d(width)
        self.classifier = nn.Linear(width, classes)
        nn.init.normal_(self.classifier.weight, std=0.001)
        nn.init.zeros_(self.classifier.bias)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        """Features, each [N, width] -> logits [N, classes]."""
        # In fp16 the square overflows at a difference of 256, and its variance far sooner.
        with torch.autocast(first.device.type, enabled=False):
            return self.classifier(self.bn((first - second).square()))

    def dissimilarity(self, first: Tensor, second: Tensor) -> Tensor:
        """Return the [N] log-odds of different people.

        They order pairs as the softmax does, without saturating into ties.
        """
        logits = self(first, second)
        return logits[:, DIFFERENT] - logits[:, SAME]


class SiameseNet(nn.Module):
    def __init__(self, backbone: str, classes: int = 2, size: tuple[int, int] = (256, 128)) -> None:
        super().__init__()
        self.base_model = Encoder(backbone, size)
        self.embed_model = VerificationHead(self.base_model.width, classes)

    def embed(self, images: Tensor) -> Tensor:
        """Return the features of normalised [N, 3, H, W] images. With a ResNet-50 they are [N, 2048]."""
        return self.base_model(images)

    def forward(self, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Pairs of images -> the features of the first, those of the second, and the logits."""
        # Two calls, not one on both: each branch has its own BatchNorm statistics.
        features = self.embed(first), self.embed(second)
        return *features, self.embed_model(*features)
