"""Proposals on disk: our cache, with a safetensors file for each video, and the authors' pickled BoxLists."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from onecard.data.files import holding, read_json, write_file
from onecard.data.pickles import load_inertly
from onecard.data.tree import Tree
from onecard.data.video.proposals import MASK_SIDE, Detections
from onecard.data.video.video import Video
from onecard.messages import UserError, notice_once

IMPORTED = "one of the authors' files"
_reading = partial(holding, remedy="Remove it, and fetch or prepare it again.")
_pickled = lru_cache(maxsize=2)(load_inertly)  # a clip's frames come one after another
_PARTS = [field.name for field in fields(Detections)]


@dataclass(frozen=True)
class Store:
    """A folder of `<video>.safetensors`, or of the authors' `videos/<video>.pth`.

    Each file says what made it. One from another `maker` is refused, or with `insists` off, used with a notice.
    """

    folder: Path
    maker: str = IMPORTED
    insists: bool = False

    @staticmethod
    def below(tree: Tree) -> Path:
        """Return the outermost proposals/ folder in the tree, or else one in its root."""
        return tree.root / min(
            (each for each in tree.folders if f"/{each}".endswith("/proposals/")), key=len, default="proposals"
        )

    def file_of(self, video: Video) -> Path | None:
        """Return a video's file, or None if it has none."""
        places = (video.name, ".safetensors"), (video.name, ".pth"), (f"videos/{video.name}", ".pth")
        names = (stem + each for stem, suffix in places for each in (suffix, suffix.upper()))
        path = next((self.folder / name for name in names if (self.folder / name).is_file()), None)
        if path and path.suffix.lower() != ".pth":
            self._check_maker(path)
        return path

    def _check_maker(self, path: Path) -> None:
        with _reading(path, "proposals"), safetensors.safe_open(path, "np") as file:
            maker = (file.metadata() or {}).get("maker")
        if maker not in (None, self.maker) and (self.insists or maker != IMPORTED):
            fault = f"The proposals in {self.folder} were made with {maker}, and this config has {self.maker}."
            if self.insists:
                raise UserError(f"{fault} Give those settings, or name a new proposals.folder and prepare that.")
            notice_once(fault)

    def write(self, video: Video, frames: Mapping[str, Detections]) -> None:
        arrays = {
            f"{frame}/{part}": np.ascontiguousarray(getattr(each, part))
            for frame, each in frames.items()
            for part in _PARTS
        }
        try:
            write_file(self.folder / f"{video.name}.safetensors", safetensors.numpy.save(arrays, {"maker": self.maker}))
        except OSError as error:
            raise UserError(
                f"Cannot make {self.folder}: {error.strerror}. Name another as proposals.folder."
            ) from error

    def read(self, video: Video, frame: str) -> Detections:
        with _reading(path := self._require(video), f"proposals for frame {frame}"):
            if path.suffix.lower() == ".pth":
                return from_box_list(_pickled(path)[frame])
            with safetensors.safe_open(path, "np") as file:
                return Detections(*(file.get_tensor(f"{frame}/{part}") for part in _PARTS))

    def counts(self, video: Video) -> Mapping[str, int]:
        """Return how many proposals each frame has."""
        with _reading(path := self._require(video), "proposals"):
            if path.suffix.lower() == ".pth":
                listed = _their_counts(path.parent).get(video.name)
                return listed or {frame: len(each["bbox"]) for frame, each in _pickled(path).items()}
            with safetensors.safe_open(path, "np") as file:
                keys = [key for key in file.keys() if key.endswith("/scores")]  # noqa: SIM118 (it is no dict)
                return {key.removesuffix("/scores"): file.get_slice(key).get_shape()[0] for key in keys}

    def _require(self, video: Video) -> Path:
        if path := self.file_of(video):
            return path
        raise UserError(
            f"{self.folder} has no proposals for the video {video.name}. Run `onecard prepare` with this config and "
            "data, or name the authors' asdict_50 folder as proposals.folder."
        )


class ProposalArchive:
    """One of the authors' files for a whole split: `pred_DICT.pth`, or the flat `predictions.pth` with its index."""

    def __init__(self, path: Path, index: Path | None) -> None:
        self.path = path
        with _reading(path, "proposals"):
            self.content = load_inertly(path)
            if isinstance(self.content, list):
                if index is None:
                    raise UserError(f"{path} is a flat list. Name the JSON file of its frames as proposals.index.")
                places = read_json(index)
                self.content = {
                    video: {frame: self.content[place] for frame, place in frames.items()}
                    for video, frames in places.get("vidfid2index", places).items()
                }
            self.videos = set(self.content.keys())

    def frames_of(self, video: Video) -> dict[str, Detections]:
        with _reading(self.path, f"proposals for the video {video.name}"):
            return {frame: from_box_list(each) for frame, each in self.content[video.name].items()}


def from_box_list(record: Mapping[str, Any]) -> Detections:
    """Return the detections in the attributes of maskrcnn-benchmark's BoxList."""
    extra, boxes = record["extra_fields"], record["bbox"].numpy().reshape(-1, 4)
    scores = extra["scores" if "scores" in extra else "objectness"].numpy().reshape(len(boxes))
    if record["mode"] != "xyxy" or not (np.abs(boxes) <= 4 * max(record["size"])).all():
        raise ValueError("its boxes are not corners within the frame")
    masks = extra["mask"].numpy().reshape(len(boxes), MASK_SIDE, MASK_SIDE)
    return Detections(boxes, scores, masks, np.array(record["size"]))


@lru_cache(maxsize=2)
def _their_counts(folder: Path) -> Any:
    paths = folder / "countobj.json", folder.parent / "countobj.json"
    return next(map(read_json, filter(Path.is_file, paths)), {})
