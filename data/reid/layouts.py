"""Layouts whose labels are in the names of files and folders: Market-1501's, and a folder for each identity."""

import re
from pathlib import Path

from onecard.data.files import files_by_stem, subfolder, subfolders
from onecard.data.reid.people import People, Shot
from onecard.messages import UserError, notice, some

_MARKET_NAME = re.compile(r"(-?\d+)_c(\d+)", re.IGNORECASE)
_CAMERA = re.compile(r"(?:^|[-_. ])c(?:am|amera)?[-_]?(\d+)(?=$|[-_. ]|s\d)", re.IGNORECASE)
_MARKET_FOLDERS = ("bounding_box_train", "query", "bounding_box_test")
_SPLIT_FOLDERS = ("train_all", "train", "val", "test", "query", "gallery")


def market_shot(path: Path) -> Shot | None:
    """`0002_c1s1_000451_03.jpg` is identity 2 on camera 1. Duke's and CUHK03-NP's names start in the same way."""
    found = _MARKET_NAME.match(path.name)
    return Shot(path, str(int(found[1])), str(int(found[2]))) if found else None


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


def has_split_folders(folder: Path) -> bool:
    return any((split := subfolder(folder, name)) and subfolders(split) for name in _SPLIT_FOLDERS)


def read_split_folders(root: Path) -> People:
    """`<split>/<identity>/`. Where `train_all` exists, `train` and `val` are parts of it, as in layumi's baseline."""
    whole, train, val, test, query, gallery = (subfolder(root, name) for name in _SPLIT_FOLDERS)
    training, validation = _filed_shots(whole or train), _filed_shots(None if whole else val)
    if query or gallery:
        return People(training, _filed_shots(query), _filed_shots(gallery or test), validation)
    everyone = _filed_shots(test)
    return People(training, everyone, everyone, validation, marks_queries=False)


def has_identity_folders(folder: Path) -> bool:
    children = subfolders(folder)
    return len(children) > 1 and any(_images_of(child) for child in children)


def read_identity_folders(root: Path) -> People:
    if all(child.name.lower() in _SPLIT_FOLDERS for child in subfolders(root)):
        raise UserError(f"The images in {root} are sorted by split only. Give each identity a folder inside its split.")
    return People(_filed_shots(root))


def _filed_shots(folder: Path | None) -> list[Shot]:
    if folder is None:
        return []
    if loose := [path.name for path in files_by_stem(folder).values()]:
        notice(f"{folder} has images outside any identity's folder, which are left out: {some(loose, 2)}.")
    return [shot for person in subfolders(folder) for shot in _images_of(person)]


def _images_of(person: Path) -> list[Shot]:
    """A camera is a folder inside the identity's, or a part of the file's name such as `c3` or `cam12`."""
    shots = []
    for stem, path in files_by_stem(person).items():
        found = _CAMERA.search(stem)
        shots.append(Shot(path, person.name, str(int(found[1])) if found else None))
    for camera in subfolders(person):
        shots += [Shot(path, person.name, camera.name) for path in files_by_stem(camera).values()]
    return shots
