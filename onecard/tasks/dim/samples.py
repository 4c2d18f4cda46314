"""Scenes as the networks take them: augmented crops for training, whole images for the official metrics."""

import cv2
import numpy as np
import torch
from torch import Tensor

from onecard.data.images import Array, Resize, Size, jitter_colours, normalise, resized_size
from onecard.data.matting.sample import Furball
from onecard.data.matting.scene import Files, Scene
from onecard.data.matting.transforms import JITTER, default_crop, mmagic_crop
from onecard.data.matting.trimaps import UNKNOWN, mmagic_trimap, with_known
from onecard.models.dim.pooling import SMALLEST_SIDE
from onecard.tasks.dim.config import MattingData
from onecard.trainer.task import Sample

MatteSource = Files | Furball  # where a scene comes from


def whole_matte(source: MatteSource, rng: np.random.Generator, data: MattingData) -> Sample:
    """Read a whole image, composited the official way, with its truth."""
    scene, trimap = source.read(), source.given_trimap()
    if trimap is None:
        trimap = mmagic_trimap(scene.alpha, rng)
    return whole_image(scene.picture(), trimap, data.resize) | {"truth": scene.alpha}


def validation_crop(source: MatteSource, rng: np.random.Generator, data: MattingData) -> Sample:
    """Read a crop for the default network's validation. It is like one of training's, but without jitter."""
    scene, trimap = _crop(source, rng, data)
    return whole_image(scene.picture(), trimap, None) | {"truth": scene.alpha}


def training_crop(source: MatteSource, rng: np.random.Generator, data: MattingData, with_layers: bool) -> Sample:
    """Read an augmented crop. `with_layers` adds what the compositional loss needs."""
    scene, trimap = _crop(source, rng, data)
    seen = scene.picture()
    if data.recipe == "default":
        seen = jitter_colours(seen, JITTER, rng, hue=False)
    return training_sample(scene, seen, trimap, with_layers)


def _crop(source: MatteSource, rng: np.random.Generator, data: MattingData) -> tuple[Scene, Array]:
    """Return a random crop of a scene, and its trimap."""
    is_default, crop = data.recipe == "default", data.crop_size
    scene = source.read(rng if is_default else None)
    scene = scene.resized(resized_size(scene.alpha.shape[:2], data.resize), cv2.INTER_AREA)
    return default_crop(scene, crop, rng, data.trimap_passes) if is_default else mmagic_crop(scene, crop, rng)


def training_sample(scene: Scene, seen: Array, trimap: Array, with_layers: bool) -> Sample:
    """Return a crop as tensors. `seen` is the image that the network is shown."""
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
    """Return the network's [4, H, W] input. The trimap's unknown level is 128/255, not a half."""
    return torch.from_numpy(np.concatenate([normalise(rgb), trimap[None] / np.float32(255)]))


def input_size(size: Size, resize: Resize) -> Size:
    """Return the size at which the network sees a whole image."""
    height, width = resized_size(size, resize)
    return max(SMALLEST_SIDE, height), max(SMALLEST_SIDE, width)


def whole_image(rgb: Array, trimap: Array, resize: Resize) -> Sample:
    """Return the network's input for an image and its trimap of any size, along with both as they were."""
    height, width = input_size(rgb.shape[:2], resize)
    seen = (
        cv2.resize(rgb, (width, height), interpolation=cv2.INTER_AREA),
        cv2.resize(trimap, (width, height), interpolation=cv2.INTER_NEAREST_EXACT),
    )
    return {"input": network_input(*seen), "photo": rgb, "trimap": trimap}


def restore(alpha: Tensor, trimap: Array) -> Array:
    """Return the network's [H, W] output as float32 alpha at the trimap's size."""
    return cv2.resize(alpha.float().numpy(), trimap.shape[::-1], interpolation=cv2.INTER_LINEAR)


def final_matte(outputs: Tensor, trimap: Array) -> Array:
    """Return the 8-bit matte of a batch of one image. Sizes vary, so whole images are never batched."""
    return with_known(np.rint(255 * np.nan_to_num(restore(outputs[0], trimap))).astype(np.uint8), trimap)
