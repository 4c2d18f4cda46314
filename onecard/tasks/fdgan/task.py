"""FD-GAN as a task: three updates a step, each on the whole batch. The data and the scores are ReID's."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from onecard.data.archives.downloads import Download
from onecard.data.catalogue import DataSet
from onecard.data.images import denormalise
from onecard.data.pictures import captioned, grid
from onecard.data.reid.people import People, Shot
from onecard.data.reid.poses import POINTS, Pose, find_poses
from onecard.data.reid.synthetic import Drawn, Player, drawn_people
from onecard.messages import notice, user_path
from onecard.models.backbones import with_normalisation
from onecard.models.fdgan.checkpoints import latest_of_the_authors, state_for, with_encoder
from onecard.models.fdgan.layers import NOISE, SIZE
from onecard.models.fdgan.loss import adversarial_loss, reconstruction_loss, same_pose_loss
from onecard.models.fdgan.network import FDGAN
from onecard.models.reid.loss import verification_loss
from onecard.models.reid.network import SiameseNet
from onecard.tasks.fdgan.config import FDGANConfig
from onecard.tasks.fdgan.predict import DrawingPredictions, pose_picture
from onecard.tasks.fdgan.published import BENCHMARKS
from onecard.tasks.fdgan.rewrites import REWRITES
from onecard.tasks.fdgan.samples import PosedPairs, pose_inputs, pose_maps, posed_photo
from onecard.tasks.reid.task import ReIDTask
from onecard.trainer.task import (
    Best,
    Infer,
    Inputs,
    Listed,
    Pictures,
    Sample,
    Samples,
    Settings,
    StateDict,
    Terms,
    Totals,
    Update,
    Weights,
    build_optimizer,
)
from onecard.trainer.task.checks import Labelled

_POSED = "the prepared archives that the README of github.com/yxgeee/FD-GAN links to"
SWAP_CHANCE = 1 / 10_001  # that a discriminator's labels change places in a step
PICTURED = 4  # people that validation draws, in one standing pose
STANDING = 2 * Drawn(Path("standing"), "anyone").landmarks()


class FDGANTask(DrawingPredictions, ReIDTask):
    config: FDGANConfig
    schema = FDGANConfig
    rewrites = REWRITES
    benchmarks = BENCHMARKS
    watched_loss = "reconstruction"  # the adversarial terms rise and fall in a healthy run
    earlier_tasks = ("reid",)
    weights_in = staticmethod(latest_of_the_authors)
    weight_keys = ("model.backbone", "model.normalisation", "model.width", "model.skip_connections", "model.fusion")
    verify_settings: ClassVar[Settings] = {"batch.size": 4, "batch.replicas": 2}
    sample_settings: ClassVar[Settings] = {
        "model.backbone": "resnet10t",
        "model.pretrained": False,
        "model.width": 16,
        "data.workers": 0,
        "batch.size": 4,
        "batch.replicas": 2,
        "optim.lr": 3e-3,
        "train.max_steps": 48,
        "train.val_every_steps": 24,
    }
    sample_note = (
        "It is drawn figures in one team's colours, and small untrained networks. The loss falls as the generator "
        "learns their outline; the ranking scores say nothing."
    )

    def build_model(self) -> nn.Module:
        model, batch = self.config.model, self.config.batch
        apart = batch.replicas > 1 and batch.norm == "replica"
        gan = FDGAN(model.backbone, model.width, model.dropout, model.skip_connections, model.fusion, apart)
        return with_normalisation(gan, model.normalisation)

    def siamese(self, model: nn.Module) -> SiameseNet:
        return cast(FDGAN, model).net_E

    def initialise(self, model: nn.Module) -> None:
        if not self.config.data.is_sample:
            before = "reid_1gpu" if self.config.model.stage == 2 else "fdgan_stage2_1gpu"
            notice(
                f"This stage goes on from {before}, but no weights= was given, so it will fall short of the paper. "
                f"Give weights=runs/{before}, or the authors' files."
            )
        super().initialise(model)
        model.load_state_dict(with_encoder(model, self.siamese(model).state_dict()))

    def adapt_weights(self, model: nn.Module, weights: Weights, training: bool) -> StateDict:
        return state_for(model, weights, self.config.model.stage, training)

    def train_mode(self, model: nn.Module) -> None:
        gan = cast(FDGAN, model).train()
        gan.net_E.eval()  # their BatchNorm is frozen, though its weights may learn
        gan.net_Di.eval()

    @cached_property
    def people(self) -> People:
        return drawn_people(Player) if self.config.data.is_sample else super().people

    @cached_property
    def poses(self) -> dict[Shot, Pose]:
        shots, source = self.people.train, self.config.poses.source
        if self.config.data.is_sample:
            return {shot: Pose(shot.path, cast(Drawn, shot).landmarks()) for shot in shots}
        return find_poses(shots, self.tree, user_path(source) if source else None) if shots else {}

    def labelled(self, split: str) -> Sequence[Labelled]:
        poses = {shot.path: pose.source for shot, pose in self.poses.items()}
        return [(image, poses.get(image)) for image, _ in super().labelled(split)]

    @classmethod
    def data_set_of(cls, config: FDGANConfig) -> DataSet:
        known = super().data_set_of(config)
        posed = Download("market1501.zip", _POSED, "poses/.*", also="market-1501.*")  # the raw one has no poses
        downloads = (posed,) if config.data.name == "market1501" else known.downloads
        return replace(known, note=f"{known.note} It needs poses: see {_POSED}.".strip(), downloads=downloads)

    def splits(self) -> Mapping[str, Samples]:
        return {**super().splits(), "train": Listed(self.people.train, posed_photo, self.poses)}

    def train_set(self) -> Samples:
        return PosedPairs(self.people.train, self.poses, self.config.data)

    def sample_panels(self, sample: Sample) -> Pictures:
        origin, target = (denormalise(sample[key][0].numpy()) for key in ("origins", "targets"))
        pose = pose_picture({key: sample[key][0] for key in ("pose_rows", "pose_columns")})
        return {"origin": origin, "pose": pose, "target": target}

    def updates(self, model: nn.Module) -> list[Update]:
        gan, optim = cast(FDGAN, model), self.config.optim
        sgd = replace(optim, name="sgd", weight_decay=optim.discriminator_decay)
        learners = [*gan.net_G.parameters(), *(gan.net_E.parameters() if self.config.model.stage == 3 else ())]
        return [
            Update(build_optimizer(replace(sgd, lr=optim.identity_lr), gan.net_Di.parameters()), self.id_loss, "d_id"),
            Update(build_optimizer(replace(sgd, lr=optim.pose_lr), gan.net_Dp.parameters()), self.pd_loss, "d_pd"),
            Update(build_optimizer(optim, learners), self.loss),
        ]

    def id_loss(self, model: nn.Module, inputs: Inputs, totals: Totals) -> Terms:
        gan = cast(FDGAN, model)
        _, drawn = gan.redraw(inputs["origins"], pose_maps(inputs), inputs["noise"], counted=False)
        on_real, on_drawn = gan.judge_identity(inputs["origins"], inputs["targets"], drawn)
        return _discriminator_loss("id", on_real, on_drawn, totals)

    def pd_loss(self, model: nn.Module, inputs: Inputs, totals: Totals) -> Terms:
        gan, poses = cast(FDGAN, model), pose_maps(inputs)
        _, drawn = gan.redraw(inputs["origins"], poses, inputs["noise"], counted=False)
        return _discriminator_loss("pd", gan.judge_pose(poses, inputs["targets"]), gan.judge_pose(poses, drawn), totals)

    def loss(self, model: nn.Module, inputs: Inputs, totals: Totals) -> Terms:
        gan = cast(FDGAN, model)
        poses = pose_maps(inputs)
        pairs = totals["samples"]
        weights = self.config.model
        features, drawn = gan.redraw(inputs["origins"], poses, inputs["noise"], counted=True)
        logits = gan.net_E.embed_model(features[:, 0], features[:, 1])
        terms = {
            "verification": verification_loss(logits, inputs["same"], pairs)["loss"],
            "fool_pd": adversarial_loss(gan.judge_pose(poses, drawn), 1.0, pairs),
            # After the last BatchNorm that spans the replica, so that a chunk's backward can follow at once.
            "fool_id": adversarial_loss(gan.judge_identity(inputs["origins"], drawn)[0], 1.0, pairs),
            "reconstruction": reconstruction_loss(drawn, inputs["targets"], pairs),
            "same_pose": same_pose_loss(drawn, inputs["same"], totals["positives"]),
        }
        total = (
            weights.identity_weight * terms["fool_id"]
            + weights.pose_weight * terms["fool_pd"]
            + weights.reconstruction_weight * terms["reconstruction"]
            + weights.verification_weight * terms["verification"]
            + weights.same_pose_weight * terms["same_pose"]
        )
        return {"loss": total} | terms

    def counts(self, inputs: Inputs) -> dict[str, float]:
        return {"positives": int(inputs["same"].sum())}

    def draws(self, rng: np.random.Generator) -> dict[str, float]:
        labels: dict[str, float] = {}
        for judge in ("id", "pd"):
            pair = [1.0, 0.0]
            if self.config.model.smooth_labels:
                pair = [rng.uniform(0.7, 1), rng.uniform(0, 0.3)][:: -1 if rng.random() < SWAP_CHANCE else 1]
            labels |= {f"{judge}_real": pair[0], f"{judge}_drawn": pair[1]}
        return labels

    def replica_count(self) -> int:
        """Return half of the GPUs. A pair's images lie on GPUs r and r + R/2, which the same-pose loss couples."""
        return max(1, self.config.batch.replicas // 2)

    def example(self) -> Sample:
        images = torch.zeros(2, 3, *SIZE)
        pose = {key: torch.stack([each] * 2) for key, each in pose_inputs(np.zeros((POINTS, 2))).items()}
        return pose | {"targets": images, "origins": images, "noise": torch.zeros(NOISE), "same": torch.tensor(0)}

    def infer(self, model: nn.Module, inputs: Inputs) -> Any:
        """Return the features and, if there is noise and a pose, the people redrawn in it."""
        gan = cast(FDGAN, model)
        features = gan.embed(inputs["image"])
        if "noise" not in inputs:
            return features
        count = len(features)
        return features, gan.net_G(
            pose_maps(inputs).expand(count, -1, -1, -1), features, inputs["noise"].expand(count, -1)
        )

    def outputs(self, infer: Infer, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Return all features, and the first few people redrawn standing, without noise."""
        few = pose_inputs(STANDING) | {"image": inputs["image"][:PICTURED], "noise": torch.zeros(NOISE)}
        return infer(inputs), infer(few)[1]

    def score(self, inputs: Inputs, outputs: Any) -> list[Any]:
        return super().score(inputs, outputs[0])

    @cached_property
    def best(self) -> Best:  # type: ignore[override]
        """Return what picks best.pt.

        Stage II leaves E, and so every score, as it is, so there the latest is the best.
        """
        return ("step", "max") if self.config.model.stage == 2 else super().best

    def pictures(self, inputs: Inputs, outputs: Any) -> Pictures:
        _, drawn = outputs
        pose = pose_picture(pose_inputs(STANDING))
        cells = [
            np.full_like(pose, 255),
            *(captioned(denormalise(x.numpy()), "given") for x in inputs["image"][: len(drawn)]),
        ]
        cells += [captioned(pose, "target pose"), *(captioned(denormalise(each.numpy()), "redrawn") for each in drawn)]
        return {"drawn": grid(cells, 1 + len(drawn))}


def _discriminator_loss(judge: str, real: Tensor, drawn: Tensor, totals: Totals) -> Terms:
    on_real = adversarial_loss(real, totals[f"{judge}_real"], totals["samples"])
    return {"loss": (on_real + adversarial_loss(drawn, totals[f"{judge}_drawn"], totals["samples"])) / 2}


TASK = FDGANTask
