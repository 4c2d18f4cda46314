"""Tiny tasks with all that is awkward in the real ones, on which the engine is tested in seconds."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

import torch
from torch import nn

from onecard.config.schema import Config, DataConfig, ModelConfig
from onecard.data.seeds import Seeds
from onecard.messages import UserError
from onecard.models.marks import block
from onecard.models.numerics import at_least_fp32
from onecard.trainer.task.base import Samples, Task
from onecard.trainer.task.optimizers import build_optimizer
from onecard.trainer.task.types import Update

CONFIG = Path(__file__).with_suffix(".yaml")


@dataclass
class Model(ModelConfig):
    width: int = 6
    dropout: float = 0.25
    smallest: int = 1


@dataclass
class Data(DataConfig):
    train: int = 23
    val: int = 7
    poisoned: list[int] = field(default_factory=list)  # training samples whose target is NaN
    unreadable: list[int] = field(default_factory=list)  # training samples that cannot be read
    broken: list[int] = field(default_factory=list)  # validation samples that cannot be read


@dataclass
class StandInConfig(Config):
    model: Model = field(default_factory=Model)
    data: Data = field(default_factory=Data)


class Network(nn.Module):
    """A trunk that runs twice, dropout inside a block, BatchNorm on pooled maps, and an unused layer."""

    def __init__(self, width, dropout):
        super().__init__()

        def unit(channels, *after):
            return block(
                nn.Sequential(
                    nn.Conv2d(channels, width, 3, padding=1, bias=False),
                    nn.BatchNorm2d(width),
                    nn.ReLU(inplace=True),
                    *after,
                )
            )

        self.trunk = nn.Sequential(unit(2), unit(width, nn.Dropout(dropout)))
        self.joint = unit(width, nn.Dropout2d(dropout))
        self.context = nn.Sequential(
            nn.AdaptiveAvgPool2d((1, 2)), nn.BatchNorm2d(width), nn.Tanh(), nn.AdaptiveAvgPool2d(1)
        )
        self.head = nn.Conv2d(width, 1, 1)
        self.unused = nn.Linear(2, 2)

    def forward(self, first, second):
        x = self.joint(self.trunk(first) - self.trunk(second))
        return at_least_fp32(self.head(x + self.context(x)))


@dataclass
class Noise(Samples):
    data: Data
    training: bool

    def __len__(self):
        return self.data.train if self.training else self.data.val

    def name(self, index):
        return f"noise-{index}"

    def sample(self, index, seeds):
        if index in (self.data.unreadable if self.training else self.data.broken):
            raise UserError(f"{self.name(index)} is broken.")
        rng = seeds.at(index).rng()
        first, second = torch.from_numpy(rng.normal(size=(2, 2, *self.data.crop))).float()
        target = (first - second).sum(0, keepdim=True)
        if self.training and index in self.data.poisoned:
            target = target * torch.nan
        valid = torch.from_numpy(rng.random(target.shape) < 0.15 + index % 5 / 5)  # unequal counts
        return {"first": first, "second": second, "target": target, "valid": valid, "index": index}


class StandIn(Task):
    schema = StandInConfig
    best = "mse", "min"
    loss_adds_over_samples = True
    verify_settings: ClassVar = {"data.crop": [8, 8], "batch.size": 7, "batch.replicas": 2}

    def build_model(self):
        return Network(self.config.model.width, self.config.model.dropout)

    def splits(self):
        return {"train": self.train_set(), "val": self.eval_set("val")}

    def train_set(self):
        return Noise(self.config.data, training=True)

    def eval_set(self, split):
        return Noise(self.config.data, training=False)

    def loss(self, model, inputs, totals):
        error = model(inputs["first"], inputs["second"]) - inputs["target"]
        return {"loss": torch.where(inputs["valid"], error, 0).square().sum() / totals["valid"]}

    def counts(self, inputs):
        return {"valid": int(inputs["valid"].sum())}

    def smallest_replica(self):
        return self.config.model.smallest

    def example(self):
        image = torch.zeros(2, *self.config.data.crop)
        return {"first": image, "second": image, "target": image[:1], "valid": image[:1].bool()}

    def eval_inputs(self):
        return self.collate([self.example()] * 2)

    def eval_batch_size(self):
        return 2

    def infer(self, model, inputs):
        return model(inputs["first"], inputs["second"])

    def score(self, inputs, outputs):
        errors = (outputs - inputs["target"]).square().mean((1, 2, 3))
        return list(zip(inputs["index"], errors.tolist(), strict=True))

    def summarise(self, model, records):
        in_place = sum(index == place for place, (index, _) in enumerate(records))
        return {"mse": sum(error for _, error in records) / len(records), "count": len(records), "in_place": in_place}

    def pictures(self, inputs, outputs):
        return {"output": (outputs[0, 0, ..., None].sigmoid() * 255).byte().expand(-1, -1, 3).numpy()}

    def predict(self, model, infer, files, out):
        raise UserError("The stand-in task reads no files.")


class Adversarial(StandIn):
    """Two updates in order, a label drawn once a step, and a ragged input."""

    def build_model(self):
        model = super().build_model()
        model.critic = nn.Sequential(nn.Conv2d(1, 3, 3, bias=False), nn.BatchNorm2d(3), nn.Tanh(), nn.Conv2d(3, 1, 1))
        return model

    def collate(self, samples):
        inputs = super().collate(samples)
        return inputs | {"points": [each["target"].flatten()[: 1 + each.get("index", 2) % 3] for each in samples]}

    def draws(self, rng):
        return {"real": rng.uniform(0.7, 1)}

    def updates(self, model):
        generator = [each for name, each in model.named_parameters() if not name.startswith("critic.")]
        return [
            Update(build_optimizer(self.config.optim, model.critic.parameters()), self.critic_loss, "critic"),
            Update(build_optimizer(self.config.optim, generator), self.loss),
        ]

    def critic_loss(self, model, inputs, totals):
        errors = (model.critic(inputs["target"]) - totals["real"]).square().mean((1, 2, 3))
        return {"loss": errors.sum() / totals["samples"]}

    def loss(self, model, inputs, totals):
        made = model(inputs["first"], inputs["second"])
        near = sum(
            (one.flatten()[: len(points)] - points).abs().mean()
            for one, points in zip(made, inputs["points"], strict=True)
        )
        return {"loss": ((model.critic(made) - 1).square().mean((1, 2, 3)).sum() + near) / totals["samples"]}


def whole_batch(task, size):
    """The first `size` training samples, collated."""
    return task.collate([task.train_set().sample(index, Seeds(1)) for index in range(size)])
