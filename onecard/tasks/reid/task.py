"""The Siamese ReID network as a task."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, cast

import torch
from torch import nn

from onecard.data.images import denormalise, resized_size
from onecard.data.migration import release_of
from onecard.data.reid.catalogue import DATA_SETS
from onecard.data.reid.people import JUNK, People, identities_of, people_in
from onecard.data.reid.protocols import Search, published_validation, search_of, with_a_test
from onecard.data.reid.sampler import PairSampler
from onecard.data.reid.synthetic import drawn_people
from onecard.data.tree import Row
from onecard.messages import UserError, log, notice
from onecard.models.backbones import timm_fixes_the_size, with_normalisation
from onecard.models.loading import unused_parts, with_new_parts
from onecard.models.pretrained import load_backbone
from onecard.models.reid.checkpoints import without_wrappers
from onecard.models.reid.loss import verification_loss
from onecard.models.reid.network import SiameseNet
from onecard.tasks.reid import scoring
from onecard.tasks.reid.config import ReIDConfig
from onecard.tasks.reid.predict import RankingPredictions
from onecard.tasks.reid.published import BENCHMARKS
from onecard.tasks.reid.review import RankingReview
from onecard.tasks.reid.samples import Candidates, PersonPairs, photo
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
    Weights,
)
from onecard.trainer.task.checks import Labelled


class ReIDTask(RankingPredictions, Task[ReIDConfig]):
    schema: ClassVar[type[ReIDConfig]] = ReIDConfig
    data_sets = DATA_SETS
    benchmarks = BENCHMARKS
    review_type = RankingReview
    split_pictures = staticmethod(scoring.ranking_picture)  # type: ignore[assignment]
    reviewed_methods = ("eval_set", "score")
    data_methods = ("people", "search")
    table_splits = ("train", "val", "test", "query", "gallery")
    file_columns = ("image",)
    name_columns = ("group", "camera")
    test_can_validate = True
    fewest_groups = 2  # training needs two people, and a ranking of one is always right
    metric_notes: ClassVar[Mapping[str, str]] = {"cascade_map": "<- the paper's mAP, under eval.protocol=open_reid"}
    loss_adds_over_samples = True
    weight_keys: ClassVar[tuple[str, ...]] = ("model.backbone", "model.normalisation")
    verify_settings: ClassVar[Settings] = {
        "data.crop": [64, 32],
        "data.resize": None,
        "batch.size": 15,
        "batch.replicas": 2,
    }
    sample_settings: ClassVar[Settings] = {
        "model.pretrained": False,
        "data.crop": [64, 32],
        "data.workers": 0,
        "batch.size": 32,
        "batch.replicas": 1,
        "optim.name": "adam",
        "optim.lr": 5e-4,
        "train.epochs": 1,
        "train.val_every_steps": 24,
    }
    sample_note = (
        "It is drawn figures in changing scenes, and the backbone starts from random weights. Validation ranks 40 "
        "figures that are never trained on, but says nothing about photographs."
    )

    def build_model(self) -> nn.Module:
        model = self.config.model
        return with_normalisation(SiameseNet(model.backbone, size=self.config.data.size), model.normalisation)

    def siamese(self, model: nn.Module) -> SiameseNet:
        """Return the part of the model that ranks."""
        return cast(SiameseNet, model)

    def initialise(self, model: nn.Module) -> None:
        load_backbone(self.siamese(model).base_model.base, self.config.model.backbone, self.config.model.pretrained)

    def adapt_weights(self, model: nn.Module, weights: Weights, training: bool) -> StateDict:
        tensors = without_wrappers(weights.tensors)
        if "layer1.0.conv1.weight" in tensors:
            raise UserError(
                f"{weights.path} holds a bare backbone, not a Siamese network. To train from it, give it as "
                "model.pretrained=FILE instead of weights=FILE."
            )
        if weights.settings and not training:
            trained = resized_size(weights.settings["data.crop"], weights.settings["data.resize"])
            if tuple(trained) != self.config.data.size:
                notice(
                    f"{weights.path} was trained on images of another size, and will do worse on these. "
                    f"Add data.crop=[{trained[0]},{trained[1]}]."
                )
        tensors |= unused_parts(model)
        return with_new_parts(model, tensors, weights.path, "embed_model.") if training else tensors

    @cached_property
    def people(self) -> People:
        name, known = self.config.data.name, DATA_SETS[self.config.data.name]
        if self.config.data.is_sample:
            return drawn_people()
        people = people_in(self.table, self.reading, self.twins if release_of(self.config.data).is_strict else {})
        sizes, sought = (len(people.query), len(people.gallery)), set(identities_of(people.query))
        if bool(people.query) != bool(people.gallery):
            raise UserError(
                f"{self.tree.root} has {sizes[0]:,} queries and {sizes[1]:,} gallery images. Add the missing part: "
                f"data.name={name} expects {known.layout}."
            )
        log.info(
            f"{name}: {len(people.train):,} training images of {len(identities_of(people.train)):,} identities, "
            f"{sizes[0]:,} queries, {sizes[1]:,} gallery images with "
            f"{sum(shot.identity not in sought for shot in people.gallery):,} distractors among them; "
            f"{sum(row['group'] == JUNK for row in self.table.rows):,} junk images dropped."
        )
        if known.official and people.marks_queries and sizes not in known.official:
            notice(
                f"The whole of {name} has {known.official[0][0]:,} queries and {known.official[0][1]:,} gallery "
                "images, so scores on this data are not comparable with published ones."
            )
        if name == "dukemtmc":
            notice(known.note)
        return with_a_test(people)

    def lacks(self, row: Row) -> list[str]:
        return []

    def in_drawing_order(self, groups: list[str]) -> list[str]:
        return sorted(set(groups) - {JUNK}, key=lambda identity: (len(identity), identity))

    def labelled(self, split: str) -> Sequence[Labelled]:
        shots = self.people.train if split == "train" else self.people.val or self.people.query
        return [(shot.path, None) for shot in shots]

    def search(self, split: str) -> Search:
        people, rules = self.people, self.config.eval
        if split == "test":
            return search_of(people, rules.protocol, rules.camera_filter)
        shots = people.train if split == "train" else people.val or published_validation(people.train)
        return Search("open_reid", shots, shots, rules.camera_filter)

    def splits(self) -> Mapping[str, Samples]:
        test = self.search("test")
        if problem := test.problem():
            notice(f"The test split cannot be scored: {problem}")
        parts = {"train": self.people.train, "query": test.query, "gallery": test.gallery}
        if self.people.val:
            parts["val"] = self.people.val
        return {name: Listed(shots, photo) for name, shots in parts.items()}

    def train_set(self) -> Samples:
        return PersonPairs(PairSampler(self.people.train), self.config.data.size, self.config.data.erasing)

    def eval_set(self, split: str) -> Samples:
        search = self.search(split)
        if problem := search.problem():
            raise UserError(f"The {split} split cannot be scored: {problem}")
        depth = min(self.config.eval.cascade, len(search.gallery))
        stages = f"; cascade_* is after the head reorders the nearest {depth}" if depth else ""
        log.info(f"The {split} split: {search.describe()}{stages}.")
        if split != "train" and not set(search.query).isdisjoint(self.people.train):
            notice(
                f"The {split} split's identities are trained on, as in the authors' validation, so its scores show "
                "fitting. data.val_fraction=0.1 holds identities out."
            )
        return Candidates(search, self.config.data.size)

    def split_facts(self, split: str, samples: Samples) -> dict[str, object]:
        search = self.search(split)
        return {
            "eval.protocol": search.protocol,
            "queries": len(search.query),
            "gallery images": len(search.gallery),
            "identities sought": len(identities_of(search.query)),
            "training identities": len(identities_of(self.people.train)),
        }

    def sample_panels(self, sample: Sample) -> Pictures:
        captions = {"first": "anchor", "second": "same" if sample["same"] else "other"}
        return {caption: denormalise(sample[key].numpy()) for key, caption in captions.items()}

    def loss(self, model: nn.Module, inputs: Inputs, totals: Totals) -> Terms:
        _, _, logits = model(inputs["first"], inputs["second"])
        return verification_loss(logits, inputs["same"], totals["samples"])

    def backbone(self, model: nn.Module) -> Sequence[nn.Module]:
        return [each.base_model for each in model.modules() if isinstance(each, SiameseNet)]

    def signature(self) -> OnnxSignature:
        is_fixed = timm_fixes_the_size(self.config.model.backbone)
        return OnnxSignature({"image": 3}, ("features",), self.config.data.size, None if is_fixed else 1, "embed")

    def smallest_replica(self) -> int:
        return 2  # the head's BatchNorm sees one value of each pair

    def example(self) -> Sample:
        image = torch.zeros(3, *self.config.data.size)
        return {"first": image, "second": image, "same": torch.tensor(0)}

    def eval_batch_size(self) -> int:
        return 32

    def eval_inputs(self) -> Inputs:
        return {"image": torch.zeros(self.eval_batch_size(), 3, *self.config.data.size)}

    def infer(self, model: nn.Module, inputs: Inputs) -> Any:
        return self.siamese(model).embed(inputs["image"])

    def score(self, inputs: Inputs, outputs: Any) -> list[scoring.Record]:
        return list(zip(inputs["role"], outputs.numpy(), strict=True))

    def summarise(self, model: nn.Module, records: list[scoring.Record]) -> dict[str, float]:
        head = self.siamese(model).embed_model
        single_shot = DATA_SETS[self.config.data.name].single_shot
        return scoring.summarise(records, head, self.config.eval.cascade, single_shot)

    @cached_property
    def best(self) -> Best:  # type: ignore[override]
        """Return what picks best.pt.

        A score on identities that are trained on says little about which weights are best, so then the latest are.
        """
        config = self.config
        has_a_choice = release_of(config.data).best_needs_val and config.optim.schedule != "rollback"
        if has_a_choice and config.data.folder.is_dir() and not self.people.val:
            return "step", "max"
        return "cascade_map" if self.config.eval.cascade else "map", "max"


TASK = ReIDTask
