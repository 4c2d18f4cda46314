"""Videos as DMM-Net takes them: augmented clips for training, whole videos for scoring, and frames for checking."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from onecard.data.images import Array, normalise, resize, resize_ids
from onecard.data.video.masks import tight_boxes
from onecard.data.video.proposals import Proposals, from_truth, pasted
from onecard.data.video.store import Store
from onecard.data.video.synthetic import FromTruth
from onecard.data.video.transforms import random_warp, warped
from onecard.data.video.video import Video
from onecard.messages import UserError, notice, some
from onecard.tasks.dmmnet.config import VideoData
from onecard.trainer.task import Listed, Sample, Samples, Seeds

ProposalSource = Store | FromTruth
CLIP_LENGTH, SLOTS = 3, 5
_ONLINE_LENGTH = 10  # the frames that a video's given ones are repeated to
_SMALLEST_BOX = 3
_MOST_TRIES = 20


class Videos(Listed):
    """Whole videos."""

    def trial(self) -> Sequence[int]:
        """Return all of a tiny split, so that its curve starts before the first step."""
        return range(len(self) if sum(len(video.frames) for video in self.items) <= 50 else 1)


def whole_video(video: Video, rng: np.random.Generator) -> Sample:
    """Return only a video's description. Its frames are read one by one while it is tracked."""
    return {"video": video}


class Frames(Samples):
    """Every frame of some videos, with its mask and its proposals."""

    def __init__(self, videos: Sequence[Video], source: ProposalSource) -> None:
        self.frames, self.source = [(video, frame) for video in videos for frame in video.frames], source

    def __len__(self) -> int:
        return len(self.frames)

    def name(self, index: int) -> str:
        video, frame = self.frames[index]
        return str(video.frames[frame])

    def sample(self, index: int, seeds: Seeds) -> Sample:
        video, frame = self.frames[index]
        return {"photo": video.image(frame), "ids": video.ids(frame), "found": self.source.read(video, frame)}


@dataclass(frozen=True)
class _Reel:
    """What can be trained on in a video."""

    video: Video
    frames: list[str]
    objects: list[int]  # by slot
    shown: frozenset[str]  # the frames that have any of them
    is_crowded: bool  # with more objects than slots

    def repeated(self, least: int) -> "_Reel":
        return replace(self, frames=(self.frames * least)[: max(least, len(self.frames))])


def _reel_of(video: Video, source: ProposalSource) -> _Reel:
    counts, appearances = source.counts(video), video.appearances()
    frames = [frame for frame in video.frames if frame in video.annotations and counts.get(frame)]
    objects = sorted(appearances)[:SLOTS]
    shown = frozenset().union(*(appearances[id_] for id_ in objects))
    return _Reel(video, frames, objects, shown, len(appearances) > SLOTS)


class ClipSamples(Samples):
    def __init__(self, videos: Sequence[Video], source: ProposalSource, data: VideoData) -> None:
        self.source, self.data = source, data
        reels = [reel for video in videos if (reel := _reel_of(video, source)).frames]
        if crowded := [reel.video.name for reel in reels if reel.is_crowded]:
            notice(f"Training uses the first {SLOTS} objects of {some(crowded)}.")
        if data.online:
            reels = [reel.repeated(_ONLINE_LENGTH) for reel in reels]
        elif reels and all(len(reel.frames) < CLIP_LENGTH for reel in reels):
            notice(f"No training video has {CLIP_LENGTH} frames with masks and proposals, so frames are repeated.")
            reels = [reel.repeated(CLIP_LENGTH) for reel in reels]
        self.clips = [
            (reel, start)
            for reel in reels
            for start in range(0, len(reel.frames) - CLIP_LENGTH + 1, CLIP_LENGTH)
            if reel.frames[start] in reel.shown
        ]
        if not self.clips:
            raise UserError(
                "No training video starts with an object's mask and proposals. Check data.root and data.val_fraction."
            )

    def __len__(self) -> int:
        return len(self.clips)

    def name(self, index: int) -> str:
        reel, start = self.clips[index]
        return str(reel.video.frames[reel.frames[start]])

    def sample(self, index: int, seeds: Seeds) -> Sample:
        """Read a clip. If augmentation moves its objects out of the first frame, read another instead."""
        rng = seeds.at(index).rng()
        for _ in range(_MOST_TRIES):
            sample = self._clip(*self.clips[index], rng)
            x0, y0, x1, y1 = tight_boxes(sample["truth"][0].any(0)[None].numpy(), (0, 0, 0, 0))[0]
            if min(x1 - x0, y1 - y0) >= _SMALLEST_BOX:
                break
            index = int(rng.integers(len(self)))
        return sample

    def _clip(self, reel: _Reel, start: int, rng: np.random.Generator) -> Sample:
        size, flip = self.data.size, rng.random() < 0.5
        images, truth, proposals = [], [], []
        for time in range(CLIP_LENGTH):
            anywhere = self.data.online or (time > 0 and rng.random() < 0.5)
            frame = reel.frames[rng.integers(len(reel.frames)) if anywhere else start + time]
            ids, warp = reel.video.ids(frame), random_warp(size, rng)
            assert ids is not None
            mirrored = warp + (size[1] - 1 - 2 * (warp % size[1])) if flip else warp
            images.append(warped(normalise(resize(reel.video.image(frame), size)), mirrored))
            slots = np.array([*reel.objects, *[-1] * SLOTS][:SLOTS])
            truth.append(warped(resize_ids(ids, size), mirrored) == slots[:, None, None])
            if time:
                found = pasted(self.source.read(reel.video, frame), size)
                proposals.append(found.with_masks(warped(found.masks, mirrored if self.data.flip_proposals else warp)))
        return clip_sample(np.stack(images), np.stack(truth), proposals, len(reel.objects), rng.random() < 0.5)


def clip_sample(images: Array, truth: Array, later: Sequence[Proposals], listed: int, coin: bool) -> Sample:
    """Return a clip as a sample.

    `images` is [T, 3, H, W], and `truth` is boolean, [T, S, H, W]. `later` has the proposals of all frames but the
    first, which takes its truth instead.

    All that belongs to a clip is in its sample, so that no replica or process can get another's proposals.
    """
    first = from_truth(truth[0])
    proposals = [each.suppressed() for each in (first, *later)]
    return {
        "images": torch.from_numpy(images),
        "truth": torch.from_numpy(truth),
        "first_boxes": torch.from_numpy(first.boxes),
        "present": truth[0].any((1, 2)).tolist(),
        "boxes": [torch.from_numpy(each.boxes) for each in proposals],
        "proposals": [torch.from_numpy(each.masks) for each in proposals],
        "listed": torch.arange(SLOTS) < listed,
        "coin": torch.tensor(coin),
    }
