"""What every family says of a data set that it knows by name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from onecard.data.archives.downloads import Download
from onecard.data.files import describe
from onecard.messages import UserError


@dataclass(frozen=True)
class DataSet:
    layout: str = ""
    source: str = ""  # how to get it
    largest: tuple[int, int] | None = field(default=None, kw_only=True)  # (height, width), where all copies agree
    # For an estimate of the hours without the data: the samples in an epoch, and the images in a validation.
    published: tuple[int, int] | None = field(default=None, kw_only=True)
    downloads: tuple[Download, ...] = field(default=(), kw_only=True)  # for `onecard prepare`

    @property
    def help(self) -> str:
        return self.source or (self.layout and f"Arrange your files as {self.layout}.")


def not_found(name: str, root: Path, known: Mapping[str, DataSet], holds: Callable[[str], object]) -> UserError:
    """`holds` looks for another data set of the family."""

    def is_there(other: str) -> bool:
        try:
            return other != name and bool(holds(other))
        except UserError:
            return False

    others = " or ".join(f"data.name={other}" for other in known if is_there(other))
    return UserError(
        f"{root} holds no {name} data.\n  Expected: {known[name].layout}\n  Found: {describe(root)}\n"
        + (f"It does hold other data: set {others}." if others else known[name].help)
    )
