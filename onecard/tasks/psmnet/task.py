"""PSMNet as a task."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from onecard.data.catalogue import DataSet
from onecard.data.images import denormalise, image_size, resized_size
from onecard.data.pictures import captioned, grid, heat_map
from onecard.data.stereo import metrics
from onecard.data.stereo.catalogue import AUTHORS_PAIRS, DATA_SETS, StereoSet, sceneflow_downloads
from onecard.data.stereo.layouts import sample_pair
from onecard.data.stereo.pair import Pair
from onecard.data.tree import Row
from onecard.messages import UserError, log, notice
from onecard.models.psmnet import checkpoints
from onecard.models.psmnet.loss import disparity_loss
from onecard.models.psmnet.network import SIZE_MULTIPLE, SMALLEST_SIDE, Basic, StackedHourglass
from onecard.tasks.psmnet.checks import disparity_faults
from onecard.tasks.psmnet.config import PSMNetConfig
from onecard.tasks.psmnet.predict import StereoPredictions
from onecard.tasks.psmnet.published import BENCHMARKS
from onecard.tasks.psmnet.review import StereoReview
from onecard.tasks.psmnet.rewrites import REWRITES
from onecard.tasks.psmnet.samples import (
    Pairs,
    padded_size,
    restore,
    training_crop,
    whole_pair,
)
from onecard.trainer.task import Best, Inputs, OnnxSignature, Pictures, Sample, Samples, Settings, Task, Terms, Totals


class PSMNetTask(StereoPredictions, Task[PSMNetConfig]):
    schema = PSMNetConfig
    rewrites = REWRITES
    data_sets = DATA_SETS
    benchmarks = BENCHMARKS
    review_type = StereoReview
    data_methods = ("pairs", "data_set")
    split_names = ("train", "val", "test", "all")
    file_columns = ("left", "right", "disparity", "noc_disparity", "noc_mask", "objects", "calibration")
    truth_column = "disparity"
    loss_adds_over_samples = True
    settings_for = staticmethod(checkpoints.settings_for)
    backbone_names = "feature_extraction"
    weight_keys = ("model.variant", "model.align_corners", "model.spp_padding")
    verify_settings: ClassVar[Settings] = {
        "model.max_disparity": 16,
        "data.crop": [256, 512],
        "batch.size": 3,
        "batch.replicas": 2,
    }
    sample_settings: ClassVar[Settings] = {
        "model.max_disparity": 48,
        # The whole pair is the crop, so BatchNorm's running statistics are those of the picture that is scored.
        "data.resize": [256, 512],
        "optim.schedule": "cosine",
        "batch.size": 1,
        "batch.replicas": 1,
        "data.workers": 0,
        "train.epochs": 32,
        "train.val_every": 16,
    }
    sample_note = (
        "It is Middlebury's motorcycle pair, on which the best constant guess has an EPE of 14.8. The run trains "
        "and validates on that one pair, so its scores show fitting, not generalisation."
    )

    def build_model(self) -> nn.Module:
        model = self.config.model
        network = Basic if model.variant == "basic" else StackedHourglass
        return network(model.max_disparity, model.align_corners, model.spp_padding, model.disparity_scale)

    def initialise(self, model: nn.Module) -> None:
        if self.config.data.name.startswith("kitti") or "kitti" in (self.config.base or ""):
            notice(
                "The published KITTI runs fine-tune a Scene Flow model, but no weights= was given, so this one "
                "starts from scratch. Give weights=runs/psmnet_1gpu, or the authors' Scene Flow file."
            )

    @property
    def data_set(self) -> StereoSet:
        return DATA_SETS[self.config.data.name]

    @classmethod
    def data_set_of(cls, config: PSMNetConfig) -> DataSet:
        known, data = super().data_set_of(config), config.data
        return replace(known, downloads=sceneflow_downloads(data.render_pass)) if data.name == "sceneflow" else known

    @cached_property
    def pairs(self) -> dict[str, list[Pair]]:
        if self.config.data.is_sample:
            return {"train": [sample_pair()], "val": [sample_pair()]}
        table, options = self.table, (self.config.data.name == "folder", self.reading)

        def pair(row: Row) -> Pair:
            return Pair(row["group"], *table.paths(row), *options)  # type: ignore[arg-type, call-arg]

        return {split: [pair(row) for row in self.rows_of(split) if not self.lacks(row)] for split in self.table_splits}

    def lacks(self, row: Row) -> list[str]:
        return [column for column in ("right", "disparity") if column not in row]

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        train, reach = self.pairs["train"], math.inf
        with suppress(UserError, IndexError):  # a faulty file and an empty split have their own messages
            size = image_size(train[0].left)
            reach = self.config.model.max_disparity * size[1] / resized_size(size, self.config.data.resize)[1]
        for pairs in [train] if train == self.pairs["val"] else [train, self.pairs["val"]]:
            yield from disparity_faults(pairs, reach if pairs is train and not self.data_set.beyond_range else math.inf)

    def has_truth(self, sample: Sample) -> bool:
        return bool(np.isfinite(sample["truth"].disparity).any())

    def splits(self) -> Mapping[str, Samples]:
        return {name: Pairs(pairs, whole_pair, None) for name, pairs in self.pairs.items() if pairs or name != "test"}

    def split_facts(self, split: str, samples: Samples) -> dict[str, object]:
        others = sum(pair.name not in AUTHORS_PAIRS for pair in self.pairs[split])
        return super().split_facts(split, samples) | {"pairs that the author does not name": others}

    def train_set(self) -> Samples:
        data = self.config.data
        limit = math.inf if self.data_set.beyond_range else self.config.model.max_disparity
        return Pairs(self.pairs["train"], training_crop, data.resize, data.crop_size, limit)

    def eval_set(self, split: str) -> Samples:
        everything = list(dict.fromkeys(self.pairs["train"] + self.pairs["val"]))
        pairs = everything if split == "all" else self.pairs.get(split, [])
        if len(pairs) < len(everything):
            log.info(f"The {split} split has {len(pairs)} of the {len(everything)} pairs.")
        return Pairs(pairs, whole_pair, self.config.data.resize)

    def sample_panels(self, sample: Sample) -> Pictures:
        truth = np.where(sample["valid"][0], sample["disparity"][0], np.inf)
        top = float(truth.max(initial=1, where=np.isfinite(truth)))
        views = {name: denormalise(sample[name].numpy()) for name in ("left", "right")}
        return views | {f"disparity, 0 to {top:.0f} px": heat_map(truth, top)}

    def check_training(self) -> None:
        if self.config.model.disparity_scale != 1:
            raise UserError("model.disparity_scale corrects one released file in eval and predict. Train without it.")

    def loss(self, model: nn.Module, inputs: Inputs, totals: Totals) -> Terms:
        heads = model(inputs["left"], inputs["right"])
        return disparity_loss(
            heads, inputs["disparity"], inputs["valid"], totals["valid_pixels"], self.config.model.head_weights
        )

    def counts(self, inputs: Inputs) -> dict[str, float]:
        return {"valid_pixels": int(inputs["valid"].sum())}

    def signature(self) -> OnnxSignature:
        return OnnxSignature({"left": 3, "right": 3}, ("disparity",), (SMALLEST_SIDE, SMALLEST_SIDE), SIZE_MULTIPLE)

    def smallest_replica(self) -> int:
        cells = math.prod(side // SMALLEST_SIDE + 2 * self.config.model.spp_padding for side in self.config.data.crop)
        return 1 if cells > 1 else 2  # the pyramid's widest pool leaves this many values of each image

    def example(self) -> Sample:
        view, truth = torch.zeros(3, *self.config.data.crop), torch.zeros(1, *self.config.data.crop)
        return {"left": view, "right": view, "disparity": truth, "valid": truth.bool()}

    def eval_inputs(self) -> Inputs:
        size = self.largest_val_size(lambda: (image_size(pair.left) for pair in self.pairs["val"]))
        largest = padded_size(resized_size(size, self.config.data.resize))
        return {"left": torch.zeros(1, 3, *largest), "right": torch.zeros(1, 3, *largest)}

    def infer(self, model: nn.Module, inputs: Inputs) -> Tensor:
        return model(inputs["left"], inputs["right"])

    def score(self, inputs: Inputs, outputs: Tensor) -> list[metrics.Sums]:
        return [self.data_set.score(restore(inputs, outputs), inputs["truth"][0])]

    def summarise(self, model: nn.Module, records: list[metrics.Sums]) -> dict[str, float]:
        return metrics.combine(records)

    @cached_property
    def best(self) -> Best:  # type: ignore[override]
        return self.data_set.best, "min"

    def pictures(self, inputs: Inputs, outputs: Tensor) -> Pictures:
        prediction, truth = restore(inputs, outputs), inputs["truth"][0].disparity
        reach = self.config.model.max_disparity * truth.shape[1] / inputs["size"][0][1]  # before data.resize
        top = min(float(truth.max(initial=1, where=np.isfinite(truth))), reach)
        panels = [
            captioned(inputs["photo"][0], "left view"),
            captioned(heat_map(np.abs(prediction - truth), 8), "error, 0 to 8 px"),
            captioned(heat_map(prediction, top), f"prediction, 0 to {top:.0f} px"),
            captioned(heat_map(truth, top), "truth (black: unknown)"),
        ]
        return {"disparity": grid(panels, columns=2)}


TASK = PSMNetTask
