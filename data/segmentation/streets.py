"""The built-in sample: toy street scenes in six of Cityscapes' classes, drawn from their number alone."""

from dataclasses import dataclass

import cv2
import numpy as np

from onecard.data.images import Array
from onecard.data.seeds import Seeds
from onecard.data.segmentation.classes import CITYSCAPES

STREET_SIZE = (64, 96)
_SCENES = {"train": 16, "val": 4}
_LOOKS = {
    "sky": (150, 195, 240),
    "building": (175, 115, 85),
    "vegetation": (50, 125, 45),
    "sidewalk": (200, 195, 175),
    "road": (65, 65, 75),
    "car": (35, 60, 190),
}
_INDEX = {name: CITYSCAPES.names.index(name) for name in _LOOKS}


@dataclass(frozen=True)
class Street:
    name: str

    def read(self) -> tuple[Array, Array]:
        rng = Seeds(0).at(self.name).rng()
        labels = _draw(rng)
        looks = np.zeros((len(CITYSCAPES), 3))
        looks[list(_INDEX.values())] = list(_LOOKS.values())
        looks += rng.normal(0, 8, looks.shape)
        rgb = looks[labels] + rng.normal(0, 6, (*STREET_SIZE, 3))
        return rgb.clip(0, 255).astype(np.uint8), labels


def street_splits() -> dict[str, list[Street]]:
    return {split: [Street(f"{split} street {i}") for i in range(count)] for split, count in _SCENES.items()}


def _draw(rng: np.random.Generator) -> Array:
    height, width = STREET_SIZE
    labels = np.full(STREET_SIZE, _INDEX["sky"], np.int16)

    def between(low: int, high: int) -> int:
        return int(rng.integers(low, high))

    horizon, middle = between(28, 38), between(32, width - 32)
    for left in (between(-10, 20), between(50, 80)):
        cv2.rectangle(labels, (left, between(2, 16)), (left + between(18, 32), horizon), (_INDEX["building"],), -1)
    labels[horizon:] = _INDEX["sidewalk"]
    road = np.array([(middle - 10, horizon), (middle + 10, horizon), (middle + 50, height), (middle - 50, height)])
    cv2.fillConvexPoly(labels, road.astype(np.int32), (_INDEX["road"],))
    for _ in range(2):
        cv2.circle(labels, (between(0, width), horizon - between(4, 12)), between(8, 13), (_INDEX["vegetation"],), -1)
    x, y = middle + between(-20, 20), between(horizon + 10, height - 8)
    cv2.rectangle(labels, (x - 14, y - 3), (x + 14, y + 6), (_INDEX["car"],), -1)
    cv2.ellipse(labels, (x, y - 3), (10, 8), 0, 180, 360, (_INDEX["car"],), -1)
    return labels
