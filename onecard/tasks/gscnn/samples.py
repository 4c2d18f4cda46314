"""Scenes as Gated-SCNN takes them: augmented crops with their targets and noise, or whole images."""

import numpy as np
import torch
from torch import Tensor

from onecard.data.images import Array, jitter_colours, normalise, resized_size
from onecard.data.segmentation import transforms
from onecard.data.segmentation.classes import IGNORE
from onecard.data.segmentation.scene import SceneFiles
from onecard.data.segmentation.streets import Street
from onecard.models.gscnn.canny import canny_map
from onecard.tasks.gscnn.config import GatedSCNNConfig
from onecard.tasks.gscnn.views import whole_image
from onecard.trainer.task import Sample

NOISE_LEVELS = 2**16  # there is a draw for each class at each pixel, so they travel as int16


def as_uniform(noise: Tensor, dtype: torch.dtype) -> Tensor:
    """Turn a sample's `noise` into the middles of equal steps between 0 and 1."""
    return (noise.to(dtype) + (NOISE_LEVELS + 1) / 2) / NOISE_LEVELS


def whole_scene(scene: SceneFiles | Street, rng: np.random.Generator, config: GatedSCNNConfig) -> Sample:
    """Read a whole image with its truth."""
    rgb, labels = scene.read()
    return whole_image(rgb, config) | {"truth": labels}


def training_crop(
    scene: SceneFiles | Street, rng: np.random.Generator, config: GatedSCNNConfig, classes: int
) -> Sample:
    """Read a crop with the published augmentation: scale, pad, crop, flip, colour jitter and blur."""
    data, crop = config.data, config.data.crop_size
    rgb, labels = scene.read()
    scale = rng.uniform(data.scale_range[0], data.scale_range[1])
    height, width = (max(1, int(side * scale)) for side in resized_size(labels.shape, data.resize))
    corner = transforms.random_corner((height, width), crop, rng)
    rgb, labels = transforms.scaled_crop(rgb, labels, (height, width), corner, crop)
    if rng.random() < 0.5:
        rgb, labels = rgb[:, ::-1].copy(), labels[:, ::-1].copy()
    rgb = transforms.random_blur(jitter_colours(rgb, data.jitter, rng), rng)
    noise = rng.integers(-NOISE_LEVELS // 2, NOISE_LEVELS // 2, (classes, *crop), np.int16)
    return training_sample(torch.from_numpy(normalise(rgb)), labels, torch.from_numpy(noise), config)


def training_sample(image: Tensor, labels: Array, noise: Tensor, config: GatedSCNNConfig) -> Sample:
    """Complete a normalised [3, H, W] image, its [H, W] labels and [K, H, W] noise with what follows from them."""
    targets = config.data.edge_targets
    skip_first_class = targets == "released" or (targets == "auto" and config.data.name == "cityscapes")
    edges = transforms.edge_target(labels, skip_first_class, skip_first_class or config.data.edges_at_padding)
    return {
        "image": image,
        "canny": canny_map(image, config.model.canny),
        "labels": torch.from_numpy(labels.clip(IGNORE)),
        "edges": torch.from_numpy(edges)[None],
        "noise": noise,
    }
