"""The built-in sample: drawn figures who keep their clothes, while the scene, the light and their pose change."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import cv2
import numpy as np

from onecard.data.images import Array
from onecard.data.reid.people import People, Shot
from onecard.data.seeds import Seeds

_SEEDS = Seeds(0).at("drawn people")
_HEIGHT, _WIDTH = 128, 64  # Market-1501's
_TEAM = np.array([[220, 30, 30], [20, 30, 170], [220, 30, 30]])  # shirt, trousers and stripes
_TRAIN, _VAL, _TEST = range(192), range(192, 232), range(232, 272)  # identities


@dataclass(frozen=True, slots=True)
class Drawn(Shot):
    """A picture that is drawn from its name. No file exists at its path."""

    uniform: ClassVar[float] = 0  # how far its clothes are drawn towards the team's colours

    def read(self) -> Array:
        return self._drawn()[0]

    def landmarks(self) -> Array:
        """Return [18, 2] rows and columns, in OpenPose's order."""
        return self._drawn()[1]

    def _drawn(self) -> tuple[Array, Array]:
        rng = _SEEDS.at("shot", self.path.name).rng()
        picture = _scene(rng)
        landmarks = _draw_figure(picture, _SEEDS.at("identity", self.identity).rng(), rng, self.uniform)
        lit = picture * rng.uniform(0.8, 1.15) + rng.normal(0, 4, picture.shape)
        return lit.clip(0, 255).astype(np.uint8), landmarks


class Player(Drawn):
    """A figure that is dressed much like the others, so that a generator learns to draw it in a few dozen steps."""

    uniform = 0.75


def drawn_people(kind: type[Drawn] = Drawn) -> People:
    def shots(identities: range, cameras: tuple[int, ...] = (1, 2, 3, 4)) -> list[Shot]:
        return [
            kind(Path(f"{identity:04d}_c{camera}"), str(identity), str(camera))
            for identity in identities
            for camera in cameras
        ]

    return People(shots(_TRAIN), shots(_TEST, (1,)), shots(_TEST, (2, 3, 4)), shots(_VAL))


def _scene(rng: np.random.Generator) -> Array:
    """Return a background of blurred, muted colours, unrelated to who stands in front of it."""
    patches = rng.uniform(80, 175) + rng.normal(0, 12, 3) + rng.normal(0, 30, (6, 3, 1)) + rng.normal(0, 8, (6, 3, 3))
    return cv2.resize(patches.clip(0, 255).astype(np.uint8), (_WIDTH, _HEIGHT), interpolation=cv2.INTER_CUBIC)


def _draw_figure(picture: Array, looks: np.random.Generator, pose: np.random.Generator, uniform: float) -> Array:
    """Draw a person into `picture`, and return the landmarks."""
    shirt, trousers, stripes = ((1 - uniform) * looks.integers(256, size=(3, 3)) + uniform * _TEAM).tolist()
    skin = (np.array([235, 190, 160]) * looks.uniform(0.35, 1)).tolist()
    half, striped = int(looks.integers(13, 18)), looks.random() < 0.3
    x, y = _WIDTH // 2 + int(pose.integers(-5, 6)), int(pose.integers(-4, 5))
    arms, legs = [], []
    for side in (-1, 1):
        stride, swing = pose.integers(0, 9, size=2).tolist()
        cv2.line(picture, (x + 7 * side, y + 70), (x + (6 + stride) * side, y + 116), trousers, 14, cv2.LINE_AA)
        cv2.line(picture, (x + half * side, y + 30), (x + (half + swing) * side, y + 62), shirt, 7, cv2.LINE_AA)
        arms.append(np.linspace((30, half * side), (62, (half + swing) * side), 3))
        legs.append(np.linspace((70, 7 * side), (116, (6 + stride) * side), 3))
    cv2.rectangle(picture, (x - half, y + 26), (x + half, y + 68), shirt, cv2.FILLED)
    for row in (34, 46, 58) if striped else ():
        cv2.line(picture, (x - half, y + row), (x + half, y + row), stripes, 3)
    cv2.ellipse(picture, (x, y + 15), (8, 10), 0, 0, 360, skin, cv2.FILLED, cv2.LINE_AA)
    nose_and_neck, eyes_and_ears = [(16, 0), (27, 0)], [(13, -3), (13, 3), (15, -8), (15, 8)]
    return np.concatenate([nose_and_neck, *arms, *legs, eyes_and_ears]).astype(int) + np.array([y, x])
