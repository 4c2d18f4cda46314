"""Schedules, optimisers and averages, against PyTorch's own in a plain loop; and the everyday habits."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as stock
from torch.optim.swa_utils import AveragedModel

from onecard.config.schema import OptimConfig
from onecard.trainer.batches import TrainingBatches
from onecard.trainer.schedule import History, LRSchedule
from onecard.trainer.setup import prepare
from onecard.trainer.world import World
from tests import standin
from tests.helpers import assert_same_run, assert_same_tensors, checkpoint, logged


def stock_schedule(optimizer, name, warmup, steps):
    if name == "cosine":
        main = stock.CosineAnnealingLR(optimizer, steps - warmup)
    else:
        main = stock.PolynomialLR(optimizer, steps - warmup, power=0.9)
    if not warmup:
        return main
    return stock.SequentialLR(
        optimizer, [stock.LinearLR(optimizer, 1 / warmup, total_iters=warmup - 1), main], [warmup]
    )


@pytest.mark.parametrize("warmup", [0, 4])
@pytest.mark.parametrize("name", ["cosine", "poly"])
def test_rates_are_pytorch_s(name, warmup):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    theirs = stock_schedule(optimizer, name, warmup, 21)
    ours = LRSchedule(OptimConfig(schedule=name, warmup_steps=warmup), 3, 7, History())
    for step in range(22):
        assert ours.factor(step) == pytest.approx(theirs.get_last_lr()[0], abs=1e-12)
        optimizer.step()
        theirs.step()
    assert ours.factor(21) == 0


class WithBackbone(standin.StandIn):
    def backbone(self, model):
        return [model.trunk]


class OwnSchedule(standin.StandIn):
    def rate_factor(self, step, steps):
        return (steps - step) ** 2


RECIPE = (
    *("optim.name=adamw", "optim.lr=0.01", "optim.weight_decay=0.1", "optim.decay_norms_and_biases=false"),
    *("optim.schedule=cosine", "optim.warmup_steps=2", "optim.clip_norm=0.1", "train.ema=0.3", "train.epochs=2"),
    *("batch.size=8", "batch.replicas=1", "model.dropout=0", "memory.precision=fp64", "data.workers=0"),
)


def config_for(task):
    Path("mine.yaml").write_text(f"base: {standin.CONFIG}\ntask: {__name__}:{task.__name__}\n")
    return "mine.yaml"


def warmed_up(average, value, count):
    """TensorFlow's rule. `count` includes the starting weights."""
    decay = min(0.3, int(count) / (9 + int(count)))
    return decay * average + (1 - decay) * value


def plain_loop(setup, slower):
    model, batches = setup.build_model(), TrainingBatches(setup.task, World(), pin=False)
    groups = [
        {
            "params": [each],
            "lr": 0.01 * (slower if name.startswith("trunk") else 1),
            "weight_decay": 0.1 * (each.ndim > 1),
        }
        for name, each in model.named_parameters()
    ]
    model.trunk.requires_grad_(slower > 0)
    optimizer, steps = torch.optim.AdamW(groups), 2 * batches.per_epoch
    schedule = stock_schedule(optimizer, "cosine", 2, steps)
    average = AveragedModel(copy.deepcopy(model), avg_fn=warmed_up, use_buffers=True)
    average.update_parameters(model)
    for batch in batches.between(0, steps):
        inputs = batch.replicas[0].inputs
        error = model(inputs["first"].double(), inputs["second"].double()) - inputs["target"]
        error[inputs["valid"]].square().mean().backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        average.update_parameters(model)
    return model.state_dict(), {key: each for key, each in average.module.state_dict().items() if each.ndim}


@pytest.mark.parametrize(("slower", "savings"), [(0.1, ()), (0, ()), (0.1, ("memory.chunk=3", "memory.offload=all"))])
def test_a_recipe_with_every_key_is_the_plain_loop_s_and_resumes_bit_for_bit(cli, slower, savings):
    words = (*RECIPE, f"optim.backbone_lr={slower}", *savings)
    train = ("train", "--config", config_for(WithBackbone), *words, "--resume")
    cli(*train, "out=straight")
    weights, average = plain_loop(prepare("mine.yaml", words, "train"), slower)
    stored = checkpoint("straight")
    assert_same_tensors(stored["model"], weights)
    assert_same_tensors({key: stored["ema"][key] for key in average}, average)

    cli(*train, "out=run", "train.max_steps=4")
    cli(*train, "out=run")
    assert_same_run("run", "straight")
    assert_same_tensors(checkpoint("run")["ema"], stored["ema"], 0)
    scores = cli("eval", "--config", "run", "weights=run/last.pt", "--json").json  # which are the average's
    assert scores["mse"] == pytest.approx(logged("run", "val")[-1]["mse"])


TRAIN = ("train", "--config", standin.CONFIG, "batch.size=8", "data.workers=0")


def test_a_task_s_own_schedule(cli):
    cli("train", "--config", config_for(OwnSchedule), *TRAIN[3:], "optim.lr=1e-3", "train.epochs=1", "out=run")
    assert [line["lr"] for line in logged("run", "train")] == pytest.approx([9e-3, 4e-3, 1e-3])


def test_backbone_lr_without_a_backbone_is_refused(cli):
    assert "backbone(self, model)" in cli(*TRAIN, "optim.backbone_lr=0.1", status=2).err


def test_a_stage_may_go_on_with_the_optimiser_s_state(cli):
    cli(*TRAIN, "optim.name=adam", "train.max_steps=2", "out=first")
    cli(
        *TRAIN,
        "optim.name=adam",
        "train.max_steps=1",
        "optim.lr=0.5",
        "weights=first",
        "optim.restore=true",
        "out=second",
    )
    (optimizer,) = checkpoint("second")["optimizers"]
    assert (optimizer["state"][0]["step"], optimizer["param_groups"][0]["lr"]) == (3, 0.5)
    assert "afresh" in cli(*TRAIN, "optim.name=sgd", "train.max_steps=1", "weights=first", "optim.restore=true").err


def test_a_smoke_run_is_short_and_leaves_the_real_run_s_folder_free(cli):
    assert cli(*TRAIN, "train.epochs=100", "train.smoke=true", "--json").json == {
        "out": str(Path("runs/standin_sample_smoke")),
        "step": 3,
    }
    assert logged("runs/standin_sample_smoke", "val")[-1]["count"] == 4


def test_overfitting_takes_one_batch_again_and_again(cli):
    words = (*TRAIN, "train.overfit=true", "model.dropout=0", "train.max_steps=9")
    cli(*words, "optim.lr=1e-30", "out=still")
    assert len({line["loss"] for line in logged("still", "train")}) == 1
    cli(*words, "out=run")
    losses = [line["loss"] for line in logged("run", "train")]
    assert (len(losses), losses) == (9, sorted(losses, reverse=True))


def test_limits_on_samples_and_hours(cli):
    assert cli(*TRAIN, "data.limit=9", "train.epochs=3", "--json").json["step"] == 6
    assert cli(*TRAIN, "train.max_hours=1e-9", "out=run", "--json").json["step"] == 1
    cli(*TRAIN, "train.max_steps=3", "out=run", "--resume")
    cli(*TRAIN, "train.max_steps=3", "out=straight")
    assert_same_run("run", "straight")


def test_without_validation_its_data_are_never_read(cli):
    cli(*TRAIN, "train.validate=false", "data.broken=[0]", "train.max_steps=2", "out=run")
    assert (logged("run", "val"), checkpoint("run")["step"], Path("run/best.pt").exists()) == ([], 2, False)
