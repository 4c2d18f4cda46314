"""Lists that give a data set its splits. A file is one if it names samples, whatever it is called and wherever it lies.

Its own name gives the split, as with `val.txt`; or a column or a key does, as in `{"train": [...], "test": [...]}`.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from unicodedata import normalize

from onecard.data.files import IMAGE_SUFFIXES, read_rows
from onecard.data.splits import sources_of, split_named
from onecard.data.table import UNUSED, leave_out, picture_of
from onecard.data.tree import IMAGE, Row, Tree, folders_round, parts_of
from onecard.messages import UserError, log, notice, some

Key = tuple[str, str]  # a folder's name, or "" for any, and a stem
NamedBy = Callable[[str], list[Row]]  # an entry of a list -> the samples that it names
_NO_TEXT = re.compile(rf"(?i)({IMAGE}|\.(pfm|np[yz]|mat|zip|tar|t?gz|bz2|xz|7z|rar|pth?|ckpt|safetensors|onnx|pdf))$")
_MOST_TEXTS = 64  # in a folder. More are a file for each sample.


def texts_in(tree: Tree) -> list[str]:
    """Return the files that may be lists and have not been read, the outermost first."""
    texts = tree.where(lambda file: not _NO_TEXT.search(file, len(file) - 12) and file not in tree.known).folders
    few = [folder + each for folder, names in texts.items() if len(names) <= _MOST_TEXTS for each in names]
    return sorted(few, key=lambda file: file.count("/"))[: 8 * _MOST_TEXTS]


def key_of(entry: str) -> Key:
    """Return what a list's entry is looked up by."""
    *_, folder, name = ["", *normalize("NFC", entry).replace("\\", "/").rstrip("/").split("/")]
    _, stem, suffix = parts_of(name)
    return folder, stem if suffix in IMAGE_SUFFIXES or suffix == ".pfm" else name


def split_by_lists(tree: Tree, rows: list[Row], files: Iterable[str] | None = None, leaves_out: bool = True) -> None:
    """Hold out the groups that lists name for it. What is held out stays so, whatever else lists it.

    A list serves the nearest folder round it that has samples.

    Args:
        leaves_out: Whether training loses the copies of held-out samples, and what a list for training omits.
    """
    below, scopes = defaultdict(list), defaultdict(list)
    for row in rows:
        for folder in folders_round(picture_of(row)):
            below[folder].append(row)
    used = {cell for row in rows for cell in row.values()}  # the numbers in polygons might pass for names
    for file in texts_in(tree.where(lambda file: file not in used)) if files is None else files:
        scopes[max(below.keys() & folders_round(file), default="")].append(file)
    for scope, own in scopes.items():
        samples, listed = below[scope], dict[str, str]()
        train, named_by = [row for row in samples if row["split"] == "train"], _index(samples)
        for file in own:
            with suppress(UserError):  # it is no text, and is reported with the other files that nothing uses
                for split, named in _lines_of(tree, file, named_by):
                    if split == "train" or all(row["split"] != split for row in named):  # else folders say the same
                        listed |= {
                            row["group"]: split
                            for row in named
                            if listed.get(row["group"], "train") == "train" == row["split"]
                        }
        for row in train:
            row["split"] = listed.get(row["group"], "train")
        if leaves_out and listed:
            sources, is_whole = sources_of({row["group"] for row in train}), "train" in listed.values()
            held = {sources[group] for group in listed}
            left = [row for row in train if row["group"] not in listed and (is_whole or sources[row["group"]] in held)]
            leave_out(left, "no list names them" if is_whole else "they are copies of held-out ones")


def _index(rows: list[Row]) -> NamedBy:
    """A sample goes by the names of its files, or by that of its video, person or folder."""
    by_file, by_group, known = defaultdict(list), defaultdict(list), dict[Key, list[Row]]()
    for row in rows:
        files = (cell for column, cell in row.items() if "." in cell and column not in ("group", "bg"))
        for key in {*map(key_of, files), ("", key_of(picture_of(row))[1])}:
            by_file[key].append(row)
        for part in filter(None, normalize("NFC", row["group"]).split("/")[-2:]):
            by_group["", part].append(row)
    for own in (by_file, by_group):  # a spreadsheet drops the zeros in front of a number
        known |= {(folder, stem.lstrip("0") or "0"): own[folder, stem] for folder, stem in own if stem.isdigit()} | own
    folders = {folder for folder, _ in known}
    return cache(lambda entry: known.get(key if (key := key_of(entry))[0] in folders else ("", key[1]), []))


def _lines_of(tree: Tree, file: str, named_by: NamedBy) -> list[tuple[str, list[Row]]]:
    """Return each line's split and samples. The tree learns whether the file is sound, or what is wrong with it."""
    own, cells = split_named(parts_of(file)[1]), read_rows(tree.root / file)
    said = [next(filter(None, map(split_named, filter(str.isalpha, line))), "") for line in cells]
    entries = list(zip(said, _column_of_names(cells, named_by), strict=True))
    found = [(split, named) for split, entry in entries if (named := named_by(entry))]
    lines = [(own or split, named) for split, named in found if own or split]
    strays = [entry for split, entry in entries[bool(found) :] if (own or split) and not named_by(entry)]  # or a header
    changes = any(all(row["split"] not in (split, UNUSED) for row in named) for split, named in lines)
    if not own and 2 * len(lines) <= len(found):
        if found:
            tree.doubts[file] = (
                f"it names {len(found):,} sample(s) and no split, like an annotation. Call a split val.txt"
            )
        return []
    if own == "train" and {"val", "test"} & {split for split, _ in found}:
        tree.doubts[file] = "a list for training with a column for other splits, so call it splits.csv"
    elif not lines or (changes and len(strays) > len(lines)):
        tree.doubts[file] = (
            f"a list for a split, but it names {len(lines) or 'no'} sample(s), and has [{some(strays, 2)}]"
        )
    else:
        tree.known.add(file)
        log.info(f"{tree.root / file} lists the split of {len(lines):,} name(s).")
        if strays and changes:
            notice(f"{len(strays):,} line(s) of {tree.root / file} name no sample here: {some(strays, 2)}.")
    return lines


def _column_of_names(rows: list[list[str]], named_by: NamedBy) -> list[str]:
    """Of whole lines, cells and words, those that name the most samples. Row numbers count only as a last resort."""

    def merit(entries: list[str]) -> tuple[int, bool]:
        are_row_numbers = entries[-2:] in ([str(len(rows) - back - 1), str(len(rows) - back)] for back in range(3))
        return len(set(filter(named_by, entries))), not are_row_numbers

    words = [re.split(r"[\s,;]+", " ".join(row).strip()) for row in rows]
    width = min(8, max(map(len, words), default=0))
    columns = [[row[at] if at < len(row) else "" for row in each] for each in (rows, words) for at in range(width)]
    return max([*columns, [",".join(row) for row in rows], [", ".join(row) for row in rows]], key=merit)
