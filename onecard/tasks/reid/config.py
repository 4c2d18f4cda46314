"""ReID's keys. The defaults are the published Market-1501 run."""

from dataclasses import dataclass
from typing import Annotated, Literal

from onecard.config.schema import (
    BackboneModel,
    BatchConfig,
    Config,
    Count,
    Kind,
    OptimConfig,
    Rule,
    StretchedData,
    TrainConfig,
    default,
    key_of,
)
from onecard.data.reid.transforms import Erasing

SMALLEST_SIDE = 32  # the backbone's stride


@dataclass
class PeopleData(StretchedData):
    name: str = "market1501"
    crop: list[int] = default([256, 128])
    workers: int = 4
    split: str = "test"
    erasing: Erasing = "released"
    boxes: Literal["detected", "labeled"] = "detected"

    def check(self) -> None:
        self.require_size(min(self.size) >= SMALLEST_SIDE, f"large enough for sides of {SMALLEST_SIDE} pixels")


@dataclass
class ReIDEval:
    protocol: Literal["auto", "official", "open_reid"] = "auto"
    camera_filter: bool = True
    cascade: Annotated[int, Rule(lambda depth: depth >= 0, "0, for no cascade, or more")] = 100


@dataclass
class ReIDPredict:
    top: Count = 10


@dataclass
class ReIDConfig(Config):
    model: BackboneModel = default(BackboneModel())
    data: PeopleData = default(PeopleData())
    batch: BatchConfig = default(BatchConfig(size=256, replicas=4))
    optim: OptimConfig = default(OptimConfig(name="sgd", lr=0.01, weight_decay=5e-4, milestones=[40, 80]))
    train: TrainConfig = default(TrainConfig(epochs=100, val_every=5))
    eval: ReIDEval = default(ReIDEval())
    predict: ReIDPredict = key_of(Kind.FREE, ReIDPredict)
