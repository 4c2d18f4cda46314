"""`onecard predict` for FD-GAN: each given person, drawn in each given pose."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PurePosixPath

import numpy as np
from torch import Tensor

from onecard.data.files import files_below, files_by_stem, subfolder
from onecard.data.images import Array, image_size, read_rgb, resize, write_image
from onecard.data.pictures import grid, heat_map
from onecard.data.reid.poses import Pose, read_keypoints
from onecard.messages import UserError, notice
from onecard.models.fdgan.layers import SIZE
from onecard.tasks.fdgan.samples import pose_inputs, pose_maps

POSE_SUFFIXES = (".txt", ".json")
_MOST_ON_THE_SHEET = 12  # people, and poses


def pose_picture(pose: Mapping[str, Tensor]) -> Array:
    return heat_map(pose_maps(pose).amax(0).numpy(), 1)


def draw_people(draw: Callable[[Array, dict[str, Tensor]], Array], files: Sequence[Path], out: Path) -> list[Path]:
    given = [file for file in files if file.suffix.lower() not in POSE_SUFFIXES]
    people = [path for file in given for path in (files_below(file, {out.resolve()}) if file.is_dir() else [file])]
    if not people:
        raise UserError("There is nobody to draw. Give pictures of people beside the pose files.")
    poses = [each for file in files if file not in given for each in _poses_in(file, people[0])]

    written, rows = [], [[np.full((*SIZE, 3), 255, np.uint8), *(pose_picture(pose) for _, pose in poses)]]
    for person, name in zip(people, _distinct([path.stem for path in people]), strict=True):
        row = [resize(read_rgb(person), SIZE)]
        for pose_name, (_, pose) in zip(_distinct([name for name, _ in poses]), poses, strict=True):
            row.append(draw(row[0], pose))
            written.append(out / f"{name}_in_{pose_name}.png")
            write_image(written[-1], row[-1])
        if len(rows) <= _MOST_ON_THE_SHEET:
            rows.append(row)
    columns = 1 + min(len(poses), _MOST_ON_THE_SHEET)
    write_image(out / "sheet.png", grid([picture for row in rows for picture in row[:columns]], columns))
    return [*written, out / "sheet.png"]


def _poses_in(file: Path, person: Path) -> list[tuple[str, dict[str, Tensor]]]:
    """Landmarks are in the pixels of their own image, which is looked for beside them and in images/."""
    folders = file.parent, subfolder(file.parent, "images"), subfolder(file.resolve().parent.parent, "images")
    images = {stem: path for folder in folders for stem, path in files_by_stem(folder).items()}
    found = read_keypoints(file) if file.suffix.lower() == ".json" else {file.name: Pose(file)}
    poses = []
    for name, pose in found.items():
        stem = PurePosixPath(name.replace("\\", "/")).stem
        if stem not in images:
            notice(f"A pose in {file} has no image beside it, so it is taken to be in the pixels of {person}.")
        poses.append((stem, pose_inputs(pose.landmarks(image_size(images.get(stem, person)), SIZE))))
    if not poses:
        raise UserError(f"{file} holds no person's keypoints. Give another pose.")
    return poses


def _distinct(names: list[str]) -> list[str]:
    unique = len({name.lower() for name in names}) == len(names)
    return names if unique else [f"{number}_{name}" for number, name in enumerate(names, 1)]
