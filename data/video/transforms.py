"""The published augmentation: a random affine map for each frame, with nearest sampling and repeated borders."""

import numpy as np

from onecard.data.images import Array, Size


def random_warp(size: Size, rng: np.random.Generator) -> Array:
    """Return a random warp, [H, W]: for each pixel of the result, the flat index of the pixel that it is taken from."""
    turn, slant = np.radians(rng.uniform(-10, 10)), np.radians(rng.uniform(-0.1, 0.1))
    shift, zoom = rng.uniform(-0.1, 0.1, 2) * size, rng.uniform(0.7, 1.4, 2)
    rotation = np.array([[np.cos(turn), -np.sin(turn)], [np.sin(turn), np.cos(turn)]])
    shear = np.array([[1, -np.sin(slant)], [0, np.cos(slant)]])
    centre = (np.array(size) - 1) / 2
    places = np.indices(size).transpose(1, 2, 0) - centre
    sources = np.rint(((places * zoom) @ shear.T + shift) @ rotation.T + centre).astype(np.intp)
    return np.ravel_multi_index((sources[..., 0], sources[..., 1]), size, mode="clip")


def warped(maps: Array, warp: Array) -> Array:
    """Apply a warp to maps of [..., H, W]."""
    return maps.reshape(*maps.shape[:-2], warp.size).take(warp, axis=-1)
