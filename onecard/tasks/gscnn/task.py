"""Gated-SCNN as a task."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import ClassVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from onecard.data.images import denormalise, image_size, resize_image
from onecard.data.migration import release_of
from onecard.data.pictures import captioned, grid, with_legend
from onecard.data.segmentation import metrics
from onecard.data.segmentation.catalogue import DATA_SETS, SegmentationSet, benchmark_coding
from onecard.data.segmentation.classes import CITYSCAPES, IGNORE, Classes, classes_of
from onecard.data.segmentation.own_labels import OwnLabels, labels_in
from onecard.data.segmentation.scene import SceneFiles
from onecard.data.segmentation.streets import Street, street_splits
from onecard.messages import UserError
from onecard.models import BiasedBatchNorm2d
from onecard.models.backbones import with_normalisation
from onecard.models.gscnn.backbones import WIDER_RESNET
from onecard.models.gscnn.checkpoints import load_backbone, state_for, with_classes
from onecard.models.gscnn.loss import dual_task_loss, edge_loss, segmentation_losses
from onecard.models.gscnn.network import GatedSCNN
from onecard.tasks.gscnn.config import GatedSCNNConfig
from onecard.tasks.gscnn.predict import SegmentationPredictions, edge_picture, overlay
from onecard.tasks.gscnn.published import BENCHMARKS
from onecard.tasks.gscnn.review import SegmentationReview
from onecard.tasks.gscnn.rewrites import REWRITES
from onecard.tasks.gscnn.samples import as_uniform, training_crop, training_sample, whole_scene
from onecard.tasks.gscnn.views import first_maps, segment, whole_image
from onecard.trainer.task import (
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
    Weights,
)
from onecard.trainer.task.remembering import remembered

PANEL_WIDTH = 480


class GatedSCNNTask(SegmentationPredictions, Task[GatedSCNNConfig]):
    schema = GatedSCNNConfig
    rewrites = REWRITES
    data_sets = DATA_SETS
    benchmarks = BENCHMARKS
    review_type = SegmentationReview
    data_methods = ("files", "scenes", "classes")
    found_keys = ("model.classes",)
    best = "miou", "max"
    weight_keys = ("model.backbone", "model.normalisation", "model.canny")
    verify_settings: ClassVar[Settings] = {"data.crop": [24, 32], "batch.size": 7, "batch.replicas": 4}
    sample_settings: ClassVar[Settings] = {
        "model.pretrained": False,
        # Whole images, as in validation: on maps this small, the share of padding changes the statistics.
        "data.resize": 0.5,
        "data.crop": [32, 48],
        "data.scale_range": [1, 1.25],
        "data.jitter": 0.05,
        "data.workers": 0,
        "batch.size": 8,
        "batch.replicas": 2,
        "optim.lr": 0.002,  # the loss is summed over a replica's images
        "train.epochs": 22,
        "train.val_every": 11,
    }
    sample_note = "It has 20 drawn street scenes in six classes, of which 4 are for validation."

    def __init__(self, config: GatedSCNNConfig) -> None:
        super().__init__(config)
        # Classes other than Cityscapes' go into the config, so that a checkpoint says what it tells apart.
        if config.model.classes is None and self.data_set.classes is not CITYSCAPES:
            if self.data_set.classes:
                config.model.classes = list(self.data_set.classes.names)
            elif config.data.folder.is_dir():
                config.model.classes = self.own_labels.classes()

    @cached_property
    def own_labels(self) -> OwnLabels:
        data, table = self.config.data, self.found
        files = [
            table.root / file for file in {row["labels"]: 0 for row in table.of(*self.table_splits) if "labels" in row}
        ]
        survey = partial(remembered, labels_in, table.root)
        return OwnLabels(self.tree, files, data.ignore_label, survey, **release_of(data).label_options)

    def strays(self) -> list[str]:
        _ = self.files  # which reads the list of classes
        return super().strays()

    @property
    def data_set(self) -> SegmentationSet:
        return DATA_SETS[self.config.data.name]

    @cached_property
    def classes(self) -> Classes:  # type: ignore[override]
        described, own = self.config.model.classes, self.data_set.classes
        if own and described in (None, len(own)):
            return own
        if described is None:
            raise UserError("With data.name=folder, give data.root=FOLDER or the number of classes as model.classes.")
        return classes_of(described)

    def build_model(self) -> nn.Module:
        model = self.config.model
        norm = BiasedBatchNorm2d if model.running_variance == "biased" else nn.BatchNorm2d
        network = GatedSCNN(len(self.classes), model.backbone, model.canny, model.dropout, norm)
        return with_normalisation(network, model.normalisation)

    def initialise(self, model: nn.Module) -> None:
        load_backbone(cast(GatedSCNN, model), self.config.model.backbone, self.config.model.pretrained)

    @staticmethod
    def settings_for(weights: Weights, explicit: Settings) -> Settings:
        return {"model.backbone": WIDER_RESNET} if "mod1.conv1.weight" in weights.tensors else {}

    def adapt_weights(self, model: nn.Module, weights: Weights, training: bool) -> StateDict:
        stored = weights.settings or {}
        its_data = DATA_SETS.get(stored.get("data.name", "cityscapes"))
        theirs = stored.get("model.classes") or (its_data and its_data.classes and list(its_data.classes.names))
        if isinstance(theirs, list) and sorted(theirs) == sorted(self.classes.names):  # its outputs go by name
            places = {name: place for place, name in enumerate(theirs)}
            weights = with_classes(weights, [places[name] for name in self.classes.names])
        return state_for(cast(GatedSCNN, model), weights, training)

    @cached_property
    def files(self) -> dict[str, list[SceneFiles]]:
        name = self.config.data.name
        own = self.own_labels.coding(self.classes.names) if name == "folder" else None
        return {
            split: [
                SceneFiles(cast(Path, image), labels, own or benchmark_coding(name, labels), self.reading)
                for image, labels in map(self.table.paths, rows)
            ]
            for split in self.table_splits
            if (rows := self.rows_of(split)) or split != "test"
        }

    def has_truth(self, sample: Sample) -> bool:
        return bool((sample["truth"] != IGNORE).any())

    @cached_property
    def scenes(self) -> Mapping[str, Sequence[SceneFiles | Street]]:
        name, own = self.config.data.name, self.data_set.classes
        if own and len(own) != len(self.classes):
            raise UserError(
                f"data.name={name} has {len(own)} classes, but the network has {len(self.classes)} (model.classes). "
                "Name the data that it was trained on, or leave model.classes out and fine-tune it on this one."
            )
        if own and self.classes.names != own.names and sorted(self.classes.names) == sorted(own.names):
            raise UserError(f"model.classes has the classes of {name} in another order. Set model.classes=null.")
        return street_splits() if self.config.data.is_sample else self.files

    def class_pixels(self, sample: Sample) -> dict[str, int]:
        ignored, *pixels = np.bincount(sample["truth"].ravel() + 1, minlength=len(self.classes) + 1).tolist()
        return dict(zip(self.classes.names, pixels, strict=True)) | {"(ignored)": ignored}

    def class_colours(self) -> dict[str, Sequence[int]]:
        colours = self.classes.paint(np.array([*range(len(self.classes)), IGNORE])).tolist()
        return dict(zip((*self.classes.names, "(ignored)"), colours, strict=True))

    def splits(self) -> Mapping[str, Samples]:
        return {name: Listed(scenes, whole_scene, self.config) for name, scenes in self.scenes.items()}

    def train_set(self) -> Samples:
        return Listed(self.scenes["train"], training_crop, self.config, len(self.classes))

    def eval_set(self, split: str) -> Samples:
        scenes = self.scenes.get(split, [])
        if any(isinstance(scene, SceneFiles) and scene.labels is None for scene in scenes):
            raise UserError(
                f"The {split} split lacks labels, so it cannot be scored here. Run `onecard predict` on it."
            )
        return Listed(scenes, whole_scene, self.config)

    def sample_panels(self, sample: Sample) -> Pictures:
        return {
            "image": denormalise(sample["image"].numpy()),
            "labels": self.classes.paint(sample["labels"].numpy()),
            "edges": np.dstack([edge_picture(sample["edges"][0].float().numpy())] * 3),
        }

    def loss(self, model: nn.Module, inputs: Inputs, totals: Totals) -> Terms:
        logits, edge_logits = model(inputs["image"], inputs["canny"], as_logits=True)
        return self._share(logits, edge_logits, inputs, totals)

    def joined_loss(self, model: nn.Module, inputs: Inputs, totals: Totals, sizes: Sequence[int]) -> Terms:
        outputs = model(inputs["image"], inputs["canny"], as_logits=True)
        replicas = zip(*(each.split(list(sizes)) for each in (*outputs, *inputs.values())), strict=True)
        shares = [self._share(z, e, dict(zip(inputs, own, strict=True)), totals) for z, e, *own in replicas]
        return {name: torch.stack([share[name] for share in shares]).sum() for name in shares[0]}

    def _share(self, logits: Tensor, edge_logits: Tensor, inputs: Inputs, totals: Totals) -> Terms:
        options, labels = self.config.model, inputs["labels"]
        edges = edge_logits.sigmoid()
        seg, att = segmentation_losses(logits, labels, edges)
        # The released code hands the probability to a loss that expects logits.
        edge = edge_loss(
            edges if options.edge_loss == "released" else edge_logits, inputs["edges"], options.edge_weight
        )
        uniform = as_uniform(inputs["noise"], logits.dtype)
        dual = dual_task_loss(logits, labels, uniform, options.gumbel_temperature, options.dual_loss == "spatial")
        seg = options.seg_weight * seg
        att = options.attention_weight * att
        dual = options.dual_weight * dual
        terms = {
            "loss": seg + edge + att + dual,
            "seg_loss": seg,
            "edge_loss": edge,
            "att_loss": att,
            "dual_loss": dual,
        }
        return {name: term / totals["replicas"] for name, term in terms.items()}

    def backbone(self, model: nn.Module) -> Sequence[nn.Module]:
        return [model.get_submodule(name) for name in cast(GatedSCNN, model).stages]

    def signature(self) -> OnnxSignature:
        return OnnxSignature({"image": 3, "canny": 1}, ("logits", "edges"), (64, 64))

    def smallest_replica(self) -> int:
        return 2  # ASPP normalises one pooled value of each image

    def example(self) -> Sample:
        crop = self.config.data.crop
        noise = torch.zeros(len(self.classes), *crop, dtype=torch.int16)
        return training_sample(torch.zeros(3, *crop), np.zeros(crop, np.int16), noise, self.config)

    def eval_inputs(self) -> Inputs:
        size = self.largest_val_size(lambda: (image_size(scene.image) for scene in self.files["val"]))
        return self.collate([whole_image(np.zeros((*size, 3), np.uint8), self.config)])

    def infer(self, model: nn.Module, inputs: Inputs) -> tuple[Tensor, Tensor]:
        return segment(model, inputs, self.config)

    def score(self, inputs: Inputs, outputs: tuple[Tensor, Tensor]) -> list[metrics.Tally]:
        labels, _ = first_maps(outputs)
        return [metrics.tally(labels, inputs["truth"][0], self.classes, self.config.eval.boundary_tolerances)]

    def summarise(self, model: nn.Module, records: list[metrics.Tally]) -> dict[str, float]:
        first = next(scene for own in self.scenes.values() for scene in own)
        if isinstance(first, SceneFiles) and (index := first.coding.unscored) is not None:
            for record in records if not any(each.classes[0, index] for each in records) else ():
                record.classes[:, index] = 0
        return metrics.combine(records, self.classes, self.config.eval.boundary_tolerances)

    def pictures(self, inputs: Inputs, outputs: tuple[Tensor, Tensor]) -> Pictures:
        (labels, edges), photo = first_maps(outputs), inputs["photo"][0]
        panels = {
            "prediction over the image": overlay(photo, labels, self.classes),
            "edge probability": np.dstack([edge_picture(edges)] * 3),
            "prediction": self.classes.paint(labels),
            "truth (black: ignored)": self.classes.paint(inputs["truth"][0]),
        }
        size = math.ceil(PANEL_WIDTH * photo.shape[0] / photo.shape[1]), PANEL_WIDTH
        sheet = grid([captioned(resize_image(each, size), text) for text, each in panels.items()], 2)
        shown = {self.classes.names[index] for index in np.union1d(labels, inputs["truth"][0]) if index != IGNORE}
        legend = {name: rgb for name, rgb in self.class_colours().items() if name in shown}
        return {"segmentation": with_legend(sheet, legend)}


TASK = GatedSCNNTask
