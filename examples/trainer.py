"""transformers' Trainer, on a wrapped model that computes its own loss.

pip install ".[examples]"
python -m examples.trainer
"""

import tempfile
from typing import Any

import torch
from torch import Tensor, nn
from transformers import ResNetConfig, ResNetForImageClassification, Trainer, TrainingArguments

import onecard
from examples.triplet_loop import largest_difference


def network() -> nn.Module:
    """In float64, so that the wrapped and the plain run can be seen to agree."""
    torch.manual_seed(0)
    config = ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic", num_labels=4)
    return ResNetForImageClassification(config).double()


def samples() -> list[dict[str, Any]]:
    images = torch.randn(32, 3, 32, 32, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return [{"pixel_values": image, "labels": index % 4} for index, image in enumerate(images)]


def train(wrapped: bool) -> dict[str, Tensor]:
    model = network()
    if wrapped:
        onecard.wrap(model, chunk=2)  # with a network of real size: card="8GB"
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=8,
            gradient_accumulation_steps=2,
            num_train_epochs=2,
            learning_rate=0.01,
            report_to="none",
        )
        Trainer(model, arguments, train_dataset=samples()).train()
    return model.state_dict()


if __name__ == "__main__":
    print(f"The wrapped and the plain run end {largest_difference(train(True), train(False)):.0e} apart.")
