"""What holds for every family, tried on a plain folder of the user's own that has fewer samples than one batch."""

import cProfile
import pstats
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from PIL import Image

from onecard.trainer.task.finding import families
from tests.dim import files as dim
from tests.dmmnet import files as dmmnet
from tests.fdgan import files as fdgan
from tests.gscnn import files as gscnn
from tests.helpers import assert_same_run, checkpoint, task_for
from tests.psmnet import files as psmnet
from tests.reid import files as reid
from tests.released import earlier_run


@dataclass
class Recipe:
    preset: str
    write: Callable  # a folder with about that many samples
    inner: str  # a folder inside it, one level too low
    settings: tuple[str, ...] = ()  # that make the step small
    theirs: Callable = lambda state: {"state_dict": {f"module.{key}": value for key, value in state.items()}}

    def words(self, root, split_by=None):
        """With `split_by`, of a run that an earlier release began."""
        config = earlier_run(self.preset, split_by) if split_by else self.preset
        return ("--config", config, "data.name=folder", f"data.root={root}", "data.workers=0", *self.settings)


RECIPES = {
    "psmnet": Recipe(
        "psmnet_1gpu",
        psmnet.write_folder,
        "left",
        ("model.max_disparity=16", "data.crop=[256,256]", "batch.replicas=1"),
    ),
    "dim": Recipe("dim_1gpu", dim.write_folder, "image", ("data.crop=[64,64]",)),
    "reid": Recipe("reid_1gpu", lambda root, count: reid.write_folders(root, range(count)), "0", reid.TINY),
    "gscnn": Recipe(
        "gscnn_resnet50_1gpu",
        gscnn.write_folder,
        "images",
        ("model.backbone=resnet18", "model.pretrained=false", "data.crop=[32,40]"),
    ),
    "fdgan": Recipe(
        "fdgan_stage3_1gpu",
        fdgan.write_posed,
        "0",
        (*fdgan.TINY, "batch.replicas=1", "batch.size=64"),  # a plan for 256 on the CPU would need 10 GiB of free RAM
    ),
    "dmmnet": Recipe("dmmnet_1gpu", dmmnet.write_folder, "frames", dmmnet.TINY),
}
every_family = pytest.mark.parametrize("name", RECIPES)


def test_every_family_has_a_recipe():
    assert sorted(RECIPES) == families()


@pytest.mark.full
@every_family
def test_fine_tuning_from_the_authors_file_resuming_and_fine_tuning_again(cli, name):
    recipe = RECIPES[name]
    recipe.write("mine", 3)
    task = task_for(recipe.preset, *recipe.settings)  # with the published number of classes
    start = task.build_model().state_dict()
    torch.save(recipe.theirs(start), "theirs.pth")
    # Runs are equal bit for bit under one plan, and `auto` would plan for the RAM that is free at each start.
    train = ("train", *recipe.words("mine"), "weights=theirs.pth", "memory.card=12GB")

    assert "fewer than batch.size" in cli(*train, "train.max_steps=2", "out=straight").err
    cli(*train, "train.max_steps=1", "out=run")
    first, moved = (next(iter(each.values())) for each in (start, checkpoint("run")["model"]))
    assert (first - moved).norm() < 0.5 * first.norm()

    shutil.move("mine", "moved")
    cli("train", "--config", "run", "--resume", "train.max_steps=2", "data.root=moved", "data.workers=1")
    assert_same_run("run", "straight")

    cli("export", "weights=run", "out=ours.safetensors")
    cli("train", *recipe.words("moved"), "weights=ours.safetensors", "train.max_steps=1", "out=again")
    assert cli("eval", "weights=again", "--json").json


@every_family
def test_untidy_files_read_as_clean_ones_and_the_sheet_shows_the_same(cli, name, tmp_path, monkeypatch):
    recipe = RECIPES[name]
    recipe.write("clean", 4)
    untidy = shutil.copytree("clean", Path("mes données/unpacked (1)"))
    for path in [path for path in untidy.rglob("*") if path.is_file()]:
        path.rename(path.with_suffix(path.suffix.upper()))
        for litter in ("Thumbs.db", ".DS_Store", f"._{path.name}", f"__MACOSX/{path.name}"):
            (path.parent / litter).parent.mkdir(exist_ok=True)
            (path.parent / litter).write_bytes(b"litter")
    (untidy / recipe.inner).rename("elsewhere")
    (untidy / recipe.inner).symlink_to(tmp_path / "elsewhere", target_is_directory=True)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    monkeypatch.setattr("onecard.commands.data.captioned", lambda picture, text: picture)  # it has the files' names

    places = {"one": "clean", "other": "~/mes données"}  # which is one level too high
    clean, found = (cli("data", *recipe.words(root), f"out={out}", "--json").json for out, root in places.items())
    assert found["splits"] == clean["splits"]
    assert Path(found["sheet"]).read_bytes() == Path(clean["sheet"]).read_bytes()
    assert Image.open(clean["sheet"]).convert("L").entropy() > 1


@every_family
def test_a_folder_one_level_too_low_shows_what_was_expected_and_found(cli, name):
    recipe = RECIPES[name]
    recipe.write("mine", 2)
    (problem,) = cli("data", *recipe.words(f"mine/{recipe.inner}"), "--json", status=2).json["problems"]
    assert "Expected: " in problem
    assert "Found: " in problem


@every_family
def test_every_truncated_image_is_listed(cli, name):
    recipe = RECIPES[name]
    recipe.write("mine", 4)
    broken = sorted(path for path in Path("mine", recipe.inner).rglob("*") if path.is_file())[:2]
    for path in broken:
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    problems = cli("data", *recipe.words("mine"), "--json", status=2).json["problems"]
    assert sorted(problem.partition(" is damaged")[0] for problem in problems) == list(map(str, broken))


@every_family
def test_indexing_grows_linearly(name):
    """In Python calls, which include every comparison of two paths."""
    recipe, calls = RECIPES[name], []
    for count in (5, 20, 80):  # the first only warms up
        recipe.write(f"set{count}", count)
        task = task_for(*recipe.words(f"set{count}")[1:])
        with cProfile.Profile() as profile:
            task.train_set(), task.eval_set("val")
        calls.append(pstats.Stats(profile).total_calls)
    assert calls[2] <= 4.4 * calls[1]
