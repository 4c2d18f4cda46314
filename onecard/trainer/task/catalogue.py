"""The optional methods of `onecard.Task` for data sets that it knows by name. The built-in tasks use them."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from functools import cached_property
from typing import Any, ClassVar

from onecard.config.files import Settings
from onecard.data.catalogue import DataSet
from onecard.data.files import spread
from onecard.data.images import Reading, Size, image_size
from onecard.data.splits import HoldOut
from onecard.messages import notice, require, some
from onecard.trainer.task import checks
from onecard.trainer.task.hooks import DataHooks
from onecard.trainer.task.published import Benchmark
from onecard.trainer.task.samples import Sample, Samples

ASSUMED_SIZE = (1080, 1920)  # for planning, when a data set's size varies and it is not on disk


class CatalogueHooks(DataHooks):
    """For a task that knows data sets by name: their files, their checks, and the figures published on them.

    A task that leaves `data_sets` empty has no built-in sample, and its files are not checked.
    """

    data_sets: ClassVar[Mapping[str, DataSet]] = {}  # by data.name
    split_names: ClassVar[tuple[str, ...]] = ("train", "val", "test")
    sample_settings: ClassVar[Settings] = {}  # of the scaled-down run on the built-in sample
    sample_note: ClassVar[str] = "Its scores show fitting, not generalisation."
    # By data.name, the published figures; or why none of them can be held against a score that is taken here.
    benchmarks: ClassVar[Mapping[str, Benchmark | str]] = {}
    # What finds the samples. A subclass that replaces one of these may no longer score on the paper's data.
    data_methods: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def data_set_of(cls, config: Any) -> DataSet:
        """Return what is known of the data set that `data.name` names. Its files need not be there yet."""
        if not cls.data_sets:
            return DataSet()
        data = config.data
        require(data.name in cls.data_sets, "data.name", data.name, f"one of {', '.join(cls.data_sets)}")
        require(data.split in cls.split_names, "data.split", data.split, f"one of {', '.join(cls.split_names)}")
        return cls.data_sets[data.name]

    def has_files_to_check(self) -> bool:
        """Return whether the data is on disk in a known layout, so that `used_files` and `faults` apply."""
        return bool(type(self).data_sets) and not self.config.data.is_sample

    @cached_property
    def hold_out(self) -> HoldOut:
        """Return what draws a validation split. A run keeps the names that it has held out."""
        return HoldOut(self.config.data.val_fraction, self.config.data.split_by)

    def used_files(self) -> Iterable[object]:
        """Return every file that a split uses. Entries that are no paths are passed over."""
        return ()

    @cached_property
    def reading(self) -> Reading:
        """Return the `data` keys that say how files are to be read."""
        return Reading(**{key.name: getattr(self.config.data, key.name, None) for key in fields(Reading)})

    def with_reading(self, items: list[Any]) -> list[Any]:
        """Return records of files, each with its `reading` field set from the config."""
        return items if self.reading == Reading() else [replace(each, reading=self.reading) for each in items]

    def labelled(self, split: str) -> Sequence[checks.Labelled]:
        """Return the images of `train` or `val`, each with the file that labels its pixels, if any."""
        return ()

    def faults(self) -> Iterator[str]:
        """Look at some of the files, and yield a message for what is misread. What only may be, gets a notice."""
        train, val = self.labelled("train"), self.labelled("val")
        yield from checks.depth_faults([image for image, _ in (*train, *val)], self.reading.bits)
        yield from checks.orientation_faults([*train, *val], self.reading)
        if self.config.data.name == "folder":  # a benchmark's split is not the user's to change
            checks.report_copies([image for image, _ in train], [image for image, _ in val], self.reading.bits)

    def has_truth(self, sample: Sample) -> bool:
        """Return whether a sample from `splits` has anything to learn from, or to be scored on."""
        return True

    def class_pixels(self, sample: Sample) -> dict[str, int]:
        """Count each class's pixels in a sample from `splits`, for the shares in `onecard data`."""
        return {}

    def class_colours(self) -> dict[str, Sequence[int]]:
        """Return each class's RGB colour, for the contact sheet's legend."""
        return {}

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
        """Return the samples in an epoch and the images in a validation, to estimate the hours without the data."""
        return self.data_set_of(self.config).published

    def validated_images(self) -> float:
        """Count the images in a validation on the data at hand, in units of the size of `eval_inputs`."""
        return len(self.eval_set("val"))

    def largest_val_size(self, sizes: Callable[[], Iterable[Size]]) -> Size:
        """Return the size of the largest validation image. `sizes` reads them all, where the catalogue has none."""
        data = self.config.data
        known = self.data_set_of(self.config).largest
        if size := known or (data.folder.is_dir() and max(sizes(), key=math.prod, default=None)):
            return size
        notice(f"With no data to look at, the plan assumes {ASSUMED_SIZE[1]}x{ASSUMED_SIZE[0]} validation images.")
        return ASSUMED_SIZE
