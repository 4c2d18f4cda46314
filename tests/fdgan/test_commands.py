from pathlib import Path

import numpy as np
import pytest
import torch

import onecard
from onecard.data.images import read_rgb
from onecard.messages import UserError
from onecard.models.reid.network import SiameseNet
from onecard.trainer.setup import prepare
from tests.fdgan.files import TINY, write_four_files, write_pose, write_posed
from tests.helpers import assert_same_tensors, checkpoint, logged, task_for
from tests.reid.files import write_person


def part(state, network):
    return {key.removeprefix(f"{network}."): each for key, each in state.items() if key.startswith(f"{network}.")}


@pytest.fixture
def state():
    torch.manual_seed(1)
    state = task_for("fdgan_stage2_1gpu", *TINY).build_model().state_dict()
    write_four_files(state, "theirs", "100")
    return state


@pytest.mark.full
def test_each_stage_starts_from_the_folder_of_the_one_before(cli):
    write_posed("mine", 3)
    words = ("data.name=folder", "data.root=mine", "data.workers=0", "batch.size=2", "batch.replicas=1")
    words += ("train.max_steps=1",)
    cli("train", "--config", "reid_1gpu", *words, *TINY[:2], "out=one")
    cli("train", "--config", "fdgan_stage2_1gpu", *words, "model.width=4", "weights=one", "out=two")
    cli("train", "--config", "fdgan_stage3_1gpu", *words, "weights=two", "out=three")

    one, two, three = (checkpoint(name)["model"] for name in ("one", "two", "three"))
    assert_same_tensors(part(two, "net_E"), one, 0)
    key = "base_model.base.conv1.0.weight"
    for moved in (two[f"net_Di.{key}"], three[f"net_E.{key}"]):
        assert 0 < (moved - one[key]).norm() < 0.01 * one[key].norm()
    assert torch.equal(three["net_E.base_model.base.bn1.running_mean"], one["base_model.base.bn1.running_mean"])
    assert "cascade_map" in cli("eval", "weights=three", "--json").json
    assert Path("three/val_drawn.png").is_file()


def test_stage_two_starts_from_the_authors_wrapped_baseline():
    first = SiameseNet("resnet10t").state_dict()
    torch.save({"state_dict": {f"module.{key}": each for key, each in first.items()}}, "model_best.pth.tar")
    start = prepare("fdgan_stage2_1gpu", [*TINY, "weights=model_best.pth.tar"], "train").build_model().state_dict()
    for key in ("base_model.base.conv1.0.weight", "embed_model.classifier.weight"):
        assert torch.equal(start[f"net_E.{key}"], first[key])
    assert torch.equal(start["net_Di.embed_model.classifier.weight"], first["embed_model.classifier.weight"][1:])
    with pytest.raises(UserError, match="without a generator"):
        onecard.load_model("fdgan_stage2_1gpu", "model_best.pth.tar", overrides=TINY)


@pytest.mark.parametrize("given", ["theirs", "theirs/100_net_E.pth", "theirs/100_net_Dp.pth"])
def test_the_authors_four_files_load_from_their_folder_or_any_one(state, given):
    write_four_files({key: 0 * each for key, each in state.items()}, "theirs", "90")
    loaded = onecard.load_model("fdgan_stage3_1gpu", given, overrides=TINY).state_dict()
    used = [key for key in state if ".fc." not in key]
    assert_same_tensors({key: loaded[key] for key in used}, {key: state[key] for key in used}, 0)


def test_a_missing_one_of_the_four_is_named(state):
    Path("theirs/100_net_Di.pth").unlink()
    with pytest.raises(UserError, match=r"100_net_Di\.pth must lie beside"):
        onecard.load_model("fdgan_stage3_1gpu", "theirs", overrides=TINY)


def test_predict_draws_each_person_in_each_pose_and_otherwise_ranks(cli, state):
    louder = {key: 8 * each if "net_G" in key and each.ndim == 4 else each for key, each in state.items()}
    write_four_files(louder, "theirs", "100")  # or every picture would round to one grey
    for seed, name in enumerate(("ann", "bo")):
        write_person(f"people/{name}.png", name)
        write_pose(f"poses/pose{seed}.txt", seed)
    words = ("predict", "--config", "fdgan_stage3_1gpu", *TINY, "weights=theirs")
    files = cli(*words, "people", "poses/pose0.txt", "poses/pose1.txt", "--json").json["files"]

    names = [f"{name}_in_pose{seed}.png" for name in ("ann", "bo") for seed in (0, 1)]
    assert [Path(file).name for file in files] == [*names, "sheet.png"]
    pictures = np.stack([read_rgb(Path(file)) for file in files[:4]])
    assert np.unique(pictures, axis=0).shape == (4, 256, 128, 3)
    assert "nobody to draw" in cli(*words, "poses/pose0.txt", status=2).err
    cli(*words, "people", "out=ranked")
    assert np.load("ranked/embeddings.npz")["query"].shape == (2, 512)


@pytest.mark.parametrize(
    ("setting", "message"),
    [("batch.replicas=3", "or even"), ("data.crop=[128,64]", "only size"), ("model.stage=1", "reid_1gpu")],
)
def test_a_wrong_setting_is_explained(setting, message):
    with pytest.raises(UserError, match=message):
        task_for("fdgan_stage2_1gpu", setting)


@pytest.mark.full
def test_the_sample_run_learns_to_draw(cli):
    cli("train", "--config", "fdgan_stage2_1gpu.yaml")
    errors = [line["reconstruction"] for line in logged("runs/fdgan_stage2_1gpu_sample", "train")]
    assert np.mean(errors[-10:]) < 0.8 * np.mean(errors[:10])
