import json
from dataclasses import astuple
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

from onecard.data.seeds import Seeds
from onecard.data.video.masks import read_ids
from onecard.data.video.proposals import Detections
from onecard.data.video.store import Store
from onecard.data.video.video import Video
from onecard.messages import UserError
from tests.dmmnet import files
from tests.dmmnet.files import TINY, BoxList, detections, save_as_the_authors, write_folder, write_video
from tests.helpers import task_for

FOLDER = ("--config", "dmmnet_1gpu", *TINY, "data.name=folder", "data.root=mine", "data.val_fraction=0")
FRAMES = ("00000", "00001", "00002")


def splits_of(name, root):
    task = task_for("dmmnet_1gpu", f"data.name={name}", f"data.root={root}")
    assert not task.file_problems()
    return task.videos


def names_in(splits):
    return {split: [video.name for video in videos] for split, videos in splits.items()}


def test_youtube_vos_holds_videos_out_and_keeps_valid_for_prediction():
    files.write_youtube("root")
    splits = splits_of("youtubevos", Path("root"))
    assert (len(splits["train"]), len(splits["val"]), names_in(splits)["test"]) == (2, 1, ["dd"])
    assert splits["test"][0].appearances()[2] == {"00010", "00015"}
    with pytest.raises(UserError, match="withheld"):
        task_for("dmmnet_1gpu", "data.root=root").eval_set("test")


@pytest.mark.parametrize(
    ("inside", "lists", "line"),
    [
        ("DAVIS", "2017", "{}"),
        ("DAVIS/2017/trainval", "2017", "{}"),
        ("DAVIS", "480p", "/JPEGImages/480p/{0}/00000.jpg /Annotations/480p/{0}/00000.png"),
    ],
)
def test_davis_is_split_by_its_lists(inside, lists, line):
    root = Path("root", inside)
    (root / "ImageSets" / lists).mkdir(parents=True)
    for split, name in (("train", "bear"), ("val", "swan")):
        write_video(root / "JPEGImages/480p" / name, root / "Annotations/480p" / name)
        (root / "ImageSets" / lists / f"{split}.txt").write_text(line.format(name) + "\r\n", encoding="utf-8-sig")
    assert names_in(splits_of("davis", Path("root"))) == {"train": ["bear"], "val": ["swan"], "test": []}


def test_the_real_davis_files(samples):
    for year, count in (("2016", 1), ("2017", 2)):
        splits = splits_of("davis", samples / f"dmmnet/DAVIS{year}")
        videos = {each.name: each for split in splits.values() for each in split}
        assert [list(video.appearances()) for video in videos.values()] == [[1]] * count


def test_masks_as_palette_grey_and_black_and_white():
    ids = files.ids_at(0, {1: 0, 3: 0})
    Image.fromarray(ids).save("grey.png")
    np.testing.assert_array_equal(read_ids(Path("grey.png")), ids)
    for mode in ("1", "L", "RGB"):
        Image.fromarray(ids > 0).convert(mode).save("one.png")
        np.testing.assert_array_equal(read_ids(Path("one.png")), ids > 0)


@pytest.mark.parametrize(("shape", "message"), [((8, 8, 3), "colour"), ((8, 8), "smoothed")])
def test_colour_and_anti_aliased_masks_are_refused(shape, message):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, shape, np.uint8)).save("mask.png")
    with pytest.raises(UserError, match=rf"mask\.png.*{message}.*palette PNG"):
        read_ids(Path("mask.png"))


@pytest.mark.parametrize("flip_proposals", [True, False])
def test_a_frame_its_truth_and_its_proposals_are_augmented_alike(flip_proposals):
    write_video("mine/frames/v", "mine/masks/v")
    exact = {
        frame: Detections(np.array([[8.0 + t, 6, 27 + t, 21]]), np.ones(1), np.ones((1, 28, 28)), np.array([64, 48]))
        for t, frame in enumerate(FRAMES)
    }
    Store(Path("mine/proposals")).write(Video("v", {}, {}), exact)
    clips, overlaps = task_for(*FOLDER[1:], f"data.flip_proposals={flip_proposals}").train_set(), []
    for seed in range(12):
        clip = clips.sample(0, Seeds(seed))
        truth, bright, offered = clip["truth"][1, 0], clip["images"][1, 0] > 0, clip["proposals"][1][0] > 0.5
        assert (truth != bright).float().mean() < 0.02
        overlaps.append((truth & offered).sum() / (truth | offered).sum())
    assert max(overlaps) > 0.7
    assert (min(overlaps) > 0.6) == flip_proposals


@pytest.mark.parametrize("form", ["videos", "dict", "flat"])
def test_the_authors_proposal_files_are_read_without_their_library(cli, form):
    write_video("mine/frames/v", "mine/masks/v")
    found = {frame: detections(count) for frame, count in zip(FRAMES, (2, 0, 3), strict=True)}
    lists = {frame: BoxList(each) for frame, each in found.items()}
    if form == "videos":
        save_as_the_authors(lists, "mine/proposals/videos/v.pth")
    else:
        save_as_the_authors({"v": lists} if form == "dict" else list(lists.values()), "all.pth")
        Path("index.json").write_text(json.dumps({"vidfid2index": {"v": dict(zip(FRAMES, range(3), strict=True))}}))
        cli("prepare", *FOLDER, "proposals.source=all.pth", "proposals.index=index.json")
    store, video = Store(Path("mine/proposals")), Video("v", {}, {})
    assert store.counts(video) == {frame: len(each.boxes) for frame, each in found.items()}
    for frame, each in found.items():
        np.testing.assert_equal(astuple(store.read(video, frame)), astuple(each))


def test_missing_and_damaged_proposals_are_named(cli):
    write_folder("mine", 2)
    Path("mine/proposals/video0.safetensors").unlink()
    Path("mine/proposals/video1.safetensors").write_bytes(b"cut short")
    problems = cli("data", *FOLDER, "--json", status=2).json["problems"]
    assert "video0. Run `onecard prepare`" in problems[0]
    assert "video1.safetensors does not hold proposals" in problems[1]


def test_prepare_runs_mask_r_cnn_and_goes_on_where_it_stopped(cli, monkeypatch):
    write_folder("mine", 1)
    write_video("mine/frames/new", "mine/masks/new", length=1)
    kept = safetensors.numpy.save(safetensors.numpy.load_file("mine/proposals/video0.safetensors"))  # names no maker
    Path("mine/proposals/video0.safetensors").write_bytes(kept)
    words = ("prepare", *FOLDER, "proposals.short_side=64", "--json")

    monkeypatch.setattr("onecard.tasks.dmmnet.detection.coco_weights", lambda: Path("offline").read_bytes())
    assert "proposals.detector=FILE" in cli(*words, status=2).err
    assert [cli(*words, "proposals.detector=untrained").json["prepared"] for _ in range(2)] == [1, 0]
    found = Store(Path("mine/proposals")).read(Video("new", {}, {}), "00000")
    assert (found.masks.shape, found.size.tolist()) == ((50, 28, 28), [85, 64])
    assert Path("mine/proposals/video0.safetensors").read_bytes() == kept
