import gc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from onecard.data.video.masks import objects_in, read_ids
from onecard.data.video.store import Store
from onecard.data.video.video import Video
from onecard.planner.counter import Counter
from onecard.tasks.dmmnet.predict import read_video
from onecard.tasks.dmmnet.tracking import track
from onecard.trainer.setup import prepare
from tests.dmmnet import files
from tests.dmmnet.files import TINY, detections, write_video
from tests.helpers import logged, task_for

CONFIG = ("--config", "dmmnet_1gpu", *TINY)


@pytest.fixture
def model():
    """It finds an object everywhere, so that each followed one shows."""
    torch.manual_seed(0)
    model = task_for(*CONFIG[1:]).build_model().eval()
    model.decoder.conv_out.bias.data.fill_(3)
    torch.save(model.state_dict(), "trainer.pt")
    return model


def test_late_objects_and_gaps_in_ids_are_followed():
    write_video("frames", "masks", length=5, starts={2: 0, 7: 2})
    for time in (1, 3, 4):
        Path(f"masks/{time:05d}.png").unlink()

    def stays_put(inputs):
        return inputs["previous"], None, None

    video = read_video("v", Path("frames"), Path("masks"))
    frames = list(track(video, lambda *_: detections(0), stays_put, (files.HEIGHT, files.WIDTH)))
    assert [objects_in(each.ids) for each in frames] == [[2], [2], [2, 7], [2, 7], [2, 7]]
    np.testing.assert_array_equal(frames[4].ids == 7, files.ids_at(2, {2: 0, 7: 2}) == 7)


@pytest.mark.full
@torch.no_grad()
def test_memory_does_not_grow_with_a_videos_length(model):
    write_video("frames", "masks", length=12, starts={1: 0, 4: 1})
    video, alive = read_video("v", Path("frames"), Path("masks")), []
    with Counter() as counter:
        for _ in track(video, lambda *_: detections(3), lambda inputs: model(**inputs), (40, 56)):
            gc.collect(0)
            alive.append(counter.live)
    assert alive[11] == alive[3] > 0


def test_predict_writes_a_youtube_vos_submission(cli, model):
    files.write_youtube("root")
    frames = [f"{5 * time:05d}" for time in range(4)]
    Store(Path("root/proposals")).write(Video("dd", {}, {}), dict(zip(frames, map(detections, range(4)), strict=True)))
    cli("predict", *CONFIG, "weights=trainer.pt", "root")

    with zipfile.ZipFile("predictions/submission.zip") as archive:
        assert archive.namelist() == [f"Annotations/dd/{frame}.png" for frame in frames]
    first, late = (Path(f"predictions/Annotations/dd/{frame}.png") for frame in frames[::2])
    assert (Image.open(late).mode, Image.open(late).getpalette()[3:9]) == ("P", [128, 0, 0, 0, 128, 0])
    np.testing.assert_array_equal(read_ids(first), files.ids_at(0, {1: 0}))
    np.testing.assert_array_equal(read_ids(late) == 2, files.ids_at(2, {1: 0, 2: 2}) == 2)
    assert "would overwrite" in cli("predict", *CONFIG, "weights=trainer.pt", "root", "out=root/valid", status=2).err


def test_a_davis_submission_has_its_videos_at_the_root(monkeypatch):
    frames = write_video("v", "masks", length=2)
    monkeypatch.setattr("onecard.tasks.dmmnet.detection.Detecting.__call__", lambda *_: detections(0))
    task = task_for("dmmnet_1gpu", "data.name=davis", "data.crop=[48,64]")
    task.predict(nn.Linear(1, 1), lambda inputs: (inputs["previous"], None, None), [Path("v"), Path("masks")], Path())
    with zipfile.ZipFile("submission.zip") as archive:
        assert archive.namelist() == [f"v/{frame}.png" for frame in frames]


@pytest.mark.full
def test_predict_needs_only_frames_and_a_first_mask(cli, model):
    write_video("my clip", "masks", length=2, starts={5: 0})
    Path("masks/00000.png").rename("first.png")
    detector = ("proposals.detector=untrained", "proposals.short_side=64")
    cli("predict", *CONFIG, *detector, "weights=trainer.pt", "my clip", "first.png")
    assert objects_in(read_ids(Path("predictions/Annotations/my clip/00001.png"))) == [5]


def test_training_starts_from_the_two_files_of_rvos(model, caplog):
    Path("rvos").mkdir()
    for name in ("encoder", "decoder"):
        state = model.get_submodule(name).state_dict()
        torch.save({f"module.{key}": each for key, each in state.items() if "prop" not in key}, f"rvos/{name}.pt")
    started = prepare("dmmnet_1gpu", [*TINY, "weights=rvos", "seed=5"], "train").build_model()
    for key, loaded in (("decoder.conv_out.bias", True), ("encoder.sk2.bias", True), ("encoder.prop2.0.bias", False)):
        assert torch.equal(started.get_parameter(key), model.get_parameter(key)) == loaded
    assert "starts anew" in caplog.text


def test_the_online_recipe_sees_first_masks_only():
    files.write_youtube("root")
    Store(Path("root/proposals")).write(Video("dd", {}, {}), {f"{5 * t:05d}": detections(1) for t in range(4)})
    clips = task_for("dmmnet_online_1gpu", *TINY, "data.root=root").train_set()
    assert [reel.frames for reel, _ in clips.clips] == [["00000", "00010"] * 5] * 3


@pytest.mark.full
def test_the_sample_run_learns(cli):
    assert "made from the true masks" in cli("train", "--config", "dmmnet_1gpu.yaml").err
    before, *_, after = logged("runs/dmmnet_1gpu_sample", "val")
    assert after["j_and_f"] > before["j_and_f"] + 20


@pytest.mark.full
def test_real_files_prepare_train_score_and_predict(cli, samples):
    root = samples / "dmmnet" / "DAVIS2017"
    words = (*CONFIG, "data.name=davis", f"data.root={root}", "proposals.folder=found")
    cli("prepare", *words, "proposals.detector=untrained", "proposals.short_side=64")
    cli("train", *words, "train.max_steps=1", "out=run")
    assert cli("eval", "--config", "run", "--json").json["objects"] == 1
    written = cli("predict", "--config", "run", root, "--json").json["files"]
    assert Image.open(written[0]).size == (854, 480)
