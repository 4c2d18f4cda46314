"""`onecard predict` for stereo: which pairs the arguments mean, and where each result goes."""

import zipfile
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from onecard.data.files import describe
from onecard.data.images import Array, write_image
from onecard.data.pfm import write_pfm
from onecard.data.pictures import heat_map
from onecard.data.stereo.layouts import KITTI_FOLDERS, find_kitti, find_plain, find_scenes, matched_views
from onecard.data.stereo.pair import PNG_STEPS, Pair, read_views
from onecard.messages import UserError, log, notice

_USAGE = "Give LEFT RIGHT (two images or two folders, as often as you like), or one data set's folder."
# The folder of a KITTI left view -> where that benchmark's submission holds the result.
_SUBMISSION_FOLDERS = {"image_2": "disp_0", "colored_0": "."}


def predict_pairs(match: Callable[[Array, Array], Array], files: Sequence[Path], out: Path, form: str) -> list[Path]:
    written, submission = [], []
    for pair in _pairs_in(files):
        disparity = match(*read_views(pair))
        kitti_folder = _SUBMISSION_FOLDERS.get(pair.left.parent.name) if form != "pfm" else None
        if kitti_folder:
            result = _write_png(out / kitti_folder / f"{pair.name}.png", disparity)
            submission.append(result)
        elif _wants_pfm(form, pair, disparity):
            result = out / f"{pair.name}_disparity.pfm"
            write_pfm(result, disparity)
        else:
            result = _write_png(out / f"{pair.name}_disparity.png", disparity)
        preview = out / f"{pair.name}_preview.png"
        write_image(preview, heat_map(disparity, top=max(1.0, float(np.percentile(disparity, 99)))))
        log.info(f"{pair.left}: {disparity.min():.1f} to {disparity.max():.1f} px -> {result}")
        written += [result, preview]
    if submission:
        written.append(out / "submission.zip")
        with zipfile.ZipFile(written[-1], "w") as archive:
            for result in submission:
                archive.write(result, result.relative_to(out).as_posix())
    return written


def _wants_pfm(form: str, pair: Pair, disparity: Array) -> bool:
    if form != "auto":
        return form == "pfm"
    return pair.left.stem == "im0" or disparity.max() >= 2**16 / PNG_STEPS  # Middlebury and ETH3D take PFM


def _write_png(path: Path, disparity: Array) -> Path:
    """KITTI's format. 0 would mean missing, so the least value is 1."""
    steps = np.floor(disparity * PNG_STEPS)
    if steps.max() >= 2**16:
        notice(f"{path} is clipped: a 16-bit PNG ends at 256 px. predict.format=pfm keeps every value.")
    write_image(path, steps.clip(1, 2**16 - 1).astype(np.uint16))
    return path


def _pairs_in(files: Sequence[Path]) -> list[Pair]:
    if len(files) == 1 and files[0].is_dir():
        pairs = _data_set(files[0])
    elif len(files) % 2:
        raise UserError(f"Stereo needs pairs, and {files[-1]} has no partner. {_USAGE}")
    else:
        pairs = [pair for left, right in zip(files[::2], files[1::2], strict=True) for pair in _views(left, right)]
    if not pairs:
        raise UserError(f"There is no stereo pair in {files[0]}, which holds {describe(files[0])}. {_USAGE}")
    uses = Counter(pair.name for pair in pairs)
    return [pair if uses[pair.name] == 1 else replace(pair, name=f"{i}_{pair.name}") for i, pair in enumerate(pairs, 1)]


def _views(left: Path, right: Path) -> list[Pair]:
    if left.is_dir() != right.is_dir():
        raise UserError(f"One of {left} and {right} is a folder and the other is not. {_USAGE}")
    if left.is_dir():
        is_kitti = left.name in _SUBMISSION_FOLDERS
        return [Pair(*view) for view in matched_views(left, right) if not (is_kitti and view[0].endswith("_11"))]
    return [Pair(left.resolve().parent.name if left.stem == "im0" else left.stem, left, right)]


def _data_set(root: Path) -> list[Pair]:
    kitti = [pair for name in KITTI_FOLDERS for pair in find_kitti(root, name, testing=True) or find_kitti(root, name)]
    return kitti + find_scenes(root) + [pair for pairs in find_plain(root).values() for pair in pairs]
