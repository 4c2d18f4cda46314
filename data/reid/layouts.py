"""Finding people: by a data set's lists, by Market-1501's names, or in a folder for each identity."""

import re
from functools import cache
from typing import Any

from onecard.data.pairing import IMAGES, LABELS, names
from onecard.data.reid.listed import find_listed
from onecard.data.splits import split_named
from onecard.data.table import UNUSED
from onecard.data.tree import Row, Tree, common_folder, folder_of, stem_of
from onecard.data.wording import words_in
from onecard.messages import UserError, some

_MARKET_NAME = re.compile(r"(0*-\d+|\d+)_?c(?:am)?(\d+)", re.IGNORECASE)
_CAMERA = re.compile(r"(?i)(?:^|[-_. ]|^[-\d]+)c(?:am(?:era)?[-_ ]?|[-_]?(?=\d))(\d+|[a-z])(?=$|[-_. ]|[st]\d|f\d{3})")
A_CAMERA = re.compile(r"(cam(era)?|view)([-_ ]?\d+|[-_ ]?[a-z])", re.IGNORECASE)
MASK_NAME = re.compile(r"(.*)[-_.](mask|label|seg|parsing|pose)s?", re.IGNORECASE)
_SOUGHT = {"query": "query", "queries": "query", "probe": "query", "gallery": "gallery"}
NOT_PHOTOS = {*LABELS.folders, *names("pose parsing silhouette thumbnail seg")}


def market_name(name: str) -> Row:
    """Return the identity and the camera in a name such as `0002_c1s1_000451_03`, here 2 and 1, or an empty row.

    Market-1501's, Duke's and CUHK03-NP's names all start in this way.
    """
    found = _MARKET_NAME.match(name)
    return {"group": str(int(found[1].lstrip("0") or 0)), "camera": str(int(found[2]))} if found else {}


@cache
def _part_named(folder: str) -> str | None:
    """Return the split that a folder's name stands for, such as `query` for `image_query` and `probe`."""
    return next((_SOUGHT[word] for word in words_in(folder) if word in _SOUGHT), None) or split_named(folder)


def find_people(tree: Tree, data: Any) -> list[Row]:
    """Return a row for each picture of a person.

    Only `data.name=folder` accepts identities' folders without splits, since almost any tree of pictures looks like
    those.
    """
    if rows := find_listed(tree, data.boxes):
        return rows
    folders = {folder: own for folder, own in tree.images().items() if folder and own}
    bases: dict[str, list[str]] = {}  # what holds the splits, and the folders in those
    for folder, own in folders.items():
        parts = [*re.finditer("[^/]+", folder)][: None if any(map(market_name, own[:9])) else -1]
        for part in [each for each in parts if _part_named(each[0])][-1:]:
            bases.setdefault(folder[: part.start()], []).append(folder)
    kept = [base for base in bases if NOT_PHOTOS.isdisjoint(base.lower().split("/"))]
    outer = [base for base in kept if not any(base != each and base.startswith(each) for each in kept)]
    outer = [base for base in outer if f"{data.boxes}/" in base.lower()] or outer  # CUHK03-NP has both kinds
    if len(outer) > 1:
        raise UserError(f"There are several data sets in {tree.root}: {some(outer)}. Give the one that you mean.")
    base = outer[0] if outer else common_folder(folders)
    rows = _in_splits(base, {folder: folders[folder] for folder in bases[base]}) if outer else []
    if data.name == "folder" and all(row["split"] != "train" for row in rows):
        for each, files in folders.items():  # beside val/, a folder of folders is more likely a split than a person
            if each != base and (not outer or folder_of(each[:-1]) == base) and not _part_named(each.split("/")[-2]):
                rows += _filed(base, each, files, "train")
    return rows


def _in_splits(base: str, folders: dict[str, list[str]]) -> list[Row]:
    """Return the rows of the splits' folders in `base`.

    Where `train_all` exists, `train` and `val` are parts of it, as in layumi's baseline, and are not used.
    """
    names = {folder: folder[len(base) :].partition("/")[0] for folder in folders}
    present, rows = {*map(_part_named, names.values()), *map(str.lower, names.values())}, []
    for folder, name in names.items():
        split = _part_named(name) or UNUSED
        if split == "test" and present & {"query", "gallery", "bounding_box_test"}:
            split = UNUSED if "gallery" in present else "gallery"
        elif name == "multi-query" or (split in ("train", "val") and "train_all" in present - {name.lower()}):
            split = UNUSED
        rows += _filed(f"{base}{name}/", folder, folders[folder], split)
    return rows


def _filed(base: str, folder: str, files: list[str], split: str) -> list[Row]:
    """Read the folders below a split: an identity, with a camera inside it or, as in PRID, round it.

    A camera in a file's name, such as `c3` or `cam12`, counts before a folder, which may be a tracklet.
    """
    places = [each for each in folder[len(base) :].split("/")[:-1] if each.lower() not in IMAGES.folders]
    places = places[::-1] if len(places) == 2 and A_CAMERA.fullmatch(places[0]) else places
    stems = {folder + each: stem_of(each) for each in files}
    rows = []
    present, words = set(stems.values()), re.findall("[a-z]+", " ".join(places[1:]).lower())
    are_masks = not NOT_PHOTOS.isdisjoint([*words, *map(str.lower, places)])
    for file, stem in stems.items():
        named = dict(zip(("group", "camera"), places, strict=False)) or market_name(stem)
        if found := places and (_CAMERA.search(stem) or _CAMERA.fullmatch(named.get("camera", ""))):
            named["camera"] = found[1].lower().lstrip("0") or "0"
        is_a_mask = are_masks or ((mask := MASK_NAME.fullmatch(stem)) and mask[1] in present)  # 7_mask beside 7
        if named and (len(places) < 3 or is_a_mask):
            rows.append({"split": UNUSED if is_a_mask else split, "image": file} | named)
    return rows
