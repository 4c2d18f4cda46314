"""The video data sets by name, and finding one below a folder."""

from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from onecard.data.files import describe, files_by_stem, find_folders, read_json, read_text, subfolder, subfolders
from onecard.data.splits import hold_out
from onecard.data.video.video import Video, read_video
from onecard.messages import UserError, some

_IMAGES, _MASKS = ("JPEGImages", "frames", "images"), ("Annotations", "masks", "labels")
_RESOLUTIONS = ("480p", "Full-Resolution", "1080p")
_PUBLISHED_TRAIN, _PUBLISHED_VAL = 3000, 200  # of YouTube-VOS's sorted training videos


@dataclass(frozen=True)
class VideoSet:
    layout: str
    source: str


_FOLDER = "frames/<video>/NAME.jpg and masks/<video>/NAME.png, optionally within train/ and val/"
DATA_SETS = {
    "youtubevos": VideoSet(
        "{train,valid}/{JPEGImages,Annotations}/<video>/ and {train,valid}/meta.json",
        "Download train.zip and valid.zip of the 2018 version by the links on youtube-vos.org.",
    ),
    "davis": VideoSet(
        "{JPEGImages,Annotations}/480p/<video>/ and ImageSets/2017/{train,val}.txt",
        "Download DAVIS-2017-trainval-480p.zip, or the 2016 data, from davischallenge.org.",
    ),
    "folder": VideoSet(_FOLDER, f"Arrange your videos as {_FOLDER}."),
    "sample": VideoSet("nothing", "It is drawn as it is needed."),
}


def find_splits(name: str, root: Path, val_fraction: float | None) -> dict[str, list[Video]]:
    """`train`, `val` and `test`, whose videos may have their first masks only."""
    splits = look_for_videos(root, name)
    if not any(splits.values()):
        raise UserError(
            f"{root} holds no {name} data.\n  Expected: {DATA_SETS[name].layout}\n  Found: {describe(root)}\n"
            + DATA_SETS[name].source
        )
    train, end = splits["train"], _PUBLISHED_TRAIN + _PUBLISHED_VAL
    if name == "youtubevos" and val_fraction is None and len(train) >= end:
        splits["train"], splits["val"] = train[:_PUBLISHED_TRAIN], train[_PUBLISHED_TRAIN:end]
    elif train and (val_fraction is not None or not splits["val"]):
        splits["train"], splits["val"] = hold_out(train, val_fraction)
    return splits


def look_for_videos(root: Path, name: str) -> dict[str, list[Video]]:
    """The splits as they lie. Of two copies of a video, such as train/ and train_480p/ hold, the first is taken."""
    splits: dict[str, dict[str, Video]] = {"train": {}, "val": {}, "test": {}}
    for part in find_folders(root, lambda folder: subfolder(folder, *_IMAGES) is not None, depth=3):
        videos = _videos_in(part)
        for split, names in (_lists_in(part, videos) or {_split_of(part, name): list(videos)}).items():
            splits[split] = {each: videos[each] for each in names} | splits[split]
    return {split: [videos[each] for each in sorted(videos)] for split, videos in splits.items()}


def _videos_in(part: Path) -> dict[str, Video]:
    images, masks = subfolder(part, *_IMAGES) or part, subfolder(part, *_MASKS)
    is_davis = (inner := subfolder(images, *_RESOLUTIONS)) is not None
    if inner:
        images, masks = inner, masks and subfolder(masks, inner.name)
    if files_by_stem(images):  # a single video
        return {part.resolve().name: read_video(part.resolve().name, images, masks)}
    listed, videos = _metadata(part / "meta.json"), {}
    for folder in subfolders(images):
        video = read_video(folder.name, folder, masks and masks / folder.name)
        if video.frames:
            videos[video.name] = replace(video, listed=listed.get(video.name), late_objects=not is_davis)
    return videos


def _metadata(path: Path) -> dict[str, dict[int, frozenset[str]]]:
    try:
        videos = read_json(path)["videos"] if path.is_file() else {}
        return {
            name: {int(id_): frozenset(each["frames"]) for id_, each in video["objects"].items()}
            for name, video in videos.items()
        }
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{path} does not list videos, their objects and frames ({error!r}). Remove it.") from error


def _lists_in(part: Path, videos: dict[str, Video]) -> dict[str, list[str]]:
    """DAVIS 2017 lists videos, and 2016 their frames."""
    sets = subfolder(part, "ImageSets")
    files = files_by_stem(sets and subfolder(sets, "2017", "2016", *_RESOLUTIONS), {".txt"})
    lists = {}
    for split, stem in (("train", "train"), ("val", "val"), ("test", "test-dev")):
        if stem in files:
            lines = [line.strip() for line in read_text(files[stem]).splitlines() if line.strip()]
            names = [PurePosixPath(line.split()[0]).parent.name if "/" in line else line for line in lines]
            if missing := [name for name in dict.fromkeys(names) if name not in videos]:
                raise UserError(f"{files[stem]} names {some(missing)}, whose frames are missing. Unpack them again.")
            lists[split] = names
    return lists


def _split_of(part: Path, name: str) -> str:
    word = part.resolve().name.lower()
    if word.startswith("test") or (word.startswith("valid") and name == "youtubevos"):
        return "test"  # YouTube-VOS withholds the truth of its `valid`
    return "val" if word in ("val", "valid", "validation") else "train"
