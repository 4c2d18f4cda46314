"""Deep Image Matting on the engine."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from onecard.config.files import Settings
from onecard.data.images import Array, denormalise
from onecard.data.matting import metrics
from onecard.data.matting.catalogue import DATA_SETS, Splits, warn_of_made_trimaps
from onecard.data.matting.composed import PARTS
from onecard.data.matting.scene import Scene
from onecard.data.matting.trimaps import UNKNOWN, with_known
from onecard.data.pictures import captioned, grid, heat_map
from onecard.messages import notice
from onecard.models.dim.default import DefaultNetwork
from onecard.models.dim.loss import alpha_loss, compositional_loss, default_loss
from onecard.models.dim.mmagic import ThreeStageNetwork
from onecard.step_types import Inputs, Totals, Update
from onecard.tasks.base import Infer, Sample, Samples, Task
from onecard.tasks.dim.config import DIMConfig
from onecard.tasks.dim.predict import as_rgb, panels, predict_mattes
from onecard.tasks.dim.samples import Crops, Scenes, ValidationCrops, input_size, restore, training_sample, whole_image
from onecard.tasks.dim.starts import for_stage, start_from_last_stage, start_from_vgg
from onecard.tasks.optimizers import build_optimizer
from onecard.weights import Weights

PUBLISHED_VAL_CROPS = 8620  # which the default recipe holds out of Composition-1k's training pairs
ASSUMED_SIZE = (1920, 1920)  # for planning, when a data set's size varies and it is not on disk
HELD_OUT_PAIRS = 0.2  # of a benchmark's training pairs, in the default recipe


class Record(NamedTuple):
    errors: dict[str, float]
    distance: float  # the sum of |prediction - truth| over the unknown pixels, before rounding
    pixels: int


class DIMTask(Task[DIMConfig]):
    schema = DIMConfig
    loss_adds_over_samples = True
    weight_keys = ("model.variant",)
    published_samples: ClassVar[Mapping[str, int]] = {"composition1k": 34_480}
    published_val_images: ClassVar[Mapping[str, int]] = {"composition1k": 1000}
    verify_settings: ClassVar[Mapping[str, Any]] = {"data.crop": [32, 48], "batch.size": 7, "batch.replicas": 2}
    sample_settings: ClassVar[Mapping[str, Any]] = {
        "model.pretrained": False,
        "data.crop": [64, 64],
        "data.recipe": "mmagic",
        "data.workers": 0,
        "batch.size": 8,
        "train.max_steps": 160,
        "train.val_every_steps": 20,
    }
    sample_note = (
        "It is drawn: furry shapes cut from one photograph and laid on another. Validation has other shapes but the "
        "same few photographs, so its scores show fitting, not generalisation."
    )

    def build_model(self) -> nn.Module:
        model = self.config.model
        return DefaultNetwork() if model.variant == "default" else ThreeStageNetwork(refiner=model.stage > 1)

    def initialise(self, model: nn.Module) -> None:
        start = start_from_vgg if self.config.model.stage == 1 else start_from_last_stage
        start(model, self.config)

    @classmethod
    def settings_for(cls, weights: Weights, explicit: Settings) -> Settings:
        if any(key.startswith("backbone.encoder.") for key in weights.tensors):
            return {"model.variant": "mmagic"}
        return {"model.variant": "default"} if any(key.startswith("down1.") for key in weights.tensors) else {}

    def adapt_weights(self, model: nn.Module, weights: Weights, training: bool) -> Mapping[str, Tensor]:
        return for_stage(model, weights, self.config.model.stage, training)

    @cached_property
    def data(self) -> Splits:
        data = self.config.data
        is_published = data.val_fraction is None and data.recipe == "default" and data.name in PARTS
        return Splits(data.name, data.folder, HELD_OUT_PAIRS if is_published else data.val_fraction)

    @property
    def has_compositional_loss(self) -> bool:
        return self.config.model.variant == "mmagic" and self.config.model.stage != 2

    def data_help(self) -> str:
        return DATA_SETS[self.config.data.name].source

    def splits(self) -> Mapping[str, Samples]:
        return {name: Scenes(sources, self.config.data) for name, sources in self.data.present().items()}

    def train_set(self) -> Samples:
        sources = self.data["train"]
        if self.has_compositional_loss and (count := sum(source.is_photograph for source in sources)):
            notice(
                f"{count:,} of {len(sources):,} training image(s) come without their foreground and background, "
                "so the compositional loss teaches nothing on them."
            )
        return Crops(sources, self.config.data, self.has_compositional_loss)

    def eval_set(self, split: str) -> Samples:
        sources = self.data[split]
        if split == "val" and self.data.holds_out_pairs:
            return ValidationCrops(sources, self.config.data)
        warn_of_made_trimaps(sources)
        return Scenes(sources, self.config.data)

    def sample_panels(self, sample: Sample) -> dict[str, Array]:
        seen = sample["input"].numpy()
        trimap, alpha = (as_rgb(np.rint(255 * each).astype(np.uint8)) for each in (seen[3], sample["alpha"].numpy()))
        return {"image": denormalise(seen[:3]), "trimap": trimap, "alpha": alpha}

    def updates(self, model: nn.Module) -> list[Update]:
        learner = model.get_submodule("refiner") if self.config.model.stage == 2 else model
        return [Update(build_optimizer(self.config.optim, learner.parameters()), self.loss)]

    def loss(self, model: nn.Module, inputs: Inputs, totals: Totals) -> dict[str, Tensor]:
        alpha, region = inputs["alpha"], (inputs["unknown"], totals["unknown_pixels"])
        if self.config.model.variant == "default":
            return {"loss": default_loss(model(inputs["input"]), alpha, *region)}
        mattes, terms = cast(ThreeStageNetwork, model).mattes(inputs["input"]), {}
        if self.has_compositional_loss:
            layers = inputs["foreground"], inputs["background"], inputs["image"]
            terms["alpha"] = 0.5 * alpha_loss(mattes[0], alpha, *region)
            terms["comp"] = 0.5 * compositional_loss(mattes[0], *layers, *region)
        if self.config.model.stage > 1:
            terms["refine"] = alpha_loss(mattes[1], alpha, *region)
        return {"loss": torch.stack(list(terms.values())).sum()} | terms

    def counts(self, inputs: Inputs) -> dict[str, float]:
        return {"unknown_pixels": int(inputs["unknown"].sum())}

    def example(self) -> Sample:
        grey = np.zeros(self.config.data.crop, np.uint8)
        rgb = as_rgb(grey)
        return training_sample(Scene(grey, rgb, rgb), rgb, grey, self.has_compositional_loss)

    def validated_images(self, at_hand: bool) -> float | None:
        data, images = self.config.data, super().validated_images(at_hand)
        if not images or not (self.data.holds_out_pairs if at_hand else data.recipe == "default"):
            return images
        crops = images if at_hand else PUBLISHED_VAL_CROPS
        return crops * math.prod(data.crop) / math.prod(self.eval_inputs()["input"].shape[2:])

    def eval_inputs(self) -> Inputs:
        data = self.config.data
        if largest := DATA_SETS[data.name].largest:
            sizes = [largest]
        elif not data.folder.is_dir():
            notice(f"With no data to look at, the plan assumes {ASSUMED_SIZE[1]}x{ASSUMED_SIZE[0]} validation images.")
            sizes = [ASSUMED_SIZE]
        else:
            sizes = [] if self.data.holds_out_pairs else [source.size() for source in self.data["val"]]
        seen = [input_size(size, data.resize) for size in sizes]
        if self.data.holds_out_pairs:
            seen.append((data.crop[0], data.crop[1]))
        return {"input": torch.zeros(1, 4, *max(seen, key=math.prod))}

    def infer(self, model: nn.Module, inputs: Inputs) -> Tensor:
        return model(inputs["input"])

    def score(self, inputs: Inputs, outputs: Tensor) -> list[Record]:
        truth, trimap = inputs["truth"][0], inputs["trimap"][0]
        alpha, unknown = restore(outputs[0], trimap), trimap == UNKNOWN
        distance = float(np.abs(alpha[unknown] - truth[unknown] / 255).sum())
        if not math.isfinite(distance):  # rounding would hide it, and the run would get a best score
            return [Record(dict.fromkeys(("sad", "mse", "grad", "conn"), math.nan), math.nan, 1)]
        return [Record(metrics.errors(_matte(outputs, trimap), truth, trimap), distance, int(unknown.sum()))]

    def summarise(self, model: nn.Module, records: list[Record]) -> dict[str, float]:
        loss = sum(record.distance for record in records) / max(1, sum(record.pixels for record in records))
        return metrics.mean_errors([record.errors for record in records]) | {"loss": loss}

    def best_metric(self) -> tuple[str, Literal["min", "max"]]:
        return "loss" if self.data.holds_out_pairs else "sad", "min"

    def pictures(self, inputs: Inputs, outputs: Tensor) -> dict[str, Array]:
        truth, trimap = inputs["truth"][0], inputs["trimap"][0]
        alpha = _matte(outputs, trimap)
        image, guide, prediction, cutout = panels(inputs["photo"][0], trimap, alpha)
        error = captioned(heat_map(np.abs(alpha / 255 - truth / 255), 1), "error, 0 to 1")
        return {"matte": grid([image, guide, cutout, prediction, captioned(as_rgb(truth), "truth"), error], columns=3)}

    def predict(self, model: nn.Module, infer: Infer, files: Sequence[Path], out: Path) -> list[Path]:
        def solve(rgb: Array, trimap: Array) -> Array:
            return _matte(infer(self.collate([whole_image(rgb, trimap, self.config.data.resize)])), trimap)

        return predict_mattes(solve, files, out, self.config.predict.mask_band)


def _matte(outputs: Tensor, trimap: Array) -> Array:
    """The 8-bit result for a batch of one image: sizes vary, so whole images are never batched."""
    return with_known(np.rint(255 * np.nan_to_num(restore(outputs[0], trimap))).astype(np.uint8), trimap)
