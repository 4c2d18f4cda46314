"""`onecard predict` for videos: which ones the arguments mean, and what is written for each frame."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import nn

from onecard.data.files import describe
from onecard.data.images import Array, ImageFile, Reading
from onecard.data.results import Results
from onecard.data.tree import Tree
from onecard.data.video.layouts import find_videos, first_of_each_name, name_apart
from onecard.data.video.masks import overlay, with_palette
from onecard.data.video.video import Video, in_order, videos_in
from onecard.messages import UserError, log, some
from onecard.tasks.dmmnet.config import DMMNetConfig, VideoData
from onecard.tasks.dmmnet.detection import Detecting, store_of
from onecard.tasks.dmmnet.tracking import track
from onecard.trainer.task import Infer, Task, files_by_stem

_USAGE = "Give FRAMES MASK (a folder of frames, then the first mask or a folder of masks), or one data set's folder."


class VideoPredictions(Task[DMMNetConfig]):
    """The methods of `DMMNetTask` that predict."""

    images_in_a_prediction = 2

    def predict_one(self, model: nn.Module, infer: Infer, frames: Sequence[ImageFile], mask: ImageFile) -> Array:
        """Return each pixel's object in each frame, [T, H, W], given the first frame's."""
        numbered = {str(time): each for time, each in enumerate(frames)}
        video = Video("given", numbered, {"0": mask}, is_given=True, reading=self.reading)
        detect = vars(self).setdefault("_detect", Detecting(self.config.proposals, next(model.parameters()).device))
        return np.stack([each.ids for each in track(video, detect, infer, self.config.data.size)])

    def predict(self, model: nn.Module, infer: Infer, files: Sequence[Path], out: Path) -> list[Path]:
        data, proposals, submission = self.config.data, self.config.proposals, {}
        store = store_of(proposals, Tree.of(files[0]))
        detect = Detecting(proposals, next(model.parameters()).device)
        videos = _videos_in(files, data.name, self.reading)
        top = "" if data.name == "davis" else "Annotations/"  # DAVIS's evaluator refuses an archive with one top folder
        with Results(out) as results:
            for video in videos:
                for each in track(video, store.read if store.file_of(video) else detect, infer, data.size):
                    name = f"{video.name}/{each.frame}"
                    mask = results.write(f"Annotations/{name}.png", with_palette(each.ids), of=video.name)
                    submission[f"{top}{name}.png"] = mask
                    results.write(f"overlays/{name}.jpg", overlay(each.photo, each.ids), of=video.name)
                log.info(f"{video.name}: {len(video.frames)} frame(s) -> {out / 'Annotations' / video.name}")
            results.submit(submission)
        return results.written


def _videos_in(files: Sequence[Path], data_name: str, reading: Reading) -> list[Video]:
    """Return the videos that the command's paths mean.

    Of a data set, that is the test split, or else the validation split, or else all.
    """
    if len(files) == 1:
        rows = find_videos(tree := Tree.of(files[0]), VideoData(name=data_name))
        (name_apart if data_name == "folder" else first_of_each_name)(tree, rows)
        splits = ([row for row in rows if row["split"] == split] for split in ("test", "val", "train"))
        videos = videos_in(tree.root, next(filter(None, splits), []))
    elif len(files) == 2:
        video = read_video(files[0].resolve().name, *files)
        videos = [video] if video.frames else []
    else:
        raise UserError(f"predict was given {len(files)} paths. {_USAGE}")
    if not videos:
        raise UserError(f"There is no video in {files[0]}, which holds {describe(files[0])}. {_USAGE}")
    return [replace(video, is_given=True, reading=reading) for video in videos]


def read_video(name: str, images: Path, masks: Path) -> Video:
    """Return the video in a folder of frames.

    `masks` is a folder or one file. One file is the mask of the frame of its name, or else of the first frame.
    """
    frames, given = in_order(files_by_stem(images)), files_by_stem(masks)
    if strays := [str(path) for stem, path in given.items() if stem not in frames]:
        raise UserError(f"The video {name} has no frame for {some(strays, 2)}. Name each mask as its frame.")
    return Video(
        name,
        frames,
        given if masks.is_dir() else {masks.stem if masks.stem in frames else next(iter(frames), ""): masks},
    )
