import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from onecard.data.images import write_image
from onecard.data.pictures import heat_map
from onecard.data.seeds import Seeds
from onecard.data.stereo.layouts import sample_pair
from onecard.data.stereo.pair import read_pair
from onecard.messages import UserError
from tests.helpers import task_for
from tests.psmnet.files import write_folder, write_kitti, write_pair
from tests.released import earlier_run

SCENES = {
    "FlyingThings3D": ["TRAIN/A/0000", "TRAIN/B/0001", "TEST/A/0000"],
    "Monkaa": ["a_rain_of_stones_x2"],
    "Driving": ["15mm_focallength/scene_forwards/fast", "35mm_focallength/scene_forwards/fast"],
}


def upstream(subset):
    if subset == "FlyingThings3D":
        return "frames_cleanpass", "frames_disparity"
    return f"{subset.lower()}_frames_cleanpass", f"{subset.lower()}_disparity"


def gwcnet(subset):
    moved = "" if subset == "FlyingThings3D" else "/TRAIN"
    return f"frames_cleanpass{moved}", f"disparity{moved}"


LAYOUTS = {
    "upstream": upstream,
    "prefixed": lambda subset: (f"{subset.lower()[:6]}_frames_cleanpass", f"{subset.lower()[:6]}_disparity"),
    "by subset": lambda subset: (f"{subset}/frames_cleanpass", f"{subset}/disparity"),
    "upper case": lambda subset: (
        f"SceneFlow/{subset.upper()}/Frames_CleanPass",
        f"SceneFlow/{subset.upper()}/Disparity",
    ),
    "by archive": lambda subset: (
        f"{subset.lower()}__frames_cleanpass/frames_cleanpass",
        f"{subset.lower()}__disparity/disparity",
    ),
    "one place": lambda subset: ("frames_cleanpass", "disparity"),
    "gwcnet": gwcnet,
}


def write_sceneflow(layout, subsets=SCENES):
    """Each scene has a disparity of its own, so that a wrong match of files shows."""
    for subset in subsets:
        images, truth = layout(subset)
        for scene in SCENES[subset]:
            views = (f"root/{images}/{scene}/{view}/0006.png" for view in ("left", "right"))
            write_pair(*views, f"root/{truth}/{scene}/left/0006.pfm", disparity=sum(scene.encode()) % 50)
            write_image(Path(f"root/{truth}/{scene}/right/0006.pfm"), np.zeros((6, 12), np.float32))


def splits(name, root="root", fraction="null", render_pass="clean"):
    words = f"data.name={name}", f"data.root={root}", f"data.val_fraction={fraction}", f"data.render_pass={render_pass}"
    task = task_for("psmnet_1gpu", *words)
    if problems := task.file_problems():
        raise UserError(problems[0])
    return {split: pairs for split, pairs in task.pairs.items() if pairs}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_scene_flow_layout_gives_the_same_pairs(layout):
    write_sceneflow(LAYOUTS[layout])
    found = splits("sceneflow")
    scenes = sorted((scene for each in SCENES.values() for scene in each if "TEST" not in scene), key=str.lower)
    assert [pair.name for pair in found["train"]] == [f"{scene.lower()}/0006" for scene in scenes]
    assert [read_pair(pair)[2].disparity[0, 0] for pair in found["train"]] == [
        sum(scene.encode()) % 50 for scene in scenes
    ]
    assert [pair.name for pair in found["val"]] == ["test/a/0000/0006"]


def test_one_subset_is_enough(caplog):
    write_sceneflow(upstream, ["Driving"])
    assert [len(pairs) for pairs in splits("sceneflow").values()] == [1, 1]
    assert "not comparable" in caplog.text


def test_the_sampler_pack():
    for subset in SCENES:
        for frame in ("0006", "0007", "0008"):
            views = (f"root/Sampler/{subset}/RGB_cleanpass/{view}/{frame}.png" for view in ("left", "right"))
            write_pair(*views, f"root/Sampler/{subset}/disparity/{frame}.pfm")
    assert [len(pairs) for pairs in splits("sceneflow").values()] == [8, 1]


def test_the_final_pass_is_used_only_when_asked_for():
    write_sceneflow(lambda subset: ("frames_finalpass", "disparity"))
    with pytest.raises(UserError, match=r"data\.render_pass=final"):
        splits("sceneflow")
    assert len(splits("sceneflow", render_pass="final")["train"]) == 5


@pytest.mark.parametrize(
    ("removed", "message"),
    [
        ("Monkaa/disparity", "no disparity file for .*Monkaa"),
        ("Driving/disparity/35mm_focallength", "no disparity file for .*35mm"),
        ("Monkaa/frames_cleanpass/a_rain_of_stones_x2/right", "no right file for .*stones"),
    ],
)
def test_what_is_missing_is_named(removed, message):
    write_sceneflow(LAYOUTS["by subset"])
    shutil.rmtree(f"root/{removed}")
    with pytest.raises(UserError, match=message):
        splits("sceneflow")


def test_kitti_s_archive_is_not_mistaken_for_scene_flow():
    write_kitti("root/data_scene_flow", 2015, 1)
    with pytest.raises(UserError, match=r"Found: data_scene_flow/\n.*data\.name=kitti2015"):
        splits("sceneflow")


@pytest.mark.parametrize(("year", "count"), [(2015, 200), (2012, 194)])
def test_kitti_trains_on_160_pairs(year, count):
    write_kitti("root", year, count)
    found = splits(f"kitti{year}")
    numbers, last = [int(pair.name[:6]) for pair in found["val"]], list(range(160, count))
    assert numbers == last if year == 2012 else (numbers[:4], len(numbers), sum(numbers)) == ([1, 3, 6, 20], 40, 4230)
    stored = task_for(earlier_run("psmnet_1gpu", "source"), f"data.name=kitti{year}", "data.root=root")
    assert [int(pair.name[:6]) for pair in stored.pairs["val"]] == last
    assert len(found["train"]) == len(splits(f"kitti{year}", "root/training")["train"]) == 160
    assert len(splits(f"kitti{year}", fraction=0)["train"]) == count


def test_kitti_s_extra_maps_are_read():
    write_kitti("root", 2015, 1)
    write_image(Path("root/training/disp_noc_0/000000_10.png"), np.eye(6, 12, dtype=np.uint16) * 768)
    write_image(Path("root/training/obj_map/000000_10.png"), np.eye(6, 12, 1, np.uint8) * 2)
    truth = read_pair(splits("kitti2015")["val"][0])[2]
    np.testing.assert_array_equal(truth.noc_disparity, np.where(np.eye(6, 12), 3, np.inf))
    np.testing.assert_array_equal(truth.foreground, np.eye(6, 12, 1, bool))


def test_eth3d_s_truth_is_found_in_its_own_tree():
    write_pair(
        "root/two_view_training/delivery/im0.png",
        "root/two_view_training/delivery/im1.png",
        "root/two_view_training_gt/delivery/disp0GT.pfm",
    )
    write_pair("root/two_view_test/lake/im0.png", "root/two_view_test/lake/im1.png")
    (pair,) = splits("eth3d")["train"]
    assert pair.disparity == Path("root/two_view_training_gt/delivery/disp0GT.pfm")


def test_middlebury_takes_a_scene_at_one_resolution():
    for size in "FHQ":
        write_pair(*(f"root/MiddEval3/training{size}/Piano/{name}" for name in ("im0.png", "im1.png", "disp0GT.pfm")))
    (pair,) = splits("middlebury")["train"]
    assert "trainingQ" in pair.left.parts


def test_a_folder_may_bring_its_own_split():
    for part, count in (("train", 3), ("val", 2), ("test", 4)):
        write_folder(f"root/{part}", count)
    assert [len(pairs) for pairs in splits("folder").values()] == [3, 2, 4]


@pytest.mark.parametrize(
    ("values", "message"),
    [(np.ones((6, 12), np.uint8), "8-bit"), (np.full((5, 12), 999, np.uint16), r"0\.png is 12x5 but")],
)
def test_unusable_truth_is_named(values, message):
    write_pair("root/left/0.png", "root/right/0.png")
    write_image(Path("root/disparity/0.png"), values)
    with pytest.raises(UserError, match=message):
        read_pair(splits("folder")["train"][0])


def crop_of(*overrides, epoch=0):
    return task_for("psmnet_1gpu", "data.root=root", *overrides).train_set().sample(0, Seeds(epoch))


@pytest.mark.parametrize(("resize", "shift"), [("null", 8), ("0.5", 4)])
def test_a_crop_keeps_the_views_matched(resize, shift):
    write_folder("root", 1, size=(600, 1100), disparity=8)
    crop = crop_of("data.name=folder", f"data.resize={resize}")
    assert crop["left"].shape == (3, 256, 512)
    assert (crop["disparity"] == shift).all()
    assert torch.equal(crop["left"][..., shift:], crop["right"][..., :-shift])
    assert not torch.equal(crop["left"], crop_of("data.name=folder", f"data.resize={resize}", epoch=1)["left"])


def test_the_valid_pixel_rule_follows_the_data_set_and_padding_is_never_valid():
    write_kitti("root", 2015, 1, disparity=200)
    write_image(Path("root/training/disp_occ_0/000000_10.png"), np.eye(6, 12, dtype=np.uint16) * 200 * 256)
    assert crop_of("data.name=kitti2015")["valid"].sum() == 6  # 0 is unknown, and there is no upper limit

    write_pair("root/frames_cleanpass/a/left/0.png", "root/frames_cleanpass/a/right/0.png")
    write_image(Path("root/disparity/a/left/0.pfm"), np.eye(6, 12, dtype=np.float32) * 192)
    assert crop_of("data.name=sceneflow")["valid"].sum() == 66  # 0 is known, and 192 is out of range


def test_the_best_constant_guess_on_the_sample():
    disparity = read_pair(sample_pair())[2].disparity
    known = disparity[np.isfinite(disparity)]
    assert np.abs(known - np.median(known)).mean() == pytest.approx(14.8, abs=0.05)


def test_real_files(samples):
    art, teddy = sorted(set().union(*splits("middlebury", samples / "psmnet").values()), key=lambda pair: pair.name)
    (kitti,) = splits("kitti2015", samples / "psmnet")["train"]
    for pair, known, mean in ((teddy, 164_812, 27.40934), (art, 95_949, 33.20975), (kitti, 55_068, 31.09437)):
        disparity = read_pair(pair)[2].disparity
        assert np.isfinite(disparity).sum() == known
        assert disparity[np.isfinite(disparity)].mean(dtype=np.float64) == pytest.approx(mean, abs=1e-5)
    truth = read_pair(art)[2]
    assert (truth.disparity[50, 100], np.isfinite(truth.noc_disparity).sum(), truth.ndisp) == (35.5, 72_963, 64)


def test_a_picture_s_colours_span_the_disparities_before_resizing():
    task = task_for("psmnet_1gpu", "data.name=sample")
    inputs = task.collate([task.eval_set("val").sample(0, Seeds(0))])
    truth = inputs["truth"][0].disparity
    largest = truth[np.isfinite(truth)].max()
    assert largest > task.config.model.max_disparity
    (picture,) = task.pictures(inputs, torch.zeros(1, 1, 256, 512)).values()
    np.testing.assert_array_equal(picture[-len(truth) :, -truth.shape[1] :], heat_map(truth, float(largest)))
