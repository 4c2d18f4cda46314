"""What the built-in families share beyond `Task`."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from torch import nn

from onecard.config.files import Settings
from onecard.config.schema import require
from onecard.data.catalogue import DataSet
from onecard.data.images import Reading
from onecard.data.splits import HoldOut
from onecard.deployment import Signature
from onecard.messages import UserError, notice
from onecard.tasks import checks
from onecard.tasks.base import C, Sample, Samples, Task
from onecard.weights import Weights

ASSUMED_SIZE = (1080, 1920)  # for planning, when a data set's size varies and it is not on disk
Size = tuple[int, int]


@dataclass(frozen=True)
class Listed(Samples):
    """Samples that each have a `name`."""

    items: Sequence[Any]

    def __len__(self) -> int:
        return len(self.items)

    def name(self, index: int) -> str:
        return self.items[index].name

    def trial(self) -> Sequence[int]:
        """All of a tiny split, so that its curve starts before the first step."""
        return range(len(self)) if len(self) <= 8 else super().trial()


class Family(Task[C]):
    data_sets: ClassVar[Mapping[str, DataSet]]
    split_names: ClassVar[tuple[str, ...]] = ("train", "val", "test")
    weight_keys: ClassVar[tuple[str, ...]] = ()  # the model.* keys that fine-tuning takes from our checkpoints
    earlier_tasks: ClassVar[tuple[str, ...]] = ()  # beside its parents, whose checkpoints training may start from
    sample_settings: ClassVar[Mapping[str, Any]] = {}  # of the scaled-down run on a built-in sample
    sample_note: ClassVar[str] = "Its scores show fitting, not generalisation."
    images_in_a_prediction: ClassVar[int | None] = 1  # None for any number

    def __init__(self, config: C) -> None:
        super().__init__(config)
        data = config.data
        require(data.name in self.data_sets, "data.name", data.name, f"one of {', '.join(self.data_sets)}")
        require(data.split in self.split_names, "data.split", data.split, f"one of {', '.join(self.split_names)}")

    def check_training(self) -> None:
        """Raise a UserError for settings that serve evaluation only."""

    @classmethod
    def weights_in(cls, folder: Path) -> Path | None:
        """The file to read when `weights=` is a folder of somebody else's."""
        return None

    @classmethod
    def settings_for(cls, weights: Weights, explicit: Settings) -> Settings:
        """The model.* settings that a file of somebody else's needs."""
        return {}

    @cached_property
    def hold_out(self) -> HoldOut:
        """A run keeps what this held out."""
        return HoldOut(self.config.data.val_fraction, self.config.data.split_by)

    def data_help(self) -> str:
        """How to get the data set that `data.name` names."""
        return self.data_sets[self.config.data.name].help

    @abstractmethod
    def used_files(self) -> Iterable[object]:
        """Every file that a split uses. Anything else among them is passed over."""

    @cached_property
    def reading(self) -> Reading:
        return Reading(**{key.name: getattr(self.config.data, key.name, None) for key in fields(Reading)})

    def with_reading(self, items: list[Any]) -> list[Any]:
        """Records of files, told how the config wants them read."""
        return items if self.reading == Reading() else [replace(each, reading=self.reading) for each in items]

    @abstractmethod
    def labelled(self, split: str) -> Sequence[checks.Labelled]:
        """The images of `train` or `val`, each with the file that labels its pixels, if any."""

    def faults(self) -> Iterator[str]:
        """What a sample of the files shows to be misread. What only may be, gets a notice."""
        train, val = self.labelled("train"), self.labelled("val")
        yield from checks.depth_faults([image for image, _ in (*train, *val)], self.reading.bits)
        yield from checks.orientation_faults([*train, *val], self.reading)
        if self.config.data.name == "folder":  # a benchmark's split is not the user's to change
            checks.report_copies([image for image, _ in train], [image for image, _ in val], self.reading.bits)

    def has_truth(self, sample: Sample) -> bool:
        """Whether a sample from `splits` has anything to learn from, or to be scored on."""
        return True

    def class_pixels(self, sample: Sample) -> dict[str, int]:
        """Of a sample from `splits`, for the classes' shares in `onecard data`."""
        return {}

    def class_colours(self) -> dict[str, Sequence[int]]:
        """In RGB, for the contact sheet's legend."""
        return {}

    def published_counts(self) -> tuple[float, float] | None:
        """The samples in an epoch and the images in a validation, for an estimate of the hours."""
        return self.data_sets[self.config.data.name].published

    def validated_images(self) -> float:
        """Those at hand, as so many of `eval_inputs`' size."""
        return len(self.eval_set("val"))

    def images_per_prediction(self, model: nn.Module) -> int | None:
        return self.images_in_a_prediction

    def signature(self) -> Signature:
        raise UserError(f"{type(self).__name__} has no ONNX export. Name a .safetensors file as out=.")

    def largest_val_size(self, sizes: Callable[[], Iterable[Size]]) -> Size:
        """`sizes` reads those of the validation images."""
        data = self.config.data
        known = self.data_sets[data.name].largest
        if size := known or (data.folder.is_dir() and max(sizes(), key=math.prod, default=None)):
            return size
        notice(f"With no data to look at, the plan assumes {ASSUMED_SIZE[1]}x{ASSUMED_SIZE[0]} validation images.")
        return ASSUMED_SIZE
