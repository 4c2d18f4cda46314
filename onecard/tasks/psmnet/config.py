"""PSMNet's keys. The defaults are the published Scene Flow run."""

from dataclasses import dataclass
from math import inf
from typing import Annotated, Literal

from onecard.config.schema import (
    BatchConfig,
    Config,
    Factor,
    Kind,
    ModelConfig,
    PairedData,
    Positive,
    TrainConfig,
    between,
    default,
    key_of,
)
from onecard.messages import require
from onecard.models.psmnet.loss import HEAD_WEIGHTS
from onecard.models.psmnet.network import SIZE_MULTIPLE, SMALLEST_SIDE


@dataclass
class PSMNetModel(ModelConfig):
    variant: Literal["stackhourglass", "basic"] = "stackhourglass"
    max_disparity: int = 192
    align_corners: bool = False
    spp_padding: Annotated[int, between(0, 1)] = 0
    disparity_scale: Positive = 1.0
    head_weights: list[float] = default(list(HEAD_WEIGHTS))

    def check(self) -> None:
        multiple = 4 if self.variant == "basic" else 16  # an hourglass halves the quarter-size volume twice
        fits = 0 < self.max_disparity <= 4096 and self.max_disparity % multiple == 0
        require(fits, "model.max_disparity", self.max_disparity, f"a positive multiple of {multiple}, up to 4096")
        three = len(self.head_weights) == 3 and all(0 <= each < inf for each in self.head_weights)
        require(three, "model.head_weights", self.head_weights, "three numbers, each 0 or more")


@dataclass
class StereoData(PairedData):
    name: str = "sceneflow"
    crop: list[int] = default([256, 512])
    render_pass: Literal["clean", "final"] = "clean"
    right_images: str | None = None
    disparity_scale: Factor | None = None

    def check(self) -> None:
        fits = all(side >= SMALLEST_SIDE and side % SIZE_MULTIPLE == 0 for side in self.crop)
        require(fits, "data.crop", self.crop, f"multiples of {SIZE_MULTIPLE}, each at least {SMALLEST_SIDE}")


@dataclass
class StereoPredict:
    format: Literal["auto", "png", "pfm"] = "auto"


@dataclass
class PSMNetConfig(Config):
    model: PSMNetModel = default(PSMNetModel())
    data: StereoData = default(StereoData())
    batch: BatchConfig = default(BatchConfig(size=12, replicas=4))
    train: TrainConfig = default(TrainConfig(epochs=10))
    predict: StereoPredict = key_of(Kind.FREE, StereoPredict)
