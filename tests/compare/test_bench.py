import json
from pathlib import Path

import pytest
from PIL import Image

from onecard.commands import bench
from onecard.compare.measuring import measure_row
from tests.standin import CONFIG

WORDS = (
    "bench",
    "--config",
    CONFIG,
    "model.width=32",
    "data.crop=[32,32]",
    "batch.size=8",
    "batch.replicas=2",
    "out=out",
)
TRICK = "examples.own_model:saved_in_bf16"


@pytest.fixture
def in_one_process(monkeypatch):
    monkeypatch.setattr(bench, "_in_a_new_process", measure_row)


def by_name(result):
    return {row["name"]: row for row in result.json}


@pytest.mark.usefixtures("in_one_process")
def test_each_row_shows_what_its_trick_does(cli):
    only = "plain,accumulation,checkpoint,save_on_cpu,onecard-min"
    result = cli(*WORDS, "--only", only, "--trick", TRICK, "--timed-with", "data.crop=[16,16]", "--json")
    rows = by_name(result)

    plain = rows.pop("plain")
    assert (plain["flops_ratio"], plain["moved_bytes"], plain["gradient_error"]) == (1, 0, 0)
    assert all(row["peak_bytes"] < plain["peak_bytes"] for row in rows.values())
    assert all(0 < row["fastest_seconds"] <= row["step_seconds"] <= row["slowest_seconds"] for row in rows.values())
    exact = {name for name, row in rows.items() if max(row["gradient_error"], row["buffer_error"]) < 1e-9}
    assert exact == {"save_on_cpu", "onecard-min"}
    assert rows["checkpoint"]["flops_ratio"] > 1.1
    assert rows["save_on_cpu"]["moved_bytes"] > 0
    assert rows["accumulation"]["gradient_error"] > 1e-2 > rows[TRICK]["buffer_error"]
    assert json.loads(Path("out/bench.json").read_text()) == result.json
    assert Image.open("out/bench.png").width > 500


@pytest.mark.usefixtures("in_one_process")
def test_a_row_too_large_for_the_machine_is_counted_and_marked(cli):
    (row,) = cli(*WORDS, "data.crop=[2048,2048]", "model.width=512", "--only", "plain", "--json").json
    assert row["peak_bytes"] > 2**39
    assert (row["step_seconds"], row["note"]) == (None, "counted only: too large for this machine")


def test_rows_run_in_processes_of_their_own_and_are_compared_with_the_plain_step(cli):
    (row,) = cli(*WORDS, "--only", "onecard-8GB", "--json").json
    assert row["gradient_error"] < 1e-9


@pytest.mark.parametrize(
    ("words", "message"), [(["--only", "fast"], "The rows are plain"), (["--trick", "nowhere:f"], "cannot be imported")]
)
def test_mistakes_show_at_once(cli, words, message):
    assert message in cli(*WORDS, *words, status=2).err
