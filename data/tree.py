"""The files below a data set's folder, listed once. Each goes by its path below that folder, with forward slashes.

tree = Tree.of(Path("kitti"))
tree.joined(left=r"image_2/(?P<group>.+).png", right=r"image_3/(?P<group>.+).png")
# [{"group": "000000_10", "left": "training/image_2/000000_10.png", "right": "training/image_3/000000_10.png"}]
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from fnmatch import translate
from os.path import commonprefix
from pathlib import Path
from typing import Self

from onecard.data.files import IMAGE_SUFFIXES, walk

Row = dict[str, str]  # one sample, by column: its `split`, its `group` and its files. An empty cell is left out.
IMAGE = rf"(?:{'|'.join(map(re.escape, sorted(IMAGE_SUFFIXES)))})"  # the pattern of an image's suffix


@dataclass(frozen=True)
class Tree:
    """The files, and what has been learnt about those that belong to no sample.

    Args:
        folders: Each folder's files, in the order of their paths. A folder ends in a slash, and the root is "".
        known: The lists that have been read, and the files that a setting has ruled out.
        doubts: What a file looks like, if it was opened and could not be used.
        problems: What keeps a run from starting, though a part of the data may still be scored.
    """

    root: Path
    folders: dict[str, list[str]]
    known: set[str] = field(default_factory=set)
    doubts: dict[str, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, root: Path, ignore: Iterable[str] = ()) -> Self:
        """List `root`, without the files and folders that are in `ignore` or match a shell pattern in it."""
        forms = (
            f"{re.escape(each)}($|/)|{translate(each)}|{translate(each + '/*')}" for each in map(as_listed, ignore)
        )
        ignored = re.compile("|".join(forms) or "$^")
        return cls(root, dict(walk(root))).where(lambda file: not ignored.match(file))

    def __iter__(self) -> Iterator[str]:
        return (folder + name for folder, names in self.folders.items() for name in names)

    def where(self, is_kept: Callable[[str], object]) -> Self:
        """Return a view of some of the files. What is learnt about them is shared with this tree."""
        kept = {folder: [each for each in names if is_kept(folder + each)] for folder, names in self.folders.items()}
        return replace(self, folders=kept)

    def images(self) -> dict[str, list[str]]:
        """Return the names of each folder's images."""
        return self.where(lambda file: suffix_of(file) in IMAGE_SUFFIXES).folders

    def doubt(self, file: str, why: str) -> None:
        """Note that a file cannot be used, and what it looks like."""
        self.known.discard(file)
        self.doubts.setdefault(file, why)

    def find(self, pattern: str) -> Iterator[tuple[str, Row]]:
        """Yield each file whose path ends in a regular expression, in any letter case, with its named groups.

        What follows the last slash is the file's whole name. The root's own name counts as the first folder.
        """
        place, _, form = pattern.rpartition("/")
        top, is_named = self.root.resolve().name, re.compile(form, re.IGNORECASE).fullmatch
        for folder, names in self.folders.items():
            if outer := re.search(f"/{place}/$" * bool(place), f"/{top}/{folder}", re.IGNORECASE):
                for inner in filter(None, map(is_named, names)):
                    yield folder + inner[0], outer.groupdict("") | inner.groupdict("")

    def first(self, pattern: str) -> str:
        """Return the first file that `find` yields, or an empty text."""
        return next(iter(dict(self.find(pattern))), "")

    def joined(self, **columns: str | tuple[str, ...]) -> list[Row]:
        """Return a row for each file of the first column, with the files whose patterns' groups have its values.

        Of a column's several patterns, and of several files that fit, the first is taken.
        """
        rows: dict[frozenset[str], Row] = {}
        for at, (column, patterns) in enumerate(columns.items()):
            for pattern in [patterns] if isinstance(patterns, str) else patterns:
                for file, groups in self.find(pattern):
                    key = frozenset(f"{name}={value}".lower() for name, value in groups.items())
                    (rows.get(key, {}) if at else rows.setdefault(key, groups)).setdefault(column, file)
        return list(rows.values())


def folders_round(file: str) -> list[str]:
    """Return the folders that contain a file: "", `a/` and `a/b/` for `a/b/c.png`."""
    return [file[: slash.end()] for slash in re.finditer("^|/", file)]


def as_listed(path: str) -> str:
    """Return a path that the user has typed in the form that a tree has."""
    return Path(path.replace("\\", "/")).as_posix()


def parts_of(file: str) -> tuple[str, str, str]:
    """Return the folder, stem and suffix: `a/`, `b.c` and `.png` for `a/b.c.PNG`. A Path would be much slower."""
    folder, slash, name = file.rpartition("/")
    stem, dot, suffix = name.rpartition(".")
    return (folder + slash, stem, dot + suffix.lower()) if dot else (folder + slash, name, "")


def folder_of(file: str) -> str:
    """Return a path up to its last slash, with that slash."""
    return file[: file.rfind("/") + 1]


def stem_of(file: str) -> str:
    """Return a file's name without its suffix."""
    return parts_of(file)[1]


def suffix_of(file: str) -> str:
    """Return a file's suffix, in lower case."""
    return parts_of(file)[2]


def common_folder(paths: Iterable[str]) -> str:
    """Return the innermost folder that holds them all."""
    return folder_of(commonprefix(list(paths)))  # noqa: RUF071 (cut at a slash)
