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
from onecard.data.archives.downloads import Download
from onecard.data.catalogue import DataSet
from onecard.data.files import spread
from onecard.data.images import Reading, image_size
from onecard.data.splits import HoldOut
from onecard.data.weights import Weights
from onecard.messages import UserError, notice, require, some
from onecard.trainer.task import checks
from onecard.trainer.task.base import C, Sample, Samples, Task
from onecard.trainer.task.deployment import Signature
from onecard.trainer.task.published import Benchmark
from onecard.trainer.task.review import Review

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
    # By data.name, the published figures; or why none of them can be held against a score that is taken here.
    benchmarks: ClassVar[Mapping[str, Benchmark | str]] = {}
    review_type: ClassVar[type[Review[Any]]] = Review
    # A subclass that replaces one of the first gives the review other values than it knows.
    # One that replaces one of the second may no longer score as the paper does.
    reviewed_methods: ClassVar[tuple[str, ...]] = ("eval_set", "collate", "eval_batch_size", "infer", "outputs")
    scoring_methods: ClassVar[tuple[str, ...]] = ("eval_set", "collate", "infer", "outputs", "score", "summarise")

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

    @classmethod
    def downloads(cls, config: C) -> Sequence[Download]:
        """The archives of the data set that `data.name` names, for `onecard prepare`. No data need be there yet."""
        name = config.data.name
        require(name in cls.data_sets, "data.name", name, f"one of {', '.join(cls.data_sets)}")
        return cls.data_sets[name].downloads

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

    def overridden(self, *names: str) -> list[str]:
        """Return those of the methods `names` that a user's subclass has replaced."""
        owners = {name: next(each for each in type(self).__mro__ if name in vars(each)) for name in names}
        return [
            name
            for name, owner in owners.items()
            if not owner.__module__.startswith(("onecard.tasks.", "onecard.trainer."))
        ]

    def start_review(self, model: nn.Module, samples: Samples) -> Review[Any]:
        is_foreign = self.overridden(*self.reviewed_methods) and not self.overridden("review_type")
        return (Review if is_foreign else self.review_type)(self, model, samples)

    def split_behind(self, split: str) -> str:
        """Return the data set's own split that `split` stands for."""
        return split

    def split_facts(self, split: str, samples: Samples) -> dict[str, object]:
        """Return what tells a benchmark's whole split from a part, a resized copy or another version of it."""
        sizes = {image_size(image) for image, _ in spread(self.labelled(split))}
        heights = {height for height, _ in sizes}
        return {
            "samples": len(samples),
            "image size": some(sorted(f"{width}x{height}" for height, width in sizes), 2),
            "image height": some(sorted(map(str, heights)), 2),
        }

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
