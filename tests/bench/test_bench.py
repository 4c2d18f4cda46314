import csv
import json
import os
from concurrent.futures import Executor, Future
from contextlib import contextmanager, nullcontext
from itertools import combinations
from pathlib import Path

import pytest
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image

import onecard
from onecard.bench import plots, tables, worker
from tests.standin import CONFIG, StandIn

WORDS = (
    *("bench", "--config", CONFIG, "model.width=32", "data.crop=[32,32]"),
    *("batch.size=8", "batch.replicas=2", "out=out", "--json"),
)
RELEASED_TRICK = "examples.own_model:saved_in_bf16"
ROOT = Path(__file__).parents[2]


def stock(model):
    return torch.autograd.graph.save_on_cpu(pin_memory=True)


def nothing(model):
    return nullcontext()


@contextmanager
def halved(model):
    handles = [each.register_hook(lambda gradient: gradient / 2) for each in model.parameters()]
    yield
    for handle in handles:
        handle.remove()


def broken(model):
    raise ValueError("no such layer")


def dies(model):
    os._exit(9)


class Boastful(onecard.Trick):
    card = "0.501GB"


class NoMomentum(onecard.Trick):
    def optimizer(self, optimizer):
        return torch.optim.SGD(optimizer.param_groups[0]["params"], lr=optimizer.defaults["lr"])


class Joined(StandIn):
    loss_adds_over_samples = False

    def joined_loss(self, model, inputs, totals, sizes):
        return self.loss(model, inputs, totals)


class FrozenTeacher(StandIn):
    def build_model(self):
        teacher = super().build_model().requires_grad_(False)
        return torch.nn.ModuleDict({"student": super().build_model(), "teacher": teacher})

    def loss(self, model, inputs, totals):
        target = model.teacher(inputs["first"], inputs["second"])
        return super().loss(model.student, inputs | {"target": target}, totals)


class InThisThread(Executor):
    """Without a GPU, torch 2.11 crashes on fake tensors once the first thread that used them has ended."""

    def submit(self, function, *args):
        future = Future()
        future.set_result(function(*args))
        return future


@pytest.fixture
def bench(cli, monkeypatch):
    """In this process, which saves importing torch again. Takes the names of this module's tricks."""
    monkeypatch.setattr(worker, "new_process", InThisThread)

    def run(only, *tricks, words=("--steps", "0"), task=StandIn):
        Path("mine.yaml").write_text(f"base: {CONFIG}\ntask: {task.__module__}:{task.__name__}\n")
        own = [word for trick in tricks for word in ("--trick", trick if ":" in trick else f"{__name__}:{trick}")]
        rows = cli(*WORDS, "--config", "mine.yaml", "--only", only, *own, *words).json
        return {row["name"].split(":")[-1]: row for row in rows}

    return run


@pytest.mark.full
def test_each_row_shows_what_its_trick_does(bench):
    only = "plain,accumulation,gradcache,checkpoint,checkpoint-100,selective,save_on_cpu,checkpoint+offload,onecard-min"
    rows = bench(only, RELEASED_TRICK, words=("--timed-with", "data.crop=[16,16]", "--steps", "2"))
    assert json.loads(Path("out/bench.json").read_text()) == list(rows.values())

    plain = rows.pop("plain")
    assert (plain["flops_ratio"], plain["moved_bytes"], plain["gradient_error"]) == (1, 0, 0)
    assert all(row["peak_bytes"] < plain["peak_bytes"] for row in rows.values())
    assert all(0 < row["fastest_seconds"] <= row["step_seconds"] <= row["slowest_seconds"] for row in rows.values())
    inexact = {name for name, row in rows.items() if "inexact" in row["flags"]}
    assert inexact == {name for name, row in rows.items() if not row["exact"]}
    assert inexact == {"accumulation", "gradcache", "checkpoint", "saved_in_bf16"}
    assert rows["checkpoint"]["flags"]["inexact"].endswith("step's buffer")
    assert rows["checkpoint"]["flops_ratio"] > 1.1 > rows["selective"]["flops_ratio"]
    assert rows["save_on_cpu"]["moved_bytes"] > rows["checkpoint+offload"]["moved_bytes"] > 0

    assert Image.open("out/bench.png").width > 500
    assert Path("out/bench.pdf").read_bytes().startswith(b"%PDF")
    assert "<svg" in Path("out/bench.svg").read_text()
    assert r"save\_on\_cpu &" in Path("out/bench.tex").read_text()
    assert torch.__version__.split("+")[0] in Path("out/bench.md").read_text()
    with Path("out/bench.csv").open(newline="") as file:
        assert [int(line["peak_bytes"]) for line in csv.DictReader(file)][1:] == [
            r["peak_bytes"] for r in rows.values()
        ]


def test_a_users_trick_is_counted_as_the_built_in_row_is(bench):
    rows = bench("amp,save_on_cpu", "stock")
    for key in ("peak_bytes", "host_bytes", "moved_bytes", "estimated_step_seconds"):
        assert rows["stock"][key] == pytest.approx(rows["save_on_cpu"][key], rel=0.02)
    assert rows["stock"]["peak_bytes"] < 0.8 * rows["amp"]["peak_bytes"]


def test_the_planner_counts_its_eager_step_as_a_trick_is_counted(bench):
    # Without dropout, for which our masks take more kernels than PyTorch's.
    rows = bench("rewrites,onecard-8GB", words=("--steps", "0", "model.dropout=0"))
    for key in ("peak_bytes", "flops_ratio", "estimated_step_seconds"):
        assert rows["onecard-8GB"][key] == pytest.approx(rows["rewrites"][key], rel=0.05)


def test_rows_are_flagged_although_nothing_is_timed(bench):
    rows = bench("amp", "halved", "nothing", "broken", "Boastful", "NoMomentum")
    assert rows["amp"]["flags"] == {}
    assert rows["halved"]["gradient_error"] == pytest.approx(0.5)
    assert "inexact" in rows["halved"]["note"]
    assert set(rows["nothing"]["flags"]) == {"no_change"}
    assert "no such layer" in rows["broken"]["flags"]["failed"]
    assert "does not fit" in rows["Boastful"]["flags"]["over_budget"]
    assert rows["NoMomentum"]["flags"]["inexact"].endswith("step's update")


def test_a_trick_may_change_the_optimiser(bench):
    rows = bench("amp", f"{ROOT}/examples/own_trick.py:StateOnHost")
    assert rows["StateOnHost"]["exact"]
    assert rows["StateOnHost"]["update_error"] == 0
    assert rows["StateOnHost"]["peak_bytes"] < rows["amp"]["peak_bytes"]
    assert rows["StateOnHost"]["moved_bytes"] > 0
    # Sizes that are held are rounded up to 512 bytes, and those that are copied are not.
    assert rows["StateOnHost"]["moved_bytes"] == pytest.approx(2 * rows["StateOnHost"]["host_bytes"], rel=0.02)


@pytest.mark.full
@pytest.mark.parametrize(("task", "norm"), [(StandIn, "replica"), (Joined, "global")])
def test_the_compilers_budget_saves_memory_exactly(bench, task, norm):
    # Without dropout, whose mask the partitioner may draw anew in backward.
    rows = bench("amp,compile-25", words=("--steps", "0", f"batch.norm={norm}", "model.dropout=0"), task=task)
    assert rows["compile-25"]["peak_bytes"] < rows["amp"]["peak_bytes"]
    assert rows["compile-25"]["gradient_error"] < 1e-9


class InTwoGraphs(StandIn):
    def loss(self, model, inputs, totals):
        first = super().loss(model, inputs, totals)["loss"]
        torch._dynamo.graph_break()
        return {"loss": first + super().loss(model, inputs, totals)["loss"]}


@pytest.mark.full
def test_the_compilers_budget_takes_a_batch_norm_that_is_called_twice(bench):
    row = bench("compile-25", words=("--steps", "0", "model.dropout=0"), task=InTwoGraphs)["compile-25"]
    assert (row["flags"], row["exact"]) == ({}, True)


def test_gradcache_does_not_replay_a_frozen_network(bench):
    rows = bench("amp,gradcache", task=FrozenTeacher)
    assert "failed" not in rows["gradcache"]["flags"]
    assert rows["gradcache"]["peak_bytes"] < rows["amp"]["peak_bytes"]


@pytest.mark.full
def test_a_row_too_large_for_the_machine_is_counted_and_marked(bench):
    row = bench("plain", words=("data.crop=[2048,2048]", "model.width=512"))["plain"]
    assert row["peak_bytes"] > 2**39
    assert (row["step_seconds"], row["note"]) == (None, "counted only: too large for this machine")


@pytest.mark.full
def test_a_row_whose_process_dies_costs_no_other(cli):
    ours, dead = cli(*WORDS, "--only", "onecard-8GB", "--trick", f"{__name__}:dies", "--steps", "1").json
    assert ours["gradient_error"] < 1e-9 < ours["step_seconds"]
    assert "process died" in dead["flags"]["failed"]


@pytest.mark.parametrize(
    ("words", "message"), [(["--only", "fast"], "The rows are plain"), (["--trick", "nowhere:f"], "cannot be imported")]
)
def test_mistakes_show_at_once(cli, words, message):
    assert message in cli(*WORDS[:-1], *words, status=2).err


def test_a_frontier_leaves_out_what_is_both_larger_and_slower():
    assert plots.frontier([(4, 1), (1, 3), (2, 4), (2, 2), (5, 1)]) == [(1, 3), (2, 2), (4, 1)]


def test_no_text_of_the_plot_overlaps_another():
    common = {"allocated_bytes": None, "estimated_on": "RTX 3060", "exact": True, "estimated_step_seconds": 1}
    names = ["onecard", "amp", "a/very/long/path/to/my_$own$_trick.py:WithALongName"]
    rows = [common | {"series": name, "peak_bytes": 2**size} for name in names for size in (26, 36)]
    FigureCanvasAgg(figure := plots.figure_of({"title": rows})).draw()
    (axes,) = figure.axes
    cards = axes.child_axes[0].get_xticklabels()
    texts = [*figure.legends[0].get_texts(), *cards, axes.title, axes.xaxis.label, axes.yaxis.label]
    assert len(cards) > 1
    assert not any(a.get_window_extent().overlaps(b.get_window_extent()) for a, b in combinations(texts, 2))


def test_a_users_text_stays_text():
    assert tables.csv_of([{"name": "=cmd.py:f", "error": -1}]).splitlines()[1] == "'=cmd.py:f,-1"
    assert r"a\|b" in tables.markdown({"Row": ["a|b"]})
    assert r"\textbackslash{}input\{x\}\%" in tables.latex({"Row": [r"\input{x}%"]}, "")
