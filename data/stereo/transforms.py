"""Resizing and padding that keep a pair rectified and its disparity true."""

import cv2
import numpy as np

from onecard.data.images import Array, Size


def resize_view(rgb: Array, size: Size) -> Array:
    return cv2.resize(rgb, size[::-1], interpolation=cv2.INTER_AREA if size[1] < rgb.shape[1] else cv2.INTER_LINEAR)


def resize_disparity(disparity: Array, size: Size, dense: bool) -> Array:
    """Resize a map, and scale its values with the width.

    Truth has holes, which must not spread, so only `dense` maps are blended.
    """
    resized = cv2.resize(disparity, size[::-1], interpolation=cv2.INTER_LINEAR if dense else cv2.INTER_NEAREST_EXACT)
    return resized * np.float32(size[1] / disparity.shape[1])


def pad_top_right(array: Array, size: Size, value: float = 0) -> Array:
    """Pad a [C, H, W] array to at least `size`, on the sides that the authors pad."""
    rows, columns = (max(0, wanted - side) for wanted, side in zip(size, array.shape[1:], strict=True))
    return np.pad(array, [(0, 0), (rows, 0), (0, columns)], constant_values=value)
