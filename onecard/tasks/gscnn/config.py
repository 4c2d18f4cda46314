"""Gated-SCNN's keys. The defaults are those of the authors' released code, on Cityscapes."""

from dataclasses import dataclass
from math import inf
from typing import Annotated, Literal

from onecard.config.schema import (
    BackboneModel,
    BatchConfig,
    Config,
    Factor,
    OptimConfig,
    PairedData,
    TrainConfig,
    TwoFractions,
    Weight,
    between,
    default,
)
from onecard.data.segmentation.classes import MOST_CLASSES, metric_name
from onecard.messages import require
from onecard.models.gscnn.backbones import WIDER_RESNET

SMALLEST_CROP = 16


@dataclass
class GatedSCNNModel(BackboneModel):
    backbone: str = WIDER_RESNET
    classes: int | list[str] | None = None
    dropout: TwoFractions = default([0.3, 0.5])
    canny: Literal["released", "plain"] = "released"
    running_variance: Literal["biased", "unbiased"] = "biased"
    edge_loss: Literal["released", "logits"] = "released"
    dual_loss: Literal["released", "spatial"] = "released"
    gumbel_temperature: Factor = 0.5
    seg_weight: Weight = 1.0
    edge_weight: Weight = 20.0
    attention_weight: Weight = 1.0
    dual_weight: Weight = 1.0

    def check(self) -> None:
        if isinstance(self.classes, list):
            distinct = 2 <= len(self.classes) == len(set(map(metric_name, self.classes)))
            require(distinct, "model.classes", self.classes, "two or more different names")
        elif self.classes is not None:
            require(2 <= self.classes <= MOST_CLASSES, "model.classes", self.classes, f"from 2 to {MOST_CLASSES}")


@dataclass
class SegmentationData(PairedData):
    name: str = "cityscapes"
    crop: list[int] = default([720, 720])
    scale_range: list[float] = default([0.5, 2.0])
    jitter: Annotated[float, between(0, 0.5)] = 0.25
    edge_targets: Literal["auto", "released", "all"] = "auto"
    edges_at_padding: bool = False
    ignore_label: Annotated[int, between(0, 65535)] | None = 255

    def check(self) -> None:
        require(min(self.crop) >= SMALLEST_CROP, "data.crop", self.crop, f"at least {SMALLEST_CROP} on each side")
        ordered = len(self.scale_range) == 2 and 0 < self.scale_range[0] <= self.scale_range[1] <= 8
        require(ordered, "data.scale_range", self.scale_range, "[smallest,largest], above 0 and at most 8")


@dataclass
class SegmentationEval:
    scales: list[float] = default([1.0])
    flip: bool = False
    boundary_tolerances: list[float] = default([3.0, 5.0, 9.0, 12.0])

    def check(self) -> None:
        usable = bool(self.scales) and all(0 < scale <= 8 for scale in self.scales)
        require(usable, "eval.scales", self.scales, "one or more factors, above 0 and at most 8")
        positive = all(0 < tolerance < inf for tolerance in self.boundary_tolerances)
        require(positive, "eval.boundary_tolerances", self.boundary_tolerances, "numbers above 0, or []")


@dataclass
class GatedSCNNConfig(Config):
    model: GatedSCNNModel = default(GatedSCNNModel())
    data: SegmentationData = default(SegmentationData())
    batch: BatchConfig = default(BatchConfig(size=8, replicas=8, norm="global", drop_last=True))
    optim: OptimConfig = default(OptimConfig("sgd", 0.01, weight_decay=1e-4, schedule="linear"))
    train: TrainConfig = default(TrainConfig(epochs=175))
    eval: SegmentationEval = default(SegmentationEval())

    def check(self) -> None:
        super().check()
        self.eval.check()
