"""One video's files."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from onecard.data.files import files_by_stem
from onecard.data.images import Array, ImageFile, Reading, image_size, read_rgb, require_same_size, turned_like
from onecard.data.video.masks import objects_in, read_ids, resize_ids
from onecard.messages import UserError, notice, some


@dataclass(frozen=True)
class Video:
    """A frame goes by its file's name without the extension."""

    name: str
    frames: Mapping[str, ImageFile]  # in order
    annotations: Mapping[str, ImageFile]
    listed: Mapping[int, frozenset[str]] | None = None  # the frames of each object, where metadata gives them
    late_objects: bool = True  # false where only those of the first annotation count
    categories: Mapping[int, str] = field(default_factory=dict)
    is_lenient: bool = False  # towards a mask that is a pixel off
    reading: Reading = field(default_factory=Reading)

    def image(self, frame: str) -> Array:
        return read_rgb(self.frames[frame], self.reading.bits)

    def ids(self, frame: str) -> Array | None:
        if frame not in self.annotations:
            return None
        image, path = self.frames[frame], self.annotations[frame]
        ids = turned_like(image, read_ids(path), path, self.reading.label_orientation)
        if (
            (size := image_size(image)) != ids.shape
            and self.is_lenient
            and np.abs(np.subtract(size, ids.shape)).max() == 1
        ):
            notice(f"The masks of the video {self.name} differ from its frames by a pixel, and are resized to them.")
            ids = resize_ids(ids, size)
        require_same_size({image: np.broadcast_to(0, size), path: ids})
        return ids

    def appearances(self) -> Mapping[int, frozenset[str]]:
        """The frames that show each object. Without metadata, this reads every annotation."""
        if self.listed is not None:
            return self.listed
        seen = {frame: objects_in(ids) for frame in self.frames if (ids := self.ids(frame)) is not None}
        objects = sorted({id_ for each in seen.values() for id_ in each})
        return {id_: frozenset(frame for frame in seen if id_ in seen[frame]) for id_ in objects}

    def can_be_scored(self) -> bool:
        """Whether some object has a mask after the one that it starts from, and before the last frame."""
        known = [frame for frame in list(self.frames)[:-1] if frame in self.annotations]
        if len(known) in (0, 1, len(self.frames) - 1):  # no need to read them
            return len(known) > 1
        seen = (set(objects_in(read_ids(self.annotations[frame]))) for frame in known)
        return any(earlier and not later - earlier for earlier, later in pairwise(seen))

    def first_masks_only(self) -> "Video":
        """With just the annotations in which an object starts, as a benchmark gives them."""
        known = [frame for frame in self.frames if frame in self.annotations]
        starts = {next((frame for frame in known if frame in shown), "") for shown in self.appearances().values()}
        return replace(self, annotations={frame: self.annotations[frame] for frame in known if frame in starts})


def read_video(name: str, images: Path, masks: Path | None) -> Video:
    """`masks` is a folder, or one file: the mask of the frame of its name, or else of the first."""
    video = video_of(name, files_by_stem(images), files_by_stem(masks))
    if masks and masks.is_file():
        return replace(
            video, annotations={masks.stem if masks.stem in video.frames else next(iter(video.frames), ""): masks}
        )
    return video


def video_of(name: str, frames: dict[str, Path], masks: dict[str, Path]) -> Video:
    if strays := [str(path) for stem, path in masks.items() if stem not in frames]:
        raise UserError(f"The video {name} has no frame for {some(strays, 2)}. Name each mask as its frame.")
    return Video(name, {stem: frames[stem] for stem in sorted(frames, key=_natural_order)}, masks)


def _natural_order(stem: str) -> list[tuple[str, int]]:
    """frame2 before frame10."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"([^0-9]*)([0-9]*)", stem)]
