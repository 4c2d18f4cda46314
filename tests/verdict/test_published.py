"""Published figures stand beside scores on the paper's own split and protocol, and beside no others."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from onecard.tasks.gscnn.task import GatedSCNNTask
from onecard.trainer.task.finding import families, find_task
from onecard.trainer.task.published import Benchmark
from onecard.trainer.verdict import Verdict, verdict_on
from tests.dim import files as dim
from tests.dmmnet import files as dmmnet
from tests.gscnn import files as gscnn
from tests.helpers import logged, quick_only, task_for
from tests.psmnet import files as psmnet
from tests.reid import files as reid
from tests.released import earlier_run
from tests.test_families import RECIPES


def verdict(preset, *settings, split=None):
    task = task_for(preset, "data.root=root", *settings)
    split = split or task.config.data.split
    return verdict_on(task, split, task.eval_set(split))


def link(source, targets):
    """Whole splits are made of links to one file."""
    for target in targets:
        Path(target).parent.mkdir(parents=True, exist_ok=True)
        os.link(source, target)


def write_cityscapes(size=(1024, 2048), split="val", count=500):
    gscnn.write_scene("image.png", "labels.png", (7, 26), size)
    link("image.png", (f"root/leftImg8bit/{split}/ulm/ulm_{i}_19_leftImg8bit.png" for i in range(count)))
    link("labels.png", (f"root/gtFine/{split}/ulm/ulm_{i}_19_gtFine_labelIds.png" for i in range(count)))


class OtherNetwork(GatedSCNNTask):
    def build_model(self):
        return super().build_model().half()


class OtherScore(GatedSCNNTask):
    def summarise(self, model, records):
        return super().summarise(model, records[:10])


@pytest.mark.full
def test_cityscapes_has_its_figures_until_anything_differs():
    write_cityscapes()
    published = verdict("gscnn_1gpu").as_json()
    assert (published["metrics"]["miou"], published["second_hand"], published["others"]) == (80.8, False, [])
    assert verdict("gscnn_1gpu", f"task={__name__}:OtherNetwork", "data.val_limit=500").as_json() == published
    for setting in ("data.val_limit=499", "data.resize=0.5", "eval.scales=[0.5,1.0]", "eval.flip=true", "data.bits=8"):
        found = verdict("gscnn_1gpu", setting)
        assert found.as_json() is None
        assert setting in found.reason
    assert "OtherScore's own summarise" in verdict("gscnn_1gpu", f"task={__name__}:OtherScore").reason
    assert "data.split=val" in verdict("gscnn_1gpu", split="train").reason
    Path("root/leftImg8bit/val/ulm/ulm_7_19_leftImg8bit.png").unlink()
    assert "samples: 499 (published: 500)" in verdict("gscnn_1gpu").reason


def test_a_smaller_copy_and_a_held_out_part_are_other_data():
    write_cityscapes((16, 32))
    assert "image size: 32x16 (published: 2048x1024)" in verdict("gscnn_1gpu").reason
    assert "data.val_limit=4; data.resize=0.5" in verdict("gscnn_1gpu", "data.val_limit=4", "data.resize=0.5").reason
    for part in ("leftImg8bit", "gtFine"):
        Path("root", part, "val").rename(Path("root", part, "train"))
    assert "taken from the training data" in verdict("gscnn_1gpu").reason


@pytest.mark.parametrize("name", quick_only(RECIPES, "psmnet"))
def test_a_folder_and_the_sample_have_no_figures(name):
    RECIPES[name].write("root", 5)
    assert "a folder of your own" in verdict(RECIPES[name].preset, "data.name=folder").reason
    task = task_for(RECIPES[name].preset, "data.name=sample")
    assert "the built-in sample" in verdict_on(task, "val", task.eval_set("val")).reason


def test_kitti_2015_s_figure_is_for_the_pairs_that_its_author_names():
    psmnet.write_kitti("root", 2015, 200)
    assert verdict("psmnet_kitti2015_1gpu").as_json()["metrics"] == {"d1_all": 1.83}
    assert "does not name: 31" in verdict(earlier_run("psmnet_kitti2015_1gpu", "source")).reason


def test_the_table_marks_which_mean_precision_is_the_paper_s():
    lines = Verdict().describe(
        dict.fromkeys(("map", "map_trapezoid", "cascade_map"), 1), find_task("reid").metric_notes
    )
    assert ["the paper's" in line for line in lines.splitlines()] == [False, False, True]


@pytest.mark.full
def test_scene_flow_s_figure_is_second_hand_and_for_the_clean_pass():
    psmnet.write_pair("left.png", "right.png", "truth.pfm", size=(540, 960))
    frames = [f"TEST/A/{scene:04}/{{}}/{frame:04}" for scene in range(437) for frame in range(10)]
    link("truth.pfm", (f"root/disparity/{each.format('left')}.pfm" for each in frames))
    for view in ("left", "right"):
        link(f"{view}.png", (f"root/frames_cleanpass/{each.format(view)}.png" for each in frames))
    lines = verdict("psmnet_1gpu").describe({"epe": 1.5, "bad_1": 9}).splitlines()
    assert [line.split() for line in lines[1:3]] == [["epe", "1.5000", "1.09", "0.974"], ["bad_1", "9.0000"]]
    assert "Second-hand source: Chang and Chen" in lines[3]
    Path("root/frames_cleanpass").rename("root/frames_finalpass")
    assert "data.render_pass=final (published: clean)" in verdict("psmnet_1gpu", "data.render_pass=final").reason


@pytest.mark.full
def test_each_matting_stage_has_its_own_rows_and_needs_the_official_trimaps():
    dim.save("one.png", dim.trimap())
    test, backgrounds = "root/Combined_Dataset/Test_set", [f"2008_{i:06}.jpg" for i in range(1000)]
    link("one.png", (f"{test}/{kind}/{i}.png" for kind in ("fg", "alpha") for i in range(50)))
    link("one.png", (f"{test}/trimaps/{i}_{j}.png" for i in range(50) for j in range(20)))
    link("one.png", (f"root/VOCdevkit/VOC2012/JPEGImages/{name}" for name in backgrounds))
    dim.write_list(f"{test}/test_bg_names.txt", backgrounds)
    sads = {
        "dim_1gpu": [59.6],
        "dim_stage1_1gpu": [54.6, 53.8],
        "dim_stage2_1gpu": [50.4, 52.3],
        "dim_stage3_1gpu": [50.4, 50.6],
    }
    for preset, expected in sads.items():
        assert [row.metrics["sad"] for row in verdict(preset).rows] == expected
    assert verdict("dim_stage1_1gpu", split="val").rows  # that recipe validates on the test set
    shutil.rmtree(f"{test}/trimaps")
    assert "samples without their trimap: 1,000" in verdict("dim_1gpu").reason


@pytest.mark.full
def test_market_s_figures_are_for_the_authors_protocol():
    reid.write_person("one.jpg", 1)
    counts = {"query": (3368, 750), "bounding_box_test": (13_115, 750), "bounding_box_train": (4, 2)}
    for camera, (part, (images, people)) in enumerate(counts.items(), 1):
        link("one.jpg", (f"root/{part}/{1 + i % people:04}_c{camera}s1_{i:06}_00.jpg" for i in range(images)))
    link("one.jpg", (f"root/bounding_box_test/0000_c1s1_{i:06}_00.jpg" for i in range(2798)))
    assert "eval.protocol: official (published: open_reid)" in verdict("reid_1gpu").reason
    assert (
        "data.split=test eval.protocol=open_reid"
        in verdict("reid_1gpu", "eval.camera_filter=false", split="val").reason
    )
    maps = {"reid_1gpu": [72.5, 72.7], "fdgan_stage2_1gpu": [72.5, 72.7], "fdgan_stage3_1gpu": [77.7]}
    for preset, expected in maps.items():
        rows = verdict(preset, "eval.protocol=open_reid").rows
        assert [(row.metrics["cascade_map"], row.second_hand) for row in rows] == [(each, True) for each in expected]
    assert "eval.cascade=0" in verdict("reid_1gpu", "eval.protocol=open_reid", "eval.cascade=0").reason


@pytest.mark.full
def test_youtube_s_figure_is_for_the_authors_200_videos(monkeypatch):
    monkeypatch.setattr("onecard.data.video.store.Store.counts", lambda *_: {})
    dmmnet.write_video("frames", "masks", length=1)
    names = [*(f"a{i:09}" for i in range(3199)), "ecfedd4035", "f000000000"]
    link("frames/00000.jpg", (f"root/train/JPEGImages/{name}/00000.jpg" for name in names))
    link("masks/00000.png", (f"root/train/Annotations/{name}/00000.png" for name in names))
    assert "objects: 200 (published: 330)" in verdict("dmmnet_1gpu").reason  # as the 2019 version has others
    objects = {
        name: {str(id_): {"frames": ["00000"]} for id_ in range(1 + (at >= 3070))} for at, name in enumerate(names)
    }
    Path("root/train/meta.json").write_text(json.dumps({"videos": {key: {"objects": objects[key]} for key in names}}))
    assert verdict("dmmnet_1gpu").as_json()["metrics"] == {"j": 61.1}
    for kind in ("JPEGImages", "Annotations"):
        shutil.rmtree(f"root/train/{kind}/{names[0]}")
    assert "last video: f000000000" in verdict("dmmnet_1gpu").reason


@pytest.mark.full
def test_every_benchmark_names_a_data_set_and_keys_of_its_family():
    for family in families():
        task = task_for(RECIPES[family].preset)
        assert find_task(family).benchmarks.keys() <= task.data_sets.keys()
        for benchmark in (each for each in task.benchmarks.values() if isinstance(each, Benchmark)):
            for key in [*benchmark.protocol, *(key for row in benchmark.figures for key in row.when)]:
                section, name = key.split(".")
                assert hasattr(getattr(task.config, section), name)


@pytest.mark.full
def test_a_run_s_end_and_eval_show_the_figure_with_its_source(cli, monkeypatch):
    gscnn.write_cityscapes("root", {"train": 2, "val": 2})
    small = replace(GatedSCNNTask.benchmarks["cityscapes"], facts={"samples": 2})
    monkeypatch.setattr(GatedSCNNTask, "benchmarks", {"cityscapes": small})
    words = ("--config", "gscnn_1gpu", "data.root=root", "data.workers=0", *RECIPES["gscnn"].settings)
    trained = cli("train", *words, "train.max_steps=1", "out=run").out
    row = ["miou", f"{logged('run', 'val')[-1]['miou']:.4f}", "80.8"]
    scored = cli("eval", "weights=run", "--json")
    for text in (trained, scored.err):
        assert row in [line.split() for line in text.splitlines()]
        assert "Source: Takikawa" in text
    assert scored.json["published"]["metrics"]["boundary_f_3"] == 73.6
    other = cli("eval", "weights=run", "eval.flip=true", "--json")
    assert "Takikawa" not in other.err + json.dumps(other.json)
