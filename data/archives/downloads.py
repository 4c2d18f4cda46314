"""The archives that a benchmark's site hands out: which of the user's files they are, and which are still missing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from onecard.data.archives.reading import ArchiveFile, archive_at, stem_of
from onecard.data.files import describe, find_folders, walk
from onecard.messages import UserError, notice, some

_DEPTH = 6  # of the deepest mark, in a folder or two of the user's own


@dataclass(frozen=True)
class Download:
    """One archive of a data set.

    Args:
        name: As its site has it. Any archive format with the same stem is taken for it.
        marks: Patterns for the end of a file's or a folder's path, in lower case. Any one shows that it is there.
        into: The folder below `data.root` that it is unpacked into.
        also: Patterns for the stems of archives that serve in its place, in lower case.
        only: The one folder of the archive that holds data, if the rest is a code repository.
        optional: Whether training and the published scores can do without it.
    """

    name: str
    site: str
    marks: tuple[str, ...]
    into: str = ""
    also: tuple[str, ...] = ()
    only: str = ""
    optional: bool = False

    def is_named(self, file: str) -> bool:
        """Return whether a file's name is that of this download."""
        stem = stem_of(file)
        return stem is not None and any(fnmatchcase(stem, each) for each in (stem_of(self.name) or "", *self.also))

    def is_below(self, root: Path) -> bool:
        """Return whether this download is unpacked somewhere below `root`."""
        top, files = root.resolve().name, [mark.rpartition("/")[2] for mark in self.marks if "." in mark]

        def is_marked(folder: Path) -> bool:
            path = Path(top, folder.relative_to(root))
            inside = (file.name for file in folder.iterdir() if any(fnmatchcase(file.name.lower(), f) for f in files))
            paths = [path, *(path / name for name in inside)] if files else [path]
            return any(PurePosixPath(each.as_posix().lower()).match(mark) for each in paths for mark in self.marks)

        return root.is_dir() and any(find_folders(root, is_marked, _DEPTH))


def place_archives(
    given: Sequence[Path], downloads: Sequence[Download], others: Mapping[str, Sequence[Download]]
) -> list[ArchiveFile]:
    """Return the archives among the user's files and folders.

    A folder may hold unrelated downloads, so only the data set's own are taken from it, if their names are known.

    Args:
        others: The downloads of the family's other data sets, by the setting that chooses each.
    """
    placed: dict[Path, ArchiveFile] = {}
    for path in given:
        if not path.exists():
            raise UserError(f"There is no file or folder {path}. Check the path; a setting is written key=value.")
        for file in _archives_in(path, downloads, others) if path.is_dir() else [path]:
            if not (archive := archive_at(file)):
                raise UserError(f"{file} is not an archive. Give zip, tar, tar.gz, tar.bz2, tar.xz, 7z or rar files.")
            download = next((each for each in downloads if each.is_named(file.name)), None)
            if downloads and not download:
                if setting := _setting_for([file], others):
                    raise UserError(f"{file} belongs to another data set. Add {setting}, or choose another --config.")
                notice(f"{file} has none of the usual names ({_names(downloads)}), so it is unpacked as it is.")
            placed.setdefault(
                archive.parts[0].resolve(),
                replace(archive, into=download.into, only=download.only) if download else archive,
            )
    return list(placed.values())


def missing_downloads(root: Path, downloads: Sequence[Download]) -> list[Download]:
    """Return the required downloads that are not unpacked below `root`."""
    return [each for each in downloads if not each.optional and not each.is_below(root)]


def _archives_in(folder: Path, downloads: Sequence[Download], others: Mapping[str, Sequence[Download]]) -> list[Path]:
    found = [folder.joinpath(*parts, name) for parts, names in walk(folder) for name in names if stem_of(name)]
    own = [file for file in found if not downloads or any(each.is_named(file.name) for each in downloads)]
    if not own:
        remedy = "Give an archive of another name as a file. If the data are unpacked, give the folder as data.root."
        if setting := _setting_for(found, others):
            remedy = f"For the data set that it does hold, add {setting}."
        raise UserError(
            f"{folder} holds no archive of this data set.\n  Expected: {_names(downloads) or 'zip or tar files'}\n"
            f"  Found: {describe(folder)}\n{remedy}"
        )
    if rest := [file.name for file in found if file not in own]:
        notice(f"{some(rest)} in {folder}: passed over, as not of this data set. To unpack one, give it as a file.")
    return own


def _setting_for(files: Sequence[Path], others: Mapping[str, Sequence[Download]]) -> str | None:
    fitting = (key for key, own in others.items() if any(each.is_named(file.name) for each in own for file in files))
    return next(fitting, None)


def _names(downloads: Sequence[Download]) -> str:
    return ", ".join(each.name for each in downloads)
