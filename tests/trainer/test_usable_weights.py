"""A run that ends well has usable weights, and a resumed one has the unbroken one's."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from tests.gscnn.files import write_folder, write_scene
from tests.helpers import assert_same_run, checkpoint, logged
from tests.points import Layer, Points, config_for
from tests.test_families import RECIPES


@pytest.fixture
def train(cli):
    return lambda task, *words, **options: cli("train", *config_for(task), "out=run", *words, **options)


class AlwaysNaN(Points):
    def layer(self):
        return Layer(lambda self, x: x * torch.nan if self.training else x)


@pytest.mark.parametrize("validate", [True, False])
def test_a_run_that_skipped_every_step_fails_and_stays_failed(train, cli, validate):
    for resume in ([], ["--resume"]):
        result = train(AlwaysNaN, "train.epochs=1", f"train.validate={validate}", *resume, status=2)
        assert "4 of 4 step(s) were skipped" in result.err
        assert "weights to use" not in result.out
    assert not Path("run/best.pt").exists()
    assert "Every step of" in cli("eval", "--config", "run").err


def test_weights_that_overflow_do_not_replace_the_last_checkpoint(train, monkeypatch):
    train(Points, "train.max_steps=1", "train.validate=false")
    monkeypatch.setattr(Points, "rate_factor", lambda *_: float("inf"))
    result = train(Points, "train.max_steps=2", "train.validate=false", "--resume", status=2)
    assert "no longer finite" in result.err
    assert checkpoint("run")["step"] == 1


@pytest.mark.parametrize(("validate", "words"), [(True, "No validation gave a finite"), (False, "3 of 4 step(s)")])
def test_a_run_that_diverged_fails(train, validate, words):
    assert words in train(Points, "optim.lr=1e200", "train.epochs=1", f"train.validate={validate}", status=2).err


class Flat(Points):
    def sample_losses(self, model, batch):
        return 0 * super().sample_losses(model, batch)["loss"]


def test_a_run_without_any_gradient_fails(train):
    assert "nothing was learnt" in train(Flat, "train.epochs=1", status=2).err
    assert "nothing was learnt" not in train(Points, "train.epochs=1", "out=other").err


def test_weights_with_nan_are_refused(train):
    state = Points(None).build_model().state_dict()
    state["1.running_var"][0] = torch.nan
    torch.save(state, "broken.pt")
    assert "broken.pt has NaN in 1.running_var" in train(Points, "weights=broken.pt", status=2).err


class Masked(Points):
    def layer(self):
        return Layer(lambda self, x: x + (x + self.value).softmax(1), torch.tensor([0.0] * 7 + [-torch.inf]))


def test_the_average_keeps_an_infinite_buffer_and_forgets_the_random_start(train):
    train(Masked, "train.ema=0.9999", "train.epochs=8")
    assert checkpoint("run")["ema"]["2.value"].tolist() == [0] * 7 + [-torch.inf]
    assert logged("run", "val")[-1]["accuracy"] > 0.8
    train(Masked, "train.ema=0.9999", "train.epochs=8", "train.ema_warmup=false", "out=cold")
    assert logged("cold", "val")[-1]["loss"] > 2 * logged("run", "val")[-1]["loss"]


def _centre(self, x):
    if self.training:
        self.value.lerp_(x.detach().mean(0) + 1, 0.1)
    return x - self.value


class Centred(Points):
    def layer(self):
        constant = Layer(lambda self, x: x * self.value, torch.ones(1).expand(8), persistent=False)
        return nn.Sequential(Layer(_centre, torch.zeros(8), persistent=False), constant)


def _noise():
    return random.uniform(0.9, 1.1) * np.random.uniform(0.9, 1.1) * (0.9 + torch.rand(()) / 5)  # noqa: NPY002


class Random(Points):
    """It draws from the global generators wherever a task can."""

    def __init__(self, config):
        super().__init__(config)
        self.order = random.sample(range(64), 64)

    def layer(self):
        gain = random.uniform(0.5, 2) * np.random.uniform(0.5, 2)  # noqa: NPY002
        return Layer(lambda self, x: x * gain * _noise())

    def dataset(self, split):
        items = super().dataset(split)
        return [(items[index][0] * _noise(), items[index][1]) for index in self.order]

    def collate(self, samples):
        inputs = super().collate(samples)
        return inputs | {"0": inputs["0"] * _noise()}


@pytest.mark.parametrize("task", [Centred, Random])
def test_resuming_eval_and_export_give_what_the_unbroken_run_does(train, cli, task):
    words = ("seed=3", "train.ema=0.9")
    train(task, *words, "out=straight")
    train(task, *words, "train.max_steps=3")
    train(task, *words, "--resume")
    assert_same_run("run", "straight")
    assert logged("run", "val")[-1] == logged("straight", "val")[-1]
    assert list(checkpoint("run")["buffers"]) == (["2.0.value"] if task is Centred else [])

    cli("export", *config_for(task), "weights=run/last.pt", "out=run.safetensors")
    for weights in ("run/last.pt", "run.safetensors"):
        scores = cli("eval", *config_for(task), f"weights={weights}", "--json").json
        assert scores["loss"] == logged("run", "val")[-1]["loss"]


class OneBadSample(Points):
    def dataset(self, split):
        items = super().dataset(split)
        if split == "val":
            items[41] = items[41][0] * torch.nan, 0
        return items


class Precision(Points):
    """Undefined while nothing is predicted to be positive, as at the start."""

    best = "precision", "max"

    def build_model(self):
        model = super().build_model()
        model[-1].bias.data = torch.tensor([2.0, -2.0])
        return model

    def infer(self, model, inputs):
        return {"found": model(inputs["0"]).argmax(1), "label": inputs["1"]}

    def summarise(self, model, records):
        hits = [record["label"] for record in records if record["found"]]
        return {"precision": sum(hits) / len(hits) if hits else float("nan")}


class Recall(Precision):
    """Undefined on a split without positives."""

    best = "recall", "max"
    first_positive = 64

    def dataset(self, split):
        items = super().dataset(split)
        return items if split == "train" else [(x, int(i >= self.first_positive)) for i, (x, _) in enumerate(items)]

    def summarise(self, model, records):
        hits = [record["found"] for record in records if record["label"]]
        return {"recall": sum(hits) / len(hits) if hits else float("nan")}


class LateRecall(Recall):
    first_positive = 60


@pytest.mark.parametrize(("task", "words"), [(OneBadSample, "loss of val[41] is not"), (Recall, "recall is nan")])
def test_a_validation_that_can_only_give_nan_is_refused_before_the_first_step(train, task, words):
    assert words in train(task, status=2).err
    assert logged("run", "train") == []


@pytest.mark.parametrize("task", [Precision, LateRecall])
def test_one_that_only_starts_with_nan_is_not(train, task):
    assert f"{task.best[0]} nan" in train(task, "train.epochs=4").out
    train(task, "train.epochs=4", "train.validate=false", "out=unvalidated")
    assert_same_run("run", "unvalidated")  # the weights that were tried have left no trace


def test_a_family_s_validation_without_a_label_is_refused_too(cli):
    write_folder("mine/train", 3)
    for index in range(3):
        write_scene(f"mine/val/images/v{index}.jpg", f"mine/val/labels/v{index}.png", [255], size=(24, 40))
    assert "val" in cli("train", *RECIPES["gscnn"].words("mine"), "out=run", status=2).err.partition("Error:")[2]
    assert not Path("run/last.pt").exists()
