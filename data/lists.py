"""Lists that give a data set its splits. A file is one if it names samples, whatever it is called and wherever it lies.

Its own name gives the split, as with `val.txt`; or a column or a key does, as in `{"train": [...], "test": [...]}`.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from itertools import filterfalse
from typing import NamedTuple
from unicodedata import normalize

from onecard.data.files import IMAGE_SUFFIXES, read_rows
from onecard.data.inventory import NO_LIST
from onecard.data.splits import sources_of, split_named
from onecard.data.table import UNUSED, leave_out, picture_of
from onecard.data.tree import IMAGE, Row, Tree, folders_round, parts_of, stem_of
from onecard.messages import UserError, log, notice, some

NamedBy = Callable[[str], list[Row]]  # an entry of a list -> the samples that it names
_NO_TEXT = re.compile(rf"(?i)({IMAGE}|\.(pfm|np[yz]|mat|zip|tar|t?gz|bz2|xz|7z|rar))$")
_MOST_TEXTS = 64  # in a folder. More are a file for each sample.


def texts_in(tree: Tree) -> list[str]:
    """Return the files that may be lists and have not been read, the outermost first."""
    texts = tree.where(lambda file: not (_NO_TEXT.search(file, len(file) - 8) or file in tree.known)).folders
    few = [folder + each for folder, names in texts.items() if len(names) <= _MOST_TEXTS for each in names]
    return sorted(filterfalse(NO_LIST.search, few), key=lambda file: file.count("/"))[: 8 * _MOST_TEXTS]


def key_of(entry: str) -> tuple[str, ...]:
    """Return the parts of a path, without an image's suffix."""
    *folders, name = normalize("NFC", entry).replace("\\", "/").rstrip("/").split("/")
    _, stem, suffix = parts_of(name)
    return *folders, stem if suffix in IMAGE_SUFFIXES or suffix == ".pfm" else name


def split_by_lists(tree: Tree, rows: list[Row], files: Iterable[str] | None = None, leaves_out: bool = True) -> None:
    """Hold out the groups that lists name for it. What is held out stays so, whatever else lists it.

    A list serves the nearest folder round it that has samples.

    Args:
        files: The lists of a stored run. They are not questioned, and only the last folder of their paths counts.
        leaves_out: Whether training loses the copies of held-out samples, and what a list for training omits.
    """
    below, scopes, is_new = defaultdict(list), defaultdict(list), files is None
    for row in rows:
        for folder in folders_round(picture_of(row)):
            below[folder].append(row)
    used = {cell for row in rows for cell in row.values()}  # the numbers in polygons might pass for names
    for file in texts_in(tree.where(lambda file: file not in used)) if files is None else files:
        scopes[max(below.keys() & folders_round(file), default="")].append(file)
    for scope, own in scopes.items():
        samples, listed, folds = below[scope], dict[str, str](), dict[str, str]()
        train = [row for row in samples if row["split"] == "train"]
        named_by = _index(samples, is_new)
        for file in own:
            holds_out_more = False
            with suppress(UserError):  # it is no text, and is reported with the other files that nothing uses
                for split, named in _splits_in(tree, file, named_by, len(train), is_new and bool(train)):
                    if split != "train" and any(row["split"] == split for row in named):
                        continue  # the folders say the same
                    for row in named:
                        if row["split"] == "train" and listed.get(row["group"], "train") == "train":
                            listed[row["group"]] = split
                            holds_out_more |= split != "train"
            if holds_out_more and (first := folds.setdefault(re.sub(r"\d+", "", file), file)) != file:
                tree.doubt(file, f"another fold than {first}, it seems, and a run takes one. Ignore its lists")
        for row in train:
            row["split"] = listed.get(row["group"], "train")
        if leaves_out and listed:
            sources = sources_of({row["group"] for row in train})
            is_whole = "train" in listed.values()
            held = {sources[group] for group in listed}
            left = [row for row in train if row["group"] not in listed and (is_whole or sources[row["group"]] in held)]
            leave_out(left, "no list names them" if is_whole else "they are copies of held-out ones")


def _index(rows: list[Row], is_new: bool) -> NamedBy:
    """Return a function that finds the samples that a list's entry names.

    An entry may be the end of a file's path, or the name of a video, person or folder.
    """
    by_file, by_group = (defaultdict[tuple[str, ...], list[Row]](list) for _ in range(2))
    known: dict[tuple[str, ...], list[Row]] = {}
    for row in rows:
        paths = [key_of(cell) for column, cell in row.items() if "." in cell and column not in ("group", "bg")]
        ends = {path[-at:] for path in paths for at in range(2, 8 if is_new else 3)}
        for key in {*ends, key_of(picture_of(row))[-1:]}:
            by_file[key].append(row)
        for part in filter(None, normalize("NFC", row["group"]).split("/")[-2:]):
            by_group[part,].append(row)
    for own in (by_file, by_group):  # a spreadsheet drops the zeros in front of a number
        known |= {(*key[:-1], key[-1].lstrip("0") or "0"): own[key] for key in own if key[-1].isdigit()} | own
    known = {(*key[:-1], key[-1].lower()): own for key, own in known.items() if is_new} | known
    folders = {key[0] for key in known if len(key) > 1}

    @cache
    def named_by(entry: str) -> list[Row]:
        """Look up the longest known end of the path. It does not count if another of the data's folders precedes it."""
        *path, name = key_of(entry)[-7 if is_new else -2 :]
        for at in range(len(path) + 1):
            if named := known.get((*path[at:], name)) or known.get((*path[at:], name.lower() if is_new else name)):
                return [] if at and path[at - 1] in folders else named
        return []

    return named_by


class _Line(NamedTuple):
    """A line of a file that may be a list."""

    entry: str  # which may name samples
    split: str  # that the line itself names, if any
    words: list[str]


def _splits_in(tree: Tree, file: str, named_by: NamedBy, training: int, is_strict: bool) -> list[tuple[str, list[Row]]]:
    """Return each line's split and samples. The tree learns whether the file is sound, or what is wrong with it.

    Args:
        training: How many samples are in training so far.
        is_strict: Whether to look inside a line's one cell too, and to question what else the lines hold.
    """
    own, cells = split_named(stem_of(file)), read_rows(tree.root / file)
    if is_coco := {"images", "annotations"} <= {line[0] for line in cells if line}:
        cells = [line for line in cells if line[0] == "images"]
    lines = _lines_in(cells, named_by, is_strict)
    found = [line for line in lines if named_by(line.entry)]
    header = lines.pop(0).words[1:] if found and lines[0] != found[0] else []

    listed = [(own or line.split, named_by(line.entry)) for line in found if own or line.split]
    strays = [line.entry for line in lines if (own or line.split) and not named_by(line.entry)]
    changes = any(all(row["split"] not in (split, UNUSED) for row in named) for split, named in listed)
    splits = {line.split for line in found}
    remarks = _remarks_in(found, named_by) if is_strict and not is_coco else []

    if not own and 2 * len(listed) <= len(found):
        doubt = f"it names {len(found):,} sample(s) and no split, like an annotation. Call a split val.txt"
        listed = []
    elif remarks and all(line.entry.isdigit() for line in found):
        doubt = "its numbers may be samples, or epochs or classes. In a list, name the files"
        listed = []
    elif own == "train" and {"val", "test"} & {*splits, *(split_named(each) for each in header if "." not in each)}:
        doubt = "a list for training with a column for other splits, so call it splits.csv"
    elif remarks and (len(listed) < training / 2 if own == "train" else not own and len(splits) < 3):
        doubt = f"a list or an annotation, with [{remarks[0]}] in place of a split"
    elif not listed or (changes and len(strays) > len(listed)):
        doubt = f"a list for a split, but it names {len(listed) or 'no'} sample(s), and has [{some(strays, 2)}]"
    else:
        tree.known.add(file)
        log.info(f"{tree.root / file} lists the split of {len(listed):,} name(s).")
        if strays and changes:
            notice(f"{len(strays):,} line(s) of {tree.root / file} name no sample here: {some(strays, 2)}.")
        return listed
    if own or found:
        tree.doubt(file, doubt)
    return listed


def _lines_in(cells: list[list[str]], named_by: NamedBy, is_strict: bool) -> list[_Line]:
    """Split each row of cells into the entry that may name samples, the split that it names, and its words."""
    words = [line[0].split() if is_strict and len(line) == 1 else line for line in cells]
    splits = (next(filter(None, map(split_named, filter(str.isalpha, line))), "") for line in words)
    return list(map(_Line, _column_of_names(cells, named_by, is_strict), splits, words))


def _remarks_in(lines: list[_Line], named_by: NamedBy) -> list[str]:
    """Return what the lines without a split have beside samples and numbers, such as a score or a class's name."""
    words = ((word, line.entry) for line in lines if not line.split for word in line.words)
    return [word for word, entry in words if not (word.isdigit() or word in entry or named_by(word))]


def _column_of_names(rows: list[list[str]], named_by: NamedBy, is_strict: bool) -> list[str]:
    """Return the column of cells, words or whole lines that names the most samples. The most exact one wins a tie."""

    def merit(entries: list[str]) -> tuple[int, ...]:
        are_row_numbers = entries[-2:] in ([str(len(rows) - back - 1), str(len(rows) - back)] for back in range(3))
        exactness = -sum(map(len, map(named_by, entries))), -sum(map(str.isdigit, entries))
        return len(set(filter(named_by, entries))), not are_row_numbers, *exactness * is_strict

    words = [re.split(r"[\s,;]+", " ".join(row).strip()) for row in rows]
    width = min(8, max(map(len, words), default=0))
    columns = [[row[at] if at < len(row) else "" for row in each] for each in (rows, words) for at in range(width)]
    return max([*columns, [",".join(row) for row in rows], [", ".join(row) for row in rows]], key=merit)
