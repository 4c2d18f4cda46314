"""Layouts whose labels are in files of their own: open-reid's, MSMT17's, and CUHK03-NP's MATLAB lists."""

import re
from collections.abc import Iterator

import scipy.io

from onecard.data.files import describe, holding, read_json, read_text
from onecard.data.tree import Row, Tree, folder_of
from onecard.messages import UserError

_MSMT_LINE = re.compile(r"((?:.*/)?[^_/]+_[^_/]+_(\d{1,9})[^/]*\S)\s+(\d{1,9})")


def find_listed(tree: Tree, boxes: str) -> list[Row]:
    """Return the samples of whichever of these layouts is there."""
    if tree.first("meta.json") and (file := tree.first("splits.json")):
        return _open_reid(tree, folder_of(file))
    if file := tree.first(f"cuhk03_new_protocol_config_{boxes}.mat"):
        return _cuhk(tree, file, _images(tree, file, f"images_{boxes}"))
    if not (tree.first("list_query.txt") or tree.first(r"(mask_)?train(_v2)?/\d+/\d+_\d+_\d+.*")):
        return []
    tree.known.update(dict(tree.find("list_(train|val|query|gallery).txt")))
    # `list_val.txt` is left out, as in the results that are usually compared.
    lists = {found["split"]: file for file, found in tree.find("list_(?P<split>train|query|gallery).txt")}
    return [row for split, file in lists.items() for row in _msmt(tree, file, split)]


def _row(split: str, image: str, identity: int, camera: int) -> Row:
    return {"split": split, "image": image, "group": str(int(identity)), "camera": str(int(camera))}


def _open_reid(tree: Tree, base: str) -> list[Row]:
    """Return the first split, which the authors use. It lists identities, so every test image is a query."""
    images = _images(tree, base, "images")
    meta, splits = (read_json(tree.root / base / f"{each}.json") for each in ("meta", "splits"))
    with holding(
        tree.root / base, "a meta.json with `identities` and a splits.json that fit together", "Unpack them again."
    ):
        train, query, gallery = (splits[0][part] for part in ("trainval", "query", "gallery"))
        tested = dict.fromkeys(gallery, "gallery") | dict.fromkeys(query, "test")
        return [
            _row(split, images + name, identity, camera)
            for identity, split in (*dict.fromkeys(train, "train").items(), *tested.items())
            for camera, names in enumerate(meta["identities"][identity])
            for name in names
        ]


def _msmt(tree: Tree, file: str, split: str) -> Iterator[Row]:
    side = "train" if split == "train" else "test"
    images = _images(tree, file, side, f"mask_{side}_v2")
    for number, line in enumerate(read_text(tree.root / file).splitlines(), 1):
        if fields := _MSMT_LINE.fullmatch(line.strip().replace("\\", "/")):
            yield _row(split, images + fields[1], int(fields[3]), int(fields[2]))
        elif line.strip():
            raise UserError(
                f"Line {number} of {tree.root / file} is not like `0000/0000_000_01_0303morning_0015_0.jpg 0`: a path "
                "whose name has the camera as its third field, and an identity. Correct it."
            )


def _cuhk(tree: Tree, file: str, images: str) -> list[Row]:
    """Read CUHK03-NP in Torchreid's layout: the protocol's MATLAB file beside `images_detected` or `images_labeled`."""
    with holding(path := tree.root / file, "CUHK03-NP's lists", "Download it again."):
        lists = scipy.io.loadmat(path, squeeze_me=True)
        return [
            _row(split, images + str(lists["filelist"][at]).strip(), lists["labels"][at], lists["camId"][at])
            for split in ("train", "query", "gallery")
            for at in lists[f"{split}_idx"].astype(int) - 1
        ]


def _images(tree: Tree, beside: str, *names: str) -> str:
    """Return the first of the folders `names` that lies beside a file, in any letter case."""
    root = tree.root / (base := folder_of(beside))
    for folder in (each for name in names for each in tree.folders if each.lower() == f"{base}{name}/".lower()):
        return folder
    raise UserError(
        f"{root} has the lists of a data set, but not its images. Unpack them into {' or '.join(names)}. "
        f"It holds {describe(root)}."
    )
