"""Stereo pairs as PSMNet takes them: random crops for training, whole padded views for everything else."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from onecard.data.images import Array, Resize, Size, normalise, random_window, resized_size
from onecard.data.seeds import Seeds
from onecard.data.stereo.pair import Pair, read_pair
from onecard.data.stereo.transforms import pad_top_right, resize_disparity, resize_view
from onecard.models.psmnet.network import SIZE_MULTIPLE, SMALLEST_SIDE
from onecard.trainer.task.samples import Listed, Sample


@dataclass(frozen=True)
class WholePairs(Listed):
    """Whole pairs with their truth."""

    items: list[Pair]
    resize: Resize

    def name(self, index: int) -> str:
        return str(self.items[index].left)

    def sample(self, index: int, seeds: Seeds) -> Sample:
        left, right, truth = read_pair(self.items[index])
        return whole_views(left, right, self.resize) | {"truth": truth}


@dataclass(frozen=True)
class StereoCrops(WholePairs):
    """The published augmentation: one random crop, shared by both views and the truth."""

    crop: Size
    limit: float  # truth at or above it is not valid

    def sample(self, index: int, seeds: Seeds) -> Sample:
        left, right, truth = read_pair(self.items[index])
        size = resized_size(left.shape[:2], self.resize)
        window = random_window(size, self.crop, seeds.at(index).rng())

        def view(rgb: Array) -> Tensor:
            return torch.from_numpy(pad_top_right(normalise(resize_view(rgb, size)[window]), self.crop))

        cropped = resize_disparity(truth.disparity, size, dense=False)[window]
        disparity = torch.from_numpy(pad_top_right(cropped[None], self.crop, np.inf))
        return {"left": view(left), "right": view(right), "disparity": disparity, "valid": disparity < self.limit}


def padded_size(size: Size) -> Size:
    height, width = (max(SMALLEST_SIDE, side + -side % SIZE_MULTIPLE) for side in size)
    return height, width


def whole_views(left: Array, right: Array, resize: Resize) -> Sample:
    """8-bit views of any size -> the network's inputs, and the sizes that `restore` needs."""
    size = resized_size(left.shape[:2], resize)
    views = {
        name: torch.from_numpy(pad_top_right(normalise(resize_view(rgb, size)), padded_size(size)))
        for name, rgb in (("left", left), ("right", right))
    }
    return views | {"size": size, "photo": left}


def restore(disparity: Tensor, size: Size, photo: Array) -> Array:
    """The network's [1, H, W] output -> disparity at the size of the original left view."""
    unpadded = disparity[0, -size[0] :, : size[1]].float().numpy()
    return resize_disparity(unpadded, photo.shape[:2], dense=True)
