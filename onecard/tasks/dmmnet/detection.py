"""Making proposals: with Mask R-CNN, or from one of the authors' files for a whole split."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np
import torch

from onecard.data.tree import Tree
from onecard.data.video.proposals import Detections
from onecard.data.video.store import ProposalArchive, Store
from onecard.data.video.video import Video
from onecard.messages import UserError, log, notice, some, user_path
from onecard.models.dmmnet.detector import Detector, coco_weights
from onecard.models.weights import read_weights
from onecard.tasks.dmmnet.config import ProposalFiles


class Detecting:
    """The detector is built, and its weights fetched, when the first frame needs it."""

    def __init__(self, config: ProposalFiles, device: torch.device) -> None:
        self.config, self.device = config, device

    def __call__(self, video: Video, frame: str) -> Detections:
        image = torch.from_numpy(video.image(frame)).to(self.device).permute(2, 0, 1) / 255
        boxes, scores, masks, size = self.detector(image)
        return Detections(boxes.cpu().numpy(), scores.cpu().numpy(), masks.half().cpu().numpy(), np.array(size))

    @cached_property
    def detector(self) -> Detector:
        name, weights = self.config.detector, None
        if name == "untrained":
            notice("The detector is untrained, so its proposals are noise. They serve only to try the commands out.")
        elif name != "coco":
            if not user_path(name).is_file():
                raise UserError(f"proposals.detector={name} is not a file. Give a file's path, coco or untrained.")
            weights = read_weights(name).tensors
        else:
            try:
                weights = dict(coco_weights())
            except (OSError, RuntimeError) as error:
                raise UserError(
                    f"Mask R-CNN's COCO weights could not be fetched ({error}). Download torchvision's "
                    "maskrcnn_resnet50_fpn_coco-bf2d0c1e.pth elsewhere, and give it as proposals.detector=FILE."
                ) from error
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            try:
                detector = Detector(weights, self.config.short_side)
            except RuntimeError as error:
                raise UserError(
                    f"proposals.detector={name} does not fit torchvision's maskrcnn_resnet50_fpn. Give its weights."
                ) from error
        return detector.to(self.device)


def store_of(config: ProposalFiles, tree: Tree, preparing: bool = False) -> Store:
    """Return the cache of a data set's proposals. A config that names no detector takes what was prepared."""
    insists = not config.source and (preparing or config.maker != ProposalFiles().maker)
    return Store(user_path(config.folder) if config.folder else Store.below(tree), config.maker, insists)


def jobs_for(
    videos: Sequence[Video], tree: Tree, config: ProposalFiles, device: torch.device
) -> list[Callable[[], None]]:
    """Return a job for each video that has no proposals yet.

    Each writes its file whole, so an interrupted command can go on.
    """
    store = store_of(config, tree, preparing=True)
    waiting = [video for video in videos if not store.file_of(video)]
    log.info(f"{store.folder} has proposals for {len(videos) - len(waiting):,} of {len(videos):,} video(s).")
    archive, detect = None, Detecting(config, device)
    if waiting and config.source:
        archive = ProposalArchive(user_path(config.source), user_path(config.index) if config.index else None)
        if absent := [video.name for video in waiting if video.name not in archive.videos]:
            notice(f"{config.source} lacks {some(absent)}. Run this again with their file, or without one.")
        waiting = [video for video in waiting if video.name in archive.videos]

    def job(number: int, video: Video) -> None:
        store.write(
            video, archive.frames_of(video) if archive else {each: detect(video, each) for each in video.frames}
        )
        log.info(f"{number}/{len(waiting)}  {video.name}: {len(video.frames)} frame(s)")

    return [partial(job, number, video) for number, video in enumerate(waiting, 1)]
