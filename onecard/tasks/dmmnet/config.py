"""DMM-Net's keys. The defaults are the published ResNet-101 run on YouTube-VOS."""

from dataclasses import dataclass

from onecard.config.schema import (
    BackboneModel,
    BatchConfig,
    Config,
    Kind,
    OptimConfig,
    PairedData,
    StretchedData,
    TrainConfig,
    Weight,
    Whole,
    default,
    key_of,
)
from onecard.data.video.store import IMPORTED
from onecard.messages import require, user_path
from onecard.models.backbones import RESNETS

STRIDE = 32


@dataclass
class DMMNetModel(BackboneModel):
    backbone: str = "resnet101.tv_in1k"
    raw_weight: Weight = 1.0
    match_weight: Weight = 1.0
    refined_weight: Weight = 1.0
    feedback_epoch: Whole = 3  # counted from 0

    def check(self) -> None:
        wanted = f"one of {', '.join(RESNETS)}, with or without a tag of timm's, such as .tv_in1k"
        require(self.backbone.partition(".")[0] in RESNETS, "model.backbone", self.backbone, wanted)


@dataclass
class VideoData(PairedData, StretchedData):
    name: str = "youtubevos"
    crop: list[int] = default([255, 448])
    workers: int = 4
    flip_proposals: bool = True
    online: bool = False

    def check(self) -> None:
        self.require_size(min(self.size) > STRIDE, f"large enough for sides of more than {STRIDE} pixels")


@dataclass
class DMMNetOptim(OptimConfig):
    """`lr` is the decoder's."""

    weight_decay: float = 1e-6
    resnet_lr: Weight = 1e-5
    heads_lr: Weight = 1e-4


@dataclass
class ProposalFiles:
    folder: str | None = key_of(Kind.PATH)
    detector: str = "coco"
    short_side: int = 800
    source: str | None = key_of(Kind.FREE)
    index: str | None = key_of(Kind.FREE)

    @property
    def maker(self) -> str:
        """Return what the cache says of where proposals came from. A file is known by its name and size."""
        if self.source:
            return IMPORTED
        file = user_path(self.detector)
        name = f"{file.name} of {file.stat().st_size:,} bytes" if file.is_file() else self.detector
        return f"proposals.detector={name} and proposals.short_side={self.short_side}"


@dataclass
class DMMNetConfig(Config):
    model: DMMNetModel = default(DMMNetModel())
    data: VideoData = default(VideoData())
    batch: BatchConfig = default(BatchConfig(size=16, replicas=4, drop_last=True))
    optim: DMMNetOptim = default(DMMNetOptim())
    train: TrainConfig = default(TrainConfig(epochs=2))
    proposals: ProposalFiles = default(ProposalFiles())

    def check(self) -> None:
        super().check()
        side = self.proposals.short_side
        require(side >= 2 * STRIDE, "proposals.short_side", side, f"at least {2 * STRIDE}")
        wanted = "replica or frozen. Whole-batch BatchNorm needs fixed shapes, and each clip has its own proposals"
        require(self.batch.norm != "global", "batch.norm", self.batch.norm, wanted)
