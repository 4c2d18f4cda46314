"""A task of one's own: telling discs from squares. python train.py --config examples/own_task.yaml"""

from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import Dataset

import onecard


def as_tensor(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image.resize((24, 24)))).permute(2, 0, 1) / 255


class Shapes(Dataset[tuple[Tensor, int]]):
    def __init__(self, numbers: range) -> None:
        self.numbers = numbers

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        rng = np.random.default_rng(self.numbers[index])
        image, label = Image.new("RGB", (24, 24)), int(rng.integers(2))
        left, top, side = rng.integers((0, 0, 9), (8, 8, 16)).tolist()
        draw = ImageDraw.Draw(image).rectangle if label else ImageDraw.Draw(image).ellipse
        draw((left, top, left + side, top + side), fill=tuple(rng.integers(64, 256, 3).tolist()))
        return as_tensor(image) + 0.05 * torch.randn(3, 24, 24), label  # torch's generator follows the run's seed


class DiscOrSquare(onecard.Task[Any]):
    best = "accuracy", "max"

    def build_model(self) -> nn.Module:
        units = [(nn.Conv2d(width, 16, 3, 2, bias=False), nn.BatchNorm2d(16), nn.ReLU()) for width in (3, 16)]
        return nn.Sequential(*units[0], *units[1], nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 2))

    def dataset(self, split: str) -> Shapes:
        return Shapes(range(256) if split == "train" else range(256, 320))

    def sample_losses(self, model: nn.Module, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        images, labels = batch
        logits = model(images)
        return {"loss": F.cross_entropy(logits, labels, reduction="none"), "accuracy": logits.argmax(1) == labels}

    def preprocess(self, image: Image.Image) -> Tensor:
        return as_tensor(image)
