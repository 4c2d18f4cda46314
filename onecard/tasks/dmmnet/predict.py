"""`onecard predict` for videos: which ones the arguments mean, and what is written for each frame."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from onecard.data.files import describe
from onecard.data.results import Results
from onecard.data.video.catalogue import look_for_videos
from onecard.data.video.masks import overlay, with_palette
from onecard.data.video.video import Video, read_video
from onecard.messages import UserError, log
from onecard.tasks.dmmnet.tracking import Tracked

_USAGE = "Give FRAMES MASK (a folder of frames, then the first mask or a folder of masks), or one data set's folder."


def videos_in(files: Sequence[Path], data_name: str) -> list[Video]:
    """Of a data set, the test split if it has one, or else the validation split, or else all."""
    if len(files) == 1:
        splits = look_for_videos(files[0], data_name)
        videos = splits["test"] or splits["val"] or splits["train"]
    elif len(files) == 2:
        video = read_video(files[0].resolve().name, *files)
        videos = [video] if video.frames else []
    else:
        raise UserError(f"predict was given {len(files)} paths. {_USAGE}")
    if not videos:
        raise UserError(f"There is no video in {files[0]}, which holds {describe(files[0])}. {_USAGE}")
    return [replace(video, is_lenient=True) for video in videos]


def predict_videos(
    track: Callable[[Video], Iterator[Tracked]], videos: Sequence[Video], out: Path, data_name: str
) -> list[Path]:
    top = "" if data_name == "davis" else "Annotations/"  # DAVIS's evaluator refuses an archive with one top folder
    with Results(out) as results:
        submission = {}
        for video in videos:
            for each in track(video):
                name = f"{video.name}/{each.frame}.png"
                submission[top + name] = results.write(f"Annotations/{name}", with_palette(each.ids), of=video.name)
                results.write(f"overlays/{video.name}/{each.frame}.jpg", overlay(each.photo, each.ids), of=video.name)
            log.info(f"{video.name}: {len(video.frames)} frame(s) -> {out / 'Annotations' / video.name}")
        results.submit(submission)
    return results.written
