"""Layouts whose labels are in the names of files and folders: Market-1501's, and a folder for each identity."""

import re
from dataclasses import replace
from pathlib import Path

from onecard.data.files import files_by_stem, files_in, subfolder, subfolders
from onecard.data.pairing import IMAGES, LABELS, names
from onecard.data.reid.people import People, Shot
from onecard.data.split_lists import key_of, listed_splits, lists_in
from onecard.data.splits import split_below, split_named
from onecard.data.wording import words_in
from onecard.messages import UserError, notice_once, some

_MARKET_NAME = re.compile(r"(0*-\d+|\d+)_?c(?:am)?(\d+)", re.IGNORECASE)
_CAMERA = re.compile(r"(?:^|[-_. ])c(?:am|amera)?[-_]?(\d+)(?=$|[-_. ]|s\d)", re.IGNORECASE)
_A_CAMERA = re.compile(r"cam(era)?([-_ ]?\d+|[-_ ][a-z])", re.IGNORECASE)
_MASK_NAME = re.compile(r"(.*)[-_.](mask|label|seg|parsing|pose)s?", re.IGNORECASE)
_MARKET_FOLDERS = ("bounding_box_train", "query", "bounding_box_test")
_SPLIT_FOLDERS = ("train_all", "query", "gallery")
_SOUGHT = {"query": "query", "queries": "query", "probe": "query", "gallery": "gallery"}
_NOT_PHOTOS = {*LABELS.folders, *names("pose parsing silhouette thumbnail seg")}


def market_shot(path: Path) -> Shot | None:
    """`0002_c1s1_000451_03.jpg` is identity 2 on camera 1. Duke's and CUHK03-NP's names start in the same way."""
    found = _MARKET_NAME.match(path.name)
    return Shot(path, str(int(found[1].lstrip("0") or 0)), str(int(found[2]))) if found else None


def is_market(folder: Path) -> bool:
    return subfolder(folder, "bounding_box_train", "bounding_box_test") is not None


def read_market(root: Path) -> People:
    train, query, gallery = (_named_shots(subfolder(root, name)) for name in _MARKET_FOLDERS)
    return People(train, query, gallery)


def _named_shots(folder: Path | None) -> list[Shot]:
    shots = {path: market_shot(path) for path in files_by_stem(folder).values()}
    if odd := [path.name for path, shot in shots.items() if shot is None]:
        raise UserError(
            f"In {folder}, the identity and camera of {some(odd, 2)} are unknown: a name must start like 0002_c1. "
            "Rename or remove such files, or give each identity a folder and set data.name=folder."
        )
    return [shot for shot in shots.values() if shot]


def part_named(folder: str) -> str | None:
    """`image_query` and `probe` are the queries. `bbox_train` is a split as in any family."""
    return next((_SOUGHT[word] for word in words_in(folder) if word in _SOUGHT), None) or split_named(folder)


def has_flat_splits(folder: Path) -> bool:
    """Market's names in folders of other names, as VeRi's image_train, image_query and image_test."""
    parts = (each for each in subfolders(folder) if part_named(each.name) in ("train", "query"))
    return any(market_shot(path) for each in parts for path in files_in(each)[:9])


def has_split_folders(folder: Path) -> bool:
    return any(subfolders(each) for each in _photo_folders(folder) if _is_a_split(each))


def read_split_folders(root: Path, split_by: str) -> People:
    """`<split>/<identity>/`. Where `train_all` exists, `train` and `val` are parts of it, as in layumi's baseline."""

    def shots(split: str) -> list[Shot]:
        folders = (each for each in _photo_folders(root) if each != whole and part(each.name) == split)
        return [shot for each in folders for shot in _filed_shots(each) or (_named_shots(each) if is_flat else ())]

    part = {"position": str.lower, "name": split_named}.get(split_by, part_named)
    whole, is_flat = subfolder(root, "train_all"), split_by == "source" and has_flat_splits(root)
    query, gallery = (shots(name) or _filed_shots(subfolder(root, name)) for name in ("query", "gallery"))
    training, validation = (_filed_shots(whole), []) if whole else (shots("train"), shots("val"))
    if query or gallery:
        return People(training, query, gallery or shots("test"), validation)
    everyone = shots("test")
    return People(training, everyone, everyone, validation, marks_queries=False)


def has_identity_folders(folder: Path) -> bool:
    children = _photo_folders(folder)
    return len(children) > 1 and any(_images_of(child) for child in children)


def read_identity_folders(root: Path, split_by: str) -> People:
    parts = [part_named(each.name) for each in _photo_folders(root)]
    if all(parts) or (split_by == "source" and "train" in parts and not {"query", "gallery", "test"}.isdisjoint(parts)):
        raise UserError(f"The images in {root} are sorted by split only. Give each identity a folder inside its split.")
    shots, files = _filed_shots(root), lists_in(root) if split_by == "source" else []
    keys = {each: [("", each.identity), ("", each.path.stem), key_of(each.name)] for each in shots if files}
    held = {shot.identity for shot, split in listed_splits(files, keys).items() if split != "train"}  # whole people
    train, val = ([each for each in shots if (each.identity in held) == is_held] for is_held in (False, True))
    return People(train, val=val)


def _is_a_split(folder: Path) -> bool:
    return folder.name.lower() in _SPLIT_FOLDERS or split_named(folder.name) is not None


def _photo_folders(folder: Path) -> list[Path]:
    """Neither an identity nor a camera is called masks."""
    return [each for each in subfolders(folder) if each.name.lower() not in _NOT_PHOTOS]


def _filed_shots(folder: Path | None) -> list[Shot]:
    if folder is None:
        return []
    people = _photo_folders(folder)
    if len(people) == 1 and people[0].name.lower() in IMAGES.folders:
        people = _photo_folders(people[0])
    if people and all(_A_CAMERA.fullmatch(each.name) and _photo_folders(each) for each in people):  # as in PRID
        return [replace(shot, camera=camera.name) for camera in people for shot in _filed_shots(camera)]
    shots = [
        shot
        for person in people
        if split_below([person.name]) == "train" or _is_a_split(folder)
        for shot in _images_of(person)
    ]
    if len(inner := {shot.path.parent.name for shot in shots} - {each.name for each in people}) > max(len(people), 2):
        notice_once(
            f"In {folder}, {some([each.name for each in people], 2)} are taken for identities, and "
            f"{some(sorted(inner), 2)} for cameras. If those are the identities, move their folders up a level."
        )
    return shots


def _images_of(person: Path) -> list[Shot]:
    """A camera is a folder inside the identity's, or a part of the file's name such as `c3` or `cam12`."""
    shots = []
    for folder in (person, *_photo_folders(person)):
        is_a_camera = folder != person and folder.name.lower() not in IMAGES.folders
        holds_photos = _NOT_PHOTOS.isdisjoint(re.findall("[a-z]+", folder.name.lower()))
        if folder == person or (holds_photos and split_below([folder.name]) == "train"):
            files = files_in(folder)
            stems = {path.stem for path in files}
            for path in (each for each in files if not _is_a_mask(each.stem, stems)):
                found = _CAMERA.search(path.stem)
                shots.append(Shot(path, person.name, folder.name if is_a_camera else found and str(int(found[1]))))
    return shots


def _is_a_mask(stem: str, stems: set[str]) -> bool:
    """Such as `7_mask` beside `7`."""
    found = _MASK_NAME.fullmatch(stem)
    return found is not None and found[1] in stems
