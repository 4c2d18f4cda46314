"""Benchmarks that lay listed foregrounds on listed backgrounds: Composition-1k and Distinctions-646.

They are found as they are distributed, and as other matting repositories prepare them.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from onecard.data.files import holding, read_json, read_text
from onecard.data.matting.plain import find_own
from onecard.data.tree import IMAGE, Row, Tree, folder_of, stem_of
from onecard.messages import UserError, notice, some

_COCO_PREFIX = "COCO_train2014_"  # which train2017 drops from the same pictures
_BACKGROUNDS = {
    "train": "COCO's train2014 (or train2017) images from cocodataset.org",
    "test": "PASCAL VOC 2012's trainval archive (VOCdevkit)",
}
# Patterns for what belongs to a split: its folder, and its list of foregrounds or backgrounds.
_FOLDER, _LIST = "{}(?:ing_set|_set)?", "{0}(?:ing)?_{1}_names.txt|{1}_{0}.txt"


def find_composed(tree: Tree, data: Any) -> list[Row]:
    """Return the training and test composites.

    A fault in one split does not stop the other from being read, since many people have only the test set.
    """
    rows = []
    for split in _BACKGROUNDS:
        try:
            found = _find(tree, split)
        except UserError as error:
            tree.problems.append(str(error))
            continue
        names = [f"{stem_of(row['alpha'])}/{stem_of(row.get('bg') or row['image'])}" for row in found]
        names = names if len(set(names)) == len(names) else [f"{each}#{at}" for at, each in enumerate(names)]
        rows += [row | {"split": split, "group": name} for row, name in zip(found, names, strict=True)]
    return rows


def _find(tree: Tree, split: str) -> list[Row]:
    """Return one split's composites: from mmagic's records, from the lists of names, or as stored images."""
    if records := tree.first(f"{split}(ing)?_list.json"):  # mmagic's
        return _from_records(tree, records)
    if listing := tree.first(_LIST.format(split, "bg")):
        return list(_from_lists(tree, split, tree.root / listing))
    # GCA's test set has no folder of the usual name round it.
    stored = tree.first(f"{_FOLDER.format(split)}/(.*/)?merged/.*") or tree.first("alpha_copy/.*") * (split == "test")
    base = folder_of(folder_of(stored)[:-1])
    return [row for row in find_own(tree.where(lambda file: stored and file.startswith(base))) if "alpha" in row]


def _from_lists(tree: Tree, split: str, listing: Path) -> Iterator[Row]:
    """Yield a row for each background in `listing`. Each foreground takes an equal run of them, in order."""

    def images(folders: str) -> dict[str, str]:
        return {found["stem"]: file for file, found in tree.find(f"(?:{folders})/(?P<stem>.+){IMAGE}")}

    def files(inside: str, prepared: str) -> dict[str, str]:
        outside = images(prepared + "_test" * (split == "test")).items()  # the default network's folders
        in_a_part = re.compile(r"(?i)(^|/)(train|training_set|test|test_set)/").search
        return images(f"{_FOLDER.format(split)}/(?:.*/)?(?:{inside})") | {
            stem: file for stem, file in outside if not in_a_part(file)
        }

    foregrounds, mattes = files("fg", "fg"), files("alpha|gt", "mask")
    merged, trimaps = files("merged", "merged"), files("trimaps?", "trimaps")
    if not foregrounds and not mattes:
        return  # the lists are often copied without the pictures
    photos = images("train201[47]|jpegimages") | files("bg", "bg")
    order = tree.first(_LIST.format(split, "fg"))
    stems = _stems(tree.root / order) if order else sorted(foregrounds)
    backgrounds = _stems(listing)
    if not stems or not backgrounds or len(backgrounds) % len(stems):
        raise UserError(
            f"{listing} names {len(backgrounds):,} backgrounds, which {len(stems):,} foregrounds cannot share "
            "equally. Restore the lists and the foregrounds from the data set's archive."
        )
    if lost := [stem for stem in stems if stem not in mattes or not (stem in foregrounds or merged)]:
        raise UserError(f"{tree.root} lacks the foreground or the matte of {some(lost)}. Unpack the data set again.")

    absent, are_stored = [], False
    for index, name in enumerate(backgrounds):
        i, j = divmod(index, len(backgrounds) // len(stems))
        stem, own = stems[i], f"{stems[i]}_{j}"
        row = {"alpha": mattes[stem]} | ({"trimap": trimaps[own]} if own in trimaps else {})
        photo = photos.get(name) or photos.get(name.removeprefix(_COCO_PREFIX)) or photos.get(own)
        if photo and stem in foregrounds:
            yield row | {"fg": foregrounds[stem], "bg": photo}
        elif image := merged.get(own) or merged.get(f"{i}_{index}"):
            are_stored = True
            yield row | {"image": image}
        else:
            absent.append(name)
    if absent:
        raise UserError(
            f"{len(absent):,} of the backgrounds in {listing} are not below {tree.root}: {some(absent, 2)}. "
            f"Unpack {_BACKGROUNDS[split]} there, or link to that folder from there."
        )
    if are_stored:
        notice(f"Backgrounds of {listing} are missing, so stored composites stand in. They may not be official.")


def _stems(listing: Path) -> list[str]:
    """Return the stems of the files in a list. Names hold spaces and brackets, so only line ends separate them."""
    return [stem_of(line.strip()) for line in read_text(listing).split("\n") if line.strip()]


def _from_records(tree: Tree, file: str) -> list[Row]:
    def row_of(record: dict[str, str]) -> Row:
        row = {
            key.removesuffix("_path"): folder_of(file) + path
            for key, path in record.items()
            if key.endswith("_path") and path
        }
        is_composed = {"fg", "bg"} <= row.keys() and not (tree.root / row.get("merged", "")).is_file()
        return row | {"alpha": row["alpha"]} | ({} if is_composed else {"image": row["merged"]})

    content = read_json(path := tree.root / file)
    with holding(path, "records with alpha_path, and merged_path or fg_path and bg_path", "Mend it."):
        return list(map(row_of, content["data_list"] if isinstance(content, dict) else content))
