"""The keys that every family has. A family subclasses these with its own keys and its published defaults.

`model`, `data`, `batch`, `optim` and `train` say what is computed. `memory` says how it is made to fit.
"""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field, is_dataclass
from enum import Enum
from math import inf, prod
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_type_hints

from onecard.config.files import flatten
from onecard.data.images import Size, resized_size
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


def default(value: Any) -> Any:
    """Declare the default of a list or a section. Each config gets its own copy."""
    return field(default_factory=lambda: deepcopy(value))


def key_of(kind: Kind, value: Any = None) -> Any:
    """Return a dataclass field of this kind. A section's kind holds for its keys, and a key's in all subclasses."""
    made = {"default_factory" if callable(value) else "default": value}
    return field(metadata={"kind": kind}, **made)


def kinds_of(schema: Any, inherited: Kind = Kind.RESULT) -> dict[str, Kind]:
    """Return the kind of every key of `schema`."""
    kinds = {}
    for name, hint in get_type_hints(schema).items():
        declared = (vars(each).get("__dataclass_fields__", {}).get(name) for each in schema.__mro__)
        kind = next((each.metadata["kind"] for each in declared if each and "kind" in each.metadata), inherited)
        kinds[name] = kinds_of(hint, kind) if is_dataclass(hint) else kind
    return flatten(kinds)


@dataclass(frozen=True)
class Rule:
    """What a key's value must be beyond its type, as in `Annotated[int, Rule(...)]`. It holds in every subclass too."""

    holds: Callable[[Any], bool]
    wanted: str  # finishes the sentence "it must be"


def between(least: float, most: float) -> Rule:
    """Return a rule for a number in a range, with both ends inside."""
    return Rule(lambda value: least <= value <= most, f"{least} or more, and at most {most:,}")


Count = Annotated[int, Rule(lambda value: value > 0, "1 or more")]
Positive = Annotated[float, Rule(lambda value: value > 0, "above 0")]
Factor = Annotated[float, Rule(lambda value: 0 < value < inf, "above 0")]
Fraction = Annotated[float, Rule(lambda value: 0 <= value < 1, "at least 0 and below 1")]
_NOT_NEGATIVE = Rule(lambda value: 0 <= value < inf, "0 or more")
Whole = Annotated[int, _NOT_NEGATIVE]
Weight = Annotated[float, _NOT_NEGATIVE]
TwoFractions = Annotated[
    list[float],
    Rule(lambda pair: len(pair) == 2 and all(0 <= each < 1 for each in pair), "two numbers, at least 0 and below 1"),
]


def check_rules(section: Any, prefix: str = "") -> None:
    """Raise a UserError for the first key of a config, or of a section, that breaks a `Rule`."""
    for schema in reversed(type(section).__mro__):
        for name, hint in get_type_hints(schema, include_extras=True).items():
            if (value := getattr(section, name, None)) is not None:
                for rule in _rules_in(hint):
                    wanted = rule.wanted + ", or null" * (NoneType in get_args(hint))
                    require(rule.holds(value), prefix + name, value, wanted)
    for name, value in vars(section).items():
        if is_dataclass(value):
            check_rules(value, f"{prefix}{name}.")


def _rules_in(hint: Any) -> list[Rule]:
    return [hint] if isinstance(hint, Rule) else [rule for each in get_args(hint) for rule in _rules_in(each)]


def is_size(value: object) -> bool:
    """Return whether `value` is a [height, width] in pixels."""
    sides = value if isinstance(value, list) and len(value) == 2 else [0]
    return all(isinstance(side, int) and 0 < side <= LONGEST_SIDE for side in sides) and prod(sides) <= MOST_PIXELS


_SIZE = f"[height,width], each at most {LONGEST_SIDE}, and 2^24 pixels in all"
_RESIZE = Rule(
    lambda value: is_size(value) if isinstance(value, list) else 0 < value <= 8,
    f"a factor of at most 8, such as 0.5, or {_SIZE}",
)


class Section:
    """A group of keys."""

    def check(self) -> None:
        """Raise a UserError for values that make no sense together. Each has passed its type and its rules."""


@dataclass
class ModelConfig(Section):
    """The keys of the network and its loss."""


@dataclass
class BackboneModel(ModelConfig):
    """The keys of a network that is built on one of timm's."""

    backbone: str = "resnet50.tv_in1k"
    pretrained: bool | str = key_of(Kind.EXTENT, True)
    normalisation: Literal["backbone", "imagenet"] = "backbone"


@dataclass
class DataConfig(Section):
    """The keys that say which samples are read, and at what size."""

    name: str = SAMPLE
    root: str | None = key_of(Kind.FREE)
    crop: Annotated[list[int], Rule(is_size, _SIZE)] = default([256, 256])
    resize: Annotated[int | float | list[int] | None, _RESIZE] = None
    workers: Whole = key_of(Kind.FREE, 2)
    val_fraction: Fraction | None = None
    split: str = key_of(Kind.FREE, "val")
    split_by: Literal["source", "name", "position"] = "source"  # only a stored run sets it: see migration.py
    tabled: bool = True  # likewise
    table: str | None = key_of(Kind.PATH)
    ignore: list[str] = key_of(Kind.FREE, list)
    limit: Count | None = None
    val_limit: Count | None = None
    bits: Annotated[int, between(1, 16)] | None = None

    @property
    def is_sample(self) -> bool:
        """Return whether `name` stands for the built-in sample."""
        return self.name == SAMPLE

    @property
    def folder(self) -> Path:
        """Return the data's folder: `root`, or else datasets/NAME."""
        return Path("datasets", self.name) if self.root is None else user_path(self.root)

    @property
    def crop_size(self) -> Size:
        """Return `crop` as a tuple."""
        return self.crop[0], self.crop[1]


@dataclass
class PairedData(DataConfig):
    """With the folders of a layout that is not known by its names."""

    images: str | None = None
    labels: str | None = None
    label_orientation: Literal["upright", "stored"] | None = None


@dataclass
class StretchedData(DataConfig):
    """For a task that stretches every image to one size."""

    @property
    def size(self) -> Size:
        """Return that size, which holds in training and in evaluation."""
        return resized_size(self.crop_size, self.resize)

    def require_size(self, holds: bool, wanted: str) -> None:
        """Raise a UserError, for the key that has decided `size`, unless `holds`."""
        key, value = ("data.crop", self.crop) if self.resize is None else ("data.resize", self.resize)
        require(holds, key, value, wanted)


@dataclass
class BatchConfig(Section):
    """The keys that say how a batch was spread over the published run's GPUs."""

    size: Annotated[int, between(1, MOST_SAMPLES)] = 1
    replicas: Annotated[int, between(1, MOST_REPLICAS)] = 1
    norm: Literal["replica", "global", "frozen"] = "replica"
    drop_last: bool = False


@dataclass
class OptimConfig(Section):
    """The keys of the optimiser and its schedule."""

    name: Literal["adam", "adamw", "sgd"] = "adam"
    lr: Factor = 1e-3
    betas: TwoFractions = default([0.9, 0.999])
    momentum: Fraction = 0.9
    weight_decay: Weight = 0.0
    clip_value: Positive | None = None
    schedule: Schedule = "step"
    milestones: list[int] = default([])
    gamma: Positive = 0.1
    patience: Count = 10
    warmup_steps: Whole = 0
    power: Weight = 0.9
    clip_norm: Positive | None = None
    decay_norms_and_biases: bool = True
    backbone_lr: Weight = 1.0
    restore: bool = key_of(Kind.EXTENT, False)


@dataclass
class TrainConfig(Section):
    """The keys that say how long a run is, and when it validates and saves."""

    epochs: Count = key_of(Kind.EXTENT, 1)
    max_steps: Count | None = key_of(Kind.EXTENT)
    val_every: Count = key_of(Kind.FREE, 1)  # epochs
    val_every_steps: Count | None = key_of(Kind.FREE)  # replaces val_every
    save_every: Count = key_of(Kind.FREE, 200)  # steps
    save_minutes: Positive = key_of(Kind.FREE, 15.0)
    max_hours: Positive | None = key_of(Kind.FREE)
    validate: bool = key_of(Kind.FREE, True)
    ema: Fraction | None = None
    ema_warmup: bool = True
    smoke: bool = False
    overfit: bool = False

    def steps(self, per_epoch: int) -> int:
        """Return the most steps that a run takes. One that overfits a batch has no epochs to end it."""
        by_epochs = self.epochs * per_epoch
        return self.max_steps if self.max_steps and (self.overfit or self.max_steps < by_epochs) else by_epochs

    def steps_between_validations(self, per_epoch: int) -> int:
        """Return how often a run validates."""
        return self.val_every_steps or self.val_every * per_epoch


@dataclass
class Config:
    """All keys of a run. A task with keys of its own subclasses this, and names that class as its `schema`."""

    task: str = ""
    base: str | None = key_of(Kind.FREE)
    model: ModelConfig = default(ModelConfig())
    data: DataConfig = default(DataConfig())
    batch: BatchConfig = default(BatchConfig())
    optim: OptimConfig = default(OptimConfig())
    train: TrainConfig = default(TrainConfig())
    memory: MemoryConfig = key_of(Kind.FREE, MemoryConfig)
    weights: str | None = key_of(Kind.FREE)
    out: str | None = key_of(Kind.FREE)
    seed: Annotated[int, between(0, 2**63 - 1)] = 0
    seed_setup: bool = True  # only a stored run sets it: see migration.py
    device: str = key_of(Kind.FREE, "auto")

    def check(self) -> None:
        """Raise a UserError for values of the right type that make no sense."""
        check_rules(self)
        for section in (self.model, self.data, self.batch, self.optim, self.train, self.memory):
            section.check()
        can_roll_back = self.train.validate or self.optim.schedule != "rollback"
        require(can_roll_back, "train.validate", False, "true with optim.schedule=rollback, which follows the scores")
