"""How earlier releases found and split files. A stored run goes on as it began; no new run uses any of this.

Those releases kept no table. A run's `data.split_by` says which one it was: `position` for the first, `name` for the
second and `source` for the third. Each gets today's data set with some of its steps replaced.
"""

import re
from dataclasses import replace
from functools import partial
from os.path import commonprefix
from typing import Any

from onecard.data.catalogue import DataSet, Step
from onecard.data.files import read_text
from onecard.data.lists import key_of, split_by_lists
from onecard.data.pairing import leave_out_beside_train
from onecard.data.reid.tidying import leave_out_masks, leave_out_nobody
from onecard.data.splits import ByPosition, HoldOut, split_named
from onecard.data.stereo.catalogue import authors_pairs, last_pairs
from onecard.data.table import UNUSED, move, picture_of
from onecard.data.tree import Row, Tree, parts_of
from onecard.data.video.layouts import find_videos, first_of_each_name, move_unscored_to_test, name_apart


class _ByName(HoldOut):
    sources = staticmethod(lambda names: {name: name for name in names})


HOLD_OUTS = {"position": ByPosition, "name": _ByName}
_LITERAL = {"questions": False, "interprets": False, "usual_names": r"(classes|class_names|labelmap)\.txt"}
LABEL_OPTIONS: dict[str, dict[str, Any]] = {"position": _LITERAL, "name": _LITERAL, "source": {"questions": False}}
_LATER_STEPS = leave_out_beside_train, leave_out_masks, leave_out_nobody, move_unscored_to_test  # than the second


def as_released(known: DataSet, release: str) -> DataSet:
    """Return a data set as a release read it."""
    kind = "people" if leave_out_masks in known.steps else "videos" if known.find is find_videos else "pairs"
    changes: dict[Step, Step | None] = {} if release == "source" else dict.fromkeys(_LATER_STEPS)
    changes[split_by_lists] = partial(_by_lists, release, kind)
    first: list[Step] = [_without_links]
    if release == "position":
        changes[name_apart], first = first_of_each_name, [partial(_by_exact_names, kind)]
    return replace(
        known,
        find=known.find and partial(_find, known.find, release),
        steps=tuple(filter(None, (changes.get(each, each) for each in (*first, *known.steps)))),
        held=last_pairs if known.held is authors_pairs else known.held,
    )


def _find(find: Any, release: str, tree: Tree, data: Any) -> list[Row]:
    """None read GIF, nor the first .jfif. Foregrounds in fgr/ were taken for photographs, if there were no others."""
    if tree.first("fgr(/.*)?/.*") and not tree.first(r"(im(age|g)s?|merged|original\w*)(/.*)?/.*"):
        data = replace(data, images=data.images or "fgr")
    later = (".gif", ".jfif", ".jpe") if release == "position" else ".gif"
    return find(tree.where(lambda file: not file.lower().endswith(later)), data)


def _by_exact_names(kind: str, tree: Tree, rows: list[Row]) -> None:
    """The first release knew few names for what is held out, and read no folder inside that of the images."""
    for row in rows:
        held = (
            "val|valid|validation|test|testing|test_set"
            if "labels" in row or "alpha" in row or kind == "videos"
            else "val|test"
        )
        below, place = row.get("below", ""), _base_of(row) if kind == "videos" else picture_of(row)
        if re.sub(rf"(?i)\b(train(ing)?|{held}|\d+p|full-resolution)/", "", below).count("/") > (kind == "videos"):
            row["split"] = UNUSED
        elif row["split"] in ("val", "test") and not re.search(
            f"(?i)(^|/)({held}|test-dev/\\w+)/" + "$" * (kind == "videos"), place
        ):
            row["split"] = UNUSED if kind == "people" or (kind == "pairs" and "labels" in row) else "train"


def _base_of(row: Row) -> str:
    """The folder that holds the images' own, or that itself if its name says nothing."""
    folder = parts_of(picture_of(row))[0]
    return (
        folder
        if folder.lower() == row["key"].lower() and not row["below"]
        else parts_of(folder.removesuffix(row["below"])[:-1])[0]
    )


def _without_links(tree: Tree, rows: list[Row]) -> None:
    """A file that links lead to twice was not trained on if it is also held out."""
    real = [(row, (tree.root / picture_of(row)).resolve()) for row in rows if "below" in row]
    held = {path for row, path in real if row["split"] != "train"}
    move((row for row, path in real if row["split"] == "train" and path in held), UNUSED)


def _by_lists(release: str, kind: str, tree: Tree, rows: list[Row]) -> None:
    """Pascal VOC's lists were always read. Others were known by their names and places, and folders overruled them.

    The second release held out a line's first word, or all of it. The third kept people and videos that none named.
    """
    given, folders = {row["split"] for row in rows} - {"train", UNUSED}, {parts_of(picture_of(row))[0] for row in rows}
    home = "" if kind == "videos" else parts_of(commonprefix(list(folders)))[0]  # noqa: RUF071 (cut at a slash)
    if kind == "people" and (given or split_named(home)):  # which then lie in folders for their splits
        return
    listed, files = dict[tuple[str, str], str](), []
    for file, found in tree.find(r"(?P<stem>.*)\.(txt|csv|tsv)"):
        holder = re.sub("(?i)(^|(?<=/))(splits?|ImageSets|lists?)/$", "", parts_of(file)[0])
        split = split_named(found["stem"])
        is_in_place = any(_base_of(row).startswith(holder) for row in rows) if kind == "pairs" else holder == home
        if release == "source" and is_in_place and {"val", split}.isdisjoint(given):
            files += [file] * bool(split or re.fullmatch("(?i)splits?|metadata", found["stem"]))
        elif release == "name" and kind == "pairs" and not given and split in ("val", "test") and file.endswith(".txt"):
            lines = map(str.strip, read_text(tree.root / file).splitlines())
            listed |= {(holder, key_of(entry)[1]): split for line in lines for entry in (line, *line.split()[:1])}
    for row in rows if listed else ():
        row["split"] = listed.get((_base_of(row), key_of(picture_of(row))[1])) or row["split"]
    voc = (
        dict(tree.find(r"ImageSets/Segmentation/.*(train|val|test).*\.txt"))
        if "jpegimages" in str(folders).lower()
        else {}
    )
    split_by_lists(tree, rows, [*files, *voc] if kind == "pairs" else files, leaves_out=kind == "pairs")
    move((row for row in rows if kind == "people" and row["split"] == "test"), "val")
