"""DMM-Net as a task."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NoReturn, cast

import numpy as np
import torch
from torch import nn

from onecard.data.images import denormalise
from onecard.data.pictures import captioned, grid, heat_map, shrunk
from onecard.data.tree import Row
from onecard.data.video import metrics
from onecard.data.video.catalogue import DATA_SETS
from onecard.data.video.masks import objects_of, overlay
from onecard.data.video.proposals import MOST_PROPOSALS
from onecard.data.video.synthetic import FromTruth, drawn_videos
from onecard.data.video.video import Video, videos_in
from onecard.messages import UserError, log, notice, some
from onecard.models.backbones import with_normalisation
from onecard.models.dmmnet import checkpoints
from onecard.models.dmmnet.loss import match_loss, soft_iou_loss
from onecard.models.dmmnet.network import Clips, DMMNet
from onecard.models.pretrained import load_backbone
from onecard.tasks.dmmnet.config import DMMNetConfig
from onecard.tasks.dmmnet.detection import jobs_for, store_of
from onecard.tasks.dmmnet.predict import VideoPredictions
from onecard.tasks.dmmnet.published import BENCHMARKS
from onecard.tasks.dmmnet.review import VideoReview
from onecard.tasks.dmmnet.rewrites import REWRITES
from onecard.tasks.dmmnet.samples import CLIP_LENGTH, SLOTS, ClipSamples, Frames, ProposalSource, Videos, whole_video
from onecard.tasks.dmmnet.tracking import Scored, scored, track
from onecard.trainer.task import (
    Infer,
    Inputs,
    Pictures,
    Sample,
    Samples,
    Settings,
    Task,
    Terms,
    Totals,
    Update,
    build_optimizer,
)
from onecard.trainer.task.remembering import remembered

MOST_OBJECTS = 10  # in a video of either benchmark, for planning


class DMMNetTask(VideoPredictions, Task[DMMNetConfig]):
    schema = DMMNetConfig
    rewrites = REWRITES
    data_sets = DATA_SETS
    benchmarks = BENCHMARKS
    review_type = VideoReview
    data_methods = ("videos",)
    file_columns = ("image", "labels", "meta")
    best = "j_and_f", "max"
    weights_in = staticmethod(checkpoints.file_in)
    settings_for = staticmethod(checkpoints.settings_for)
    adapt_weights = staticmethod(checkpoints.state_for)
    backbone_names = r"encoder\.base"
    weight_keys = ("model.backbone", "model.normalisation")
    verify_settings: ClassVar[Settings] = {
        "data.crop": [48, 72],
        "data.resize": None,
        "batch.size": 3,
        "batch.replicas": 2,
    }
    sample_settings: ClassVar[Settings] = {
        "model.backbone": "resnet18",
        "model.pretrained": False,
        "data.crop": [64, 112],
        "data.workers": 0,
        "batch.size": 4,
        "batch.replicas": 1,
        "optim.resnet_lr": 1e-4,
        "optim.heads_lr": 1e-3,
        "train.epochs": 6,
        "train.val_every": 2,
    }
    sample_note = "It is drawn blobs, and its proposals are made from the true masks, so its scores flatter."

    def build_model(self) -> nn.Module:
        return with_normalisation(DMMNet(self.config.model.backbone), self.config.model.normalisation)

    def initialise(self, model: nn.Module) -> None:
        options = self.config.model
        if not self.config.data.is_sample and options.backbone.startswith("resnet101"):
            notice(
                "The published ResNet-101 runs start from RVOS's one-shot-model-youtubevos, and the online one from "
                "their result. No weights= was given, so the decoder and the heads start from scratch."
            )
        load_backbone(cast(DMMNet, model).encoder.base, options.backbone, options.pretrained)

    @cached_property
    def videos(self) -> dict[str, list[Video]]:
        if self.config.data.is_sample:
            return drawn_videos()
        return {
            split: videos_in(self.tree.root, self.rows_of(split), reading=self.reading) for split in self.table_splits
        }

    def lacks(self, row: Row) -> list[str]:
        return []  # a frame need not have a mask

    def with_appearances(self, videos: Sequence[Video]) -> Sequence[Video]:
        """Return the videos with the frames of each object. Without metadata every mask is read, but only once."""
        masks = (mask for video in videos if video.listed is None for mask in video.annotations.values())
        objects = remembered(objects_of, self.tree.root, cast(Iterable[Path], masks))
        return [replace(video, listed=video.appearances(objects)) for video in videos]

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        if (val := self.videos["val"]) and self.config.train.validate and not any(map(Video.can_be_scored, val)):
            yield (
                f"The val split cannot be scored: {some([each.name for each in val], 2)} have no mask between their "
                "first one and their last frame. Add some, hold out other videos, or set train.validate=false."
            )

    @cached_property
    def source(self) -> ProposalSource:
        return FromTruth() if self.config.data.is_sample else store_of(self.config.proposals, self.tree)

    def preparation(self, device: torch.device) -> Sequence[Callable[[], None]]:
        if self.config.data.is_sample:
            return []
        videos = {video.name: video for split in self.videos.values() for video in split}
        return jobs_for(list(videos.values()), self.tree, self.config.proposals, device)

    def class_pixels(self, sample: Sample) -> dict[str, int]:
        if (ids := sample["ids"]) is None:
            return {}
        return {"background": int(np.sum(ids == 0)), "objects": int(np.sum(ids > 0))}

    def splits(self) -> Mapping[str, Samples]:
        counts = ", ".join(f"{split} {len(videos):,}" for split, videos in self.videos.items())
        log.info(f"Videos: {counts}. The samples below are their frames.")
        return {split: Frames(videos, self.source) for split, videos in self.videos.items() if videos}

    def train_set(self) -> Samples:
        online = self.videos["test"] or self.videos["val"]
        videos = [each.first_masks_only() for each in online] if self.config.data.online else self.videos["train"]
        return ClipSamples(self.with_appearances(videos), self.source, self.config.data)

    def eval_set(self, split: str) -> Samples:
        videos = self.videos[split]
        if split == "test" and (bare := [each.name for each in videos if len(each.annotations) < len(each.frames)]):
            raise UserError(f"The truth of {some(bare, 2)} is withheld, so it cannot be scored. Use `onecard predict`.")
        for video in videos:
            self.source.counts(video)  # so that missing proposals show now, and not after the first epoch
        return Videos(videos, whole_video)

    def split_facts(self, split: str, samples: Samples) -> dict[str, object]:
        objects = sum(len(video.appearances()) for video in self.with_appearances(self.videos[split]))
        return super().split_facts(split, samples) | {"last video": samples.name(len(samples) - 1), "objects": objects}

    def sample_panels(self, sample: Sample) -> Pictures:
        ids = (sample["truth"] * torch.arange(1, SLOTS + 1)[:, None, None]).sum(1).numpy()
        frames = {f"frame {time}": overlay(denormalise(sample["images"][time].numpy()), ids[time]) for time in (0, 1)}
        return frames | {"its proposals": heat_map(sample["proposals"][1].sum(0).numpy(), 3)}

    def updates(self, model: nn.Module) -> list[Update]:
        network, optim = cast(DMMNet, model), self.config.optim
        heads = [each for name, each in network.encoder.named_parameters() if not name.startswith("base.")]
        groups: list[dict[str, Any]] = [
            {"params": network.decoder.parameters()},
            {"params": heads, "lr": optim.heads_lr},
            {"params": network.encoder.base.parameters(), "lr": optim.resnet_lr},
        ]
        return [Update(build_optimizer(optim, groups), self.loss)]

    def loss(self, model: nn.Module, inputs: Inputs, totals: Totals) -> Terms:
        options = self.config.model
        # From that epoch on, half of the replicas see their own prediction as the previous mask.
        own_previous = inputs["coin"][0] & (totals["epoch"] >= options.feedback_epoch)
        keys = ("images", "truth", "first_boxes", "present", "boxes", "proposals")
        clips = Clips(**{key: inputs[key] for key in keys}, own_previous=own_previous)
        by_frame = []
        for time, frame in enumerate(cast(DMMNet, model).unroll(clips)):
            truth = clips.truth[:, time]
            each_clip = zip(frame.matches, truth, clips.proposals, strict=True)
            matching = torch.stack([match_loss(found.cosine, true, own[time]) for found, true, own in each_clip]).mean()
            overlaps = (soft_iou_loss(masks, truth, inputs["listed"]) for masks in (frame.matched, frame.refined))
            by_frame.append(torch.stack([matching, *overlaps]))
        matching, raw, refined = torch.stack(by_frame).sum(0) / totals["replicas"]
        total = options.match_weight * matching + options.raw_weight * raw + options.refined_weight * refined
        return {"loss": total, "match_loss": matching, "raw_loss": raw, "refined_loss": refined}

    def signature(self) -> NoReturn:
        raise UserError(f"{type(self).__name__} has no ONNX export. Name a .safetensors file as out=.")

    def example(self) -> Sample:
        size, counts = self.config.data.size, (SLOTS, *[MOST_PROPOSALS] * (CLIP_LENGTH - 1))
        return {
            "images": torch.zeros(CLIP_LENGTH, 3, *size),
            "truth": torch.zeros(CLIP_LENGTH, SLOTS, *size, dtype=torch.bool),
            "first_boxes": torch.zeros(SLOTS, 4),
            "present": [True] * SLOTS,
            "boxes": [torch.zeros(count, 4) for count in counts],
            "proposals": [torch.zeros(count, *size) for count in counts],
            "listed": torch.ones(SLOTS, dtype=torch.bool),
            "coin": torch.tensor(True),
        }

    def validated_images(self) -> float:
        return sum(len(video.frames) for video in self.videos["val"])

    def eval_inputs(self) -> Inputs:
        size = self.config.data.size
        offered = {"boxes": torch.zeros(MOST_PROPOSALS, 4), "proposals": torch.zeros(MOST_PROPOSALS, *size)}
        masks = dict.fromkeys(("first_masks", "previous"), torch.zeros(MOST_OBJECTS, *size))
        return offered | masks | {"image": torch.zeros(3, *size), "first_boxes": torch.zeros(MOST_OBJECTS, 4)}

    def infer(self, model: nn.Module, inputs: Inputs) -> Any:
        """Run the network on one frame."""
        return model(**inputs)

    def outputs(self, infer: Infer, inputs: Inputs) -> Scored:
        (video,) = inputs["video"]
        return scored(video, track(video, self.source.read, infer, self.config.data.size))

    def score(self, inputs: Inputs, outputs: Scored) -> list[list[metrics.ScoredObject]]:
        categories = inputs["video"][0].categories
        return [[(categories.get(id_), scores) for id_, scores in outputs.objects.items()]]

    def summarise(self, model: nn.Module, records: list[list[metrics.ScoredObject]]) -> dict[str, float]:
        objects = [each for video in records for each in video]
        seen = {category for video in self.videos["train"] for category in video.categories.values()}
        return metrics.combine([scores for _, scores in objects]) | metrics.by_category(objects, seen)

    def pictures(self, inputs: Inputs, outputs: Scored) -> Pictures:
        frames = outputs.pictured
        panels = [(each, f"frame {each.frame}", each.ids) for each in frames]
        panels += [(each, "truth", np.zeros_like(each.ids) if each.truth is None else each.truth) for each in frames]
        cells = [captioned(shrunk(overlay(each.photo, ids), 400), text) for each, text, ids in panels]
        return {"tracking": grid(cells, len(frames))}


TASK = DMMNetTask
