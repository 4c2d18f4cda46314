"""The smallest task of one's own, with room for one odd layer."""

from pathlib import Path

import torch
from torch import nn

from onecard import Task


class Layer(nn.Module):
    def __init__(self, function, value=None, persistent=True):
        super().__init__()
        self.function = function
        self.register_buffer("value", value, persistent)

    def forward(self, x):
        return self.function(self, x)


class Points(Task):
    def layer(self):
        return nn.Identity()

    def build_model(self):
        return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), self.layer(), nn.Linear(8, 2))

    def dataset(self, split):
        points = torch.randn(64, 4, generator=torch.Generator().manual_seed(len(split)))
        return [(point, int(point[0] > 0)) for point in points]

    def sample_losses(self, model, batch):
        logits = model(batch[0])
        loss = nn.functional.cross_entropy(logits, batch[1], reduction="none")
        return {"loss": loss, "accuracy": logits.argmax(1) == batch[1]}


def config_for(task, file="points.yaml"):
    """`task` is a class, or its name in a config."""
    name = task if isinstance(task, str) else f"{task.__module__}:{task.__name__}"
    Path(file).write_text(
        f"task: {name}\ndata: {{workers: 0}}\nbatch: {{size: 16}}\ntrain: {{epochs: 2}}\noptim: {{lr: 0.05}}\n"
        "memory: {precision: fp64}\n"
    )
    return "--config", file
