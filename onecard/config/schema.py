"""The keys that every family has. A family subclasses these with its own keys and its published defaults.

`model`, `data`, `batch`, `optim` and `train` say what is computed. `memory` says how it is made to fit.
"""

from dataclasses import dataclass, field, is_dataclass
from enum import Enum
from math import inf, prod
from pathlib import Path
from typing import Any, Literal, get_type_hints

from onecard.messages import require, user_path
from onecard.step.settings import MemoryConfig

SAMPLE = "sample"  # the data.name of each family's built-in sample
Schedule = Literal["step", "linear", "cosine", "poly", "rollback"]
MOST_SAMPLES, MOST_REPLICAS = 2**16, 2**10  # in a batch
LONGEST_SIDE, MOST_PIXELS = 8192, 2**24  # of a crop, and of data.resize


class Kind(Enum):
    """What a key does to a run. A field that says nothing, in any schema, changes the result."""

    RESULT = "it may not change when a run resumes"
    PATH = "it may change if what it named has moved"
    EXTENT = "it says where a run starts or stops, so it may change"
    FREE = "it changes no step and no score"


def key_of(kind: Kind, default: Any = None) -> Any:
    """A field. A section's kind holds for all its keys, and a key's for every subclass."""
    made = {"default_factory" if callable(default) else "default": default}
    return field(metadata={"kind": kind}, **made)


def kinds_of(schema: type, prefix: str = "", inherited: Kind = Kind.RESULT) -> dict[str, Kind]:
    kinds: dict[str, Kind] = {}
    for name, hint in get_type_hints(schema).items():
        declared = (vars(each).get("__dataclass_fields__", {}).get(name) for each in schema.__mro__)
        kind = next((each.metadata["kind"] for each in declared if each and "kind" in each.metadata), inherited)
        is_section = isinstance(hint, type) and is_dataclass(hint)
        kinds |= kinds_of(hint, f"{prefix}{name}.", kind) if is_section else {prefix + name: kind}
    return kinds


def require_counts(section: object, prefix: str, *keys: str) -> None:
    for key in keys:
        require((value := getattr(section, key)) is None or value > 0, f"{prefix}.{key}", value, "1 or more")


def require_weights(section: object, prefix: str, *keys: str) -> None:
    for key in keys:
        require(0 <= getattr(section, key) < inf, f"{prefix}.{key}", getattr(section, key), "0 or more")


def is_size(value: object) -> bool:
    """Whether `value` is a [height, width] in pixels."""
    sides = value if isinstance(value, list) and len(value) == 2 else [0]
    return all(isinstance(side, int) and 0 < side <= LONGEST_SIDE for side in sides) and prod(sides) <= MOST_PIXELS


@dataclass
class ModelConfig:
    def check(self) -> None:
        """Raise a UserError for values of the right type that make no sense."""


@dataclass
class BackboneModel(ModelConfig):
    backbone: str = "resnet50.tv_in1k"
    pretrained: bool | str = key_of(Kind.EXTENT, True)
    normalisation: Literal["backbone", "imagenet"] = "backbone"


@dataclass
class DataConfig:
    name: str = SAMPLE
    root: str | None = key_of(Kind.FREE)
    crop: list[int] = field(default_factory=lambda: [256, 256])
    resize: int | float | list[int] | None = None
    workers: int = key_of(Kind.FREE, 2)
    val_fraction: float | None = None
    split: str = key_of(Kind.FREE, "val")
    split_by: Literal["source", "name", "position"] = "source"
    limit: int | None = None
    val_limit: int | None = None
    bits: int | None = None

    @property
    def is_sample(self) -> bool:
        return self.name == SAMPLE

    @property
    def folder(self) -> Path:
        return Path("datasets", self.name) if self.root is None else user_path(self.root)

    def check(self) -> None:
        require(
            is_size(self.crop),
            "data.crop",
            self.crop,
            size := f"[height,width], each at most {LONGEST_SIDE}, and 2^24 pixels in all",
        )
        is_factor = isinstance(self.resize, int | float) and 0 < self.resize <= 8
        wanted = "a factor of at most 8, such as 0.5, or " + size
        require(self.resize is None or is_factor or is_size(self.resize), "data.resize", self.resize, wanted)
        require_counts(self, "data", "limit", "val_limit")
        require(self.bits is None or 1 <= self.bits <= 16, "data.bits", self.bits, "from 1 to 16, or null")
        require(self.workers >= 0, "data.workers", self.workers, "0 or more")
        require(0 <= (self.val_fraction or 0) < 1, "data.val_fraction", self.val_fraction, "at least 0 and below 1")


@dataclass
class PairedData(DataConfig):
    """With the folders of a layout that is not known by its names."""

    images: str | None = None
    labels: str | None = None
    label_orientation: Literal["upright", "stored"] | None = None


@dataclass
class BatchConfig:
    size: int = 1
    replicas: int = 1
    norm: Literal["replica", "global", "frozen"] = "replica"
    drop_last: bool = False

    def check(self) -> None:
        require(0 < self.size <= MOST_SAMPLES, "batch.size", self.size, f"1 or more, and at most {MOST_SAMPLES:,}")
        require(
            0 < self.replicas <= MOST_REPLICAS,
            "batch.replicas",
            self.replicas,
            f"1 or more, and at most {MOST_REPLICAS:,}",
        )


@dataclass
class OptimConfig:
    name: Literal["adam", "adamw", "sgd"] = "adam"
    lr: float = 1e-3
    betas: list[float] = field(default_factory=lambda: [0.9, 0.999])
    momentum: float = 0.9
    weight_decay: float = 0.0
    clip_value: float | None = None
    schedule: Schedule = "step"
    milestones: list[int] = field(default_factory=list)
    gamma: float = 0.1
    patience: int = 10
    warmup_steps: int = 0
    power: float = 0.9
    clip_norm: float | None = None
    decay_norms_and_biases: bool = True
    backbone_lr: float = 1.0
    restore: bool = key_of(Kind.EXTENT, False)

    def check(self) -> None:
        require(0 < self.lr < inf, "optim.lr", self.lr, "above 0")
        two_rates = len(self.betas) == 2 and all(0 <= beta < 1 for beta in self.betas)
        require(two_rates, "optim.betas", self.betas, "two numbers, at least 0 and below 1")
        require(0 <= self.momentum < 1, "optim.momentum", self.momentum, "at least 0 and below 1")
        require_weights(self, "optim", "weight_decay", "backbone_lr", "warmup_steps", "power")
        require(self.clip_norm is None or self.clip_norm > 0, "optim.clip_norm", self.clip_norm, "above 0, or null")
        require(self.clip_value is None or self.clip_value > 0, "optim.clip_value", self.clip_value, "above 0, or null")
        require(self.gamma > 0, "optim.gamma", self.gamma, "above 0")
        require(self.patience > 0, "optim.patience", self.patience, "1 or more")


@dataclass
class TrainConfig:
    epochs: int = key_of(Kind.EXTENT, 1)
    max_steps: int | None = key_of(Kind.EXTENT)
    val_every: int = key_of(Kind.FREE, 1)  # epochs
    val_every_steps: int | None = key_of(Kind.FREE)  # replaces val_every
    save_every: int = key_of(Kind.FREE, 200)  # steps
    save_minutes: float = key_of(Kind.FREE, 15.0)
    max_hours: float | None = key_of(Kind.FREE)
    validate: bool = key_of(Kind.FREE, True)
    ema: float | None = None
    ema_warmup: bool = True
    smoke: bool = False
    overfit: bool = False

    def check(self) -> None:
        require_counts(self, "train", "epochs", "max_steps", "val_every", "val_every_steps", "save_every")
        require(self.save_minutes > 0, "train.save_minutes", self.save_minutes, "above 0")
        require(self.max_hours is None or self.max_hours > 0, "train.max_hours", self.max_hours, "above 0, or null")
        require(self.ema is None or 0 <= self.ema < 1, "train.ema", self.ema, "at least 0 and below 1, or null")


@dataclass
class Config:
    task: str = ""
    base: str | None = key_of(Kind.FREE)
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    batch: BatchConfig = field(default_factory=BatchConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    memory: MemoryConfig = key_of(Kind.FREE, MemoryConfig)
    weights: str | None = key_of(Kind.FREE)
    out: str | None = key_of(Kind.FREE)
    seed: int = 0
    seed_setup: bool = True
    device: str = key_of(Kind.FREE, "auto")

    def check(self) -> None:
        for section in (self.model, self.data, self.batch, self.optim, self.train, self.memory):
            section.check()
        require(0 <= self.seed < 2**63, "seed", self.seed, "0 or more, and below 2^63")
        can_roll_back = self.train.validate or self.optim.schedule != "rollback"
        require(can_roll_back, "train.validate", False, "true with optim.schedule=rollback, which follows the scores")
