"""The keys that every family has. A family subclasses these with its own keys and its published defaults.

`model`, `data`, `batch`, `optim` and `train` say what is computed. `memory` says how it is made to fit.
"""

from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from typing import Literal

from onecard.messages import UserError, user_path

SAMPLE = "sample"  # the data.name of each family's built-in sample
ALIASES = {
    "model.trunk": "model.backbone",
    "optim.trunk_lr": "optim.resnet_lr",
    "memory.park": "memory.offload",
    "memory.redo": "memory.recompute_ops",
}


def require(holds: bool, key: str, value: object, wanted: str) -> None:
    if not holds:
        raise UserError(f"{key}={value} is not valid: it must be {wanted}.")


def require_weights(section: object, prefix: str, *keys: str) -> None:
    for key in keys:
        require(0 <= getattr(section, key) < inf, f"{prefix}.{key}", getattr(section, key), "0 or more")


def is_size(value: object) -> bool:
    """Whether `value` is a [height, width] in pixels."""
    return isinstance(value, list) and len(value) == 2 and all(isinstance(side, int) and side > 0 for side in value)


@dataclass
class ModelConfig:
    def check(self) -> None:
        """Raise a UserError for values of the right type that make no sense."""


@dataclass
class BackboneModel(ModelConfig):
    backbone: str = "resnet50.tv_in1k"
    pretrained: bool | str = True

    @property
    def trunk(self) -> str:
        """An alias."""
        return self.backbone


@dataclass
class DataConfig:
    name: str = SAMPLE
    root: str | None = None
    crop: list[int] = field(default_factory=lambda: [256, 256])
    resize: int | float | list[int] | None = None
    workers: int = 2
    val_fraction: float | None = None
    split: str = "val"

    @property
    def is_sample(self) -> bool:
        return self.name == SAMPLE

    @property
    def folder(self) -> Path:
        return Path("datasets", self.name) if self.root is None else user_path(self.root)

    def check(self) -> None:
        require(is_size(self.crop), "data.crop", self.crop, "[height,width] in pixels")
        is_factor = isinstance(self.resize, int | float) and 0 < self.resize <= 8
        wanted = "a factor of at most 8, such as 0.5, or [height,width]"
        require(self.resize is None or is_factor or is_size(self.resize), "data.resize", self.resize, wanted)
        require(self.workers >= 0, "data.workers", self.workers, "0 or more")
        require(0 <= (self.val_fraction or 0) < 1, "data.val_fraction", self.val_fraction, "at least 0 and below 1")


@dataclass
class PairedData(DataConfig):
    """With the folders of a layout that is not known by its names."""

    images: str | None = None
    labels: str | None = None


@dataclass
class BatchConfig:
    size: int = 1
    replicas: int = 1
    norm: Literal["replica", "global", "frozen"] = "replica"
    drop_last: bool = False

    def check(self) -> None:
        require(self.size > 0, "batch.size", self.size, "1 or more")
        require(self.replicas > 0, "batch.replicas", self.replicas, "1 or more")


@dataclass
class OptimConfig:
    name: Literal["adam", "sgd"] = "adam"
    lr: float = 1e-3
    betas: list[float] = field(default_factory=lambda: [0.9, 0.999])
    momentum: float = 0.9
    weight_decay: float = 0.0
    clip_value: float | None = None
    schedule: Literal["step", "linear", "rollback"] = "step"
    milestones: list[int] = field(default_factory=list)
    gamma: float = 0.1
    patience: int = 10

    def check(self) -> None:
        require(0 < self.lr < inf, "optim.lr", self.lr, "above 0")
        two_rates = len(self.betas) == 2 and all(0 <= beta < 1 for beta in self.betas)
        require(two_rates, "optim.betas", self.betas, "two numbers, at least 0 and below 1")
        require(0 <= self.momentum < 1, "optim.momentum", self.momentum, "at least 0 and below 1")
        require(self.weight_decay >= 0, "optim.weight_decay", self.weight_decay, "0 or more")
        require(self.clip_value is None or self.clip_value > 0, "optim.clip_value", self.clip_value, "above 0, or null")
        require(self.gamma > 0, "optim.gamma", self.gamma, "above 0")
        require(self.patience > 0, "optim.patience", self.patience, "1 or more")


@dataclass
class TrainConfig:
    epochs: int = 1
    max_steps: int | None = None
    val_every: int = 1  # epochs
    val_every_steps: int | None = None  # replaces val_every
    save_every: int = 200  # steps
    save_minutes: float = 15.0

    def check(self) -> None:
        for key in ("epochs", "max_steps", "val_every", "val_every_steps", "save_every"):
            value = getattr(self, key)
            require(value is None or value > 0, f"train.{key}", value, "1 or more")
        require(self.save_minutes > 0, "train.save_minutes", self.save_minutes, "above 0")


@dataclass
class MemoryConfig:
    card: str = "auto"
    host: str = "auto"
    precision: Literal["auto", "fp32", "bf16", "fp16", "fp64"] = "auto"
    step: Literal["auto", "eager", "scheduled"] = "auto"
    chunk: int | None = None
    recompute: Literal["auto", "none", "all"] | list[str] = "auto"
    recompute_ops: Literal["auto", "none"] | int = "auto"
    offload: Literal["auto", "none", "all"] = "auto"
    rewrites: bool = True
    channels_last: Literal["auto"] | bool = "auto"
    compile: bool = False
    cudnn_benchmark: bool = False
    self_check: bool = True

    @property
    def needs_schedule(self) -> bool:
        """Whether something is set by hand that only the scheduled step has."""
        return (
            self.step == "scheduled"
            or self.chunk is not None
            or isinstance(self.recompute_ops, int)
            or self.offload == "all"
        )

    def check(self) -> None:
        require(self.chunk is None or self.chunk > 0, "memory.chunk", self.chunk, "1 or more, or null")
        ops = self.recompute_ops
        require(isinstance(ops, str) or ops >= 0, "memory.recompute_ops", ops, "auto, none, or 0 or more")


@dataclass
class Config:
    task: str = ""
    base: str | None = None
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    batch: BatchConfig = field(default_factory=BatchConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    memory: MemoryConfig = field(default_factory=MemoryConfig)
    weights: str | None = None
    out: str | None = None
    seed: int = 0
    device: str = "auto"

    def check(self) -> None:
        for section in (self.model, self.data, self.batch, self.optim, self.train, self.memory):
            section.check()
        require(0 <= self.seed < 2**63, "seed", self.seed, "0 or more, and below 2^63")


# Keys in the computing half of a config that leave every step as it is.
_HARMLESS = {
    *("data.root", "data.workers", "data.split"),
    *("train.save_every", "train.save_minutes", "train.val_every", "train.val_every_steps"),
}


def changes_the_result(key: str) -> bool:
    return key.partition(".")[0] in {"model", "data", "batch", "optim", "train"} and key not in _HARMLESS
