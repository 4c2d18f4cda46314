"""What every family says of a data set that it knows by name."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from itertools import groupby
from typing import Any

from onecard.data.archives.downloads import Download
from onecard.data.lists import split_by_lists
from onecard.data.pairing import leave_out_beside_train
from onecard.data.tree import Row, Tree

TableStep = Callable[[Tree, list[Row]], None]  # changes the rows that were found
OWN_SPLITS: tuple[TableStep, ...] = leave_out_beside_train, split_by_lists  # for folders whose layout is the user's


@dataclass(frozen=True)
class DataSet:
    """A data set's layout.

    Args:
        layout: What it looks like on disk, for messages.
        find: Gives its samples from its files and the config's `data` section, each in the split of its folder.
        steps: What then settles the splits, in order.
        extras: A regular expression for the files that come with it and are not read.
        held: Gives the split that the authors took some of the training groups for, if they can be found.
        largest: (height, width), where all copies agree.
        published: The samples in an epoch and the images in a validation, to estimate the hours without the data.
        downloads: For `onecard prepare`.
        note: What else one must know to get it.
    """

    layout: str = ""
    _: KW_ONLY
    find: Callable[[Tree, Any], list[Row]] | None = None
    steps: tuple[TableStep, ...] = ()
    extras: str = ""
    held: Callable[[list[str]], dict[str, str]] | None = None
    largest: tuple[int, int] | None = None
    published: tuple[int, int] | None = None
    downloads: tuple[Download, ...] = ()
    note: str = ""

    @property
    def help(self) -> str:
        """The instructions for getting the data set."""
        sites = groupby((each for each in self.downloads if each.mark), lambda each: each.site)
        steps = "".join(f"Get {', '.join(each.name for each in own)} from {site}. " for site, own in sites)
        return (steps + self.note).strip() or (self.layout and f"Arrange your files as {self.layout}.")
