"""Deep Image Matting as a task."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from onecard.data.files import IMAGE_SUFFIXES
from onecard.data.images import denormalise
from onecard.data.matting import metrics
from onecard.data.matting.catalogue import DATA_SETS
from onecard.data.matting.composed import find_composed
from onecard.data.matting.plain import MOST_SCORED_BACKGROUNDS
from onecard.data.matting.sample import furballs
from onecard.data.matting.scene import Files, Scene
from onecard.data.matting.trimaps import UNKNOWN
from onecard.data.pictures import captioned, grid, heat_map
from onecard.data.splits import ByPosition, HoldOut
from onecard.data.table import UNUSED, Table
from onecard.data.tree import Row, folder_of, suffix_of
from onecard.messages import UserError, log, notice
from onecard.models.dim.checkpoints import for_stage, start_from_last_stage, start_from_vgg
from onecard.models.dim.default import DefaultNetwork
from onecard.models.dim.loss import alpha_loss, compositional_loss, default_loss
from onecard.models.dim.mmagic import ThreeStageNetwork
from onecard.tasks.dim.config import DIMConfig
from onecard.tasks.dim.predict import MattingPredictions, as_rgb, panels
from onecard.tasks.dim.published import BENCHMARKS
from onecard.tasks.dim.review import MattingReview
from onecard.tasks.dim.rewrites import REWRITES
from onecard.tasks.dim.samples import (
    MatteSource,
    final_matte,
    input_size,
    restore,
    training_crop,
    training_sample,
    validation_crop,
    whole_matte,
)
from onecard.trainer.task import (
    Best,
    Inputs,
    Listed,
    OnnxSignature,
    Pictures,
    Sample,
    Samples,
    Settings,
    StateDict,
    Task,
    Terms,
    Totals,
    Update,
    Weights,
    build_optimizer,
)

HELD_OUT_PAIRS = 0.2  # of a benchmark's training pairs, in the default recipe


class MatteErrors(NamedTuple):
    errors: dict[str, float]
    distance: float  # the sum of |prediction - truth| over the unknown pixels, before rounding
    pixels: int


class DIMTask(MattingPredictions, Task[DIMConfig]):
    schema = DIMConfig
    rewrites = REWRITES
    data_sets = DATA_SETS
    benchmarks = BENCHMARKS
    review_type = MattingReview
    data_methods = ("data",)
    split_names = ("train", "val", "test", "all")
    file_columns = ("image", "fg", "bg", "alpha", "trimap")
    truth_column = "alpha"
    test_can_validate = True
    loss_adds_over_samples = True
    backbone_names = r"down\d|backbone\.encoder\.layer\d"  # VGG-16
    weight_keys = ("model.variant",)
    verify_settings: ClassVar[Settings] = {"data.crop": [32, 48], "batch.size": 7, "batch.replicas": 2}
    sample_settings: ClassVar[Settings] = {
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
        options = self.config.model
        if options.stage == 1 or not start_from_last_stage(model, options.stage, self.config.data.is_sample):
            start_from_vgg(model, options.variant, options.pretrained)

    def starts_from_trained_weights(self) -> bool:
        return self.config.model.stage > 1 or super().starts_from_trained_weights()

    @staticmethod
    def settings_for(weights: Weights, explicit: Settings) -> Settings:
        if any("backbone.encoder." in key for key in weights.tensors):
            return {"model.variant": "mmagic"}
        return {"model.variant": "default"} if any("down1." in key for key in weights.tensors) else {}

    def adapt_weights(self, model: nn.Module, weights: Weights, training: bool) -> StateDict:
        return for_stage(model, weights, self.config.model.stage, training)

    @cached_property
    def hold_out(self) -> HoldOut:
        """Return what draws a validation split.

        A benchmark of composites validates on a share of its fixed list of pairs. With no share, it validates on its
        test set.
        """
        data = self.config.data
        if self.data_sets[data.name].find is not find_composed:
            return super().hold_out
        return ByPosition(
            HELD_OUT_PAIRS if data.val_fraction is None and data.recipe == "default" else data.val_fraction or 0
        )

    @property
    def holds_out_pairs(self) -> bool:
        """Return whether validation has the foregrounds of training, on other backgrounds."""
        return self.data_sets[self.config.data.name].find is find_composed and bool(self.hold_out.fraction)

    def lacks(self, row: Row) -> list[str]:
        """Return the column that a row lacks, if any. A foreground's own transparency may be its matte."""
        return [column for column in ["alpha" if "image" in row else "bg"] if column not in row]

    def keep_twins_apart(self, table: Table) -> None:
        if not self.holds_out_pairs:  # as published, both sides share their foregrounds
            super().keep_twins_apart(table)

    def draw_validation(self, table: Table) -> None:
        """Draw validation, and keep only the first few backgrounds of each foreground in it."""
        trained = table.of("train")
        super().draw_validation(table)
        uses = Counter[str]()
        for row in trained:
            if row["split"] == "val" and not self.config.data.table:
                uses[row["group"]] += 1
                if uses[row["group"]] > MOST_SCORED_BACKGROUNDS:
                    row["split"] = UNUSED

    def strays(self) -> list[str]:
        """Return the stray files, except spare backgrounds: their folder may hold more than are needed."""
        folders = {folder_of(row["bg"]) for row in self.table.rows if "bg" in row}
        return [
            file for file in super().strays() if folder_of(file) not in folders or suffix_of(file) not in IMAGE_SUFFIXES
        ]

    @cached_property
    def data(self) -> dict[str, Sequence[MatteSource]]:
        if self.config.data.is_sample:
            return {split: furballs(split) for split in ("train", "val")}

        def files(rows: list[Row]) -> list[Files]:
            paths = (self.table.paths(row) for row in rows if not self.lacks(row))
            return [
                Files(alpha or fg, image, fg, bg, trimap, reading=self.reading)  # type: ignore[arg-type]
                for image, fg, bg, alpha, trimap in paths
            ]

        # The public truth of alphamatting.com is one set, which papers score whole.
        tested = self.table.of(*self.table_splits if self.config.data.name == "alphamatting" else ["test"])
        found = {"train": self.rows_of("train"), "val": self.rows_of("val"), "test": tested}
        return {split: own for split, rows in found.items() if (own := files(rows))}

    def sources(self, split: str) -> Sequence[MatteSource]:
        """Return a split's scenes."""
        if split == "all":
            return list(dict.fromkeys(each for own in self.data.values() for each in own))
        if split not in self.data and split == "test" and not self.layout.downloads:
            log.info("There is no test/ folder, so the val split stands in. data.split=all scores everything.")
            split = "val"
        if split not in self.data:
            raise UserError(
                " ".join([f"{self.tree.root} has no {split} split. Check data.split.", *self.tree.problems])
            )
        return self.data[split]

    def has_truth(self, sample: Sample) -> bool:
        return bool((sample["trimap"] == UNKNOWN).any())

    @property
    def has_compositional_loss(self) -> bool:
        return self.config.model.variant == "mmagic" and self.config.model.stage != 2

    def class_pixels(self, sample: Sample) -> dict[str, int]:
        clear, opaque = (np.count_nonzero(sample["truth"] == each) for each in (0, 255))
        return {"background": int(clear), "soft": sample["truth"].size - int(clear + opaque), "foreground": int(opaque)}

    def class_colours(self) -> dict[str, Sequence[int]]:
        return {"background": (0, 0, 0), "soft": (128, 128, 128), "foreground": (245, 245, 245)}

    def splits(self) -> Mapping[str, Samples]:
        return {name: Listed(sources, whole_matte, self.config.data) for name, sources in self.data.items()}

    def train_set(self) -> Samples:
        sources = self.sources("train")
        if self.has_compositional_loss and (count := sum(source.is_photograph for source in sources)):
            notice(
                f"{count:,} of {len(sources):,} training image(s) come without their foreground and background, "
                "so the compositional loss teaches nothing on them."
            )
        return Listed(sources, training_crop, self.config.data, self.has_compositional_loss)

    def eval_set(self, split: str) -> Samples:
        sources = self.sources(split)
        if split == "val" and self.holds_out_pairs:
            notice(
                "As published, validation has the foregrounds of training on other backgrounds, so its scores show "
                "fitting. data.val_fraction=0 validates on the test set."
            )
            return Listed(sources, validation_crop, self.config.data)
        if count := sum(isinstance(each, Files) and each.trimap is None for each in sources):
            notice(
                f"{count:,} of {len(sources):,} scored sample(s) have no trimap, so theirs are made from the mattes "
                "with a fixed seed. Scores depend heavily on the trimaps: these do not compare with published ones."
            )
        return Listed(sources, whole_matte, self.config.data)

    def split_behind(self, split: str) -> str:
        return "test" if split == "val" and not self.holds_out_pairs else split

    def split_facts(self, split: str, samples: Samples) -> dict[str, object]:
        files = [each for each in self.sources(split) if isinstance(each, Files)]
        return {
            "samples": len(samples),
            "foregrounds": len({each.alpha for each in files}),
            "samples without their trimap": sum(each.trimap is None for each in files),
            "composites made elsewhere": sum(each.image is not None for each in files),
        }

    def sample_panels(self, sample: Sample) -> Pictures:
        seen = sample["input"].numpy()
        trimap, alpha = (as_rgb(np.rint(255 * each).astype(np.uint8)) for each in (seen[3], sample["alpha"].numpy()))
        return {"image": denormalise(seen[:3]), "trimap": trimap, "alpha": alpha}

    def updates(self, model: nn.Module) -> list[Update]:
        learner = model.get_submodule("refiner") if self.config.model.stage == 2 else model
        return [Update(build_optimizer(self.config.optim, learner.parameters()), self.loss)]

    def loss(self, model: nn.Module, inputs: Inputs, totals: Totals) -> Terms:
        alpha, region = inputs["alpha"], (inputs["unknown"], totals["unknown_pixels"])
        options = self.config.model
        if options.variant == "default":
            return {"loss": options.alpha_weight * default_loss(model(inputs["input"]), alpha, *region)}
        mattes, terms = model(inputs["input"], every_stage=True), {}
        if self.has_compositional_loss:
            layers = inputs["foreground"], inputs["background"], inputs["image"]
            terms["alpha"] = options.alpha_weight / 2 * alpha_loss(mattes[0], alpha, *region)
            terms["comp"] = options.compositional_weight / 2 * compositional_loss(mattes[0], *layers, *region)
        if options.stage > 1:
            terms["refine"] = options.refinement_weight * alpha_loss(mattes[1], alpha, *region)
        return {"loss": torch.stack(list(terms.values())).sum()} | terms

    def signature(self) -> OnnxSignature:
        return OnnxSignature({"input": 4}, ("alpha",), (64, 64))

    def counts(self, inputs: Inputs) -> dict[str, float]:
        return {"unknown_pixels": int(inputs["unknown"].sum())}

    def example(self) -> Sample:
        grey = np.zeros(self.config.data.crop, np.uint8)
        rgb = as_rgb(grey)
        return training_sample(Scene(grey, rgb, rgb), rgb, grey, self.has_compositional_loss)

    def published_counts(self) -> tuple[float, float] | None:
        counts = super().published_counts()
        if counts and self.holds_out_pairs:
            return counts[0], self._as_images(counts[0] * HELD_OUT_PAIRS / (1 - HELD_OUT_PAIRS))
        return counts

    def validated_images(self) -> float:
        count = len(self.sources("val"))
        return self._as_images(count) if self.holds_out_pairs else count

    def _as_images(self, crops: float) -> float:
        """Return how many of the largest validation images have the pixels of so many crops."""
        return crops * math.prod(self.config.data.crop) / math.prod(self.eval_inputs()["input"].shape[2:])

    def eval_inputs(self) -> Inputs:
        data = self.config.data
        crops = [data.crop_size] if self.holds_out_pairs else []
        size = self.largest_val_size(lambda: crops or (each.size() for each in self.sources("val")))
        return {"input": torch.zeros(1, 4, *max([input_size(size, data.resize), *crops], key=math.prod))}

    def infer(self, model: nn.Module, inputs: Inputs) -> Tensor:
        return model(inputs["input"])

    def score(self, inputs: Inputs, outputs: Tensor) -> list[MatteErrors]:
        truth, trimap = inputs["truth"][0], inputs["trimap"][0]
        alpha, unknown = restore(outputs[0], trimap), trimap == UNKNOWN
        distance = float(np.abs(alpha[unknown] - truth[unknown] / 255).sum())
        if not math.isfinite(distance):  # rounding would hide it, and the run would get a best score
            return [MatteErrors(dict.fromkeys(("sad", "mse", "grad", "conn"), math.nan), math.nan, 1)]
        return [MatteErrors(metrics.errors(final_matte(outputs, trimap), truth, trimap), distance, int(unknown.sum()))]

    def summarise(self, model: nn.Module, records: list[MatteErrors]) -> dict[str, float]:
        loss = sum(record.distance for record in records) / max(1, sum(record.pixels for record in records))
        return metrics.mean_errors([record.errors for record in records]) | {"loss": loss}

    @cached_property
    def best(self) -> Best:  # type: ignore[override]
        return "loss" if self.holds_out_pairs else "sad", "min"

    def pictures(self, inputs: Inputs, outputs: Tensor) -> Pictures:
        truth, trimap = inputs["truth"][0], inputs["trimap"][0]
        alpha = final_matte(outputs, trimap)
        image, guide, prediction, cutout = panels(inputs["photo"][0], trimap, alpha)
        error = captioned(heat_map(np.abs(alpha / 255 - truth / 255), 1), "error, 0 to 1")
        return {"matte": grid([image, guide, cutout, prediction, captioned(as_rgb(truth), "truth"), error], columns=3)}


TASK = DIMTask
