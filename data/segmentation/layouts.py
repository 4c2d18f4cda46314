"""Finding images and their label files on disk."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from onecard.data.files import files_by_stem, find_folders, images_by_stem, subfolder, subfolders, the_only
from onecard.data.held_out import kept_apart
from onecard.data.pairing import IMAGES, LABELS, find_subsets
from onecard.data.split_lists import listed_splits
from onecard.data.splits import split_named

# For each split, the images and their label files, if they have any.
Found = dict[str, list[tuple[Path, Path | None]]]

_SPLITS = ("train", "val", "test")
_HELD = {"val", "valid", "validation", "test", "testing"}
_IMAGES = replace(IMAGES, folders=(*IMAGES.folders, "701_stillsraw_full"))
_LABELS = replace(LABELS, folders=(*LABELS.folders, "labeledapproved_full"))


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

    return the_only(list(find_folders(root, wanted, depth=3)))


def _by_city(split: Path | None) -> dict[str, Path]:
    return images_by_stem([split, *subfolders(split)]) if split else {}


def find_plain(root: Path, images: str | None = None, labels: str | None = None, *, split_by: str = "name") -> Found:
    found: Found = {}
    subsets = find_subsets(root, {"images": _IMAGES.at(images), "labels": _LABELS.at(labels)}, "labels")
    if split_by == "position":  # such a run read no folder of another name
        places = ((each, map(str.lower, each.folders["images"].parts[-2:])) for each in subsets)
        subsets = [each for each, names in places if each.split == "train" or _HELD.intersection(names)]
    for subset in kept_apart(root, subsets, split_by, _HELD):
        photos, maps = subset.files["images"], subset.files["labels"]
        is_voc = subset.folders["images"].name.lower() == "jpegimages"  # which has many images without a mask
        if not maps and subset.split == "train" and subset.below and not split_named(subset.below[-1]):
            continue  # such as images/thumbnails
        lists = _voc_lists(subset.base, photos) if is_voc else {}
        for stem, image in photos.items():
            if (stem in maps or not is_voc) and (stem in lists or not lists):
                found.setdefault(lists.get(stem, subset.split), []).append((image, maps.get(stem)))
    return found if any(subset.files["labels"] for subset in subsets) else {}


def _voc_lists(base: Path, stems: Iterable[str]) -> dict[str, str]:
    """The split of each name. An export with one list for all, such as default.txt, has none."""
    sets = subfolder(base, "ImageSets")
    files = files_by_stem(sets and subfolder(sets, "Segmentation"), {".txt"})
    return listed_splits((files[name] for name in files if split_named(name)), {stem: [("", stem)] for stem in stems})
