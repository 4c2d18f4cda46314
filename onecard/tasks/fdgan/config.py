"""FD-GAN's keys, beside ReID's. The defaults are the published stage II."""

from dataclasses import dataclass
from typing import Annotated, Literal

from onecard.config.schema import (
    BackboneModel,
    BatchConfig,
    Count,
    Fraction,
    Kind,
    OptimConfig,
    Schedule,
    TrainConfig,
    Weight,
    between,
    default,
    key_of,
)
from onecard.messages import require
from onecard.models.fdgan.layers import SIZE, Fusion
from onecard.tasks.reid.config import PeopleData, ReIDConfig


@dataclass
class FDGANModel(BackboneModel):
    stage: int = 2
    width: Count = 64
    dropout: Fraction = 0.2
    skip_connections: Annotated[int, between(0, 5)] = 0
    fusion: Fusion = "cat"
    reconstruction_weight: Weight = 100.0
    verification_weight: Weight = 0.0
    same_pose_weight: Weight = 10.0
    smooth_labels: bool = True
    identity_weight: Weight = 1.0
    pose_weight: Weight = 1.0

    def check(self) -> None:
        require(self.stage in (2, 3), "model.stage", self.stage, "2 or 3. Stage I is the preset reid_1gpu")


@dataclass
class PosedData(PeopleData):
    pose_augmentation: Literal["gauss", "erase", "none"] = "gauss"

    def check(self) -> None:
        super().check()
        self.require_size(self.size == SIZE, "[256,128], the only size that the generator draws")


@dataclass
class FDGANOptim(OptimConfig):
    """The shared keys describe the generator's optimiser. The discriminators have SGD, with `momentum`."""

    lr: float = 1e-4
    betas: list[float] = default([0.5, 0.999])
    schedule: Schedule = "linear"
    milestones: list[int] = default([50])
    identity_lr: Weight = 1e-5
    pose_lr: Weight = 1e-3
    discriminator_decay: Weight = 1e-4


@dataclass
class PoseFiles:
    source: str | None = key_of(Kind.PATH)


@dataclass
class FDGANConfig(ReIDConfig):
    model: FDGANModel = default(FDGANModel())
    data: PosedData = default(PosedData())
    batch: BatchConfig = default(BatchConfig(size=256, replicas=8))
    optim: FDGANOptim = default(FDGANOptim())
    train: TrainConfig = default(TrainConfig(epochs=100, val_every=5))
    poses: PoseFiles = default(PoseFiles())

    def check(self) -> None:
        super().check()
        replicas = self.batch.replicas
        require(replicas == 1 or replicas % 2 == 0, "batch.replicas", replicas, "1, or even: half for each branch")
