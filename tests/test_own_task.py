"""A task of one's own gets every command."""

import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import onecard
from examples.own_task import DiscOrSquare
from onecard.data.images import write_image
from onecard.data.seeds import Seeds
from onecard.tasks.gscnn.task import GatedSCNNTask
from onecard.tasks.reid.task import ReIDTask
from onecard.trainer.replicas import joined_losses
from onecard.trainer.task.datasets import Items
from tests import points, standin
from tests.helpers import ROOT, assert_same_run, assert_same_tensors, checkpoint, logged, task_for, torchrun
from tests.points import Points
from tests.reid.files import TINY, write_folders

EXAMPLE = ("--config", ROOT / "examples" / "own_task.yaml")


def config_for(task, base=EXAMPLE[1]):
    Path("mine.yaml").write_text(f"base: {base}\ntask: {__name__}:{task.__name__}\n")
    return "--config", "mine.yaml"


def test_the_example_is_short_learns_and_predicts(cli):
    assert len((ROOT / "examples" / "own_task.py").read_text(encoding="utf-8").splitlines()) <= 60
    assert "Notice" not in cli("train", *EXAMPLE).err
    assert cli("eval", "--config", "runs/own_task", "--json").json["accuracy"] > 0.9
    square = np.pad(np.full((14, 14, 3), 200, np.uint8), [(5, 5), (5, 5), (0, 0)])
    Image.fromarray(square).save("square.png")
    (file,) = cli("predict", "--config", "runs/own_task", "square.png", "--json").json["files"]
    assert np.load(file).argmax() == 1
    assert np.array_equal(
        onecard.Predictor("runs/own_task", "runs/own_task", overrides=["device=cpu"])(square), np.load(file)
    )


def test_it_resumes_bit_for_bit_with_other_workers_and_from_another_folder(cli):
    cli("train", *EXAMPLE, "train.max_steps=11", "out=straight")
    cli("train", *EXAMPLE, "train.max_steps=5", "out=run")
    moved = shutil.copytree(ROOT / "examples", "moved")
    Path(moved, "own_task.py").rename("moved/renamed_task.py")
    Path("moved/own_task.yaml").write_text(EXAMPLE[1].read_text().replace("own_task.py", "renamed_task.py"))
    cli("train", "--config", "moved/own_task.yaml", "train.max_steps=11", "out=run", "data.workers=2", "--resume")
    assert_same_run("run", "straight")


@pytest.mark.full
def test_two_processes_compute_what_one_does_in_chunks(cli):
    words = (*EXAMPLE, "train.max_steps=3", "memory.precision=fp64")
    cli("train", *words, "out=one", "memory.chunk=5")
    torchrun(2, "train", *words, "out=two")
    assert_same_tensors(checkpoint("two")["model"], checkpoint("one")["model"])


def test_it_is_planned_from_its_data_and_verified(cli):
    plan = cli("plan", *EXAMPLE, "memory.card=rtx3060", "--json").json
    assert (plan["fits"], plan["steps"]) == (True, 64)
    assert cli("plan", *EXAMPLE, "train.overfit=true", "--json").json["steps"] == 100
    errors = cli("verify", *EXAMPLE, "memory.chunk=3", "--json").json
    assert errors["gradient_error"] < 1e-9 < errors["accumulation_error"]
    assert cli("data", *EXAMPLE, "--json").json["splits"] == {"train": 256, "val": 64}


class MeanLoss(standin.StandIn):
    def loss(self, model, inputs, totals):
        return {"loss": (model(inputs["first"], inputs["second"]) - inputs["target"]).square().mean()}

    loss_adds_over_samples = False


class OneNumber(DiscOrSquare):
    def sample_losses(self, model, batch):
        return super().sample_losses(model, batch)["loss"].mean()


class Streaming(DiscOrSquare):
    def dataset(self, split):
        return iter(super().dataset(split))


class Misspelt(DiscOrSquare):
    best = "acc", "max"


class Ragged(DiscOrSquare):
    def dataset(self, split):
        return [(torch.zeros(3, 16, 16), [0] * (1 + index % 2)) for index in range(64)]

    def sample_losses(self, model, batch):
        return model(batch[0]).mean(1)


@pytest.mark.parametrize(
    ("command", "task", "base", "words"),
    [
        ("verify", MeanLoss, standin.CONFIG, "wrongly normalised: 4 identical replicas give 4 times the gradient"),
        ("train", OneNumber, EXAMPLE[1], "reduction='none'"),
        ("train", Streaming, EXAMPLE[1], "has a length"),
        ("train", Misspelt, EXAMPLE[1], "names 'acc', but its metrics are loss, accuracy"),
        ("train", Ragged, EXAMPLE[1], "pad a list"),
    ],
)
def test_a_mistake_in_a_task_is_named(cli, command, task, base, words):
    assert words in cli(command, *config_for(task, base), status=2).err


class Watched(DiscOrSquare):
    def build_model(self):
        model = super().build_model()
        model.register_buffer("seen", torch.zeros(()))
        self.calls = 0

        def count(module, inputs, output):
            self.calls += 1
            model.seen.fill_(self.calls)

        model[1].register_forward_hook(count)
        return model


@pytest.mark.parametrize("card", ["4GB", "min"])
def test_planning_leaves_no_trace_in_the_task_and_network_that_train(cli, card):
    cli("train", *config_for(Watched), f"memory.card={card}", "train.max_steps=2", "train.validate=false", "out=run")
    assert checkpoint("run")["model"]["seen"] == 3  # the first of step 2's two replicas, whose buffers are kept


class OnVectors(onecard.Task):
    """Its items are dicts with text, and its BatchNorm cannot take the last batch's single sample."""

    def build_model(self):
        return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))

    def dataset(self, split):
        return [{"x": np.arange(3.0) * index, "y": float(index), "name": str(index)} for index in range(33)]

    def sample_losses(self, model, batch):
        return (model(batch["x"])[:, 0] - batch["y"]).abs()


def test_any_items_and_the_least_that_batchnorm_takes(cli):
    assert "too few for BatchNorm" in cli("train", *config_for(OnVectors), "train.epochs=1", "out=run").err
    assert logged("run", "val")[-1].keys() == {"step", "epoch", "loss"}


def test_an_item_s_fields_go_by_key_in_any_order_and_split():
    one, other = {"x": 0, "y": 1}, {"y": 1, "x": 0}
    train, val = Items([one, other], "train"), Items([other, one], "val")
    for items, index in product((train, val), (0, 1)):
        assert train.as_batch(items.sample(index, Seeds(0))) == one


class Weighted(DiscOrSquare):
    def __init__(self, config):
        super().__init__(config)
        self.criterion = nn.CrossEntropyLoss(torch.tensor([1.0, 3.0]), reduction="none")

    def sample_losses(self, model, batch):
        return self.criterion(model(batch[0]), batch[1])


class Contrastive(DiscOrSquare):
    def sample_losses(self, model, batch):
        features = model(batch[0])
        return (features @ features.T).logsumexp(1)


def test_verify_takes_a_task_s_own_tensors_and_names_a_loss_that_couples_samples(cli):
    assert cli("verify", *config_for(Weighted), "--json").json["gradient_error"] < 1e-9
    assert "depends on the other samples" in cli("verify", *config_for(Contrastive), "batch.norm=global", status=2).err


class Doubled(ReIDTask):
    def loss(self, model, inputs, totals):
        return {name: 2 * term for name, term in super().loss(model, inputs, totals).items()}


@pytest.mark.full
def test_a_subclass_of_a_family_loads_its_parent_s_checkpoints(cli):
    write_folders("people", range(5))
    words = (*TINY, "data.name=folder", "data.root=people", "batch.size=4", "batch.replicas=1")
    cli("train", "--config", "reid_1gpu", *words, "train.max_steps=1", "out=parent")
    child = config_for(Doubled, "reid_1gpu")
    assert cli("eval", *child, *words, "weights=parent", "--json").json == cli("eval", "weights=parent", "--json").json
    cli("train", *child, *words, "weights=parent", "train.max_steps=1", "optim.lr=1e-9", "out=child")
    weights = (checkpoint(each)["model"]["embed_model.classifier.weight"] for each in ("child", "parent"))
    assert torch.allclose(*weights, atol=1e-6)


class Described(Points):
    def dataset(self, split):
        return [
            {"name": f"{index}.png", "path": Path("a"), "note": None, "tags": ["a", "b"], "item": item}
            for index, item in enumerate(super().dataset(split))
        ]

    def sample_losses(self, model, batch):
        assert len(batch["name"]) == len(batch["item"][0])
        assert (batch["name"][0][-4:], batch["path"][0], batch["note"][0]) == (".png", Path("a"), None)
        return super().sample_losses(model, batch["item"])


def test_text_paths_and_none_in_a_sample_change_nothing(cli):
    for task in (Points, Described):
        cli("train", *points.config_for(task), "memory.step=eager", f"out={task.__name__}")
    assert_same_run("Described", "Points")
    assert cli("eval", "--config", "Described", "--json").json == cli("eval", "--config", "Points", "--json").json
    assert cli("data", "--config", "Described", "--json").json["problems"] == []


class Difference(nn.Conv2d):
    def forward(self, first, second, scale=1):
        return super().forward(first - second)


class Pairs(onecard.Task):
    def build_model(self):
        return Difference(3, 1, 1)

    def dataset(self, split):
        return [(torch.rand(3, 4, 4), torch.rand(3, 4, 4))] * 16

    def sample_losses(self, model, batch):
        return model(*batch).abs().mean((1, 2, 3))

    def preprocess(self, image):
        return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255


class JointPairs(Pairs):
    def preprocess(self, first, second):
        return super().preprocess(first), super().preprocess(second)


@pytest.mark.parametrize("task", [Pairs, JointPairs])
def test_predicting_from_two_images(cli, task):
    cli("train", *points.config_for(task), "train.max_steps=1", "out=run")
    for name, grey in (("left/a.png", 255), ("left/b.png", 51), ("right/a.bmp", 0), ("right/b.png", 102)):
        write_image(Path(name), np.full((4, 4, 3), grey, np.uint8))
    model = onecard.load_model("run")
    expected = [(model.weight.sum() * difference + model.bias).item() for difference in (1, -0.2)]
    for files in (["left", "right"], ["left/a.png", "right/a.bmp", "left/b.png", "right/b.png"]):
        written = cli("predict", "--config", "run", *files, "--json").json["files"]
        assert [np.load(file).mean() for file in written] == pytest.approx(expected)
    predictor = onecard.Predictor("run", "run", overrides=["device=cpu"])
    assert predictor("left/b.png", "right/b.png").mean() == pytest.approx(expected[1])

    assert "takes 2 images" in cli("predict", "--config", "run", "left/a.png", status=2).err
    Path("right/b.png").rename("right/c.png")
    assert "right has no partner for" in cli("predict", "--config", "run", "left", "right", status=2).err
    Path("left/b.png").unlink()
    assert "left has no image called c, so" in cli("predict", "--config", "run", "left", "right").err


@pytest.mark.full
def test_two_inputs_are_exported_to_onnx(cli):
    runtime = pytest.importorskip("onnxruntime")
    cli("train", *points.config_for(Pairs), "train.max_steps=1", "out=run")
    cli("export", "--config", "run", "out=net.onnx")
    assert [each.name for each in runtime.InferenceSession("net.onnx").get_inputs()] == ["first", "second"]


class NoModel(onecard.Task):
    pass


class NoLoss(Points):
    sample_losses = onecard.Task.sample_losses


class OnlyLoss(NoLoss):
    def loss(self, model, inputs, totals):
        return {"loss": model(inputs["0"]).square().sum() / totals["samples"]}


class NoScore(Points):
    def infer(self, model, inputs):
        return model(inputs["0"])


class NoSummary(NoScore):
    def score(self, inputs, outputs):
        return outputs[:, 0].tolist()


class NoBest(NoSummary):
    def summarise(self, model, records):
        return {"mean": float(np.mean(records))}

    def preprocess(self, image):
        return torch.zeros(4)


@pytest.mark.parametrize(
    ("task", "words"),
    [
        (NoModel, "lacks build_model"),
        (NoLoss, "has no loss"),
        (OnlyLoss, "nothing to validate with"),
        (NoScore, "needs a method score("),
        (NoSummary, "needs a method summarise("),
    ],
)
def test_training_names_the_method_that_a_task_lacks(cli, task, words):
    assert words in cli("train", *points.config_for(task), status=2).err


@pytest.mark.parametrize(("task", "method"), [(Points, "preprocess"), (NoBest, "predict_one")])
def test_predict_names_the_method_that_a_task_lacks(cli, task, method):
    notices = cli("train", *points.config_for(task), "train.max_steps=1", "out=run").err
    assert ("best.pt is the latest" in notices) == (task is NoBest)
    write_image(Path("a.png"), np.zeros((4, 4, 3), np.uint8))
    assert f"needs a method {method}(" in cli("predict", "--config", "run", "a.png", status=2).err


def test_a_task_with_its_own_samples_takes_a_folder_and_is_no_built_in_sample(cli):
    Path("mine.yaml").write_text("task: tests.standin:StandIn\ndata: {crop: [8, 8], workers: 0}\nbatch: {size: 4}\n")
    result = cli("train", "--config", "mine.yaml", "data.root=.", "train.max_steps=1")
    assert "built-in" not in result.out + result.err


@pytest.mark.full
def test_under_global_batchnorm_a_sample_s_loss_sees_its_own_replica_in_any_number_of_processes(cli):
    words = (*config_for(Contrastive), "batch.norm=global", "batch.size=6", "batch.replicas=3", "memory.precision=fp64")
    words += ("train.max_steps=2", "train.validate=false")
    cli("train", *words, "out=one")
    torchrun(2, "train", *words, "out=two")
    assert_same_tensors(checkpoint("two")["model"], checkpoint("one")["model"], 1e-7)


def test_a_class_that_changes_the_loss_does_not_inherit_a_joined_loss():
    class LossMixin:
        def loss(self, model, inputs, totals): ...

    class OtherLoss(GatedSCNNTask):
        def loss(self, model, inputs, totals): ...

    class OtherUpdates(GatedSCNNTask):
        def updates(self, model): ...

    class Same(GatedSCNNTask): ...

    class Both(OtherLoss):
        def joined_loss(self, model, inputs, totals, sizes): ...

    config = task_for("gscnn_1gpu", "data.name=sample").config
    for bases in ((GatedSCNNTask,), (Same,), (Both,), (Same, Both)):
        assert joined_losses(type("Variant", bases, {})(config))
    for bases in ((OtherLoss,), (OtherUpdates,), (LossMixin, GatedSCNNTask), (Same, OtherLoss), (OtherUpdates, Both)):
        task = type("Variant", bases, {})(config)
        assert joined_losses(task) is None
        with pytest.raises(onecard.UserError, match="no plain step"):
            task.joined_loss(None, {}, {}, [1, 1])
