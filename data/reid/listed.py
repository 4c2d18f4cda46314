"""Layouts whose labels are in files of their own: open-reid's, MSMT17's, and CUHK03-NP's MATLAB lists."""

import io
import re
from pathlib import Path

import scipy.io

from onecard.data.files import describe, read_bytes, read_json, read_text, subfolder
from onecard.data.reid.people import People, Shot
from onecard.messages import UserError

_MSMT_LINE = re.compile(r"(.*\S)\s+(\d{1,9})")
_MSMT_NAME = re.compile(r"[^_]+_[^_]+_(\d{1,9})")


def is_open_reid(folder: Path) -> bool:
    return (folder / "meta.json").is_file() and (folder / "splits.json").is_file()


def read_open_reid(root: Path) -> People:
    """The first split, as the authors use. It lists identities, so all images of a test identity are queries."""
    images = _image_folder(root, "images")
    meta, splits = read_json(root / "meta.json"), read_json(root / "splits.json")
    try:
        train, query, gallery = (
            [
                Shot(images / name, str(identity), str(camera))
                for identity in splits[0][part]
                for camera, names in enumerate(meta["identities"][identity])
                for name in names
            ]
            for part in ("trainval", "query", "gallery")
        )
    except (LookupError, TypeError) as error:
        raise UserError(
            f"meta.json and splits.json in {root} do not fit together ({error!r}). The first needs `identities`, and "
            "the second a list of splits with `trainval`, `query` and `gallery`. Unpack the data set again."
        ) from error
    return People(train, query, gallery, marks_queries=False)


def is_msmt(folder: Path) -> bool:
    return any((folder / f"list_{part}.txt").is_file() for part in ("train", "query", "gallery"))


def read_msmt(root: Path) -> People:
    """Either version. `list_val.txt` is left out, as in the results that are usually compared."""
    train, test = ("train", "mask_train_v2"), ("test", "mask_test_v2")
    return People(_msmt_list(root, "train", train), _msmt_list(root, "query", test), _msmt_list(root, "gallery", test))


def _msmt_list(root: Path, part: str, folders: tuple[str, str]) -> list[Shot]:
    path, shots = root / f"list_{part}.txt", []
    if not path.is_file():
        return []
    images = _image_folder(root, *folders)
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if not line.strip():
            continue
        fields = _MSMT_LINE.fullmatch(line.strip().replace("\\", "/"))
        if not fields or not (name := _MSMT_NAME.match(fields[1].rpartition("/")[2])):
            raise UserError(
                f"Line {number} of {path} is not like `0000/0000_000_01_0303morning_0015_0.jpg 0`: a path whose "
                "name has the camera as its third field, and an identity. Correct it."
            )
        shots.append(Shot(images / fields[1], str(int(fields[2])), str(int(name[1]))))
    return shots


def _cuhk_lists(folder: Path, boxes: str) -> Path:
    return folder / f"cuhk03_new_protocol_config_{boxes}.mat"


def has_cuhk_lists(folder: Path, boxes: str) -> bool:
    return _cuhk_lists(folder, boxes).is_file()


def read_cuhk_lists(root: Path, boxes: str) -> People:
    """CUHK03-NP as Torchreid leaves it: the protocol's MATLAB file beside `images_detected` or `images_labeled`."""
    path, images = _cuhk_lists(root, boxes), _image_folder(root, f"images_{boxes}")
    content = read_bytes(path)
    try:
        lists = scipy.io.loadmat(io.BytesIO(content), squeeze_me=True)
        shots = [
            Shot(images / str(name).strip(), str(int(identity)), str(int(camera)))
            for name, identity, camera in zip(lists["filelist"], lists["labels"], lists["camId"], strict=True)
        ]
        train, query, gallery = (
            [shots[int(number) - 1] for number in lists[f"{part}_idx"]] for part in ("train", "query", "gallery")
        )
    except Exception as error:  # a damaged file can make the reader fail in any way
        raise UserError(f"{path} does not hold CUHK03-NP's lists ({error!r}). Download it again.") from error
    return People(train, query, gallery)


def _image_folder(root: Path, *names: str) -> Path:
    if folder := subfolder(root, *names):
        return folder
    raise UserError(
        f"{root} has the lists of a data set, but not its images. Unpack them into {' or '.join(names)}. "
        f"It holds {describe(root)}."
    )
