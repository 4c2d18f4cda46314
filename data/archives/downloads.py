"""The archives that a benchmark's site hands out: which of the user's files they are."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from onecard.data.archives.reading import ArchiveFile, archive_at, archive_stem
from onecard.data.files import describe
from onecard.data.tree import Tree
from onecard.messages import UserError, notice, some


@dataclass(frozen=True)
class Download:
    """One archive of a data set.

    Args:
        name: As its site has it. Any archive format with the same stem is taken for it.
        mark: A pattern for `Tree.find` that shows that it is unpacked. One without can be done without.
        into: The folder below `data.root` that it is unpacked into.
        also: A pattern for the stems of archives that serve in its place, in lower case.
        only: The one folder of the archive that holds data, if the rest is a code repository.
    """

    name: str
    site: str
    mark: str = ""
    into: str = ""
    also: str = ""
    only: str = ""

    def is_named(self, file: str) -> bool:
        """Return whether a file's name is that of this download."""
        return bool((stem := archive_stem(file)) and (stem == archive_stem(self.name) or re.fullmatch(self.also, stem)))


def place_archives(
    given: Sequence[Path], downloads: Sequence[Download], others: Mapping[str, Sequence[Download]]
) -> list[ArchiveFile]:
    """Return the archives among the user's files and folders.

    A folder may hold unrelated downloads, so only the data set's own are taken from it, if their names are known.

    Args:
        others: The downloads of the family's other data sets, by the setting that chooses each.
    """
    placed = dict[Path, ArchiveFile]()
    usual = ", ".join(each.name for each in downloads) or "zip or tar files"
    for path in given:
        if not path.exists():
            raise UserError(f"There is no file or folder {path}. Check the path; a setting is written key=value.")
        files = [path / file for file in Tree.of(path) if archive_stem(file)] if path.is_dir() else [path]
        own = {file: each for file in files for each in downloads if each.is_named(file.name)}
        fitting = (
            key for key, theirs in others.items() for each in theirs for file in files if each.is_named(file.name)
        )
        if not own and (setting := next(fitting, None)):
            raise UserError(f"{path} holds another data set. Add {setting}, or choose another --config.")
        if downloads and (rest := [file.name for file in files if file not in own]):
            if path.is_dir():
                notice(f"{some(rest)} in {path}: passed over, as of another data set. To unpack one, name it.")
                files = list(own)
            else:
                notice(f"{path} has none of the usual names ({usual}), so it is unpacked as it is.")
        if not files:
            raise UserError(
                f"{path} holds no archive of this data set.\n  Expected: {usual}\n  Found: {describe(path)}\n"
                "If the data are unpacked, give the folder as data.root."
            )
        for file in files:
            if not (archive := archive_at(file)):
                raise UserError(f"{file} is not an archive. Give zip, tar, tar.gz, tar.bz2, tar.xz, 7z or rar files.")
            placed.setdefault(
                archive.parts[0].resolve(),
                replace(archive, into=own[file].into, only=own[file].only) if file in own else archive,
            )
    return list(placed.values())
