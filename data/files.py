"""Folders and text files as people really have them: any letter case, stray system files, any usual encoding."""

import codecs
import os
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from onecard.messages import UserError, some

IMAGE_SUFFIXES = frozenset({".png", ".jpg", ".jpeg", ".webp", ".bmp", ".ppm", ".pgm", ".tif", ".tiff"})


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


def files_by_stem(folder: Path | None, suffixes: Collection[str] = IMAGE_SUFFIXES) -> dict[str, Path]:
    """The files in `folder` that have one of `suffixes`, sorted, by their names without it."""
    found: dict[str, Path] = {}
    if folder is None:
        return found
    for entry in _entries(folder):
        stem, dot, suffix = entry.name.rpartition(".")
        if (dot + suffix).lower() in suffixes and not entry.is_dir():
            if stem in found:
                raise UserError(f"{found[stem]} and {entry.name} differ only in their extension. Remove one of them.")
            found[stem] = folder / entry.name
    return found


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


def describe(folder: Path) -> str:
    """What is in a folder, for error messages."""
    return some([entry.name + "/" * entry.is_dir() for entry in _entries(folder)], 8) or "nothing"


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error


def read_text(path: Path) -> str:
    """UTF-8 with or without a byte-order mark, or UTF-16 with one, and any line endings."""
    raw = read_bytes(path)
    encoding = "utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return raw.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text (at byte {error.start}). Save it as UTF-8.") from error
