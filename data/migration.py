"""How earlier releases found and split files. A stored run goes on as it began; no new run uses any of this.

Those releases kept no table. A run's `data.split_by` says which one it was: `position` for the first, `name` for the
second and `source` for the third. Each gets today's data set with some of its steps replaced.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from onecard.data.catalogue import DataSet, TableStep
from onecard.data.files import read_text
from onecard.data.lists import key_of, split_by_lists
from onecard.data.pairing import IMAGES, leave_out_beside_train
from onecard.data.reid.layouts import MASK_NAME, NOT_PHOTOS, find_people
from onecard.data.reid.listed import find_listed
from onecard.data.reid.tidying import leave_out_masks, leave_out_nobody, question_identities
from onecard.data.splits import ByPosition, HoldOut, split_named
from onecard.data.stereo.catalogue import authors_pairs, last_pairs
from onecard.data.table import UNUSED, move, picture_of
from onecard.data.tree import Row, Tree, common_folder, folder_of, stem_of
from onecard.data.video.layouts import find_videos, first_of_each_name, move_unscored_to_test, name_apart


class _ByName(HoldOut):
    """The second release's draw, in which copies of a photograph could land on both sides."""

    sources = staticmethod(lambda names: {name: name for name in names})


@dataclass(frozen=True)
class Release:
    """What a run keeps of the release that began it. The defaults are today's.

    Args:
        name: Its `data.split_by`, or "" for today's.
        hold_out: Draws the validation split.
        label_options: For `OwnLabels`.
        is_strict: Whether faults in the data stop a run, and identical files are kept in one split.
        best_needs_val: Whether ReID's best.pt is the latest if no identities are held out.
    """

    name: str = ""
    hold_out: type[HoldOut] = HoldOut
    label_options: Mapping[str, Any] = field(default_factory=dict)
    is_strict: bool = True
    best_needs_val: bool = True


_LITERAL = {"questions": False, "interprets": False, "usual_names": r"(classes|class_names|labelmap)\.txt"}
_RELEASES = (
    Release("position", ByPosition, _LITERAL, is_strict=False, best_needs_val=False),
    Release("name", _ByName, _LITERAL, is_strict=False, best_needs_val=False),
    Release("source", HoldOut, {"questions": False}, is_strict=False),
)
_CAMERA, _A_CAMERA = r"(?i)(?:^|[-_. ])c(?:am|amera)?[-_]?(\d+)(?=$|[-_. ]|s\d)", r"(?i)cam(era)?([-_ ]?\d+|[-_ ][a-z])"
_LATER_STEPS = leave_out_beside_train, leave_out_masks, leave_out_nobody, move_unscored_to_test  # than the second


def release_of(data: Any) -> Release:
    """Return the release that began a run, by its `data` keys."""
    if data.tabled and data.split_by == "source":
        return Release()
    return next(each for each in _RELEASES if each.name == data.split_by)


def as_released(known: DataSet, data: Any) -> DataSet:
    """Return a data set as the release that began a run read it."""
    if not (release := release_of(data).name):
        return known
    kind = "people" if known.find is find_people else "videos" if known.find is find_videos else "pairs"
    changes: dict[TableStep, TableStep | None] = {} if release == "source" else dict.fromkeys(_LATER_STEPS)
    changes[question_identities] = None
    changes[split_by_lists] = partial(_by_lists, release, kind)
    first: list[TableStep] = [_without_links]
    if release == "position":
        changes[name_apart], first = first_of_each_name, [partial(_by_exact_names, kind)] * (kind != "people")
    return replace(
        known,
        find=known.find and partial(_find, known.find, release),
        steps=tuple(filter(None, (changes.get(each, each) for each in (*first, *known.steps)))),
        held=last_pairs if known.held is authors_pairs else known.held,
    )


def _find(find: Any, release: str, tree: Tree, data: Any) -> list[Row]:
    """Return the samples that a release found.

    No release read .gif, and the first did not read .jfif or .jpe either. Foregrounds in fgr/ were taken for
    photographs, if there were no others.
    """
    if tree.first("fgr(/.*)?/.*") and not tree.first(r"(im(age|g)s?|merged|original\w*)(/.*)?/.*"):
        data = replace(data, images=data.images or "fgr")
    later = (".gif", ".jfif", ".jpe") if release == "position" else ".gif"
    tree = tree.where(lambda file: not file.lower().endswith(later))
    if find is not find_people or tree.first("bounding_box_t(rain|est)/.*") or find_listed(tree, data.boxes):
        return find(tree, data)
    rows = _Folders(tree, release == "position").people()
    return (
        find(tree, data) or find(tree.where({*map(picture_of, rows)}.__contains__), data)
        if release == "source"
        else rows
    )


class _Folders:
    """Finds people as the first two releases did: in the first folder that holds splits, or else identities."""

    def __init__(self, tree: Tree, is_first: bool) -> None:
        self.files = tree.images()
        self.is_first, self.inside = is_first, defaultdict[str, dict[str, str]](dict)
        for folder in filter(None, tree.folders):
            parent, slash, name = folder[:-1].rpartition("/")
            if is_first or name.lower() not in NOT_PHOTOS:
                self.inside[parent + slash][folder] = name

    def people(self) -> list[Row]:
        for root in self.files:
            parts = {folder: self._part(name) for folder, name in self.inside[root].items()}
            if any(part and self.inside[folder] for folder, part in parts.items()):
                splits: dict[str | None, str] = {each: each for each in ("train", "val", "test", "query", "gallery")}
                splits |= (
                    {"train_all": "train", "train": UNUSED, "val": UNUSED} if "train_all" in parts.values() else {}
                )
                if {"query", "gallery"}.intersection(parts.values()):
                    splits["test"] = UNUSED if "gallery" in parts.values() else "gallery"
                return [row | {"split": splits[part]} for at, part in parts.items() if part for row in self._in(at)]
        found = (self._in(root, has_splits=True) for root in self.files if len(self.inside[root]) > 1)
        return [row | {"split": "train"} for row in next(filter(None, found), [])]

    def _part(self, name: str) -> str | None:
        """Return the split that a folder's name stands for, if any."""
        is_exact = re.fullmatch("(?i)train(_all)?|val|test|query|gallery", name)
        return name.lower() if is_exact else None if self.is_first else split_named(name)

    def _in(self, folder: str, has_splits: bool = False) -> list[Row]:
        """Return the rows of the identities in a folder, or in its cameras' folders."""
        people = self.inside[folder]
        if not self.is_first:
            if len(people) == 1 and min(people.values()).lower() in IMAGES.folders:
                people = self.inside[min(people)]
            if all(re.fullmatch(_A_CAMERA, name) and self.inside[at] for at, name in people.items()):
                return [row | {"camera": name} for at, name in people.items() for row in self._in(at, True)]
            people = {at: name for at, name in people.items() if not has_splits or split_named(name) in (None, "train")}
        return [row | {"group": name} for at, name in people.items() for row in self._of(at)]

    def _of(self, person: str) -> Iterator[Row]:
        """Yield the rows of one identity's folder."""
        for folder, name in ({person: ""} | self.inside[person]).items():
            stems = {stem_of(file) for file in self.files[folder]}
            is_used = NOT_PHOTOS.isdisjoint(re.findall("[a-z]+", name.lower())) and split_named(name) in (None, "train")
            for file in self.files[folder]:
                mask, found = MASK_NAME.fullmatch(stem := stem_of(file)), re.search(_CAMERA, stem)
                camera = name * (self.is_first or name.lower() not in IMAGES.folders) or (found and str(int(found[1])))
                if self.is_first or (is_used and not (mask and mask[1] in stems)):
                    yield {"image": folder + file} | ({"camera": camera} if camera else {})


def _by_exact_names(kind: str, tree: Tree, rows: list[Row]) -> None:
    """Set the splits as the first release did.

    It knew few names for held-out folders, and read no folder inside that of the images.
    """
    for row in rows:
        held = (
            "val|valid|validation|test|testing|test_set"
            if "labels" in row or "alpha" in row or kind == "videos"
            else "val|test"
        )
        below = row.get("below", "")
        place = _base_of(row) if kind == "videos" else picture_of(row)
        if re.sub(rf"(?i)\b(train(ing)?|{held}|\d+p|full-resolution)/", "", below).count("/") > (kind == "videos"):
            row["split"] = UNUSED
        elif row["split"] in ("val", "test") and not re.search(
            f"(?i)(^|/)({held}|test-dev/\\w+)/" + "$" * (kind == "videos"), place
        ):
            row["split"] = UNUSED if kind == "pairs" and "labels" in row else "train"


def _base_of(row: Row) -> str:
    """Return the parent of the images' folder; or the images' folder itself, if its name gives no role.

    For files that were paired by the words in their paths, this is the root.
    """
    base = folder_of(picture_of(row))
    if base.lower() != row["key"].lower() or row["below"]:
        base = folder_of(base.removesuffix(row["below"])[:-1])
    return base * (row.get("labels", row.get("alpha", base)).startswith(base) and "/fgr/" not in f"/{picture_of(row)}")


def _without_links(tree: Tree, rows: list[Row]) -> None:
    """Take a file out of training if links lead to it from a held-out split too."""
    real = [(row, (tree.root / picture_of(row)).resolve()) for row in rows if "below" in row]
    held = {path for row, path in real if row["split"] != "train"}
    move((row for row, path in real if row["split"] == "train" and path in held), UNUSED)


def _by_lists(release: str, kind: str, tree: Tree, rows: list[Row]) -> None:
    """Apply the lists that a release read.

    Pascal VOC's lists were always read. Others were known by their names and places, and folders overruled them. The
    second release held out a line's first word, or the whole line. The third kept the people and videos that no list
    named.
    """
    given = {row["split"] for row in rows} - {"train", UNUSED}
    folders = {folder_of(picture_of(row)) for row in rows}
    home = "" if kind == "videos" else common_folder(folders)
    if kind == "people" and (given or split_named(home)):  # which then lie in folders for their splits
        return
    listed, files = dict[tuple[str, str], str](), []
    for file, found in tree.find(r"(?P<stem>.*)\.(txt|csv|tsv)"):
        holder = re.sub("(?i)(^|(?<=/))(splits?|ImageSets|lists?)/$", "", folder_of(file))
        split = split_named(found["stem"])
        is_in_place = any(_base_of(row).startswith(holder) for row in rows) if kind == "pairs" else holder == home
        if release == "source" and is_in_place and {"val", split}.isdisjoint(given):
            files += [file] * bool(split or re.fullmatch("(?i)splits?|metadata", found["stem"]))
        elif release == "name" and kind == "pairs" and not given and split in ("val", "test") and file.endswith(".txt"):
            lines = map(str.strip, read_text(tree.root / file).splitlines())
            listed |= {(holder, key_of(entry)[-1]): split for line in lines for entry in (line, *line.split()[:1])}
    for row in rows if listed else ():
        row["split"] = listed.get((_base_of(row), key_of(picture_of(row))[-1])) or row["split"]
    voc = (
        dict(tree.find(r"ImageSets/Segmentation/.*(train|val|test).*\.txt"))
        if "jpegimages" in str(folders).lower()
        else {}
    )
    split_by_lists(tree, rows, [*files, *voc] if kind == "pairs" else files, leaves_out=kind == "pairs")
    move((row for row in rows if kind == "people" and row["split"] == "test"), "val")
