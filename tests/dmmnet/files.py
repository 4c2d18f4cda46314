"""Small videos in each layout, and proposals as we cache them and as the authors pickle them."""

import json
import sys
from pathlib import Path
from types import ModuleType
from unittest import mock

import numpy as np
import torch

from onecard.data.images import write_image
from onecard.data.video.masks import with_palette
from onecard.data.video.proposals import Detections
from onecard.data.video.store import Store
from onecard.data.video.video import Video
from tests.seeding import seed_of

TINY = ("model.backbone=resnet18", "model.pretrained=false", "data.crop=[40,56]", "data.workers=0")
HEIGHT, WIDTH = 48, 64


def write_ids(path, ids):
    write_image(path, with_palette(ids))


def ids_at(time, starts):
    """Squares that drift to the right. `starts` gives each object's first frame."""
    ids = np.zeros((HEIGHT, WIDTH), np.uint8)
    for row, (id_, start) in enumerate(starts.items()):
        if time >= start:
            ids[6 + 20 * row : 22 + 20 * row, 8 + time % 20 : 28 + time % 20] = id_
    return ids


def write_video(images, masks, length=3, starts=None, stride=1):
    names = [f"{stride * time:05d}" for time in range(length)]
    for time, name in enumerate(names):
        ids = ids_at(time, starts or {1: 0})
        noise = np.random.default_rng([time, seed_of(images)]).integers(0, 60, (HEIGHT, WIDTH, 3))
        write_image(Path(images, f"{name}.jpg"), (noise + 180 * (ids[..., None] > 0)).astype(np.uint8))
        write_ids(Path(masks, f"{name}.png"), ids)
    return names


def detections(count):
    """Side by side, so that all survive suppression."""
    rng = np.random.default_rng(count)
    boxes = np.array([[8 * k, 4, 8 * k + 9, 30] for k in range(count)], np.float32).reshape(-1, 4)
    masks = rng.uniform(0.5, 1, (count, 28, 28)).astype(np.float32)
    return Detections(boxes, rng.random(count, np.float32), masks, np.array([WIDTH, HEIGHT]))


def write_folder(root, count):
    for number in range(count):
        name = f"video{number}"
        frames = write_video(Path(root, "frames", name), Path(root, "masks", name), starts={1: 0, 2: number % 2})
        found = {frame: detections(1 + (number + time) % 4) for time, frame in enumerate(frames)}
        Store(Path(root, "proposals")).write(Video(name, {}, {}), found)


def write_youtube(root):
    """Object 2 comes late. `valid` has each object's first mask only."""
    for part, names in (("train", ("aa", "bb", "cc")), ("valid", ("dd",))):
        listed = {}
        for name in names:
            folders = (Path(root, part, kind, name) for kind in ("JPEGImages", "Annotations"))
            frames = write_video(*folders, length=4, starts={1: 0, 2: 2}, stride=5)
            listed[name] = {"objects": {"1": {"frames": frames}, "2": {"frames": frames[2:]}}}
            for frame in frames[1::2] if part == "valid" else ():
                Path(root, part, "Annotations", name, f"{frame}.png").unlink()
        Path(root, part, "meta.json").write_text(json.dumps({"videos": listed}))


class BoxList:
    __module__ = "maskrcnn_benchmark.structures.bounding_box"

    def __init__(self, found):
        self.bbox, self.size, self.mode = torch.from_numpy(found.boxes), tuple(found.size.tolist()), "xyxy"
        self.extra_fields = {"scores": torch.from_numpy(found.scores), "mask": torch.from_numpy(found.masks)[:, None]}


def save_as_the_authors(content, path):
    """The class can be imported while it is written, and not afterwards."""
    module = ModuleType(BoxList.__module__)
    module.BoxList = BoxList
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    names = (BoxList.__module__, "maskrcnn_benchmark.structures", "maskrcnn_benchmark")
    with mock.patch.dict(sys.modules, dict.fromkeys(names, module)):
        torch.save(content, path, _use_new_zipfile_serialization=False)
