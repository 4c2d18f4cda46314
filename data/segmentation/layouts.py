"""Finding images and their label files on disk."""

from collections.abc import Iterator
from pathlib import Path

from onecard.data.files import files_by_stem, find_folders, subfolder, subfolders
from onecard.data.segmentation.scene import LABEL_SUFFIXES
from onecard.messages import UserError, some

# For each split, the images and their label files, if they have any.
Found = dict[str, list[tuple[Path, Path | None]]]

_SPLITS = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}
_IMAGE_FOLDERS = ("images", "701_StillsRaw_full")
_LABEL_FOLDERS = ("labels", "masks", "annotations", "LabeledApproved_full")
_LABEL_ENDINGS = ("", "_L", "_mask", "_label", "_labels")


def find_cityscapes(root: Path) -> Found:
    """`leftImg8bit` and `gtFine` may lie side by side, or each in the folder of its archive."""
    images, labels = (_folder_named(root, name) for name in ("leftImg8bit", "gtFine"))
    found: Found = {}
    for split in _SPLITS:
        if images is None or (folder := subfolder(images, split)) is None:
            continue
        # The test split has label files too, but they only mark what is ignored.
        truth = subfolder(labels, split) if labels and split != "test" else None
        maps = _by_city(truth)
        for stem, image in _by_city(folder).items():
            frame = stem.removesuffix("_leftImg8bit")
            label = maps.get(f"{frame}_gtFine_labelIds") or maps.get(f"{frame}_gtFine_labelTrainIds")
            found.setdefault(split, []).append((image, label))
    return found


def _folder_named(root: Path, name: str) -> Path | None:
    def wanted(folder: Path) -> bool:
        return folder.name.lower() == name.lower() and subfolder(folder, *_SPLITS) is not None

    return _only(list(find_folders(root, wanted, depth=3)))


def _by_city(split: Path | None) -> dict[str, Path]:
    folders = [split, *subfolders(split)] if split else []
    return {stem: file for folder in folders for stem, file in files_by_stem(folder).items()}


def find_plain_root(root: Path) -> Path | None:
    """The folder, at or just below `root`, that holds a data set as folders of images and of labels."""
    return _only(list(find_folders(root, lambda folder: any(_folder_pairs(folder)), depth=2)))


def find_plain(root: Path) -> Found:
    found: Found = {}
    base = find_plain_root(root)
    for split, images, labels in _folder_pairs(base) if base else ():
        maps = files_by_stem(labels, LABEL_SUFFIXES)
        for stem, image in files_by_stem(images).items():
            label = next((maps[stem + ending] for ending in _LABEL_ENDINGS if stem + ending in maps), None)
            found.setdefault(split, []).append((image, label))
    return found


def _folder_pairs(root: Path) -> Iterator[tuple[str, Path, Path | None]]:
    """Each split's name, its folder of images and its folder of labels."""
    images, labels = subfolder(root, *_IMAGE_FOLDERS), subfolder(root, *_LABEL_FOLDERS)
    if images and labels and not subfolder(images, *_SPLITS["train"]):
        yield "train", images, labels
    for split, names in _SPLITS.items():
        if images and labels and (inner := subfolder(images, *names)):  # images/train and labels/train
            yield split, inner, subfolder(labels, *names)
        elif outer := subfolder(root, *names):
            if inner := subfolder(outer, *_IMAGE_FOLDERS):  # train/images and train/labels
                yield split, inner, subfolder(outer, *_LABEL_FOLDERS)
            elif beside := subfolder(root, f"{outer.name}annot", f"{outer.name}_labels"):
                yield split, outer, beside


def _only(folders: list[Path]) -> Path | None:
    if len(folders) > 1:
        raise UserError(
            f"There are several data sets: {some([*map(str, folders)])}. Set data.root to the one you mean."
        )
    return folders[0] if folders else None
