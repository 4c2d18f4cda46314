"""Runs that are interrupted, killed or left with damaged files, and then resumed."""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch._subclasses.fake_tensor import is_fake

from onecard.trainer import signals
from onecard.trainer.checkpoint import Checkpoints
from onecard.trainer.runners import Runner
from tests.helpers import TORCHRUN, assert_same_run, assert_same_tensors, checkpoint, logged, start
from tests.standin import CONFIG

posix = pytest.mark.skipif(os.name != "posix", reason="sends signals to a process group")
TRAIN = ("train", "--config", CONFIG)


@pytest.fixture
def gan():
    Path("gan.yaml").write_text(f"base: {CONFIG.as_posix()}\ntask: tests.standin:Adversarial\n")
    return ("train", "--config", "gan.yaml")


def steps_logged(folder):
    path = Path(folder, "metrics.jsonl")
    return path.read_bytes().count(b'"train"') if path.exists() else 0


def wait_for(condition, process):
    deadline = time.monotonic() + 600
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.002)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_takes_back_the_whole_step_and_saves_the_one_before(cli, gan, monkeypatch, number, status):
    """It comes in step 2's second update, when the critic has moved, and running statistics too."""
    cli(*gan, "out=straight")
    handler, real, calls = signal.getsignal(number), Runner.__call__, []

    def interrupted(self, *arguments):
        terms = real(self, *arguments)
        calls.append(terms)
        if len(calls) == 4:
            signal.raise_signal(number)
        return terms

    with monkeypatch.context() as patch:
        patch.setattr(Runner, "__call__", interrupted)
        assert "--resume" in cli(*gan, "out=broken", status=status).err
    assert (len(calls), checkpoint("broken")["step"]) == (4, 1)
    assert signal.getsignal(number) == handler
    cli(*gan, "out=broken", "--resume")
    assert_same_run("broken", "straight")


def test_a_signal_waits_for_an_update_that_is_being_applied(cli, monkeypatch):
    cli(*TRAIN, "out=straight")
    real = torch.optim.Adam.step

    def interrupted(self, **options):
        real(self, **options)
        if not is_fake(self.param_groups[0]["params"][0]):
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch:
        patch.setattr(torch.optim.Adam, "step", interrupted)
        cli(*TRAIN, "out=broken", status=130)
    assert checkpoint("broken")["step"] == 1
    cli(*TRAIN, "out=broken", "--resume")
    assert_same_run("broken", "straight")


@posix
@pytest.mark.parametrize(
    ("launcher", "number"),
    [
        ((), signal.SIGINT),
        pytest.param((*TORCHRUN, "--nproc-per-node=2"), signal.SIGTERM, marks=pytest.mark.full),
        pytest.param((), signal.SIGTERM, marks=pytest.mark.full),
        pytest.param((*TORCHRUN, "--nproc-per-node=2"), signal.SIGINT, marks=pytest.mark.full),
    ],
)
def test_a_signal_to_the_whole_group_with_workers_on(cli, launcher, number):
    words = (*TRAIN, "train.epochs=1000", "train.val_every=1000", "train.save_every=10000", "device=cpu")
    process = start(*launcher, "-m", "onecard", *words, "out=broken", "data.workers=2")
    wait_for(lambda: steps_logged("broken") >= 4, process)
    os.killpg(process.pid, number)
    output, _ = process.communicate(timeout=120)

    step = checkpoint("broken")["step"]
    assert step == steps_logged("broken"), output
    assert launcher or (process.returncode, "Traceback" in output) == (128 + number, False), output
    for folder in ("broken", "straight"):
        cli(*words, f"out={folder}", "--resume", f"train.max_steps={step + 2}")
    assert_same_tensors(checkpoint("broken")["model"], checkpoint("straight")["model"], 1e-9 if launcher else 0)


def test_a_signal_that_arrives_in_a_finaliser_is_neither_lost_nor_reported(monkeypatch):
    class Unlucky:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr("sys.unraisablehook", (reported := []).append)
    with signals.deferred():
        with signals.abandonable():
            Unlucky()
        with pytest.raises(signals.Interrupted), signals.abandonable():
            pass
    assert not reported


# Each attempt is forked, to spare the imports. One in two dies in a save: in its bytes, or between its renamings.
KILLER = """
import os, pathlib, random, signal, sys, threading, torch, torch._dynamo
import onecard.train
from onecard.cli import main

def die():
    os.kill(os.getpid(), signal.SIGKILL)

def later(owner, name, calls, last_act):
    real, left = getattr(owner, name), [calls]
    def replacement(*arguments):
        left[0] -= 1
        return real(*arguments) if left[0] else last_act(real, *arguments)
    setattr(owner, name, replacement)

def half_written(real, content, file):
    real(content, file), file.truncate(file.tell() // 2), file.flush(), die()

def after_a_while(real, *arguments):
    threading.Timer(chance.uniform(0, 0.3), die).start()
    return real(*arguments)

torch.set_num_threads(1)
for attempt in range(int(sys.argv[1])):
    chance = random.Random(attempt)
    if not (child := os.fork()):
        if attempt % 4 == 0:
            later(torch, "save", chance.randint(2, 5), half_written)
        elif attempt % 4 == 2:
            later(pathlib.Path, "replace", 4 + attempt // 2, lambda *_: die())
        else:
            later(onecard.train, "take_step", chance.randint(1, 4), after_a_while)
        os._exit(main(sys.argv[2:]))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
"""


@posix
@pytest.mark.full
@pytest.mark.parametrize("kills", [2, 16])
def test_a_run_killed_at_random_points_ends_as_an_unbroken_one(cli, gan, kills):
    words = (*gan, f"train.epochs={4 * kills}", "train.save_every=2", "optim.schedule=rollback", "optim.patience=99")
    words = (*words, "device=cpu", "--resume")
    process = start("-c", KILLER, kills, *words, "out=broken")
    output, _ = process.communicate(timeout=1800)
    assert process.returncode == 0, output
    assert 0 < steps_logged("broken") < 12 * kills

    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        for folder in ("broken", "straight"):
            cli(*words, f"out={folder}")
    finally:
        torch.set_num_threads(threads)
    assert_same_run("broken", "straight")
    assert logged("broken", "val") == logged("straight", "val")
    assert_same_tensors(checkpoint("broken", "best.pt")["model"], checkpoint("straight", "best.pt")["model"], 0)
    boards = [EventAccumulator(folder).Reload() for folder in ("broken", "straight")]
    for tag in ("train/loss", "val/mse"):
        ours, theirs = ([(event.step, event.value) for event in board.Scalars(tag)] for board in boards)
        assert ours == theirs


@pytest.mark.parametrize("harm", ["cut", "emptied", "one changed byte", "lost"])
def test_the_checkpoint_before_a_damaged_one_is_used(cli, harm):
    cli(*TRAIN, "out=straight")
    cli(*TRAIN, "out=broken", "train.max_steps=3")
    last = Path("broken/last.pt")
    raw = bytearray(last.read_bytes())
    raw[raw.index(checkpoint("broken")["model"]["head.weight"].numpy().tobytes())] ^= 1
    last.write_bytes({"cut": raw[:-999], "one changed byte": raw}.get(harm, b""))
    if harm == "lost":
        last.unlink()

    assert "already holds a run" in cli(*TRAIN, "out=broken", status=2).err
    result = cli(*TRAIN, "out=broken", "--resume")
    assert (f"{last} is damaged" in result.err) == Path("broken/last.pt.damaged").exists() == (harm != "lost")
    assert_same_run("broken", "straight")


def test_with_no_whole_checkpoint_the_run_does_not_start_afresh(cli):
    cli(*TRAIN, "out=run", "train.max_steps=1")
    for name in ("last.pt", "previous.pt"):
        Path("run", name).write_bytes(random.Random(0).randbytes(999))
    assert "Copy best.pt" in cli(*TRAIN, "out=run", "--resume", status=2).err
    assert len(logged("run", "train")) == 1


@pytest.mark.parametrize(("minutes", "steps"), [(1e-9, [1, 2, 3]), (99, [3])])
def test_saving_by_time(cli, monkeypatch, minutes, steps):
    saved = set()
    monkeypatch.setattr(Checkpoints, "save", lambda self, name, config, state: saved.add(state["step"]))
    cli(*TRAIN, "train.epochs=1", f"train.save_minutes={minutes}")
    assert sorted(saved) == steps


@pytest.mark.full
def test_a_broken_sample_in_another_process_ends_the_job_and_loses_no_step(cli):
    words = (*TRAIN, "out=run", "data.unreadable=[15]", "device=cpu")
    process = start(*TORCHRUN, "--nproc-per-node=2", "-m", "onecard", *words)
    output, _ = process.communicate(timeout=600)
    assert process.returncode != 0
    assert output.count("Error: noise-15 is broken") == 2
    assert checkpoint("run")["step"] == steps_logged("run") > 0


@pytest.mark.full
def test_a_process_that_dies_ends_the_job():
    process = start(
        *TORCHRUN, "--nproc-per-node=2", "-m", "onecard", *TRAIN, "out=run", "train.epochs=9999", "device=cpu"
    )
    wait_for(lambda: steps_logged("run") >= 4, process)
    psutil.Process(process.pid).children()[-1].kill()
    process.communicate(timeout=120)
    assert process.returncode != 0
    assert checkpoint("run")["step"] >= 3


def test_each_start_records_its_versions_and_hardware(cli):
    for steps in (1, 2):
        cli(*TRAIN, "out=run", "--resume", f"train.max_steps={steps}")
    first, second = map(json.loads, Path("run/environment.jsonl").read_text().splitlines())
    assert (first["step"], second["step"], second["device"]) == (0, 1, "the CPU")
    assert torch.__version__.startswith(second["versions"]["torch"])


@pytest.mark.parametrize(("error", "is_reported"), [(BrokenPipeError(), False), (KeyError(), True)])
def test_a_worker_does_not_report_that_its_parent_has_hung_up(monkeypatch, error, is_reported):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    reported = []
    monkeypatch.setattr(sys, "excepthook", lambda *arguments: reported.append(arguments))
    signals.leave_quietly()
    sys.excepthook(type(error), error, None)
    assert bool(reported) == is_reported
