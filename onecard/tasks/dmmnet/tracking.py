"""Following a video's objects a frame at a time, so that memory does not grow with its length."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import cv2
import numpy as np
import torch

from onecard.data.images import Array, Size, normalise, resize, resize_ids
from onecard.data.video.masks import objects_in
from onecard.data.video.metrics import Scores, frame_scores, region_similarity
from onecard.data.video.proposals import Detections, from_truth, pasted
from onecard.data.video.video import Video
from onecard.messages import UserError
from onecard.trainer.task import Infer, Inputs

Propose = Callable[[Video, str], Detections]
_PICTURED = 4  # frames


@dataclass(frozen=True)
class Tracked:
    frame: str
    photo: Array
    ids: Array  # at the photo's size
    truth: Array | None
    followed: list[int]  # the objects that were predicted, not given


def track(video: Video, propose: Propose, infer: Infer, size: Size) -> Iterator[Tracked]:
    """Yield each frame's objects.

    An object starts where an annotation first shows it. No other use is made of the annotations.
    """
    if not video.annotations:
        raise UserError(f"The video {video.name} has no mask to start from. Add a PNG with its first frame's name.")
    objects: list[int] = []
    state: Inputs = {"first_masks": torch.empty(0, *size), "previous": torch.empty(0, *size)}
    for frame in video.frames:
        photo, truth, followed = video.image(frame), video.ids(frame), list(objects)
        may_start = video.late_objects or not objects
        new = [id_ for id_ in objects_in(truth) if id_ not in objects] if truth is not None and may_start else []
        objects += new
        ids = np.zeros(photo.shape[:2], np.uint8)
        if objects:
            small = np.zeros(size, np.uint8) if truth is None else resize_ids(truth, size)
            starting = from_truth(small == np.array(new, int)[:, None, None])
            given = torch.from_numpy(starting.masks)
            offered = pasted(propose(video, frame), size).suppressed()
            state |= {key: torch.cat([state[key], given]) for key in ("first_masks", "previous")}
            inputs = {
                "image": normalise(resize(photo, size)),
                "boxes": offered.boxes,
                "proposals": offered.masks,
                "first_boxes": starting.boxes,
            }
            tensors = {key: torch.from_numpy(each) for key, each in inputs.items()}
            probabilities, state["templates"], state["hidden"] = infer(state | tensors)
            predicted = probabilities[: len(followed)]  # a starting object's only warms its states up
            state["previous"] = torch.cat([predicted, given])
            ids = _most_likely(predicted.numpy(), followed, ids.shape)
        if new and truth is not None:
            ids = np.where(np.isin(truth, new), truth, ids)
        yield Tracked(frame, photo, ids, truth, followed)
    if not objects:
        raise UserError(f"The masks of the video {video.name} are empty. Mark each object with a number above 0.")


def _most_likely(probabilities: Array, objects: list[int], size: tuple[int, ...]) -> Array:
    """Return each pixel's most likely object, or 0 where none is above a half."""
    best, ids = np.full(size, 0.5), np.zeros(size, np.uint8)
    for probability, id_ in zip(probabilities, objects, strict=True):
        enlarged = cv2.resize(probability, size[::-1], interpolation=cv2.INTER_LINEAR)
        ids[enlarged > best] = id_
        best = np.maximum(best, enlarged)
    return ids


@dataclass
class Scored:
    """A tracked video's scores, by object."""

    objects: dict[int, Scores]
    unmoved: dict[int, list[float]]  # J of the given mask
    pictured: list[Tracked]


def scored(video: Video, frames: Iterator[Tracked]) -> Scored:
    """Score a tracked video. As in DAVIS, the last frame is left out, and the one in which an object is given."""
    result, last = Scored(defaultdict(list), defaultdict(list), []), len(video.frames) - 1
    pictured = np.linspace(0, last, _PICTURED).round().tolist()
    given: dict[int, Array] = {}
    before = np.empty(0)
    for time, each in enumerate(frames):
        given |= {id_: before == id_ for id_ in each.followed if id_ not in given}  # it started one frame earlier
        before = each.ids
        if each.truth is not None and time < last:
            for id_ in each.followed:
                result.objects[id_].append(frame_scores(each.ids == id_, each.truth == id_))
                unmoved = resize_ids(given[id_].view(np.uint8), each.truth.shape) > 0  # frames may differ in size
                result.unmoved[id_].append(region_similarity(unmoved, each.truth == id_))
        if time in pictured:
            result.pictured.append(each)
    return result
