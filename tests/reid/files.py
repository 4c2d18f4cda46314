"""Small data sets in each layout. An identity has a colour of its own."""

import json
import zlib
from pathlib import Path

import numpy as np

from onecard.data.images import write_image

# A backbone and a size that cost next to nothing, for the tests that are not about the network.
TINY = ("model.backbone=resnet10t", "model.pretrained=false", "data.crop=[64,32]", "data.workers=0")


def write_person(path, identity):
    colour = np.random.default_rng(zlib.crc32(str(identity).encode())).integers(30, 226, 3)
    noise = np.random.default_rng(zlib.crc32(str(path).encode())).integers(-20, 21, (32, 16, 3))
    write_image(Path(path), (colour + noise).astype(np.uint8))


def write_market(root, cameras=(1, 2, 12)):
    """12 training images of 4 people, 2 queries, and a gallery of 8 with 2 distractors, besides one junk image."""
    parts = {
        "bounding_box_train": [(identity, camera) for identity in (2, 7, 10, 11) for camera in cameras],
        "query": [(1, cameras[0]), (3, cameras[0])],
        "bounding_box_test": [(-1, 1), (0, 1), (0, 2), *((each, camera) for each in (1, 3) for camera in cameras)],
    }
    for part, shots in parts.items():
        for frame, (identity, camera) in enumerate(shots):
            name = "-1" if identity < 0 else f"{identity:04d}"
            write_person(Path(root, part, f"{name}_c{camera}s1_{frame:06d}_00.jpg"), identity)
        Path(root, part, "Thumbs.db").write_bytes(b"not a picture")


def write_open_reid(root):
    """Identity 0 is a distractor, 1 and 2 are trained on, and 3 and 4 are sought. Each has 1 + 2 images."""
    identities = [
        [[f"{identity:08d}_{camera:02d}_{i:04d}.jpg" for i in range(camera + 1)] for camera in range(2)]
        for identity in range(5)
    ]
    for identity, cameras in enumerate(identities):
        for name in (name for names in cameras for name in names):
            write_person(Path(root, "images", name), identity)
    Path(root, "meta.json").write_text(json.dumps({"name": "x", "num_cameras": 2, "identities": identities}))
    Path(root, "splits.json").write_text(json.dumps([{"trainval": [1, 2], "query": [3, 4], "gallery": [0, 3, 4]}]))


def write_msmt(root, train="train", test="test"):
    for part, folder, cameras in (
        ("train", train, (1, 2)),
        ("val", train, (3,)),
        ("query", test, (1,)),
        ("gallery", test, (11, 15)),
    ):
        lines = []
        for identity in (0, 1):
            for camera in cameras:
                name = f"{identity:04d}/{identity:04d}_000_{camera:02d}_0303morning_0015_0.jpg"
                write_person(Path(root, folder, name), identity)
                lines.append(f"{name} {identity}\r\n")
        Path(root, f"list_{part}.txt").write_text("".join(lines) + "\r\n", newline="")


def write_folders(root, people, names=("a.png", "b.png", "c.png")):
    for person in people:
        for name in names:
            write_person(Path(root, str(person), name), person)
