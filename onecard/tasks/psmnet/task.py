"""PSMNet on the engine."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn

from onecard.config.files import Settings
from onecard.data.images import Array, denormalise, image_size, resized_size
from onecard.data.pictures import captioned, grid, heat_map
from onecard.data.stereo import metrics
from onecard.data.stereo.catalogue import DATA_SETS, StereoSet, find_splits
from onecard.data.stereo.pair import Pair
from onecard.messages import UserError, log, notice
from onecard.models.psmnet.loss import disparity_loss
from onecard.models.psmnet.network import SMALLEST_SIDE, Basic, StackedHourglass
from onecard.models.psmnet.released import find_release, variant_of
from onecard.step_types import Inputs, Totals
from onecard.tasks.base import Infer, Sample, Samples, Task
from onecard.tasks.psmnet.config import PSMNetConfig
from onecard.tasks.psmnet.predict import predict_pairs
from onecard.tasks.psmnet.samples import Crops, Pairs, padded_size, restore, whole_views
from onecard.weights import Weights

ASSUMED_SIZE = (576, 960)  # for planning, when a data set's size varies and it is not on disk


class PSMNetTask(Task[PSMNetConfig]):
    schema = PSMNetConfig
    loss_adds_over_samples = True
    weight_keys = ("model.variant", "model.align_corners", "model.spp_padding")
    published_samples: ClassVar[Mapping[str, int]] = {"sceneflow": 35_454, "kitti2015": 160, "kitti2012": 160}
    published_val_images: ClassVar[Mapping[str, int]] = {"sceneflow": 4370, "kitti2015": 40, "kitti2012": 34}
    verify_settings: ClassVar[Mapping[str, Any]] = {
        "model.max_disparity": 16,
        "data.crop": [256, 512],
        "batch.size": 3,
        "batch.replicas": 2,
    }
    sample_settings: ClassVar[Mapping[str, Any]] = {
        "model.max_disparity": 64,
        "batch.size": 1,
        "batch.replicas": 1,
        "data.workers": 0,
        "train.epochs": 28,
        "train.val_every": 14,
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

    @classmethod
    def settings_for(cls, weights: Weights, explicit: Settings) -> Settings:
        settings: Settings = {"model.variant": variant_of(weights.tensors)}
        name = weights.path.name
        if "model.align_corners" in explicit or "dres0.0.0.weight" not in weights.tensors:
            return settings
        if release := find_release(name):
            notice(f"By its name, {name} takes model.align_corners={release.align_corners}. {release.remark}".strip())
            return settings | {"model.align_corners": release.align_corners}
        notice(
            f"{name} does not say how it was trained; please set model.align_corners. It is true for the authors' "
            "2018 files, and false, which is assumed, for their 2021 file and whatever their present code trains."
        )
        return settings

    @property
    def data_set(self) -> StereoSet:
        return DATA_SETS[self.config.data.name]

    @cached_property
    def pairs(self) -> dict[str, list[Pair]]:
        data = self.config.data
        return find_splits(data.name, data.folder, data.val_fraction, data.render_pass)

    def data_help(self) -> str:
        return self.data_set.source

    def splits(self) -> Mapping[str, Samples]:
        return {name: Pairs(pairs, None) for name, pairs in self.pairs.items()}

    def train_set(self) -> Samples:
        data = self.config.data
        limit = math.inf if self.data_set.beyond_range else self.config.model.max_disparity
        return Crops(self.pairs["train"], data.resize, (data.crop[0], data.crop[1]), limit)

    def eval_set(self, split: str) -> Samples:
        everything = list(dict.fromkeys(self.pairs["train"] + self.pairs["val"]))
        pairs = everything if split == "all" else self.pairs[split]
        if len(pairs) < len(everything):
            log.info(f"The {split} split has {len(pairs)} of the {len(everything)} pairs.")
        return Pairs(pairs, self.config.data.resize)

    def sample_panels(self, sample: Sample) -> dict[str, Array]:
        truth = np.where(sample["valid"][0], sample["disparity"][0], np.inf)
        top = float(truth.max(initial=1, where=np.isfinite(truth)))
        views = {name: denormalise(sample[name].numpy()) for name in ("left", "right")}
        return views | {f"disparity, 0 to {top:.0f} px": heat_map(truth, top)}

    def check_training(self) -> None:
        if self.config.model.disparity_scale != 1:
            raise UserError("model.disparity_scale corrects one released file in eval and predict. Train without it.")

    def loss(self, model: nn.Module, inputs: Inputs, totals: Totals) -> dict[str, Tensor]:
        heads = model(inputs["left"], inputs["right"])
        return disparity_loss(heads, inputs["disparity"], inputs["valid"], totals["valid_pixels"])

    def counts(self, inputs: Inputs) -> dict[str, float]:
        return {"valid_pixels": int(inputs["valid"].sum())}

    def smallest_replica(self) -> int:
        cells = math.prod(side // SMALLEST_SIDE + 2 * self.config.model.spp_padding for side in self.config.data.crop)
        return 1 if cells > 1 else 2  # the pyramid's widest pool leaves this many values of each image

    def example(self) -> Sample:
        view, truth = torch.zeros(3, *self.config.data.crop), torch.zeros(1, *self.config.data.crop)
        return {"left": view, "right": view, "disparity": truth, "valid": truth.bool()}

    def eval_inputs(self) -> Inputs:
        if self.data_set.largest:
            sizes = [self.data_set.largest]
        elif self.config.data.folder.is_dir():
            sizes = [image_size(pair.left) for pair in self.pairs["val"]]
        else:
            notice(f"With no data to look at, the plan assumes {ASSUMED_SIZE[1]}x{ASSUMED_SIZE[0]} validation images.")
            sizes = [ASSUMED_SIZE]
        largest = max((padded_size(resized_size(size, self.config.data.resize)) for size in sizes), key=math.prod)
        return {"left": torch.zeros(1, 3, *largest), "right": torch.zeros(1, 3, *largest)}

    def infer(self, model: nn.Module, inputs: Inputs) -> Tensor:
        return model(inputs["left"], inputs["right"])

    def score(self, inputs: Inputs, outputs: Tensor) -> list[metrics.Tally]:
        return [self.data_set.score(_disparity(inputs, outputs), inputs["truth"][0])]

    def summarise(self, model: nn.Module, records: list[metrics.Tally]) -> dict[str, float]:
        return metrics.combine(records)

    def best_metric(self) -> tuple[str, Literal["min", "max"]]:
        return self.data_set.best, "min"

    def pictures(self, inputs: Inputs, outputs: Tensor) -> dict[str, Array]:
        prediction, truth = _disparity(inputs, outputs), inputs["truth"][0].disparity
        top = min(float(truth.max(initial=1, where=np.isfinite(truth))), self.config.model.max_disparity)
        panels = [
            captioned(inputs["photo"][0], "left view"),
            captioned(heat_map(np.abs(prediction - truth), 8), "error, 0 to 8 px"),
            captioned(heat_map(prediction, top), f"prediction, 0 to {top:.0f} px"),
            captioned(heat_map(truth, top), "truth (black: unknown)"),
        ]
        return {"disparity": grid(panels, columns=2)}

    def predict(self, model: nn.Module, infer: Infer, files: Sequence[Path], out: Path) -> list[Path]:
        def match(left: Array, right: Array) -> Array:
            inputs = self.collate([whole_views(left, right, self.config.data.resize)])
            return _disparity(inputs, infer(inputs))

        return predict_pairs(match, files, out, self.config.predict.format)


def _disparity(inputs: Inputs, outputs: Tensor) -> Array:
    """The result for a batch of one pair: sizes vary, so whole images are never batched."""
    return restore(outputs[0], inputs["size"][0], inputs["photo"][0])
