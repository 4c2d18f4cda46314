"""One video's files."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from onecard.data.files import holding, read_json
from onecard.data.images import (
    Array,
    ImageFile,
    Reading,
    image_size,
    read_rgb,
    require_same_size,
    resize_ids,
    turned_like,
)
from onecard.data.tree import Row, stem_of
from onecard.data.video.masks import objects_in, objects_of, read_ids
from onecard.messages import UserError, notice

T = TypeVar("T")
RESOLUTIONS = "480p", "Full-Resolution", "1080p"  # DAVIS's folders, the preferred first


@dataclass(frozen=True)
class Video:
    """A video's frames and masks, each by its file's name without the suffix."""

    name: str
    frames: Mapping[str, ImageFile]  # in order
    annotations: Mapping[str, ImageFile]
    listed: Mapping[int, frozenset[str]] | None = None  # the frames of each object, where metadata gives them
    late_objects: bool = True  # false where only those of the first annotation count
    categories: Mapping[int, str] = field(default_factory=dict)
    is_given: bool = False  # to `predict`, which takes a mask that is a pixel off, and refuses a black frame
    reading: Reading = field(default_factory=Reading)

    def image(self, frame: str) -> Array:
        return read_rgb(self.frames[frame], self.reading.bits, self.is_given)

    def ids(self, frame: str) -> Array | None:
        """Read a frame's map of object ids. None if the frame has no mask."""
        if frame not in self.annotations:
            return None
        image, path = self.frames[frame], self.annotations[frame]
        ids = turned_like(image, read_ids(path), path, self.reading.label_orientation)
        size = image_size(image)
        if self.is_given and np.abs(np.subtract(size, ids.shape)).max() == 1:
            notice(f"The masks of the video {self.name} differ from its frames by a pixel, and are resized to them.")
            ids = resize_ids(ids, size)
        require_same_size({image: np.broadcast_to(0, size), path: ids})
        return ids

    def appearances(self, known: Mapping[Any, list[int]] | None = None) -> Mapping[int, frozenset[str]]:
        """Return the frames that show each object. Without metadata or the `known` objects, this reads every mask."""
        if self.listed is not None:
            return self.listed
        seen = {
            frame: known[mask] if known else objects_in(cast(Array, self.ids(frame)))
            for frame, mask in self.annotations.items()
        }
        objects = sorted({id_ for each in seen.values() for id_ in each})
        return {id_: frozenset(frame for frame in seen if id_ in seen[frame]) for id_ in objects}

    def can_be_scored(self) -> bool:
        """Return whether some object has a mask after its first one, and before the last frame."""
        known = [frame for frame in list(self.frames)[:-1] if frame in self.annotations]
        if len(known) in (0, 1, len(self.frames) - 1):  # no need to read them
            return len(known) > 1
        seen = (set(objects_of(self.annotations[frame])) for frame in known)
        return any(earlier and not later - earlier for earlier, later in pairwise(seen))

    def first_masks_only(self) -> "Video":
        """Return the video with only the masks in which an object starts, as a benchmark gives them."""
        known = [frame for frame in self.frames if frame in self.annotations]
        starts = {next((frame for frame in known if frame in shown), "") for shown in self.appearances().values()}
        return replace(self, annotations={frame: self.annotations[frame] for frame in known if frame in starts})


def videos_in(root: Path, rows: Iterable[Row], **options: Any) -> list[Video]:
    """Return a video for each group of a table's rows. In DAVIS's layout, only the first mask starts objects."""
    groups, metadata, videos = defaultdict[str, dict[str, Row]](dict), cache(_metadata), []
    for row in rows:
        if groups[row["group"]].setdefault(stem_of(row["image"]), row) is not row:
            raise UserError(
                f"{row['image']} has the name of another frame of {row['group']}. Give each video its own group."
            )
    for name, frames in groups.items():
        first, frames = next(iter(frames.values())), in_order(frames)
        files = (
            {stem: root / row[column] for stem, row in frames.items() if column in row}
            for column in ("image", "labels")
        )
        listed = metadata(root / first["meta"]).get(name.rpartition("@")[2], {}) if "meta" in first else {}
        is_late = set(RESOLUTIONS).isdisjoint(first["image"].split("/")[:-2])
        videos.append(Video(name, next(files), next(files), late_objects=is_late, **options, **listed))
    return videos


def _metadata(path: Path) -> dict[str, dict[str, Any]]:
    """Return the fields of `Video` that YouTube-VOS's meta.json gives each video."""
    with holding(path, "videos with their objects and frames", "Remove it."):
        return {
            name: {
                "listed": {int(id_): frozenset(each["frames"]) for id_, each in video["objects"].items()},
                "categories": {
                    int(id_): each["category"] for id_, each in video["objects"].items() if "category" in each
                },
            }
            for name, video in read_json(path)["videos"].items()
        }


def in_order(frames: Mapping[str, T]) -> dict[str, T]:
    """Return frames in the order of their names."""
    return {stem: frames[stem] for stem in sorted(frames, key=_natural_order)}


def _natural_order(stem: str) -> list[tuple[str, int]]:
    """Return a sort key that puts frame2 before frame10."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"([^0-9]*)([0-9]*)", stem)]
