"""The optional methods of `onecard.Task` for data sets that it knows by name. The built-in tasks use them."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from functools import cached_property
from typing import ClassVar

from onecard.config.files import Settings
from onecard.config.schema import StretchedData
from onecard.data.files import spread
from onecard.data.images import Reading, Size, image_size
from onecard.data.table import picture_of
from onecard.messages import notice, some
from onecard.trainer.task import checks
from onecard.trainer.task.samples import Sample, Samples
from onecard.trainer.task.tabling import TableHooks

ASSUMED_SIZE = (1080, 1920)  # for planning, when a data set's size varies and it is not on disk


class CatalogueHooks(TableHooks):
    """For a task that knows data sets by name: the checks of their files, and the figures published on them.

    A task that leaves `data_sets` empty has no built-in sample, and its files are not checked.
    """

    sample_settings: ClassVar[Settings] = {}  # of the scaled-down run on the built-in sample
    sample_note: ClassVar[str] = "Its scores show fitting, not generalisation."
    metric_notes: ClassVar[Mapping[str, str]] = {}  # which the table of `eval` shows beside those metrics
    # What finds the samples. A subclass that replaces one of these may no longer score on the paper's data.
    data_methods: ClassVar[tuple[str, ...]] = ()
    found_keys: ClassVar[tuple[str, ...]] = ()  # that are worked out from the data, and that a resumed run keeps
    overridden: Callable[..., list[str]]

    def has_a_table(self) -> bool:
        """Return whether the samples are those of `table`, so that its files can be checked."""
        return bool(self.layout.find) and not self.overridden(*self.data_methods)

    @cached_property
    def reading(self) -> Reading:
        """Return the `data` keys that say how files are to be read."""
        return Reading(**{key.name: getattr(self.config.data, key.name, None) for key in fields(Reading)})

    def labelled(self, split: str) -> Sequence[checks.Labelled]:
        """Return the pictures of a split, each once, with the file that labels its pixels, if any."""
        files = {picture_of(row): row.get(self.truth_column) for row in self.rows_of(split)}
        root = self.table.root
        return [(root / picture, root / truth if truth else None) for picture, truth in files.items()]

    def faults(self) -> Iterator[str]:
        """Look at some of the files, and yield a message for what is misread. What only may be, gets a notice."""
        data, train, val = self.config.data, self.labelled("train"), self.labelled("val")
        yield from checks.page_faults(self.table)
        yield from checks.depth_faults([image for image, _ in (*train, *val)], self.reading.bits)
        yield from checks.orientation_faults([*train, *val], self.reading)
        if not isinstance(data, StretchedData):
            checks.report_padding([image for image, _ in train], data)
        if data.name == "folder":  # a benchmark's split and labels are not the user's to change
            checks.report_copies(self.table.root, [image for image, _ in train], [image for image, _ in val])
            checks.report_one_mask(self.table.of("train"), self.truth_column, self.table.root)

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
