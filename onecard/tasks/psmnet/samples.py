"""Stereo pairs as PSMNet takes them: random crops for training, whole padded views for everything else."""

import numpy as np
import torch
from torch import Tensor

from onecard.data.images import Array, Resize, Size, normalise, random_window, resized_size
from onecard.data.stereo.pair import Pair, read_pair
from onecard.data.stereo.transforms import pad_top_right, resize_disparity, resize_view
from onecard.models.psmnet.network import SIZE_MULTIPLE, SMALLEST_SIDE
from onecard.trainer.task import Inputs, Listed, Sample


class Pairs(Listed):
    """Stereo pairs, which messages call by their left file."""

    def name(self, index: int) -> str:
        return str(self.items[index].left)


def whole_pair(pair: Pair, rng: np.random.Generator, resize: Resize) -> Sample:
    """Read a whole pair with its truth."""
    left, right, truth = read_pair(pair)
    return whole_views(left, right, resize) | {"truth": truth}


def training_crop(pair: Pair, rng: np.random.Generator, resize: Resize, crop: Size, limit: float) -> Sample:
    """Read one random crop of both views and the truth, as published. Truth at or above `limit` is not valid."""
    left, right, truth = read_pair(pair)
    size = resized_size(left.shape[:2], resize)
    window = random_window(size, crop, rng)

    def view(rgb: Array) -> Tensor:
        return torch.from_numpy(pad_top_right(normalise(resize_view(rgb, size)[window]), crop))

    cropped = resize_disparity(truth.disparity, size, dense=False)[window]
    disparity = torch.from_numpy(pad_top_right(cropped[None], crop, np.inf))
    return {"left": view(left), "right": view(right), "disparity": disparity, "valid": disparity < limit}


def padded_size(size: Size) -> Size:
    height, width = (max(SMALLEST_SIDE, side + -side % SIZE_MULTIPLE) for side in size)
    return height, width


def whole_views(left: Array, right: Array, resize: Resize) -> Sample:
    """Return the network's inputs for 8-bit views of any size, and the sizes that `restore` needs."""
    size = resized_size(left.shape[:2], resize)
    views = {
        name: torch.from_numpy(pad_top_right(normalise(resize_view(rgb, size)), padded_size(size)))
        for name, rgb in (("left", left), ("right", right))
    }
    return views | {"size": size, "photo": left}


def restore(inputs: Inputs, outputs: Tensor) -> Array:
    """Return the disparity of a batch of one pair, at the size of its left view. Whole pairs are never batched."""
    height, width = inputs["size"][0]
    unpadded = outputs[0][0, -height:, :width].float().numpy()
    return resize_disparity(unpadded, inputs["photo"][0].shape[:2], dense=True)
