"""Folders and text files as people really have them: any letter case, stray system files, any usual encoding."""

import csv
import io
import json
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import yaml

from onecard.messages import UserError, some

IMAGE_SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".jfif", ".jpe", ".webp", ".bmp", ".ppm", ".pgm", ".tif", ".tiff", ".gif"}
)
_NO_ROW = "#", '"#', "sep=", "```"
LARGEST_FILE = 2**31  # for what is read whole: lists and JSON


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    """Return a folder's entries by name, without hidden ones and `__MACOSX`. A missing folder has none."""
    try:
        with os.scandir(folder) as entries:
            kept = [entry for entry in entries if not entry.name.startswith(".") and entry.name != "__MACOSX"]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}. Check its permissions.") from error
    return sorted(kept, key=lambda entry: entry.name)


def walk(root: Path, folder: str = "", above: tuple[Path, ...] = ()) -> Iterator[tuple[str, list[str]]]:
    """Yield each folder's path below `root`, with a slash at its end, and its files' names.

    Links are followed, except those that lead back to a folder above.
    """
    if (real := (root / folder).resolve()) not in above:
        entries = _entries(root / folder)
        yield folder, [entry.name for entry in entries if not entry.is_dir()]
        for entry in filter(os.DirEntry.is_dir, entries):
            yield from walk(root, f"{folder}{entry.name}/", (*above, real))


def describe(folder: Path) -> str:
    """Return a short list of what is in a folder, for error messages."""
    return some([entry.name + "/" * entry.is_dir() for entry in _entries(folder)], 8) or "nothing"


@contextmanager
def holding(path: Path, what: str, remedy: str) -> Iterator[None]:
    """Report any error in the block as "`path` does not hold `what`", since a damaged file can cause any error."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{path} does not hold {what} ({error!r}). {remedy}") from error


def read_text(path: Path) -> str:
    """Read a file in UTF-8 or UTF-16, with or without a byte-order mark, and with any line endings."""
    try:
        if path.stat().st_size > LARGEST_FILE:
            raise UserError(f"{path} is larger than the {LARGEST_FILE >> 30} GiB that such a file may have. Check it.")
        raw = path.read_bytes()
        return io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw), "surrogatepass").read()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text (at byte {error.start}). Save it as UTF-8.") from error


def read_rows(path: Path, text: str | None = None) -> list[list[str]]:
    """Return the cells of a list or a table, without comments, empty rows and empty columns.

    In JSON or YAML, each value or record is a row, after the keys that lead to it. If `text` is given, it is parsed as
    it is, and the file is not read.
    """
    text = text or unicodedata.normalize("NFC", read_text(path))  # macOS writes accents apart from their letters
    if (is_yaml := path.suffix.lower() in (".yaml", ".yml")) or re.match(r'\s*(\{|\[\s*[][{"\d])', text):
        try:  # as text, so that 007 stays a name
            tree = yaml.load(text, yaml.BaseLoader) if is_yaml else json.loads(text, parse_int=str)
            return list(islice(_records(tree), len(text)))  # aliases can make YAML endless
        except (ValueError, RecursionError, yaml.YAMLError) as error:
            raise UserError(f"{path} is not valid JSON or YAML ({error}). Mend it.") from error
    lines = [line for line in io.StringIO(text) if not line.strip().startswith(_NO_ROW)]
    delimiter = max("\t;|,", key=lambda mark: sum(mark in line for line in lines))
    try:
        rows = [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True)]
    except csv.Error as error:
        raise UserError(f"{path} is not a list or a table ({error}). Check its quotes.") from error
    used = {at for row in rows for at, cell in enumerate(row) if cell}
    return [[cell for at, cell in enumerate(row) if at in used] for row in rows if any(row)]


def _records(node: Any, keys: tuple[str, ...] = (), is_listed: bool = False) -> Iterator[list[str]]:
    """Yield a row for each value or record in a JSON tree: the keys that lead to it, and then its values."""
    if isinstance(node, list):
        for each in node:
            yield from _records(each, keys, is_listed=True)
    elif isinstance(node, dict) and (not is_listed or all(isinstance(each, list) for each in node.values())):
        for key, each in node.items():
            yield from _records(each, (*keys, key))
    else:
        values = node.values() if isinstance(node, dict) else [node]
        yield [*keys, *(str(each) for each in values if not isinstance(each, dict | list))]


def spread(items: Sequence[Any], most: int = 24) -> Sequence[Any]:
    """Return at most `most` evenly spaced items."""
    return items[:: -(-len(items) // most) or 1]


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}). Mend it, or unpack it again.") from error


@contextmanager
def written_atomically(path: Path, keep_as: str | None = None, durable: bool = True) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` once it is complete, so that a kill or a full disk leaves no half of one.

    With `keep_as`, the old file is kept under that name. With `durable`, the new one also survives a power cut.
    """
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


def write_file(path: Path, content: bytes, durable: bool = True) -> None:
    """Write a whole file or nothing. Missing folders are created."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with written_atomically(path, durable=durable) as file:
        file.write(content)
