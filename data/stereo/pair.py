"""One stereo pair's files, and how to read them. In every map that is returned, unknown disparity is +inf."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onecard.data.images import Array, is_16_bit, open_image, read_rgb, require_same_size
from onecard.data.pfm import read_pfm
from onecard.messages import UserError, notice_once

PNG_STEPS = 256  # a 16-bit PNG holds disparity in 1/256 px, and 0 for unknown


@dataclass(frozen=True, slots=True)
class Pair:
    name: str
    left: Path
    right: Path
    disparity: Path | None = None
    noc_disparity: Path | None = None  # KITTI: the truth at non-occluded pixels
    noc_mask: Path | None = None  # Middlebury, ETH3D: 255 at non-occluded pixels
    objects: Path | None = None  # KITTI 2015: above 0 on the foreground
    ndisp: int | None = None  # Middlebury, ETH3D: a bound on the disparity
    own_name: str | None = None  # in a user's folder, where 0 is unknown in float maps too


@dataclass(frozen=True)
class Truth:
    """All that a pair is scored against; each map is [H, W]."""

    disparity: Array
    noc_disparity: Array | None = None
    foreground: Array | None = None
    ndisp: int | None = None


def read_pair(pair: Pair) -> tuple[Array, Array, Truth]:
    """The two views as 8-bit RGB, and the truth."""
    if pair.disparity is None:
        raise UserError(f"{pair.left} has no true disparity, so it serves `onecard predict` only.")
    left = read_rgb(pair.left)

    def checked(path: Path, values: Array) -> Array:
        require_same_size({pair.left: left, path: values})
        return values

    right = checked(pair.right, read_rgb(pair.right))
    disparity = checked(pair.disparity, read_disparity(pair.disparity, pair.own_name is not None))
    noc = foreground = None
    if pair.noc_disparity:
        noc = checked(pair.noc_disparity, read_disparity(pair.noc_disparity))
    if pair.noc_mask:
        noc = np.where(checked(pair.noc_mask, read_rgb(pair.noc_mask)[..., 0]) == 255, disparity, np.float32("inf"))
    if pair.objects:
        labels = checked(pair.objects, np.atleast_3d(np.asarray(open_image(pair.objects))))
        foreground = labels[..., 0] > 0
    return left, right, Truth(disparity, noc, foreground, pair.ndisp)


def read_disparity(path: Path, zero_is_unknown: bool = False) -> Array:
    """A PFM, a .npy or .npz array, a float TIFF or a 16-bit PNG, as float32 pixels."""
    suffix = path.suffix.lower()
    if suffix == ".pfm":
        values = read_pfm(path)
    elif suffix in (".npy", ".npz"):
        values = _read_array(path)
    else:
        image = open_image(path)
        if not (is_16_bit(image) or image.mode == "F"):
            raise UserError(
                f"{path} is an 8-bit or colour image, so its scale is unknown. "
                f"Save disparity as a 16-bit grey PNG (pixels x {PNG_STEPS}, 0 for unknown), as PFM or as .npy."
            )
        values, zero_is_unknown = np.asarray(image) / (1 if image.mode == "F" else PNG_STEPS), True
    if values.ndim != 2:
        raise UserError(f"{path} has shape {list(values.shape)}, but a disparity map has one channel. Convert it.")
    finite = values[np.isfinite(values)]
    negative, positive = finite[finite < 0], finite[finite > 0]
    if negative.size and (not positive.size or (negative.size > positive.size and np.ptp(negative))):  # not a marker
        raise UserError(f"{path} holds mostly negative disparities. Negate them: left (x, y) matches right (x - d, y).")
    if zero_is_unknown and not positive.size:
        notice_once(f"A disparity map in {path.parent} has no value above 0, so all its pixels are unknown.")
    elif zero_is_unknown and (positive.max() <= 1 or positive.min() > max(values.shape[1], 4 * PNG_STEPS)):
        raise UserError(
            f"{path} holds {positive.min():g} to {positive.max():g} px, so it is on another scale. Save pixels as PFM "
            f"or .npy, or pixels x {PNG_STEPS} in a 16-bit PNG."
        )
    known = np.isfinite(values) & (values > 0 if zero_is_unknown else True)
    return np.where(known, values, np.inf).astype(np.float32)


def _read_array(path: Path) -> Array:
    try:
        with path.open("rb") as file:
            content = np.load(file)
            return (content if isinstance(content, np.ndarray) else content[content.files[0]]).astype(np.float32)
    except Exception as error:  # a damaged file can make the reader fail in any way
        raise UserError(f"{path} is damaged or is not a NumPy array ({error}). Write it again.") from error
