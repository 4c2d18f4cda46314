"""DMM-Net's keys. The defaults are the published ResNet-101 run on YouTube-VOS."""

from dataclasses import dataclass, field
from math import inf

from onecard.config.schema import BatchConfig, Config, DataConfig, ModelConfig, OptimConfig, TrainConfig, require
from onecard.data.images import resized_size
from onecard.data.video.catalogue import DATA_SETS
from onecard.models.dmmnet.encoder import TRUNKS

STRIDE = 32


@dataclass
class DMMNetModel(ModelConfig):
    trunk: str = "resnet101.tv_in1k"
    pretrained: bool | str = True
    raw_weight: float = 1.0
    match_weight: float = 1.0

    def check(self) -> None:
        wanted = f"one of {', '.join(TRUNKS)}, with or without a tag of timm's, such as .tv_in1k"
        require(self.trunk.partition(".")[0] in TRUNKS, "model.trunk", self.trunk, wanted)
        for key in ("raw_weight", "match_weight"):
            require(0 <= getattr(self, key) < inf, f"model.{key}", getattr(self, key), "0 or more")


@dataclass
class VideoData(DataConfig):
    name: str = "youtubevos"
    crop: list[int] = field(default_factory=lambda: [255, 448])
    workers: int = 4
    flip_proposals: bool = True
    online: bool = False

    @property
    def size(self) -> tuple[int, int]:
        """What every frame is stretched to, in training and in evaluation."""
        return resized_size((self.crop[0], self.crop[1]), self.resize)

    def check(self) -> None:
        super().check()
        require(self.name in DATA_SETS, "data.name", self.name, f"one of {', '.join(DATA_SETS)}")
        key, value = ("data.crop", self.crop) if self.resize is None else ("data.resize", self.resize)
        require(min(self.size) > STRIDE, key, value, f"large enough for sides of more than {STRIDE} pixels")
        require(self.split in ("train", "val", "test"), "data.split", self.split, "train, val or test")


@dataclass
class DMMNetOptim(OptimConfig):
    """`lr` is the decoder's."""

    weight_decay: float = 1e-6
    trunk_lr: float = 1e-5
    heads_lr: float = 1e-4

    def check(self) -> None:
        super().check()
        for key in ("trunk_lr", "heads_lr"):
            require(0 <= getattr(self, key) < inf, f"optim.{key}", getattr(self, key), "0 or more")


@dataclass
class ProposalFiles:
    folder: str | None = None
    detector: str = "coco"
    short_side: int = 800
    source: str | None = None
    index: str | None = None


@dataclass
class DMMNetConfig(Config):
    model: DMMNetModel = field(default_factory=DMMNetModel)
    data: VideoData = field(default_factory=VideoData)
    batch: BatchConfig = field(default_factory=lambda: BatchConfig(size=16, replicas=4, drop_last=True))
    optim: DMMNetOptim = field(default_factory=DMMNetOptim)
    train: TrainConfig = field(default_factory=lambda: TrainConfig(epochs=2))
    proposals: ProposalFiles = field(default_factory=ProposalFiles)

    def check(self) -> None:
        super().check()
        side = self.proposals.short_side
        require(side >= 2 * STRIDE, "proposals.short_side", side, f"at least {2 * STRIDE}")
        wanted = "replica or frozen. Whole-batch BatchNorm needs fixed shapes, and each clip has its own proposals"
        require(self.batch.norm != "global", "batch.norm", self.batch.norm, wanted)
