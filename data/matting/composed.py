"""Benchmarks that lay listed foregrounds on listed backgrounds: Composition-1k and Distinctions-646.

They are found as they are distributed, and as other matting repositories prepare them.
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from onecard.data.files import images_by_stem, read_json, read_text, subfolders
from onecard.data.matting.plain import ROLES, find_plain
from onecard.data.matting.scene import Files
from onecard.messages import UserError, notice, some

_PHOTO_FOLDERS = ("train2014", "train2017", "jpegimages")  # COCO's and PASCAL VOC's
_COCO_PREFIX = "COCO_train2014_"  # which train2017 drops from the same pictures
_LEAVES = {*_PHOTO_FOLDERS, *(name for role in ROLES.values() for name in role.folders)}  # large, and hold no folders


@dataclass(frozen=True)
class ListedSplit:
    """The names that belong to a benchmark's training or test set."""

    folder: str
    foreground_list: str
    background_list: str
    records: str  # mmagic's list of stored composites
    suffix: str  # of the default network's folders: fg, mask, bg and merged
    backgrounds: str  # where to get them


_COCO = "COCO's train2014 (or train2017) images from cocodataset.org"
_VOC = "PASCAL VOC 2012's trainval archive (VOCdevkit)"
PARTS = {
    "composition1k": {
        "train": ListedSplit(
            "training_set", "training_fg_names.txt", "training_bg_names.txt", "training_list.json", "", _COCO
        ),
        "test": ListedSplit("test_set", "test_fg_names.txt", "test_bg_names.txt", "test_list.json", "_test", _VOC),
    },
    "distinctions646": {
        "train": ListedSplit("train", "fg_train.txt", "bg_train.txt", "training_list.json", "", _COCO),
        "test": ListedSplit("test", "fg_test.txt", "bg_test.txt", "test_list.json", "_test", _VOC),
    },
}


class CompositeFolder:
    """A folder, searched once. Each part is read on its own, since many people have only the test set."""

    def __init__(self, root: Path) -> None:
        self.root = root

    @cached_property
    def folders(self) -> list[Path]:
        level, found = [self.root], [self.root]
        for _ in range(5):
            level = [child for folder in level if folder.name.lower() not in _LEAVES for child in subfolders(folder)]
            found += level
        return found

    def find(self, part: ListedSplit) -> list[Files]:
        if records := self._file(part.records):
            return _from_records(records)
        if listing := self._file(part.background_list):
            return self._from_lists(part, listing)
        stored = [folder.parent for folder in self._inside(part, "merged")]
        if not stored and part.suffix:  # GCA's test set has no folder of the usual name round it
            stored = [folder.parent for folder in self._named("alpha_copy")]
        return find_plain(stored[0]).get("train", []) if stored else []

    def _from_lists(self, part: ListedSplit, listing: Path) -> list[Files]:
        def files(inside: tuple[str, ...], prepared: str) -> dict[str, Path]:
            outside = [folder for folder in self._named(prepared + part.suffix) if not self._in_a_part(folder)]
            return images_by_stem([*self._inside(part, *inside), *outside])

        foregrounds, mattes = files(("fg",), "fg"), files(("alpha", "gt"), "mask")
        merged, trimaps = files(("merged",), "merged"), files(("trimaps", "trimap"), "trimaps")
        if not foregrounds and not mattes:
            return []  # the lists are often copied without the pictures
        photos = images_by_stem(self._named(*_PHOTO_FOLDERS)) | files(("bg",), "bg")

        order = self._file(part.foreground_list)
        stems, backgrounds = _stems(order) if order else sorted(foregrounds), _stems(listing)
        if not stems or not backgrounds or len(backgrounds) % len(stems):
            raise UserError(
                f"{listing} names {len(backgrounds):,} backgrounds, which {len(stems):,} foregrounds cannot share "
                "equally. Restore the lists and the foregrounds from the data set's archive."
            )
        if lost := [stem for stem in stems if stem not in mattes or not (stem in foregrounds or merged)]:
            raise UserError(
                f"{self.root} lacks the foreground or the matte of {some(lost)}. Unpack the data set again."
            )

        found, absent = [], []
        for index, name in enumerate(backgrounds):
            i, j = divmod(index, len(backgrounds) // len(stems))
            stem, own = stems[i], f"{stems[i]}_{j}"
            photo = photos.get(name) or photos.get(name.removeprefix(_COCO_PREFIX)) or photos.get(own)
            if photo and stem in foregrounds:
                found.append(Files(mattes[stem], None, foregrounds[stem], photo, trimaps.get(own)))
            elif image := merged.get(own) or merged.get(f"{i}_{index}"):
                found.append(Files(mattes[stem], image, trimap=trimaps.get(own)))
            else:
                absent.append(name)
        if absent:
            raise UserError(
                f"{len(absent):,} of the backgrounds in {listing} are not below {self.root}: {some(absent, 2)}. "
                f"Unpack {part.backgrounds} there, or link to that folder from there."
            )
        if any(each.image for each in found):
            notice(f"Backgrounds of {listing} are missing, so stored composites stand in. They may not be official.")
        return found

    def _file(self, name: str) -> Path | None:
        return next((folder / name for folder in self.folders if (folder / name).is_file()), None)

    def _named(self, *names: str) -> list[Path]:
        return [folder for folder in self.folders if folder.name.lower() in names]

    def _inside(self, part: ListedSplit, *names: str) -> list[Path]:
        return [folder for folder in self._named(*names) if part.folder in self._above(folder)]

    def _in_a_part(self, folder: Path) -> bool:
        return any(part.folder in self._above(folder) for parts in PARTS.values() for part in parts.values())

    def _above(self, folder: Path) -> list[str]:
        """The names of the folders from the root, itself included, down to `folder`."""
        return [name.lower() for name in (self.root.resolve().name, *folder.relative_to(self.root).parts)]


def _stems(listing: Path) -> list[str]:
    """Names hold spaces and brackets, so only line ends separate them."""
    return [Path(line.strip()).stem for line in read_text(listing).split("\n") if line.strip()]


def _from_records(path: Path) -> list[Files]:
    def files(record: dict[str, str]) -> Files:
        optional = [record.get(f"{key}_path") for key in ("fg", "bg", "trimap")]
        layers = [path.parent / name if name else None for name in optional]
        can_compose = all(layers[:2]) and not (path.parent / record.get("merged_path", "")).is_file()
        return Files(
            path.parent / record["alpha_path"], None if can_compose else path.parent / record["merged_path"], *layers
        )

    content = read_json(path)
    try:
        return [files(record) for record in (content["data_list"] if isinstance(content, dict) else content)]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"{path} is not a list of records with alpha_path, and merged_path or fg_path and bg_path "
            f"({error!r}). Write it again or remove it."
        ) from error
