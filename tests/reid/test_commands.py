import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import onecard
from onecard.data.images import normalise, read_rgb
from onecard.messages import UserError
from onecard.models.reid.network import SiameseNet
from onecard.step.blocks import blocks_in
from onecard.trainer.setup import prepare
from tests.helpers import assert_same_tensors, checkpoint, logged, task_for
from tests.reid.files import TINY, write_folders, write_market, write_open_reid, write_person

CONFIG = ("--config", "reid_1gpu", *TINY)


@pytest.fixture
def state():
    torch.manual_seed(1)
    state = SiameseNet("resnet10t").state_dict()
    torch.save(state, "net.pth")
    return state


def ranked(out="predictions"):
    with Path(out, "ranking.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.full
def test_a_run_resumes_exactly_and_scores_under_each_protocol(cli):
    write_market("root")
    words = ("train", *CONFIG, "data.root=root", "batch.size=8", "batch.replicas=2", "memory.recompute=none")
    cli(*words, "train.max_steps=2", "out=straight")
    cli(*words, "train.max_steps=1", "out=run")
    cli(*words, "train.max_steps=2", "out=run", "--resume")
    assert_same_tensors(checkpoint("run")["model"], checkpoint("straight")["model"], 0)
    assert logged("run", "val")[-1]["valid_queries"] == 12
    assert Path("run/val_ranking.png").is_file()

    words = ("eval", "--config", "reid_1gpu", "data.root=root", "weights=run", "--json")
    official, authors = cli(*words), cli(*words, "data.crop=[64,32]", "eval.protocol=open_reid", "eval.cascade=0")
    assert "official protocol, 2 queries" in official.err
    assert "data.crop=[64, 32]" in official.err
    assert {"map", "map_trapezoid", "rank1", "cascade_map", "cascade_map_trapezoid"} < official.json.keys()
    assert "open_reid protocol, 8 queries" in authors.err
    assert not any(line.startswith("From ") and "data.crop" in line for line in authors.err.splitlines())
    assert (authors.json["valid_queries"], "cascade_map" in authors.json) == (8, False)


def test_classic_cuhk03_adds_its_single_shot_cmc(cli, state):
    write_open_reid("root")
    scores = cli("eval", *CONFIG, "data.name=cuhk03", "data.root=root", "weights=net.pth", "--json").json
    assert scores["single_shot_rank1"] == scores["map"] == 100  # even a random backbone tells these colours apart


@pytest.mark.parametrize("prefix", ["", "module.", "net_E.module."])
@pytest.mark.parametrize("wrapped", [False, True])
def test_weights_load_whatever_their_wrapper(state, prefix, wrapped):
    used = {key: value for key, value in state.items() if ".fc." not in key}
    tensors = {prefix + key: value for key, value in used.items() if "num_batches" not in key}
    torch.save({"state_dict": tensors} if wrapped else tensors, "theirs.pth", _use_new_zipfile_serialization=False)
    loaded = onecard.load_model("reid_1gpu", "theirs.pth", overrides=TINY).state_dict()
    assert_same_tensors({key: loaded[key] for key in used}, used, 0)


def test_only_training_may_start_a_missing_head_anew(state, caplog):
    torch.save({key: value for key, value in state.items() if key.startswith("base_model")}, "encoder.pth")
    with pytest.raises(UserError, match="Missing from the file: embed_model"):
        onecard.load_model("reid_1gpu", "encoder.pth", overrides=TINY)
    model = prepare("reid_1gpu", [*TINY, "weights=encoder.pth"], "train").build_model()
    assert torch.equal(model.base_model.base.conv1[0].weight, state["base_model.base.conv1.0.weight"])
    assert "starts anew" in caplog.text


def test_a_backbones_file_belongs_in_model_pretrained(state):
    torch.save({key.removeprefix("base_model.base."): each for key, each in state.items() if "base" in key}, "t.pth")
    model = prepare("reid_1gpu", [*TINY, "model.pretrained=t.pth"], "train").build_model()
    assert torch.equal(model.base_model.base.conv1[0].weight, state["base_model.base.conv1.0.weight"])
    with pytest.raises(UserError, match=r"model\.pretrained=FILE instead"):
        onecard.load_model("reid_1gpu", "t.pth", overrides=TINY)


def test_a_backbone_need_not_be_a_resnet():
    model = SiameseNet("mobilenetv3_small_050")
    assert model(*torch.randn(2, 2, 3, 64, 32))[2].shape == (2, 2)
    assert len(blocks_in(model)) > 5
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.backbone=resnet51", "unknown to timm"),
        ("model.backbone=resnet18.mine", "unknown to timm"),
        ("data.crop=[16,128]", "sides of 32"),
        ("data.resize=0.1", "data.resize=0.1"),
        ("data.name=market", "market1501"),
        ("eval.cascade=-1", "for no cascade"),
    ],
)
def test_a_wrong_setting_is_explained(override, message):
    with pytest.raises(UserError, match=message):
        task_for("reid_1gpu", override).build_model()


def test_predict_writes_embeddings_and_each_querys_ranking(cli, state):
    write_folders("gallery", ["ann", "bo", "cy"])
    for person in ("ann", "bo"):
        write_person(f"{person}/q.png", person)
    cli("predict", *CONFIG, "weights=net.pth", "eval.cascade=0", "predict.top=3", "ann/q.png", "bo", "gallery")

    saved = np.load("predictions/embeddings.npz")
    assert (saved["query"].shape, saved["gallery"].shape) == ((2, 512), (9, 512))
    photo = Image.fromarray(read_rgb(Path(saved["gallery_files"][4]))).resize((32, 64), Image.Resampling.BILINEAR)
    model = onecard.load_model("reid_1gpu", "net.pth", overrides=TINY)
    expected = model.embed(torch.from_numpy(normalise(np.array(photo)))[None])[0]
    torch.testing.assert_close(torch.from_numpy(saved["gallery"][4]), expected)
    assert [(Path(row["gallery"]).parent.name, row["rank"]) for row in ranked()] == [
        (person, place) for person in ("ann", "bo") for place in "123"
    ]
    assert sorted(path.name for path in Path("predictions/ranked").iterdir()) == ["1_q.png", "2_q.png"]


def test_predict_on_a_data_set_on_one_folder_and_on_one_image(cli, state):
    write_market("root")
    words = ("predict", *CONFIG, "weights=net.pth")
    cli(*words, "root")
    assert len(ranked()) == 2 * 8
    for _ in range(2):  # the first run's pictures are not the second's input
        cli(*words, "out=root/query/results", "root/query")
        assert [row["query"] != row["gallery"] for row in ranked("root/query/results")] == [True, True]
    cli(*words, "out=one", "root/query/0001_c1s1_000000_00.jpg")
    assert (ranked("one"), np.load("one/embeddings.npz")["query"].shape) == ([], (1, 512))
    Path("empty").mkdir()
    assert "no image in empty" in cli(*words, "root/query", "empty", status=2).err


@pytest.mark.full
def test_the_sample_run_learns_to_rank_unseen_figures(cli, monkeypatch):
    monkeypatch.setattr("onecard.models.pretrained._repository_of", lambda _: pytest.fail("it asked for a download"))
    cli("train", "--config", "reid_1gpu.yaml")
    before, *_, after = logged("runs/reid_1gpu_sample", "val")
    assert before["step"] == 0
    assert after["map"] > before["map"] + 15
    assert after["cascade_map"] > before["cascade_map"] + 15


@pytest.mark.full
def test_real_files_train_score_and_predict(cli, samples):
    root = samples / "reid" / "coil_as_market"
    cli("train", *CONFIG, f"data.root={root}", "batch.size=16", "batch.replicas=1", "train.max_steps=2", "out=run")
    assert cli("eval", *CONFIG, f"data.root={root}", "weights=run", "--json").json["valid_queries"] == 15
    cli("predict", *CONFIG, "weights=run", root)
    assert len(list(Path("predictions/ranked").iterdir())) == 15
