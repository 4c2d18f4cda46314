"""The video data sets by name, and finding one below a folder."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from onecard.data.archives.downloads import Download
from onecard.data.catalogue import DataSet, not_found
from onecard.data.files import files_by_stem, read_json, read_rows, subfolder
from onecard.data.held_out import without_those_beside_train
from onecard.data.migration import as_released
from onecard.data.pairing import IMAGES, LABELS, FileRole, Subset, find_subsets, folders_below, names
from onecard.data.split_lists import key_of, listed_splits, lists_in
from onecard.data.splits import HoldOut, split_named
from onecard.data.video.synthetic import drawn_videos
from onecard.data.video.video import Video, video_of
from onecard.messages import UserError, notice, some

_FRAMES = FileRole(("jpegimages", *names("frame"), *IMAGES.folders))
_MASKS = replace(LABELS, folders=("annotations", *names("mask"), *LABELS.folders))
_RESOLUTIONS = ("480p", "full-resolution", "1080p")
_PUBLISHED_TRAIN, _PUBLISHED_VAL = 3000, 200  # of YouTube-VOS's sorted training videos


_FOLDER = "frames/<video>/NAME.jpg and masks/<video>/NAME.png, optionally within train/ and val/"
_YOUTUBE, _DAVIS = "the links to the 2018 version on youtube-vos.org", "davischallenge.org"
DATA_SETS = {
    "youtubevos": DataSet(
        "{train,valid}/{JPEGImages,Annotations}/<video>/ and {train,valid}/meta.json",
        "Download train.zip and valid.zip of the 2018 version by the links on youtube-vos.org.",
        published=(1641 * 16, 200 * 27),  # videos, of about so many frames
        downloads=(
            Download("train.zip", _YOUTUBE, ("train*/jpegimages",), "train"),
            Download("valid.zip", _YOUTUBE, ("valid*/jpegimages",), "valid"),
        ),
    ),
    "davis": DataSet(
        "{JPEGImages,Annotations}/480p/<video>/ and ImageSets/2017/{train,val}.txt",
        "Download DAVIS-2017-trainval-480p.zip, or the 2016 data, from davischallenge.org.",
        downloads=(
            Download(
                "DAVIS-2017-trainval-480p.zip",
                _DAVIS,
                ("imagesets/*/val.txt",),
                also=("davis-2017-trainval-full-resolution", "davis-data"),  # the second is the 2016 data
            ),
            # It has files of the same names as the other.
            Download("DAVIS-2017-test-dev-480p.zip", _DAVIS, (), "test-dev", optional=True),
        ),
    ),
    "folder": DataSet(_FOLDER),
    "sample": DataSet(),
}


def find_splits(name: str, root: Path, hold_out: HoldOut, *folders: str | None) -> dict[str, list[Video]]:
    """`train`, `val` and `test`, whose videos may have their first masks only."""
    if name == "sample":
        return drawn_videos()
    splits = look_for_videos(root, name, *folders, split_by=hold_out.by)
    if not any(splits.values()):
        raise not_found(name, root, DATA_SETS, lambda other: False)
    if hold_out.by == "source" and name == "folder":
        splits = _with_validation(root, splits)
    train, end = splits["train"], _PUBLISHED_TRAIN + _PUBLISHED_VAL
    if name == "youtubevos" and hold_out.fraction is None and len(train) >= end:
        used = [video.name for video in train[:end]]
        splits["train"], splits["val"] = hold_out.keep(train[:end], used, used[_PUBLISHED_TRAIN:])
    elif hold_out.applies(train, splits["val"]):
        own = {each.name: folders_below(root, _folder_of(each), _FRAMES.folders) for each in train if name == "folder"}
        splits["train"], splits["val"] = hold_out.split(train, lambda video: own.get(video.name, video.name))
    return splits


def look_for_videos(
    root: Path, name: str, frames: str | None = None, masks: str | None = None, *, split_by: str = "name"
) -> dict[str, list[Video]]:
    """The splits as they lie. A benchmark may hold a video twice, as in train/ and train_480p/: the first is taken."""
    parts, released = dict[Path, list[Subset]](), split_by == "position"
    folders = find_subsets(root, {"frames": _FRAMES.at(frames), "masks": _MASKS.at(masks)}, "masks", are_videos=True)
    for subset in without_those_beside_train(folders) if split_by == "source" else folders:
        parts.setdefault(subset.base, []).append(subset)
    found: list[tuple[str, Video]] = []
    for part, subsets in parts.items():
        present = {each.below[0].lower() for each in subsets if len(each.below) > 1}
        resolution = next((each for each in _RESOLUTIONS if each in present), None)  # which only DAVIS has
        listed, videos = _metadata(part / "meta.json"), []
        if released:
            held = "val", "valid", "validation", part.name.lower() * part.name.lower().startswith("test")
            subsets = as_released(subsets, held, 1 + bool(resolution))
        for each in (each for each in subsets if not resolution or each.below[0].lower() == resolution):
            video = video_of((each.below or (part.resolve().name,))[-1], each.files["frames"], each.files["masks"])
            split = each.split if part != root or each.split != "train" else split_named(root.resolve().name) or "train"
            if name == "youtubevos" and part.resolve().name.lower().startswith("valid"):
                split = "test"  # its truth is withheld
            videos.append((split, replace(video, late_objects=not resolution, **listed.get(video.name, {}))))
        found += _lists_in(part, {video.name: video for _, video in videos}) or videos
    uses = Counter(name for name, _ in {(video.name, _folder_of(video)) for _, video in found})
    splits: dict[str, dict[str, Video]] = {"train": {}, "val": {}, "test": {}}
    for split, video in found:
        if name == "folder" and not released and uses[video.name] > 1:
            place = "-".join(_folder_of(video).relative_to(root).parts[:-1])
            video = replace(video, name=f"{place}@{video.name}")
        splits[split].setdefault(video.name, video)
    return {split: [videos[each] for each in sorted(videos)] for split, videos in splits.items()}


def _with_validation(root: Path, splits: dict[str, list[Video]]) -> dict[str, list[Video]]:
    """From a list, if no folder gives it. Videos that have only their first masks are there to be predicted."""
    train, val, test = splits.values()
    if not val:
        listed = listed_splits(lists_in(root), {each.name: [("", _folder_of(each).name)] for each in train})
        train, val, more = ([each for each in train if listed.get(each.name, "train") == split] for split in splits)
        test = test + more
    if bare := {each.name: each for each in val if len(each.frames) > 2 and not each.can_be_scored()}:
        notice(f"{some([*bare])}: with only the first masks, a video cannot be scored, so it is in the test split.")
    return {"train": train, "val": [each for each in val if each.name not in bare], "test": [*test, *bare.values()]}


def _folder_of(video: Video) -> Path:
    return Path(str(next(iter(video.frames.values())))).parent


def _metadata(path: Path) -> dict[str, dict[str, Any]]:
    """The fields that it gives each video."""
    try:
        videos = read_json(path)["videos"] if path.is_file() else {}
        return {
            name: {
                "listed": {int(id_): frozenset(each["frames"]) for id_, each in video["objects"].items()},
                "categories": {
                    int(id_): each["category"] for id_, each in video["objects"].items() if "category" in each
                },
            }
            for name, video in videos.items()
        }
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{path} does not list videos, their objects and frames ({error!r}). Remove it.") from error


def _lists_in(part: Path, videos: dict[str, Video]) -> list[tuple[str, Video]]:
    """DAVIS 2017 lists videos, and 2016 their frames."""
    sets = subfolder(part, "ImageSets")
    files = files_by_stem(sets and subfolder(sets, "2017", "2016", *_RESOLUTIONS), {".txt"})
    lists = []
    for split, stem in (("train", "train"), ("val", "val"), ("test", "test-dev")):
        if stem in files:
            names = [key_of(row[0].split()[0])[0] or row[0] for row in read_rows(files[stem]) if row[0]]
            if missing := [name for name in dict.fromkeys(names) if name not in videos]:
                raise UserError(f"{files[stem]} names {some(missing)}, whose frames are missing. Unpack them again.")
            lists += [(split, videos[name]) for name in dict.fromkeys(names)]
    return lists
