"""ReID's keys. The defaults are the published Market-1501 run."""

from dataclasses import dataclass, field
from typing import Literal

from onecard.config.schema import BackboneModel, BatchConfig, Config, DataConfig, Kind, OptimConfig, TrainConfig, key_of
from onecard.data.images import resized_size
from onecard.data.reid.transforms import Erasing
from onecard.messages import require

SMALLEST_SIDE = 32  # the backbone's stride


@dataclass
class PeopleData(DataConfig):
    name: str = "market1501"
    crop: list[int] = field(default_factory=lambda: [256, 128])
    workers: int = 4
    split: str = "test"
    erasing: Erasing = "released"
    boxes: Literal["detected", "labeled"] = "detected"

    @property
    def size(self) -> tuple[int, int]:
        """What every image is resized to, in training and in evaluation."""
        return resized_size((self.crop[0], self.crop[1]), self.resize)

    def check(self) -> None:
        super().check()
        key, value = ("data.crop", self.crop) if self.resize is None else ("data.resize", self.resize)
        require(min(self.size) >= SMALLEST_SIDE, key, value, f"large enough for sides of {SMALLEST_SIDE} pixels")


@dataclass
class ReIDEval:
    protocol: Literal["auto", "official", "open_reid"] = "auto"
    camera_filter: bool = True
    cascade: int = 100


@dataclass
class ReIDPredict:
    top: int = 10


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

    def check(self) -> None:
        super().check()
        require(self.eval.cascade >= 0, "eval.cascade", self.eval.cascade, "0, for no cascade, or more")
        require(self.predict.top > 0, "predict.top", self.predict.top, "1 or more")
