import re
import socket
from pathlib import Path

import pytest

from tests.helpers import ROOT, TORCHRUN, assert_same_tensors, checkpoint, finish, logged, quick_only, start, torchrun
from tests.standin import CONFIG

# The last batch has 2 samples, which leaves a third process without a replica.
RUN = ("train", "--config", CONFIG, "data.train=22")


def assert_same_result(one, other):
    assert_same_tensors(checkpoint(one)["model"], checkpoint(other)["model"])
    for split in ("train", "val"):
        assert logged(one, split) == [pytest.approx(line, rel=1e-9) for line in logged(other, split)]


@pytest.mark.full
@pytest.mark.parametrize("processes", [2, 3])
def test_any_process_count_gives_one_result(cli, processes):
    cli(*RUN, "out=alone")
    output = torchrun(processes, *RUN, "out=shared")

    assert output.count("Plan in fp64") == 1
    assert_same_result("shared", "alone")
    assert {(line["count"], line["in_place"]) for line in logged("shared", "val")} == {(7, 7)}


@pytest.mark.full
def test_two_nodes_resume_without_a_shared_disk(cli):
    """Two updates a step and ragged inputs, too."""
    Path("gan.yaml").write_text(f"base: {CONFIG.as_posix()}\ntask: tests.standin:Adversarial\n")
    run = ("train", "--config", "gan.yaml", "device=cpu")
    cli(*run, "out=alone")
    cli(*run, "out=node0", "train.max_steps=3")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    nodes = [
        start(*launcher, f"--node-rank={rank}", "-m", "onecard", *run, f"out=node{rank}", "--resume") for rank in (0, 1)
    ]
    for node in nodes:
        finish(node)

    assert_same_result("node0", "alone")
    assert not Path("node1").exists()


def test_the_process_group_is_gone_before_python_ends():
    """Or one of gloo's threads may abort a process that has finished its work."""
    Path("job.py").write_text(
        "import weakref, torch\n"
        "from onecard.trainer.world import World\n"
        "with World.from_environment().connected(torch.device('cpu')):\n"
        "    group = weakref.ref(torch.distributed.group.WORLD)\n"
        "    import torch._dynamo\n"
        "assert group() is None\n"
    )
    finish(start(*TORCHRUN, "--nproc-per-node=2", "job.py"))


def test_more_processes_than_replicas_are_refused(cli, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "5")
    assert "5 processes for batch.replicas=4" in cli(*RUN, status=2).err


@pytest.mark.full
def test_workers_can_be_spawned_and_no_file_depends_on_the_locale(cli):
    cli(*RUN, "out=alone", "train.epochs=1")
    script = (
        "import multiprocessing as mp, sys, onecard.cli; mp.set_start_method('spawn'); sys.exit(onecard.cli.main())"
    )
    Path("é.yaml").write_text(f"# Größe\nbase: {CONFIG.as_posix()}\n", encoding="utf-8")
    words = (*RUN, "--config", "é.yaml", "out=spawned", "train.epochs=1", "data.workers=1", "device=cpu")
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    output = finish(start("-X", "warn_default_encoding", "-c", script, *words, **ascii_only))
    assert not re.search(rf"{re.escape(str(ROOT))}.(onecard|data|models).*EncodingWarning", output)
    assert_same_result("spawned", "alone")


@pytest.mark.parametrize("processes", quick_only([2, 3], 2))
def test_whole_batch_norm_equals_one_undivided_batch(cli, processes):
    """Streamed in uneven chunks, with dropout, recomputing and offloading, against the eager step on one replica."""
    assert "replicas in turn" in cli(*RUN, "out=whole", "batch.replicas=1").out
    output = torchrun(processes, *RUN, "out=streamed", "batch.norm=global", "memory.card=min", "memory.chunk=2")

    assert "offloaded in RAM" in output
    assert_same_result("streamed", "whole")


@pytest.mark.full
def test_processes_that_are_started_by_hand_need_no_libuv(cli):
    """As docs/runs.md gives it for Windows."""
    words = ("train", "--config", CONFIG, "train.max_steps=2", "device=cpu")
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "USE_LIBUV": "0"}
    shared |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    for process in [start("-m", "onecard", *words, "out=two", RANK=rank, LOCAL_RANK=rank, **shared) for rank in "01"]:
        finish(process)
    cli(*words, "out=one")
    assert_same_tensors(checkpoint("two")["model"], checkpoint("one")["model"])
