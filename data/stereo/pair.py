"""One stereo pair's files, and how to read them. In every map that is returned, unknown disparity is +inf."""

import re
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from onecard.data.files import holding, read_text
from onecard.data.images import Array, Reading, is_16_bit, open_image, opened, require_same_size
from onecard.messages import UserError, notice_once

PNG_STEPS = 256  # a 16-bit PNG holds disparity in 1/256 px, and 0 for unknown
_ARRAYS = ".pfm", ".npy", ".npz"
_SET_THE_SCALE = "Set data.disparity_scale to the number of stored steps that make a pixel."


@dataclass(frozen=True, slots=True)
class Pair:
    name: str
    left: Path
    right: Path
    disparity: Path | None = None
    noc_disparity: Path | None = None  # KITTI: the truth at non-occluded pixels
    noc_mask: Path | None = None  # Middlebury, ETH3D: 255 at non-occluded pixels
    objects: Path | None = None  # KITTI 2015: above 0 on the foreground
    calibration: Path | None = None  # Middlebury, ETH3D: its `ndisp` is a bound on the disparity
    zero_is_unknown: bool = False  # in float maps too, as in a user's folder
    reading: Reading = field(default_factory=Reading)


@dataclass(frozen=True)
class Truth:
    """All that a pair is scored against; each map is [H, W]."""

    disparity: Array
    noc_disparity: Array | None = None
    foreground: Array | None = None
    ndisp: int | None = None


def read_pair(pair: Pair) -> tuple[Array, Array, Truth]:
    """Return the two views as 8-bit RGB, and the truth."""
    if pair.disparity is None:
        raise UserError(f"{pair.left} has no true disparity, so it serves `onecard predict` only.")
    left, right = (pair.reading.rgb(each) for each in (pair.left, pair.right))
    require_same_size({pair.left: left, pair.right: right})

    checked = partial(pair.reading.aligned, pair.left, left)
    scale = pair.reading.disparity_scale
    disparity = checked(pair.disparity, read_disparity(pair.disparity, pair.zero_is_unknown, scale))
    noc = foreground = None
    if pair.noc_disparity:
        noc = checked(pair.noc_disparity, read_disparity(pair.noc_disparity, scale=scale))
    if pair.noc_mask:
        noc = np.where(
            checked(pair.noc_mask, Reading().rgb(pair.noc_mask)[..., 0]) == 255, disparity, np.float32("inf")
        )
    if pair.objects:
        foreground = checked(pair.objects, np.atleast_3d(np.asarray(open_image(pair.objects)))[..., 0]) > 0
    return left, right, Truth(disparity, noc, foreground, _read_ndisp(pair.calibration) if pair.calibration else None)


def _read_ndisp(calibration: Path) -> int | None:
    match = re.search(r"^\s*ndisp\s*=(.*)$", read_text(calibration), re.MULTILINE)
    if match and not match[1].strip().isdecimal():
        raise UserError(f"ndisp={match[1].strip()} in {calibration} is not a whole number. Correct that line.")
    return int(match[1]) if match else None


def read_steps(path: Path) -> tuple[Array, float | None]:
    """Return a map's values as stored, [H, W], and how many steps make a pixel if its format has a convention."""
    if (suffix := path.suffix.lower()) in _ARRAYS:
        values = read_pfm(path) if suffix == ".pfm" else _read_array(path)
        usual = 1
    else:
        values = np.asarray(image := open_image(path))
        usual = 1 if image.mode == "F" else PNG_STEPS * is_16_bit(image)
        values = values[..., 0] if values.ndim == 3 and not np.ptp(values[..., :3], axis=2).any() else values
    if (values := values.squeeze() if values.ndim > 2 else values).ndim != 2:
        raise UserError(f"{path} has shape {list(values.shape)}. Save disparity as one channel, not as colours.")
    return values, usual or None


def read_disparity(path: Path, zero_is_unknown: bool = False, scale: float | None = None) -> Array:
    """Read a PFM, .npy, .npz or grey image as float32 pixels. `scale` is the number of stored steps in a pixel."""
    values, usual = read_steps(path)
    if not (steps := scale or usual):
        raise UserError(f"{path} is an 8-bit image, so its scale is unknown. {_SET_THE_SCALE}")
    values = values / steps
    zero_is_unknown = zero_is_unknown or path.suffix.lower() not in _ARRAYS
    finite = values[np.isfinite(values)]
    negative, positive = finite[finite < 0], finite[finite > 0]
    if negative.size and (not positive.size or (negative.size > positive.size and np.ptp(negative))):  # not a marker
        raise UserError(f"{path} holds mostly negative disparities. Negate them: left (x, y) matches right (x - d, y).")
    if zero_is_unknown and not positive.size:
        notice_once(f"A disparity map in {path.parent} has no value above 0, so all its pixels are unknown.")
    elif zero_is_unknown and not scale and (positive.max() <= 1 or positive.min() > max(values.shape[1], 1024)):
        raise UserError(f"{path} holds {positive.min():g} to {positive.max():g} px: another scale. {_SET_THE_SCALE}")
    known = np.isfinite(values) & (values > 0 if zero_is_unknown else True)
    return np.where(known, values, np.inf).astype(np.float32)


def read_pfm(path: Path) -> Array:
    """Read float32 [H, W]. Only the sign of the header's scale counts: Middlebury writes -0.003922 yet holds pixels."""
    with opened(path) as image, path.open("rb") as file:
        header = b"".join(file.readline(256) for _ in range(3))
        values = np.array(image)
    # Text mode adds a byte to every value that looks like a line's end, which shifts all that follow.
    if values.dtype != np.float32 or not header[-2:-1].strip():
        raise UserError(f"{path} is not a PFM file of one channel, written in binary mode. Write it again.")
    return values


def _read_array(path: Path) -> Array:
    with holding(path, "a NumPy array", "Write it again."), path.open("rb") as file:
        content = np.load(file)
        return (content if isinstance(content, np.ndarray) else content[content.files[0]]).astype(np.float32)
