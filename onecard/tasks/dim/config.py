"""Matting's keys. The defaults are the default network's published run."""

from dataclasses import dataclass
from typing import Annotated, Literal

from onecard.config.schema import (
    BatchConfig,
    Config,
    Count,
    Kind,
    ModelConfig,
    OptimConfig,
    PairedData,
    TrainConfig,
    Weight,
    between,
    default,
    key_of,
)
from onecard.messages import require
from onecard.models.dim.pooling import SMALLEST_SIDE


@dataclass
class DIMModel(ModelConfig):
    variant: Literal["default", "mmagic"] = "default"
    stage: Annotated[int, between(1, 3)] = 1
    pretrained: bool | str = key_of(Kind.EXTENT, False)
    alpha_weight: Weight = 1.0
    compositional_weight: Weight = 1.0
    refinement_weight: Weight = 1.0

    def check(self) -> None:
        wanted = "1 with model.variant=default, which has no refiner. Stages 2 and 3 go on from dim_stage1_1gpu"
        require(self.variant == "mmagic" or self.stage == 1, "model.stage", self.stage, wanted)


@dataclass
class MattingData(PairedData):
    name: str = "composition1k"
    crop: list[int] = default([320, 320])
    split: str = "test"
    recipe: Literal["default", "mmagic"] = "default"
    trimap_passes: Count = 1

    def check(self) -> None:
        require(min(self.crop) >= SMALLEST_SIDE, "data.crop", self.crop, f"at least {SMALLEST_SIDE} on each side")


@dataclass
class MattingPredict:
    mask_band: Count | None = None


@dataclass
class DIMConfig(Config):
    model: DIMModel = default(DIMModel())
    data: MattingData = default(MattingData())
    batch: BatchConfig = default(BatchConfig(size=32, replicas=2))
    optim: OptimConfig = default(OptimConfig(name="sgd", lr=0.01, clip_value=5.0, schedule="rollback", gamma=0.6))
    train: TrainConfig = default(TrainConfig(epochs=1000))
    predict: MattingPredict = key_of(Kind.FREE, MattingPredict)
    seed: int = 7
