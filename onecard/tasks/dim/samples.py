"""Scenes as the networks take them: augmented crops for training, whole images for the official metrics."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor

from onecard.data.images import Array, Resize, Size, jitter_colours, normalise, resized_size
from onecard.data.matting.sample import Furball
from onecard.data.matting.scene import Files, Scene
from onecard.data.matting.transforms import JITTER, default_crop, mmagic_crop
from onecard.data.matting.trimaps import UNKNOWN, mmagic_trimap
from onecard.data.seeds import Seeds
from onecard.models.dim.pooling import SMALLEST_SIDE
from onecard.tasks.dim.config import MattingData
from onecard.trainer.task.samples import Listed, Sample

MatteSource = Files | Furball  # where a scene comes from


@dataclass(frozen=True)
class WholeMattes(Listed):
    """Whole images, composited the official way, with their truth."""

    items: Sequence[MatteSource]
    data: MattingData

    def sample(self, index: int, seeds: Seeds) -> Sample:
        scene, trimap = self.items[index].read(), self.items[index].given_trimap()
        if trimap is None:
            trimap = mmagic_trimap(scene.alpha, seeds.at(index).rng())
        return whole_image(scene.picture(), trimap, self.data.resize) | {"truth": scene.alpha}

    def _crop(self, index: int, rng: np.random.Generator) -> tuple[Scene, Array]:
        data, is_default = self.data, self.data.recipe == "default"
        scene = self.items[index].read(rng if is_default else None)
        scene = scene.resized(resized_size(scene.alpha.shape[:2], data.resize), cv2.INTER_AREA)
        crop = data.crop_size
        return default_crop(scene, crop, rng, data.trimap_passes) if is_default else mmagic_crop(scene, crop, rng)


@dataclass(frozen=True)
class ValidationCrops(WholeMattes):
    """The default network's validation: training's crops without jitter, and here the same ones every time."""

    def sample(self, index: int, seeds: Seeds) -> Sample:
        scene, trimap = self._crop(index, seeds.at(index).rng())
        return whole_image(scene.picture(), trimap, None) | {"truth": scene.alpha}


@dataclass(frozen=True)
class MatteCrops(WholeMattes):
    with_layers: bool  # for the compositional loss

    def sample(self, index: int, seeds: Seeds) -> Sample:
        rng = seeds.at(index).rng()
        scene, trimap = self._crop(index, rng)
        seen = (
            jitter_colours(scene.picture(), JITTER, rng, hue=False)
            if self.data.recipe == "default"
            else scene.picture()
        )
        return training_sample(scene, seen, trimap, self.with_layers)


def training_sample(scene: Scene, seen: Array, trimap: Array, with_layers: bool) -> Sample:
    """`seen` is the image that the network is shown."""
    sample = {
        "input": network_input(seen, trimap),
        "alpha": torch.from_numpy(scene.alpha / np.float32(255)),
        "unknown": torch.from_numpy(trimap == UNKNOWN),
    }
    layers = {"foreground": scene.foreground, "background": scene.background, "image": scene.picture()}
    if with_layers:
        sample |= {name: torch.from_numpy(rgb / np.float32(255)).permute(2, 0, 1) for name, rgb in layers.items()}
    return sample


def network_input(rgb: Array, trimap: Array) -> Tensor:
    """[4, H, W]. Unknown is 128/255, not a half."""
    return torch.from_numpy(np.concatenate([normalise(rgb), trimap[None] / np.float32(255)]))


def input_size(size: Size, resize: Resize) -> Size:
    """The size at which the network sees a whole image."""
    height, width = resized_size(size, resize)
    return max(SMALLEST_SIDE, height), max(SMALLEST_SIDE, width)


def whole_image(rgb: Array, trimap: Array, resize: Resize) -> Sample:
    """An image and its trimap, of any size -> the network's input, and both as they were."""
    height, width = input_size(rgb.shape[:2], resize)
    seen = (
        cv2.resize(rgb, (width, height), interpolation=cv2.INTER_AREA),
        cv2.resize(trimap, (width, height), interpolation=cv2.INTER_NEAREST_EXACT),
    )
    return {"input": network_input(*seen), "photo": rgb, "trimap": trimap}


def restore(alpha: Tensor, trimap: Array) -> Array:
    """The network's [H, W] output -> float32 alpha at the trimap's size."""
    return cv2.resize(alpha.float().numpy(), trimap.shape[::-1], interpolation=cv2.INTER_LINEAR)
