"""`onecard predict` for FD-GAN: each given person, drawn in each given pose."""

from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

import numpy as np
import torch
from torch import Tensor, nn

from onecard.data.images import Array, denormalise, image_size, normalise, read_rgb, resize
from onecard.data.pictures import grid, heat_map
from onecard.data.reid.poses import Pose, read_keypoints
from onecard.data.results import Results, distinct, images_in
from onecard.messages import UserError, notice
from onecard.models.fdgan.layers import NOISE, SIZE
from onecard.tasks.fdgan.samples import pose_inputs, pose_maps
from onecard.tasks.reid.task import ReIDTask
from onecard.trainer.task import Infer, Seeds, files_by_stem, subfolder

_POSE_SUFFIXES = (".txt", ".json")
_MOST_ON_THE_SHEET = 12  # people, and poses


def pose_picture(pose: Mapping[str, Tensor]) -> Array:
    return heat_map(pose_maps(pose).amax(0).numpy(), 1)


class DrawingPredictions(ReIDTask):
    """The method of `FDGANTask` that predicts. Without a pose file it ranks, as `ReIDTask` does."""

    def predict(self, model: nn.Module, infer: Infer, files: Sequence[Path], out: Path) -> list[Path]:
        pose_files = [file for file in files if file.suffix.lower() in _POSE_SUFFIXES]
        if not pose_files:
            return super().predict(model, infer, files, out)
        people = images_in([file for file in files if file not in pose_files])
        if not people:
            raise UserError("There is nobody to draw. Give pictures of people beside the pose files.")
        pose_names, poses = zip(*(each for file in pose_files for each in _poses_in(file, people[0])), strict=True)
        noise = torch.from_numpy(Seeds(self.config.seed).at("noise").rng().standard_normal(NOISE, np.float32))

        rows = [[np.full((*SIZE, 3), 255, np.uint8), *map(pose_picture, poses)]]
        with Results(out) as results:
            for person, name in zip(people, distinct([path.stem for path in people]), strict=True):
                row = [resize(read_rgb(person, self.reading.bits), SIZE)]
                for pose_name, pose in zip(distinct(pose_names), poses, strict=True):
                    _, drawn = infer(pose | {"image": torch.from_numpy(normalise(row[0]))[None], "noise": noise})
                    row.append(denormalise(drawn[0].numpy()))
                    results.write(f"{name}_in_{pose_name}.png", row[-1], of=name)
                if len(rows) <= _MOST_ON_THE_SHEET:
                    rows.append(row)
            columns = 1 + min(len(poses), _MOST_ON_THE_SHEET)
            results.write("sheet.png", grid([picture for row in rows for picture in row[:columns]], columns))
        return results.written


def _poses_in(file: Path, person: Path) -> list[tuple[str, dict[str, Tensor]]]:
    """Return the poses in a file, each with its name.

    Landmarks are in the pixels of their own image, which is looked for beside them and in images/.
    """
    folders = file.parent, subfolder(file.parent, "images"), subfolder(file.resolve().parent.parent, "images")
    images = {stem: path for folder in filter(None, folders) for stem, path in files_by_stem(folder).items()}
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
