"""Folders and text files as people really have them: any letter case, stray system files, any usual encoding."""

import csv
import io
import json
import os
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from onecard.messages import UserError, some

IMAGE_SUFFIXES = frozenset({".png", ".jpg", ".jpeg", ".jfif", ".jpe", ".webp", ".bmp", ".ppm", ".pgm", ".tif", ".tiff"})
_NO_ROW = "#", '"#', "sep=", "```"
LARGEST_FILE = 2**31  # for what is read whole: lists and JSON


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    """What is in `folder`, sorted by name, without hidden entries and archive litter. Nothing, if it is absent."""
    try:
        with os.scandir(folder) as entries:
            kept = [entry for entry in entries if not entry.name.startswith(".") and entry.name != "__MACOSX"]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}. Check its permissions.") from error
    return sorted(kept, key=lambda entry: entry.name)


def subfolders(folder: Path) -> list[Path]:
    return [folder / entry.name for entry in _entries(folder) if entry.is_dir()]


def subfolder(folder: Path, *names: str) -> Path | None:
    """The first of `names` that is a folder in `folder`, in any letter case."""
    present = {path.name.lower(): path for path in subfolders(folder)}
    return next((present[name.lower()] for name in names if name.lower() in present), None)


def files_in(folder: Path) -> list[Path]:
    """Its images."""
    files = (folder / entry.name for entry in _entries(folder) if not entry.is_dir())
    return [path for path in files if path.suffix.lower() in IMAGE_SUFFIXES]


def files_by_stem(folder: Path | None, suffixes: Collection[str] = IMAGE_SUFFIXES) -> dict[str, Path]:
    """The files in `folder` that have one of `suffixes`, sorted, by their names without it."""
    return by_stem(folder, [entry.name for entry in _entries(folder) if not entry.is_dir()], suffixes) if folder else {}


def images_by_stem(folders: Iterable[Path | None]) -> dict[str, Path]:
    """Return the images of several folders by their stems. Of two with one stem, the later folder's is taken."""
    return {stem: path for folder in folders for stem, path in files_by_stem(folder).items()}


def by_stem(folder: Path, names: Collection[str], suffixes: Collection[str]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    paths = {each.name: each for each in folder.iterdir()} if names else {}  # much quicker than `folder / name`
    for name in names:
        stem, dot, suffix = name.rpartition(".")
        if (dot + suffix).lower() in suffixes:
            if stem in found:
                raise UserError(f"{found[stem]} and {name} differ only in their extension. Remove one of them.")
            found[stem] = paths.get(name) or folder / name
    return found


def walk(
    root: Path, parts: tuple[str, ...] = (), above: tuple[Path, ...] = ()
) -> Iterator[tuple[tuple[str, ...], list[str]]]:
    """Each folder's path below `root`, and its files' names. Links are followed, but not round in a circle."""
    folder = root.joinpath(*parts)
    if (real := folder.resolve()) not in above:
        entries = _entries(folder)
        yield parts, [entry.name for entry in entries if not entry.is_dir()]
        for entry in filter(os.DirEntry.is_dir, entries):
            yield from walk(root, (*parts, entry.name), (*above, real))


def find_folders(root: Path, wanted: Callable[[Path], bool], depth: int) -> Iterator[Path]:
    """The folders at most `depth` levels below `root`, or `root` itself, that are `wanted`; none inside another."""
    seen: set[Path] = set()

    def search(folder: Path, levels: int) -> Iterator[Path]:
        if (real := folder.resolve()) in seen:  # a link that leads to a folder already visited
            return
        seen.add(real)
        if wanted(folder):
            yield folder
        elif levels:
            for child in subfolders(folder):
                yield from search(child, levels - 1)

    return search(root, depth)


def find_below(root: Path, look: Callable[[Path], Path | None], depth: int = 3) -> Path | None:
    """Return the first thing that `look` finds in `root`, or in a folder at most `depth` levels below it."""
    return next(map(look, find_folders(root, lambda folder: look(folder) is not None, depth)), None)


def the_only(folders: list[Path]) -> Path | None:
    if len(folders) > 1:
        raise UserError(f"There are several data sets: {some([*map(str, folders)])}. Give the one that you mean.")
    return folders[0] if folders else None


def files_below(folder: Path, suffixes: Collection[str] = IMAGE_SUFFIXES) -> list[Path]:
    below = ((folder.joinpath(*parts), names) for parts, names in walk(folder))
    return [inner / name for inner, names in below for name in names if Path(name).suffix.lower() in suffixes]


def describe(folder: Path) -> str:
    """What is in a folder, for error messages."""
    return some([entry.name + "/" * entry.is_dir() for entry in _entries(folder)], 8) or "nothing"


def read_bytes(path: Path, most: int = LARGEST_FILE) -> bytes:
    try:
        if path.stat().st_size > most:
            raise UserError(f"{path} is larger than the {most / 2**20:,.0f} MiB that such a file may have. Check it.")
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error


def read_text(path: Path) -> str:
    """UTF-8 or UTF-16, with or without a byte-order mark, and any line endings."""
    raw = read_bytes(path)
    try:
        return io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw)).read()
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text (at byte {error.start}). Save it as UTF-8.") from error


def read_rows(path: Path) -> list[list[str]]:
    """The cells of a list or a table, without comments, empty rows and empty columns."""
    text = unicodedata.normalize("NFC", read_text(path))  # macOS writes accents apart from their letters
    lines = [line for line in map(str.strip, text.split("\n")) if not line.startswith(_NO_ROW)]
    delimiter = max("\t;|,", key=lambda mark: sum(mark in line for line in lines))
    try:
        rows = [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True)]
    except csv.Error as error:
        raise UserError(f"{path} is not a list or a table ({error}). Check its quotes.") from error
    used = {at for row in rows for at, cell in enumerate(row) if cell}
    return [[cell for at, cell in enumerate(row) if at in used] for row in rows if any(row)]


def spread(items: Sequence[Any], most: int = 24) -> Sequence[Any]:
    """So many, from all over."""
    return items[:: -(-len(items) // most) or 1]


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}). Mend it, or unpack it again.") from error


@contextmanager
def written_atomically(path: Path, keep_as: str | None = None, durable: bool = True) -> Iterator[BinaryIO]:
    """After a kill, a power cut or a full disk, no file is half written. The old one can be kept under another name."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
        if keep_as and path.exists():
            path.with_name(keep_as).unlink(missing_ok=True)
            try:  # so that a reader never finds the name missing
                path.with_name(keep_as).hardlink_to(path)
            except OSError:  # a disk without links
                path.replace(path.with_name(keep_as))
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save reports a failed write as a RuntimeError
        raise UserError(
            f"Cannot write {path} ({error}). What was written earlier is intact. Free some space, or raise the "
            "limit on a file's size, and go on."
        ) from error
    finally:
        partial.unlink(missing_ok=True)
