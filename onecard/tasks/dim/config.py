"""Matting's keys. The defaults are the default network's published run."""

from dataclasses import dataclass, field
from typing import Literal

from onecard.config.schema import (
    BatchConfig,
    Config,
    Kind,
    ModelConfig,
    OptimConfig,
    PairedData,
    TrainConfig,
    key_of,
    require_weights,
)
from onecard.messages import require
from onecard.models.dim.pooling import SMALLEST_SIDE


@dataclass
class DIMModel(ModelConfig):
    variant: Literal["default", "mmagic"] = "default"
    stage: int = 1
    pretrained: bool | str = key_of(Kind.EXTENT, False)
    alpha_weight: float = 1.0
    compositional_weight: float = 1.0
    refinement_weight: float = 1.0

    def check(self) -> None:
        require_weights(self, "model", "alpha_weight", "compositional_weight", "refinement_weight")
        require(self.stage in (1, 2, 3), "model.stage", self.stage, "1, 2 or 3")
        wanted = "1 with model.variant=default, which has no refiner. Stages 2 and 3 go on from dim_stage1_1gpu"
        require(self.variant == "mmagic" or self.stage == 1, "model.stage", self.stage, wanted)


@dataclass
class MattingData(PairedData):
    name: str = "composition1k"
    crop: list[int] = field(default_factory=lambda: [320, 320])
    split: str = "test"
    recipe: Literal["default", "mmagic"] = "default"
    trimap_passes: int = 1

    def check(self) -> None:
        super().check()
        require(min(self.crop) >= SMALLEST_SIDE, "data.crop", self.crop, f"at least {SMALLEST_SIDE} on each side")
        require(self.trimap_passes > 0, "data.trimap_passes", self.trimap_passes, "1 or more")


@dataclass
class MattingPredict:
    mask_band: int | None = None


@dataclass
class DIMConfig(Config):
    model: DIMModel = field(default_factory=DIMModel)
    data: MattingData = field(default_factory=MattingData)
    batch: BatchConfig = field(default_factory=lambda: BatchConfig(size=32, replicas=2))
    optim: OptimConfig = field(
        default_factory=lambda: OptimConfig(name="sgd", lr=0.01, clip_value=5.0, schedule="rollback", gamma=0.6)
    )
    train: TrainConfig = field(default_factory=lambda: TrainConfig(epochs=1000))
    predict: MattingPredict = key_of(Kind.FREE, MattingPredict)
    seed: int = 7

    def check(self) -> None:
        super().check()
        band = self.predict.mask_band
        require(band is None or band > 0, "predict.mask_band", band, "1 or more pixels, or null")
