"""What users stored with a released onecard still opens, and gives the same numbers."""

import json
import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
from PIL import Image

import onecard
from onecard.config.migration import RENAMED_KEYS, migrate
from onecard.config.typed import key_types
from onecard.data.video.video import Video
from onecard.tasks.dmmnet.config import DMMNetConfig
from tests import released
from tests.dmmnet.files import TINY, detections, write_video
from tests.helpers import assert_same_tensors, checkpoint, logged, task_for
from tests.standin import CONFIG

FROZEN = Path(released.__file__).parent
FIRST, SECOND, THIRD = FROZEN, FROZEN / "2ea5614", FROZEN / "902bc46"
RELEASES = pytest.mark.parametrize("release", [FIRST, SECOND, THIRD], ids=["3a6333d", "2ea5614", "902bc46"])


def unpack(release):
    """Lay a release's files out as the user left them, and return what it computed from them."""
    shutil.copytree(release, ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("__*"))
    released.write_people()
    return json.loads(Path("expected.json").read_text(encoding="utf-8"))


def assert_as_released(folder, lines):
    for split in ("train", "val"):
        expected = [{key: each[key] for key in each if key != "split"} for each in lines if each["split"] == split]
        steps = {each["step"] for each in expected}
        assert [each for each in logged(folder, split) if each["step"] in steps] == [
            pytest.approx(each, 1e-7) for each in expected
        ]


def with_today_s_keys(path):
    text = Path(path).read_text()
    for old, new in (("trunk", "backbone"), ("park", "offload"), ("redo", "recompute_ops")):
        text = text.replace(f"{old}:", f"{new}:")
    Path(path).write_text(text)


@pytest.mark.parametrize(
    ("release", "name", "config"),
    [
        (FIRST, "reid", ["reid"]),
        pytest.param(FIRST, "reid", ["mine.yaml"], marks=pytest.mark.full),
        (FIRST, "standin", ["standin"]),
        (FIRST, "standin", [CONFIG]),
        (SECOND, "reid", ["reid"]),
        (SECOND, "chunked", ["chunked"]),  # with dropout and train.ema, under memory.chunk=2
        (SECOND, "chunked", [CONFIG, "train.ema=0.9"]),
        (
            SECOND,
            "shapes",
            ["shapes", "task=examples.own_task:DiscOrSquare"],
        ),  # whose items draw from torch's generator
        (THIRD, "reid", ["reid"]),
        (THIRD, "eager", ["eager"]),  # typed with memory.step=eager, recompute=all, seed_setup and data.split_by
        (THIRD, "eager", [CONFIG]),
    ],
)
def test_a_run_evaluates_exports_and_resumes_on_its_own_split_and_order(cli, release, name, config):
    expected = unpack(release)[name]
    if config == ["mine.yaml"]:
        with_today_s_keys("mine.yaml")
    words = ("--config", *config, "memory.precision=fp64")
    scores = cli("eval", *words, f"weights={name}", "--json").json
    assert scores.pop("published") is None
    assert scores == pytest.approx(expected["eval"], 1e-7)
    cli("export", *words, f"weights={name}", "out=new.safetensors")
    stored = checkpoint(name)
    assert_same_tensors(safetensors.torch.load_file("new.safetensors"), stored.get("ema", stored["model"]), 0)
    for steps in (3, 4):  # the second time from a checkpoint of today's
        cli("train", *words, "--resume", f"out={name}", f"train.max_steps={steps}")
    assert_as_released(name, expected["log"])
    then, now = stored["config"], checkpoint(name)["config"]
    assert now["data"]["split_by"] == then["data"].get("split_by", "position")
    assert now["seed_setup"] == then.get("seed_setup", False)


@RELEASES
def test_an_export_evaluates_and_so_does_a_new_one_of_the_run(cli, release):
    expected = unpack(release)["reid"]["eval"]
    cli("export", "weights=reid", "memory.precision=fp64", "out=new.safetensors")
    for file in ("reid.safetensors", "new.safetensors"):
        scores = cli("eval", f"weights={file}", "data.root=people", "memory.precision=fp64", "--json").json
        assert scores.pop("published") is None
        assert scores == pytest.approx(expected, 1e-7)


@RELEASES
def test_a_cache_of_proposals_is_used_and_not_made_again(cli, release):
    unpack(release)
    frames = write_video("videos/frames/video0", "videos/masks/video0")
    words = (*TINY, "data.name=folder", "data.root=videos", "data.val_fraction=0", "proposals.folder=proposals")
    words = (*words, "proposals.short_side=64")
    assert cli("prepare", "--config", "dmmnet_1gpu", *words, "--json").json == {"prepared": 0}
    store = task_for("dmmnet_1gpu", *words).source
    for frame in frames:
        np.testing.assert_equal(vars(store.read(Video("video0", {}, {}), frame)), vars(detections(1)))


def test_a_typed_key_of_the_past_names_today_s_and_that_trains_as_it_did(cli):
    expected = unpack(FIRST)["reid"]["log"]
    assert "mine.yaml is now called model.backbone" in cli("train", "--config", "mine.yaml", status=2).err
    with_today_s_keys("mine.yaml")
    cli("train", "--config", released.earlier_run("../mine.yaml", "position"), "train.max_steps=4", "out=new")
    assert_as_released("new", expected)


@pytest.mark.parametrize(("old", "new"), RENAMED_KEYS.items())
def test_a_renamed_key_is_migrated_where_it_is_stored_and_refused_where_it_is_typed(old, new):
    assert migrate({old: 1}, key_types(DMMNetConfig))[new] == 1
    assert migrate({old: 1}, {old, new}) == {old: 1}  # a key of the user's own schema
    with pytest.raises(onecard.UserError, match=f"{old} in the command line is now called {new}"):
        task_for("dmmnet_1gpu", f"{old}=1")


@pytest.mark.parametrize("word", ["data.split_by=name", "data.split_by=position", "seed_setup=false"])
def test_a_key_of_stored_runs_cannot_be_typed(word):
    key = word.partition("=")[0]
    with pytest.raises(onecard.UserError, match=f"{key} in the command line can no longer be set. Remove it"):
        task_for("reid_1gpu", word)
    Path("mine.yaml").write_text(f"base: reid_1gpu\n{word.replace('=', ': ')}\n")
    with pytest.raises(onecard.UserError, match=f"{key} in .*mine.yaml can no longer be set"):
        task_for("mine.yaml")


def test_a_copy_of_a_new_run_s_config_is_a_config_and_a_base_hands_its_split_on():
    unpack(THIRD)
    shutil.copy("reid/config.yaml", "copy.yaml")
    assert task_for("copy.yaml").config.data.split_by == "source"
    Path("next.yaml").write_text(f"base: {SECOND / 'reid'}\n")
    assert task_for("next.yaml").config.data.split_by == "name"


@pytest.mark.parametrize(
    ("other", "step"),
    [
        ("recompute: all", "auto"),
        ("recompute: [dres*]", "auto"),
        ("recompute_ops: 0", "auto"),
        ("redo: 8", "auto"),
        ("compile: true", "auto"),
        ("compile: false", "eager"),
        ("recompute: none", "eager"),
    ],
)
def test_a_stored_eager_step_that_recorded_becomes_auto(other, step):
    Path(run := released.earlier_run("psmnet_1gpu", "name"), "config.yaml").write_text(
        f"base: psmnet_1gpu\nmemory:\n  step: eager\n  {other}\n"
    )
    memory = task_for(run).config.memory
    assert memory.step == step
    memory.search_options()  # which refuses what an eager step cannot do


def test_a_file_may_build_on_a_stored_run():
    unpack(FIRST)
    Path("next.yaml").write_text("base: reid\n")
    assert task_for("next.yaml").config.model.backbone == "tiny_for_tests"


def test_a_new_run_from_a_stored_one_s_config_splits_as_that_did(cli):
    unpack(FIRST)
    cli("train", "--config", "reid", "out=next", "train.max_steps=1", "optim.lr=0.5")
    assert checkpoint("next")["config"]["data"]["split_by"] == "position"


def test_a_run_that_kept_no_names_does_not_draw_its_split_from_other_files(cli):
    unpack(FIRST)
    shutil.rmtree("people/3")
    assert "training samples and now has" in cli("train", "--config", "reid", "--resume", status=2).err


@pytest.mark.parametrize(
    ("split_by", "path", "identities", "cameras"),
    [
        ("position", "cam{a}/{b}/x.jpg", {"cam0", "cam1"}, {"0", "1", "2"}),
        ("name", "cam{a}/{b}/x.jpg", {"0", "1", "2"}, {"cam0", "cam1"}),
        ("source", "cam{a}/{b}/x.jpg", {"0", "1", "2"}, {"0", "1"}),
        ("position", "Training{a}/{b}/x.jpg", {"Training0", "Training1"}, {"0", "1", "2"}),
        ("name", "Training{a}/{b}/x.jpg", {"0", "1", "2"}, {None}),
        ("name", "p{b}/day{a}/x_c07.jpg", {"p0", "p1", "p2"}, {"day0", "day1"}),
        ("source", "p{b}/day{a}/x_c07.jpg", {"p0", "p1", "p2"}, {"7"}),
        ("name", "set/day{b}/p{a}/cam{c}/x.jpg", {"p0", "p1"}, {"cam0", "cam1"}),
        ("source", "set/day{b}/p{a}/cam{c}/x.jpg", {"p0", "p1"}, {"0", "1"}),
    ],
)
def test_a_run_keeps_the_people_that_its_release_saw_even_if_those_were_none(split_by, path, identities, cameras):
    for number, (a, b, c) in enumerate(product(range(2), range(3), range(2))):
        (file := Path("people", path.format(a=a, b=b, c=c))).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(number).integers(256, size=(8, 8, 3), dtype=np.uint8)).save(file)
    words = "data.name=folder", "data.root=people", "data.val_fraction=0"
    shots = task_for(released.earlier_run("reid_1gpu", split_by), *words).train_set().sampler.shots
    assert ({each.identity for each in shots}, {each.camera for each in shots}) == (identities, cameras)
