"""FD-GAN's keys, beside ReID's. The defaults are the published stage II."""

from dataclasses import dataclass, field
from typing import Literal

from onecard.config.schema import (
    BackboneModel,
    BatchConfig,
    Kind,
    OptimConfig,
    Schedule,
    TrainConfig,
    key_of,
    require_weights,
)
from onecard.messages import require
from onecard.models.fdgan.layers import SIZE, Fusion
from onecard.tasks.reid.config import PeopleData, ReIDConfig


@dataclass
class FDGANModel(BackboneModel):
    stage: int = 2
    width: int = 64
    dropout: float = 0.2
    skip_connections: int = 0
    fusion: Fusion = "cat"
    reconstruction_weight: float = 100.0
    verification_weight: float = 0.0
    same_pose_weight: float = 10.0
    smooth_labels: bool = True
    identity_weight: float = 1.0
    pose_weight: float = 1.0

    def check(self) -> None:
        require(self.stage in (2, 3), "model.stage", self.stage, "2 or 3. Stage I is the preset reid_1gpu")
        require(self.width > 0, "model.width", self.width, "1 or more")
        require(0 <= self.dropout < 1, "model.dropout", self.dropout, "at least 0 and below 1")
        require(0 <= self.skip_connections <= 5, "model.skip_connections", self.skip_connections, "from 0 to 5")
        require_weights(self, "model", "reconstruction_weight", "verification_weight", "same_pose_weight")
        require_weights(self, "model", "identity_weight", "pose_weight")


@dataclass
class PosedData(PeopleData):
    pose_augmentation: Literal["gauss", "erase", "none"] = "gauss"

    def check(self) -> None:
        super().check()
        key, value = ("data.crop", self.crop) if self.resize is None else ("data.resize", self.resize)
        require(self.size == SIZE, key, value, "[256,128], the only size that the generator draws")


@dataclass
class FDGANOptim(OptimConfig):
    """The shared keys describe the generator's optimiser. The discriminators have SGD, with `momentum`."""

    lr: float = 1e-4
    betas: list[float] = field(default_factory=lambda: [0.5, 0.999])
    schedule: Schedule = "linear"
    milestones: list[int] = field(default_factory=lambda: [50])
    identity_lr: float = 1e-5
    pose_lr: float = 1e-3
    discriminator_decay: float = 1e-4

    def check(self) -> None:
        super().check()
        require_weights(self, "optim", "identity_lr", "pose_lr", "discriminator_decay")


@dataclass
class PoseFiles:
    source: str | None = key_of(Kind.PATH)


@dataclass
class FDGANConfig(ReIDConfig):
    model: FDGANModel = field(default_factory=FDGANModel)
    data: PosedData = field(default_factory=PosedData)
    batch: BatchConfig = field(default_factory=lambda: BatchConfig(size=256, replicas=8))
    optim: FDGANOptim = field(default_factory=FDGANOptim)
    train: TrainConfig = field(default_factory=lambda: TrainConfig(epochs=100, val_every=5))
    poses: PoseFiles = field(default_factory=PoseFiles)

    def check(self) -> None:
        super().check()
        replicas = self.batch.replicas
        require(replicas == 1 or replicas % 2 == 0, "batch.replicas", replicas, "1, or even: half for each branch")
