"""The built-in sample: drawn blobs that drift over a textured ground, with proposals made from their true masks."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from onecard.data.images import Array
from onecard.data.seeds import Seeds
from onecard.data.video.masks import objects_in, tight_boxes
from onecard.data.video.proposals import MASK_SIDE, Detections
from onecard.data.video.video import Video

_SEEDS = Seeds(0).at("drawn videos")
_HEIGHT, _WIDTH, _FRAMES = 128, 224, 6
_DECOYS = 4


@dataclass(frozen=True)
class DrawnVideo(Video):
    """A video that is drawn from its name. No files exist at its paths."""

    def image(self, frame: str) -> Array:
        rng, ids = _SEEDS.at(self.name, "looks").rng(), self.ids(frame)
        ground = cv2.resize(rng.uniform(60, 190, (5, 8, 1)) + rng.normal(0, 12, (5, 8, 3)), (_WIDTH, _HEIGHT))
        picture = np.where(ids[..., None] > 0, rng.uniform(0, 255, (4, 3))[ids], ground)
        return (picture + rng.normal(0, 5, picture.shape)).clip(0, 255).astype(np.uint8)

    def ids(self, frame: str) -> Array:
        rng, ids = _SEEDS.at(self.name, "paths").rng(), np.zeros((_HEIGHT, _WIDTH), np.uint8)
        for id_, column in enumerate(rng.permutation([45, 112, 179])[: rng.integers(1, 4)], 1):
            centre = np.array([column, rng.uniform(40, 88)]) + int(frame) * rng.uniform(-4, 4, 2)
            axes, angle = rng.integers(14, 32, 2), rng.uniform(0, 180) + 6 * int(frame)
            cv2.ellipse(ids, centre.astype(int).tolist(), axes.tolist(), angle, 0, 360, (id_,), cv2.FILLED)
        return ids


def drawn_videos() -> dict[str, list[Video]]:
    def video(name: str) -> Video:
        frames = {f"{time:05d}": Path(name, f"{time:05d}") for time in range(_FRAMES)}
        return DrawnVideo(name, frames, frames)

    videos = [video(f"drawn{number}") for number in range(46)]
    return {"train": videos[:40], "val": videos[40:], "test": []}


class FromTruth:
    """Each object's own mask in a box that is a little off, and a few decoys. No detector is involved."""

    def read(self, video: Video, frame: str) -> Detections:
        ids, rng = video.ids(frame), _SEEDS.at(video.name, frame).rng()
        assert ids is not None
        true = ids == np.array(objects_in(ids))[:, None, None]
        boxes, size = tight_boxes(true, (0, 0, 0, 0)), np.array(ids.shape[::-1])
        crops = [mask[y0 : y1 + 1, x0 : x1 + 1] for mask, (x0, y0, x1, y1) in zip(true, boxes.astype(int), strict=True)]
        masks = [cv2.resize(crop.astype(np.float32), (MASK_SIDE, MASK_SIDE)) for crop in crops]
        corners = rng.uniform(0, 0.75, (_DECOYS, 2)) * size
        decoys = np.concatenate([corners, corners + rng.uniform(0.1, 0.25, (_DECOYS, 2)) * size], 1)
        scores = np.concatenate([rng.uniform(0.6, 1, len(true)), rng.uniform(0, 0.5, _DECOYS)])
        all_boxes = np.concatenate([boxes + rng.normal(0, 4, boxes.shape), decoys]).astype(np.float32)
        order = rng.permutation(len(scores))
        return Detections(all_boxes[order], scores[order], np.stack(masks + masks[:1] * _DECOYS)[order], size)

    def counts(self, video: Video) -> Mapping[str, int]:
        return dict.fromkeys(video.frames, _DECOYS)
