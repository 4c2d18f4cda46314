"""What users stored with a released onecard still opens, and gives the same numbers."""

import json
import shutil
from pathlib import Path

import pytest

from tests import released
from tests.helpers import checkpoint, logged
from tests.standin import CONFIG

FROZEN = Path(released.__file__).parent
EXPECTED = json.loads((FROZEN / "expected.json").read_text(encoding="utf-8"))


@pytest.fixture(autouse=True)
def _as_the_user_left_it():
    shutil.copytree(FROZEN, ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("__*"))
    released.write_people()


def assert_as_released(folder, lines):
    for split in ("train", "val"):
        expected = [{key: each[key] for key in each if key != "split"} for each in lines if each["split"] == split]
        steps = {each["step"] for each in expected}
        assert [each for each in logged(folder, split) if each["step"] in steps] == [
            pytest.approx(each, 1e-7) for each in expected
        ]


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("reid", "reid"),
        pytest.param("reid", "mine.yaml", marks=pytest.mark.full),
        ("standin", "standin"),
        ("standin", CONFIG),
    ],
)
def test_a_run_evaluates_and_resumes_on_its_own_split_and_order(cli, name, config):
    words = ("--config", config, "memory.precision=fp64")
    assert cli("eval", *words, f"weights={name}", "--json").json == pytest.approx(EXPECTED[name]["eval"], 1e-7)
    for steps in (3, 4):  # the second time from a checkpoint of today's
        cli("train", *words, "--resume", f"out={name}", f"train.max_steps={steps}")
    assert_as_released(name, EXPECTED[name]["log"])


def test_an_export_evaluates(cli):
    scores = cli("eval", "weights=reid.safetensors", "data.root=people", "memory.precision=fp64", "--json").json
    assert scores == pytest.approx(EXPECTED["reid"]["eval"], 1e-7)


def test_a_config_with_the_earlier_keys_trains_as_it_did(cli):
    cli("train", "--config", "mine.yaml", "data.split_by=position", "train.max_steps=4", "out=new")
    assert_as_released("new", EXPECTED["reid"]["log"])
    assert checkpoint("new")["config"]["memory"].items() >= {"offload": "none", "recompute_ops": 0}.items()


def test_a_run_that_kept_no_names_does_not_draw_its_split_from_other_files(cli):
    shutil.rmtree("people/3")
    assert "training samples and now has" in cli("train", "--config", "reid", "--resume", status=2).err
