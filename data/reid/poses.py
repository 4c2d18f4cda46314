"""Landmarks and pose maps. Landmarks are [18, 2] rows and columns in OpenPose's order, and -1 where missing."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy.ndimage import gaussian_filter1d

from onecard.data.files import describe, holding, read_json, read_rows
from onecard.data.images import Array
from onecard.data.reid.people import Shot
from onecard.data.tree import IMAGE, Tree, folder_of
from onecard.messages import UserError, notice, some

POINTS = 18
FORMAT = "18 lines of `row column` in the image's pixels, with `-1 -1` for a missing point"
_KEYPOINTS = "Each person needs `keypoints` or `pose_keypoints_2d`: x, y and a confidence for 17, 18 or 25 points."
_FROM_COCO = [0, 0, 6, 8, 10, 5, 7, 9, 12, 14, 16, 11, 13, 15, 2, 1, 4, 3]  # the neck, second, is made below
_BEGIN_WITH_COCO = 17, 26, 133, 136  # points: COCO's own, Halpe's, and those of the whole body
_AXES = {"row": 0, "y": 0, "column": 1, "col": 1, "x": 1}
_SHOULDERS = [5, 6]
_LEAST_CONFIDENCE = 0.1


@dataclass(frozen=True, slots=True, eq=False)
class Pose:
    source: Path
    points: Array | None = None  # None for a text file, which is read when it is needed

    def landmarks(self, size: Sequence[int], wanted: Sequence[int]) -> Array:
        """Return the landmarks of an image of `size` after it is stretched to `wanted`."""
        points = _read_lines(self.source) if self.points is None else self.points
        missing, outside = (points < 0).max(1), (points >= size).max(1)
        if (seen := points[~missing]).size and seen.max() <= 1 and (seen % 1).any():
            raise UserError(f"The coordinates in {self.source} run from 0 to 1. Save them in the image's pixels.")
        if self.points is None and outside.any():  # a detector's may well be, but here it hints at swapped axes
            raise UserError(
                f"Point {outside.argmax() + 1} of {self.source} lies outside its image, which is {size[0]} high and "
                f"{size[1]} wide. The file must hold {FORMAT}."
            )
        scaled = (points * np.divide(wanted, size)).astype(int)
        return np.where((missing | outside)[:, None], -1, scaled)


def profiles(landmarks: Array, size: Sequence[int], sigma: float) -> list[Array]:
    """Return arrays of [18, H] and [18, W] whose outer product is the pose map, so the card can draw that later."""
    blurred = (
        gaussian_filter1d((landmarks[:, axis, None] == np.arange(side)).astype(np.float64), sigma, axis=1)
        for axis, side in enumerate(size)
    )
    return [each / np.maximum(each.max(1, keepdims=True), 1e-300) for each in blurred]


def _read_lines(path: Path) -> Array:
    """Read a text file of 18 points. A header may reorder the columns. Commas inside cells are decimal points."""
    points, columns = list[list[float]](), None
    for words in (" ".join(row).lower().replace("\N{MINUS SIGN}", "-").split() for row in read_rows(path)):
        if not (points or columns) and any(word[0].isalpha() and word not in ("nan", "inf") for word in words):
            axes = {_AXES[word]: at for at, word in enumerate(words) if word in _AXES}
            columns = [axes[0], axes[1]] if len(axes) == 2 else None
            continue
        try:
            row, column = (float(words[at].replace(",", ".")) for at in columns or range(len(words)))
        except (ValueError, IndexError):
            raise UserError(f"{path} has the line '{' '.join(words)[:60]}', but must hold {FORMAT}.") from None
        points.append([row, column])
    if len(points) != POINTS or not (np.abs(points) < 2**31).all():
        raise UserError(f"{path} is not a pose file: it has {len(points)} points, or nan. It must hold {FORMAT}.")
    return np.array(points)


def read_keypoints(path: Path) -> dict[str, Pose]:
    """Return the pose of each image's most confident person, by the image's name.

    The file is COCO's annotations, a list of results in COCO's format, or what OpenPose or MMPose writes for the one
    image that it is named after.
    """
    content, best = read_json(path), dict[str, tuple[float, Pose]]()
    with holding(path, "COCO's or OpenPose's keypoints", _KEYPOINTS):
        content = content if isinstance(content, dict) else {"people": content}
        names = {each["id"]: each["file_name"] for each in content.get("images", ())}
        for entry in content["people" if "people" in content else "annotations"]:
            own = entry.get("image_id", path.stem.removesuffix("_keypoints"))
            name = str(entry.get("file_name") or names.get(own, own))
            triples = _triples_of(entry)
            if (sureness := triples[:, 2].sum() * entry.get("score", 1)) > best.get(name, (0,))[0]:
                best[name] = sureness, Pose(path, _from_triples(triples))
    return {name: pose for name, (_, pose) in best.items()}


def _triples_of(entry: dict[str, Any]) -> Array:
    """Return a person's keypoints as rows of (x, y, confidence)."""
    key = next((each for each in ("pose_keypoints_2d", "pose_keypoints") if each in entry), "keypoints")
    points = np.array(entry[key], np.float64)
    return np.column_stack([points, entry["keypoint_scores"]]) if points.shape[1:] == (2,) else points.reshape(-1, 3)


def _from_triples(triples: Array) -> Array:
    """Convert any known set of keypoints to OpenPose's 18 landmarks."""
    if len(triples) == 25:  # BODY_25 has the middle of the hips ninth, and the feet last
        triples = np.delete(triples, 8, 0)[:POINTS]
    elif len(triples) in _BEGIN_WITH_COCO:
        shoulders, triples = triples[_SHOULDERS], triples[_FROM_COCO]
        triples[1] = *shoulders[:, :2].mean(0), shoulders[:, 2].min()
    elif len(triples) != POINTS:
        raise ValueError(f"{len(triples)} points")
    seen = (triples[:, 2] >= _LEAST_CONFIDENCE) & np.isfinite(triples).all(1)
    return np.where(seen[:, None], triples[:, [1, 0]], -1)


def find_poses(shots: Sequence[Shot], tree: Tree, source: Path | None) -> dict[Shot, Pose]:
    """Return the pose of each image that has one. By default `source` is poses/ or poses.json, anywhere in `tree`."""
    source = source or _default_source(tree)
    if source.is_dir():
        files = Tree.of(source)
        named = {file: Pose(source / file) for file, _ in files.find(r".*\.txt")}
        for file, _ in files.find(r".*\.json"):
            named |= {folder_of(file) + name: pose for name, pose in read_keypoints(source / file).items()}
    else:
        named = read_keypoints(source)
    poses = {_parts(name)[-3:]: pose for name, pose in named.items()}
    folders = {(shot.path.parent.name,) for shot in shots}
    by_stem = {parts[-1]: pose for parts, pose in poses.items() if parts[-2:-1] not in folders}

    found: dict[Pose, Shot] = {}
    for shot in shots:
        parts = _parts(shot.path.as_posix())
        own = (
            poses.get(parts[-3:])
            or poses.get(parts[-2:])
            or by_stem.get(parts[-1])
            or by_stem.get(parts[-1].lstrip("0"))
        )  # COCO's image_id is the file's number
        if own and found.setdefault(own, shot) != shot:
            raise UserError(
                f"{found[own].path} and {shot.path} would share one pose in {source}. Name each pose by its "
                f"folder too, as in {'/'.join(parts[-2:])}."
            )
    if not found:
        raise UserError(f"{source} has no pose for an image such as {shots[0].path}. Give each its image's name.")
    posed = {shot: pose for pose, shot in found.items()}
    if without := [shot.path.name for shot in shots if shot not in posed]:
        notice(f"{len(without):,} image(s) have no pose in {source}, so they are never targets: {some(without, 2)}.")
    return posed


def _parts(name: str) -> tuple[str, ...]:
    """Return the parts of a path without its suffixes. A few of Market-1501's names have two."""
    return tuple(re.sub(rf"(?i)({IMAGE}|\.txt)+$", "", name).replace("\\", "/").split("/"))


def _default_source(tree: Tree) -> Path:
    if found := re.match(r"(.*?/)?poses(/|\.json$)", tree.first("poses(/.*)?/.*") or tree.first("poses.json")):
        return tree.root / found[0]
    raise UserError(
        f"{tree.root} has no poses, which the raw downloads lack.\n  Expected: poses/NAME.txt, with {FORMAT}; or "
        f"poses/NAME_keypoints.json, as OpenPose writes them; or "
        f"poses.json, with COCO keypoints\n  Found: {describe(tree.root)}\nTake the prepared data sets that "
        "github.com/yxgeee/FD-GAN links to, or run a pose estimator and name its output as poses.source."
    )
