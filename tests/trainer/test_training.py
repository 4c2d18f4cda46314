import errno
import gc
import shutil
import sys
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import onecard
from onecard.train import take_step
from onecard.trainer.run_folder import claimed
from tests.helpers import assert_same_run, assert_same_tensors, checkpoint, logged
from tests.standin import CONFIG, Data, Noise


@pytest.fixture
def train(cli):
    return lambda *words, **options: cli("train", "--config", CONFIG, *words, **options)


def test_a_run_learns_and_fills_its_folder(train):
    result = train("out=run", "train.epochs=8", "optim.milestones=[6]")

    assert {"config.yaml", "metrics.jsonl", "last.pt", "best.pt", "val_output.png"} <= {
        each.name for each in Path("run").iterdir()
    }
    steps, scores = logged("run", "train"), logged("run", "val")
    assert [line["step"] for line in steps] == list(range(1, 25))
    assert [line["lr"] for line in steps] == [1e-2] * 18 + [pytest.approx(1e-3)] * 6
    assert scores[-1]["mse"] < 0.9 * scores[0]["mse"]
    assert checkpoint("run", "best.pt")["step"] == min(scores, key=lambda line: line["mse"])["step"]
    assert {"format", "step", "config", "model"} <= checkpoint("run").keys()
    events = EventAccumulator("run", size_guidance={"images": 0}).Reload()
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx([line["loss"] for line in steps])
    assert len(events.Images("val/output")) == len(scores)
    for words in ("Plan in fp64", "loss", "s/step", "left", "peak RAM"):
        assert words in result.out
    assert not torch.distributed.is_initialized()


def test_eval_and_load_model_give_the_trained_network(train, cli):
    train("out=run", "model.width=4")
    scores = cli("eval", "--config", CONFIG, "weights=run/last.pt", "--json").json  # the width comes from the file
    assert scores["mse"] == logged("run", "val")[-1]["mse"]
    model = onecard.load_model(CONFIG, "run/last.pt")
    assert not model.training
    assert_same_tensors(model.state_dict(), checkpoint("run")["model"], 0)


@pytest.mark.parametrize(
    ("stop", "precision", "recompute"), [(1, "fp64", "auto"), (3, "fp32", "all"), (4, "fp16", "auto")]
)
def test_resuming_is_bit_for_bit(train, stop, precision, recompute):
    settings = f"memory.precision={precision}", f"memory.recompute={recompute}"
    train("out=straight", *settings)
    train("out=broken", *settings, f"train.max_steps={stop}")
    assert logged("broken", "val")[-1]["step"] == stop
    train("out=broken", *settings, "--resume", "data.workers=2")
    assert_same_run("broken", "straight")


def test_resuming_under_another_plan_changes_only_the_rounding(train):
    train("out=straight")
    train("out=broken", "train.max_steps=1")
    train("out=broken", "--resume", "memory.recompute=all")
    assert_same_tensors(checkpoint("broken")["model"], checkpoint("straight")["model"], 1e-12)


def test_steps_after_the_checkpoint_are_not_logged_twice(train):
    train("out=straight")
    train("out=broken", "train.max_steps=2")
    shutil.copy("straight/metrics.jsonl", "broken/metrics.jsonl")
    with Path("broken/metrics.jsonl").open("a") as file:
        file.write('{"step": 1, "spl')
    train("out=broken", "--resume")
    assert_same_run("broken", "straight")


def test_a_run_s_folder_serves_as_its_config(train, cli):
    train("out=straight", "model.width=3")
    train("out=broken", "model.width=3", "train.max_steps=2")
    cli("train", "--config", "broken", "--resume", "train.max_steps=null")
    assert_same_run("broken", "straight")


def test_resuming_refuses_another_computation(train):
    train("out=run", "train.max_steps=1")
    assert "batch.replicas was 4 and is now 2" in train("out=run", "--resume", "batch.replicas=2", status=2).err
    assert "seed was 0" in train("out=run", "--resume", "seed=1", status=2).err
    assert checkpoint("run")["config"]["batch"]["replicas"] == 4


def test_one_command_starts_continues_and_then_does_nothing(train):
    assert "starts afresh" in train("--resume", "train.max_steps=2").out
    assert "after step 2" in train("--resume").out
    assert "is complete" in train("--resume").out
    assert [each.name for each in Path("runs").iterdir()] == ["standin_sample"]


def test_a_new_run_never_takes_another_s_folder(train):
    assert [Path(train("train.max_steps=1", "--json").json["out"]).name for _ in range(2)] == [
        "standin_sample",
        "standin_sample_2",
    ]
    assert "already holds a run" in train("out=runs/standin_sample", status=2).err
    with claimed("busy", "standin", resume=False):
        assert "Another run" in train("out=busy", status=2).err


def test_a_failed_save_leaves_the_last_checkpoint(train, monkeypatch):
    train("out=run", "train.max_steps=1")

    def full_disk(content, file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(torch, "save", full_disk)
    assert "No space left" in train("out=run", "--resume", "train.save_every=1", status=2).err
    assert checkpoint("run")["step"] == 1
    assert not list(Path("run").glob("*.partial"))


def test_validation_is_tried_before_the_first_step(train):
    assert "noise-1 is broken" in train("out=run", "data.broken=[1]", status=2).err
    assert logged("run", "train") == []


@pytest.mark.full
def test_a_late_validation_failure_loses_nothing(train, monkeypatch):
    train("out=straight")
    with monkeypatch.context() as patch:
        patch.setattr("tests.standin.StandIn.eval_set", lambda self, _: Noise(Data(broken=[6]), training=False))
        result = train("out=broken", "data.workers=1", status=2)
    assert result.err.endswith("Error: noise-6 is broken.\n")
    assert checkpoint("broken")["step"] == 3

    train("out=broken", "--resume")
    assert_same_run("broken", "straight")
    assert logged("broken", "val") == logged("straight", "val")


def test_a_bad_sample_is_named_and_its_step_skipped(train):
    result = train("out=run", "data.poisoned=[4]")
    assert "noise-4" in result.err
    assert sum(line["loss"] is None for line in logged("run", "train")) == 2
    assert all(tensor.isfinite().all() for tensor in checkpoint("run")["model"].values())


def test_a_series_of_bad_steps_stops_the_run(train):
    assert "10 steps in a row" in train("data.train=5", "data.poisoned=[4]", "train.epochs=20", status=2).err


def test_rollback_returns_to_the_best_checkpoint(train, monkeypatch):
    scores = iter([9, 1, 2, 2])  # the trial, the best, and two misses
    monkeypatch.setattr("tests.standin.StandIn.summarise", lambda *_: {"mse": next(scores)})
    train("out=run", "optim.schedule=rollback", "optim.gamma=0.5", "train.epochs=3")
    last, best = checkpoint("run"), checkpoint("run", "best.pt")
    assert (best["step"], last["step"], last["history"]["factor"]) == (3, 9, 0.5)
    assert_same_tensors(last["model"], best["model"], 0)


def test_fine_tuning_starts_from_the_weights_with_a_fresh_optimiser(train):
    train("out=first")
    train("out=second", "weights=first/last.pt", "train.max_steps=1", "optim.lr=1e-9")
    first, second = checkpoint("first"), checkpoint("second")
    torch.testing.assert_close(second["model"]["head.weight"], first["model"]["head.weight"], atol=2e-9, rtol=0)
    assert second["optimizers"][0]["state"][0]["step"] == 1


def test_data_lists_every_problem(cli):
    report = cli("data", "--config", CONFIG, "data.broken=[2,5]", "--json", status=2).json
    assert report["splits"] == {"train": 23, "val": 7}
    assert report["problems"] == ["noise-2 is broken.", "noise-5 is broken."]


def test_a_run_s_config_means_that_run_wherever_it_now_lies(train, cli):
    train("out=first", "train.max_steps=1")
    train("out=tuned", "weights=first", "train.max_steps=3")
    assert cli("eval", "--config", "tuned", "--json").json["mse"] == logged("tuned", "val")[-1]["mse"]

    shutil.copytree("tuned", "copy")
    cli("train", "--config", "copy", "--resume", "train.max_steps=4")
    assert (checkpoint("tuned")["step"], checkpoint("copy")["step"]) == (3, 4)


def test_resuming_finds_the_latest_checkpoint_and_never_overwrites_the_best(train):
    for steps in (1, 2):
        train(f"train.max_steps={steps}")
    shutil.rmtree("runs/standin_sample")
    Path("runs/standin_sample_3").mkdir()
    assert "after step 2" in train("--resume", "train.max_steps=3").out

    for name in ("last.pt", "previous.pt"):
        Path("runs/standin_sample_2", name).unlink()
    assert "Copy best.pt" in train("--resume", "out=runs/standin_sample_2", status=2).err


def test_a_run_from_scratch_cannot_be_resumed_as_a_fine_tuning(train):
    train("out=run", "train.max_steps=1")
    assert "started without weights" in train("out=run", "--resume", "weights=run", status=2).err


@pytest.mark.full
@pytest.mark.parametrize("settings", [["data.workers=1"], ["batch.norm=global", "memory.card=min"]])
def test_host_memory_stays_flat(train, monkeypatch, settings):
    """Over ten times the steps of the other tests. Anything that a step left behind would add blocks or tensors."""
    alive = {}

    def watched(state, *rest):
        if state.steps_done in (21, 81):
            getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()  # bounded, but slow to fill
            gc.collect()
            tensors = sum(type(each) is torch.Tensor for each in gc.get_objects())
            alive[state.steps_done] = tensors, sys.getallocatedblocks()
        return take_step(state, *rest)

    monkeypatch.setattr("onecard.train.take_step", watched)
    train("train.epochs=28", "train.val_every=7", *settings)
    assert alive[81][0] <= alive[21][0] + 10
    assert alive[81][1] <= alive[21][1] + 600


def test_a_run_resumes_under_another_card_to_within_rounding(train):
    train("out=straight")
    train("out=broken", "train.max_steps=2")
    assert "scheduled" in train("out=broken", "--resume", "memory.card=min", "memory.chunk=1").out
    assert_same_tensors(checkpoint("broken")["model"], checkpoint("straight")["model"], 1e-9)


def test_a_full_disk_while_logging_is_explained(train, monkeypatch):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("onecard.trainer.logbook.Logbook.write", full_disk)
    assert "Free some space" in train(status=2).err
