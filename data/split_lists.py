"""Lists of names that give a data set its splits, such as val.txt, or a table with a column for the split."""

import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import TypeVar
from unicodedata import normalize

from onecard.data.files import IMAGE_SUFFIXES, read_rows, subfolder
from onecard.data.splits import split_named
from onecard.messages import UserError, notice, some

T = TypeVar("T")
Key = tuple[str, str]  # a folder's name, or "" for any, and a stem


def lists_in(base: Path, suffixes: Iterable[str] = (".txt", ".csv", ".tsv")) -> list[Path]:
    folders = filter(None, (base, subfolder(base, "splits", "split", "ImageSets", "lists", "list")))
    files = sorted(file for folder in folders for file in folder.glob("[!.]*.*") if file.suffix.lower() in suffixes)
    return [file for file in files if split_named(file.stem) or file.stem.lower() in ("split", "splits", "metadata")]


def key_of(entry: str) -> Key:
    path = PurePosixPath(entry.replace("\\", "/"))
    return path.parent.name, path.stem if path.suffix.lower() in IMAGE_SUFFIXES else path.name


def listed_splits(files: Iterable[Path], items: Mapping[T, Iterable[Key]]) -> dict[T, str]:
    """The split of each item that is listed by one of its keys. What is held out stays so, whatever else lists it."""
    known: dict[Key, list[T]] = {}
    for item, keys in items.items():
        for folder, stem in keys:
            known.setdefault((normalize("NFC", folder), normalize("NFC", stem)), []).append(item)
    # A spreadsheet drops the zeros in front of a number.
    known = {(folder, stem.lstrip("0") or "0"): known[folder, stem] for folder, stem in known if stem.isdigit()} | known
    folders, found = {folder for folder, _ in known}, dict[T, str]()

    def named_by(entry: str) -> list[T]:
        return known.get(key if (key := key_of(entry))[0] in folders else ("", key[1]), [])

    for file in files:
        own, rows = split_named(file.stem), read_rows(file)
        entries = _column_of_names(rows, named_by)
        splits = (own or next(filter(None, map(split_named, filter(str.isalpha, row))), None) for row in rows)
        lines = [(split, entry) for split, entry in zip(splits, entries, strict=True) if split]
        if (lines or own) and not any(map(named_by, entries)):
            if lines and file.stem.isalpha() and own == "val":
                raise UserError(f"{file} names no sample here: it has {some(entries, 2)}. Correct it, or remove it.")
            notice(f"{file} is passed over, since it names no sample here.")
        elif strays := [entry for _, entry in lines[1:] if not named_by(entry)]:  # the first may be a header
            notice(f"{len(strays):,} line(s) of {file} name no sample here: {some(strays, 2)}.")
        for split, entry in lines:
            found |= {item: split for item in named_by(entry) if split != "train" or item not in found}
    return found


def _column_of_names(rows: list[list[str]], named_by: Callable[[str], object]) -> list[str]:
    """Of whole lines, cells and words, those that name the most samples. Row numbers count only as a last resort."""

    def merit(entries: list[str]) -> tuple[int, bool]:
        are_row_numbers = entries[-2:] in ([str(len(rows) - back - 1), str(len(rows) - back)] for back in range(3))
        return len(set(filter(named_by, entries))), not are_row_numbers

    words = [re.split(r"[\s,;]+", " ".join(row).strip()) for row in rows]
    width = min(8, max(map(len, words), default=0))
    columns = [[row[at] if at < len(row) else "" for row in each] for each in (rows, words) for at in range(width)]
    return max([*columns, [",".join(row) for row in rows], [", ".join(row) for row in rows]], key=merit)
