"""ReID's pairs, each image with another of the same person as its target, and that one's pose."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from onecard.data.images import Array, normalise, resize
from onecard.data.reid.people import Shot
from onecard.data.reid.poses import POINTS, Pose, profiles
from onecard.data.reid.sampler import PairSampler
from onecard.data.reid.transforms import erase
from onecard.messages import notice, some
from onecard.models.fdgan.layers import NOISE, SIZE
from onecard.tasks.fdgan.config import PosedData
from onecard.tasks.reid.samples import PersonPairs, as_input
from onecard.trainer.task import Sample, Seeds

SIGMA = 5


def pose_inputs(landmarks: Array, sigma: float = SIGMA) -> dict[str, Tensor]:
    """Return each landmark's Gaussian as a profile along the rows and one along the columns."""
    rows, columns = (torch.from_numpy(each).float() for each in profiles(landmarks, SIZE, sigma))
    return {"pose_rows": rows, "pose_columns": columns}


def pose_maps(inputs: Mapping[str, Tensor]) -> Tensor:
    """Return the poses' maps, [..., 18, 256, 128].

    A batch's would take 1.1 GiB, so they are drawn for one group at a time.
    """
    return inputs["pose_rows"][..., :, None] * inputs["pose_columns"][..., None, :]


def posed_photo(shot: Shot, rng: np.random.Generator, poses: Mapping[Shot, Pose]) -> Sample:
    """Read an image as it is on disk, with its landmarks if it has a pose."""
    sample = {"photo": shot.read()}
    if shot in poses:
        sample["landmarks"] = poses[shot].landmarks(sample["photo"].shape[:2], SIZE)
    return sample


class PosedPairs(PersonPairs):
    def __init__(self, shots: Sequence[Shot], poses: Mapping[Shot, Pose], data: PosedData) -> None:
        self.poses, self.augmentation = poses, data.pose_augmentation
        self.targets: dict[str, list[Shot]] = defaultdict(list)
        for shot in poses:
            self.targets[shot.identity].append(shot)
        if unposed := sorted({shot.identity for shot in shots} - self.targets.keys()):
            notice(f"Identities without any pose are left out: {some(unposed)}.")
        super().__init__(PairSampler([shot for shot in shots if shot.identity in self.targets]), SIZE, data.erasing)

    def sample(self, index: int, seeds: Seeds) -> Sample:
        """Read a pair. The first axis of the images and of the pose's profiles is the branch."""
        pair, rng = self.sampler.pair(index, seeds), seeds.at(index).rng()
        same = pair[0].identity == pair[1].identity
        first = self._target(pair[0], rng)
        second = first if same else self._target(pair[1], rng)
        return {key: torch.stack([first[key], second[key]]) for key in first} | {
            "origins": torch.stack([self._origin(shot, rng) for shot in pair]),
            "noise": torch.from_numpy(rng.standard_normal(NOISE, np.float32)),
            "same": torch.tensor(int(same)),
        }

    def _origin(self, shot: Shot, rng: np.random.Generator) -> Tensor:
        rgb = erase(resize(shot.read(), SIZE), self.erasing, rng)
        return torch.from_numpy(normalise(rgb[:, ::-1] if rng.random() < 0.5 else rgb))

    def _target(self, origin: Shot, rng: np.random.Generator) -> dict[str, Tensor]:
        others = [shot for shot in self.targets[origin.identity] if shot != origin] or [origin]
        shot = others[rng.integers(len(others))]
        rgb, augmentation = shot.read(), self.augmentation
        landmarks = self.poses[shot].landmarks(rgb.shape[:2], SIZE)
        if augmentation == "erase":
            landmarks[rng.integers(POINTS)] = -1
        target = pose_inputs(landmarks, int(rng.integers(SIGMA - 1, SIGMA + 2)) if augmentation == "gauss" else SIGMA)
        target["targets"] = as_input(rgb, SIZE)
        if rng.random() < 0.5:  # left and right landmarks are not swapped, as in the authors' code
            target |= {key: target[key].flip(-1) for key in ("targets", "pose_columns")}
        return target
