"""`--model SPEC --input SHAPE` in place of `--config`."""

import json
from pathlib import Path

import pytest

MODEL = ("--model", "tests.wrap.steps:small", "--input", "6,3,8,8")
ON_4GB = ("memory.card=4GB", "memory.precision=bf16", "memory.host=12GB", "--json")


def test_verify_checks_chunks_even_where_the_plain_step_fits(cli):
    errors = cli("verify", *MODEL, "--json").json
    assert errors["gradient_error"] < 1e-9 < 1e-3 < errors["accumulation_error"]


def test_a_file_s_function_is_planned_in_the_precision_that_was_set(cli):
    Path("my_own_net.py").write_text("from torch import nn\ndef build(): return nn.Linear(4, 3)")
    plan = cli("plan", "--model", "my_own_net.py:build", "--input", "8,4", *ON_4GB).json
    assert (plan["fits"], plan["precision"], plan["parameters"], plan["step"]) == (True, "bf16", 15, "eager")


@pytest.mark.full
def test_bench_counts_it(cli):
    rows = cli("bench", *MODEL, "--only", "onecard-4GB", "--steps", 0, "out=out", "--json").json
    assert rows[0]["peak_bytes"] > 0
    assert rows == json.loads(Path("out/bench.json").read_text())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--model", "timm:resnet5O", "--input", "2,3,8,8"), "resnet50"),
        (MODEL[:2], "--input 256,3,224,224"),
        ((*MODEL[:3], "2,three"), "must be a shape"),
        ((*MODEL[:3], "100000000,3,224,224"), "at most"),
        ((*MODEL[:3], "6,5,8,8"), "does not run on this --input"),
        (("--model", "gone.py:build", *MODEL[2:]), "no file gone.py"),
        ((*MODEL, "optim.lr=1"), "does not apply to --model"),
    ],
)
def test_mistakes_are_explained(cli, words, message):
    assert message in cli("plan", *words, status=2).err


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "samples", "ratio"),
    [("resnet50", 256, 1.2), ("efficientnet_b0", 128, 1.3), ("vit_small_patch16_224", 256, 1.3)],
)
def test_large_batches_fit_4_gb(cli, name, samples, ratio):
    plan = cli("plan", "--model", f"timm:{name}", "--input", f"{samples},3,224,224", *ON_4GB).json
    assert plan["fits"]
    assert plan["time_ratio"] <= ratio
