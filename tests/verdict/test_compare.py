import json
import shutil
import statistics
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tests.helpers import checkpoint, logged
from tests.points import Points, config_for
from tests.test_released import FIRST, SECOND


def write_run(folder, scores, *settings, steps=None, device="CPU"):
    """A run of a task that cannot be imported, with a validation after each step."""
    Path(folder).mkdir(parents=True)
    Path(folder, "config.yaml").write_text("\n".join(["task: theirs.py:Theirs", *settings]), encoding="utf-8")
    lines = []
    for step in range(1, (steps or len(scores)) + 1):
        gauges = {"step_seconds": step, "data_seconds": 0.5, "peak_memory_bytes": 100 * step}
        lines.append({"step": step, "split": "train", "epoch": 1, "loss": 1 / step} | gauges)
        lines += [{"step": step, "split": "val", "epoch": 1, "score": score} for score in scores[step - 1 : step]]
    Path(folder, "metrics.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    Path(folder, "environment.jsonl").write_text(json.dumps({"device": device, "processes": 1}))


@pytest.mark.full
def test_a_task_of_one_s_own_agrees_with_its_logs_after_a_resume_too(cli):
    train = ("train", *config_for(Points), "train.max_steps=8")
    cli(*train, "seed=1", "out=runs/a")
    cli(*train, "seed=2", "out=runs/b", "train.max_steps=3")
    cli(*train, "seed=2", "out=runs/b", "--resume")
    cli(*train, "seed=1", "out=runs/c", "optim.lr=5")
    seeds, other = cli("compare", "runs", "--json").json
    assert [seeds["runs"], other["runs"]] == [[str(Path("runs", name)) for name in names] for names in ("ab", "c")]
    assert (seeds["differs"], other["differs"], seeds["warnings"]) == ({"optim.lr": 0.05}, {"optim.lr": 5}, [])
    for name in ("loss", "accuracy"):
        values = [logged(run, "val")[-1][name] for run in seeds["runs"]]
        assert seeds["metrics"][name]["mean"] == pytest.approx(np.mean(values))
        assert seeds["metrics"][name]["std"] == pytest.approx(np.std(values, ddof=1))
    steps = logged("runs/c", "train", with_gauges=True)
    assert other["train_seconds"]["mean"] == pytest.approx(sum(s["step_seconds"] + s["data_seconds"] for s in steps))
    assert other["step_seconds"]["mean"] == statistics.median(line["step_seconds"] for line in steps)
    assert other["peak_memory_bytes"] == max(line["peak_memory_bytes"] for line in steps)
    assert other["metrics"]["loss"]["std"] is None

    stored = checkpoint("runs/c", "best.pt")
    torch.save(stored | {"step": 4}, "runs/c/best.pt")
    (best,) = cli("compare", "runs/c", "--at", "best", "--json").json
    assert best["metrics"]["loss"]["mean"] == next(x["loss"] for x in logged("runs/c", "val") if x["step"] == 4)

    torch.save(checkpoint("runs/b") | {"val_samples": 60}, "runs/b/last.pt")
    result = cli("compare", "runs/a", "runs/b", "--json")
    assert len(result.json) == 2
    assert "differ in the numbers of their samples" in result.err


def test_the_table_and_the_picture_show_names_as_text_and_no_task_is_imported(cli):
    Path("theirs.py").write_text("raise SystemExit")
    write_run("_one $\\frac{$ 実験", [1, 2, 3], "seed: 1", "model: {note: '${oc.env:HOME}'}")
    write_run("two", [1, 2, 5], "seed: 2", "model: {note: '${oc.env:HOME}'}")
    write_run("three", [0, 1, 1], "seed: 1")
    lines = [line.split() for line in cli("compare", ".", "two", "out=pictures").out.splitlines()]
    assert ["score", "4", "+-", "1.4", "1"] in lines
    assert ["model.note", "${oc.env:HOME}", "null"] in lines
    colours = {colour[:3] for _, colour in Image.open("pictures/curves.png").getcolors(2**24)}
    assert {(31, 119, 180), (255, 127, 14)} <= colours
    assert (44, 160, 44) not in colours  # there is no third group


@pytest.mark.parametrize(
    ("scores", "settings", "options", "words"),
    [
        ([1, 2], ["data: {val_limit: 4}"], {}, "the protocol differ (data.val_limit)"),
        ([1, 2], ["eval: {flip: true}"], {}, "the protocol differ (eval.flip)"),
        ([1, 2], ["seed: 1"], {"device": "A100"}, "different devices"),
        ([1], ["seed: 1"], {}, "different numbers of steps"),
        ([1, 2], [], {}, "the same seed"),
        ([1], ["seed: 1"], {"steps": 2}, "b is unfinished"),
        ([], ["seed: 1"], {"steps": 2}, "b has no validation"),
    ],
)
def test_what_makes_a_comparison_unfair_is_said(cli, monkeypatch, scores, settings, options, words):
    monkeypatch.setattr("onecard.commands.compare.curves_of", lambda *_: b"")  # drawing takes most of the time
    write_run("a", [1, 2])
    write_run("b", scores, *settings, **options)
    result = cli("compare", "a", "b", "--json")
    assert words in result.err
    assert [words in warning for warning in result.json[-1]["warnings"]] == [True]


def test_a_seed_that_diverged_leaves_no_mean_and_untidy_logs_are_read(cli):
    write_run("a", [1, 2])
    write_run("b", [1, None], "seed: 1")
    log = Path("a/metrics.jsonl")
    log.write_bytes(
        b"\xef\xbb\xbf" + log.read_bytes().replace(b"\n", b"\r\n") + b'# mine\n[1]\n{"step": 3, "split": "va'
    )
    result = cli("compare", "a", "b", "--json")
    assert "Line(s) 5, 6, 7 of" in result.err
    (row,) = result.json
    assert row["metrics"]["score"] == {"mean": None, "std": None, "values": [2, None]}
    assert row["train_seconds"]["values"] == [4, 4]


def test_released_runs_agree_with_their_logs_and_differ_by_today_s_keys(cli):
    folders = [FIRST / "reid", SECOND / "reid", FIRST / "standin", SECOND / "chunked", SECOND / "shapes"]
    rows = cli("compare", *folders, "--json").json
    for row, folder in zip(rows, folders, strict=True):
        means = {name: each["mean"] for name, each in row["metrics"].items()}
        assert means | {"step": 2, "epoch": 1} == logged(folder, "val")[-1]
    assert [row["differs"]["data.split_by"] for row in rows[:2]] == ["position", "name"]
    assert {"model.trunk", "memory.park"}.isdisjoint(rows[0]["differs"])
    assert (rows[0]["train_seconds"]["mean"], rows[0]["peak_memory_bytes"]) == (None, None)  # it logged neither


def test_mistakes_name_their_remedies(cli):
    write_run("a", [1])
    Path("empty").mkdir()
    shutil.copytree("a", "bare", ignore=shutil.ignore_patterns("*.yaml"))
    mistakes = {
        (): "needs the folders",
        ("b",): "b does not exist",
        ("a/metrics.jsonl",): "is a file",
        ("empty",): "empty is not a run's folder",
        ("bare",): "bare has no config.yaml",
        ("a", "seed=1"): "seed= cannot be set",
        ("a", "--metric", "miou"): "The metrics are score",
        ("a", "--at", "best"): "Leave out --at best",
    }
    for words, message in mistakes.items():
        assert message in cli("compare", *words, status=2).err
