"""ReID's keys. The defaults are the published Market-1501 run."""

from dataclasses import dataclass, field
from typing import Literal

from onecard.config.schema import (
    BackboneModel,
    BatchConfig,
    Config,
    Count,
    Kind,
    OptimConfig,
    StretchedData,
    TrainConfig,
    Whole,
    key_of,
)
from onecard.data.reid.transforms import Erasing

SMALLEST_SIDE = 32  # the backbone's stride


@dataclass
class PeopleData(StretchedData):
    name: str = "market1501"
    crop: list[int] = field(default_factory=lambda: [256, 128])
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
    cascade: Whole = 100  # 0 for none


@dataclass
class ReIDPredict:
    top: Count = 10


@dataclass
class ReIDConfig(Config):
    model: BackboneModel = field(default_factory=BackboneModel)
    data: PeopleData = field(default_factory=PeopleData)
    batch: BatchConfig = field(default_factory=lambda: BatchConfig(size=256, replicas=4))
    optim: OptimConfig = field(
        default_factory=lambda: OptimConfig(name="sgd", lr=0.01, weight_decay=5e-4, milestones=[40, 80])
    )
    train: TrainConfig = field(default_factory=lambda: TrainConfig(epochs=100, val_every=5))
    eval: ReIDEval = field(default_factory=ReIDEval)
    predict: ReIDPredict = key_of(Kind.FREE, ReIDPredict)
