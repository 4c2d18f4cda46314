"""Every file is accounted for, in every family, and held out by its name."""

import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onecard.data.images import write_image
from onecard.data.splits import HoldOut, split_named
from onecard.messages import UserError
from tests.helpers import task_for
from tests.test_families import RECIPES, every_family

PHOTO, MASK = np.zeros((8, 8, 3), np.uint8), np.eye(8, dtype=np.uint8)


def task_of(name, root="d", *more, split_by=None):
    return task_for(*RECIPES[name].words(root, split_by)[1:], *more)


def drawn(groups, fraction=None, names=None):
    return HoldOut(fraction, names).choose({name: name for name in groups})


def problems_of(name, *more):
    return "\n".join(task_of(name, "d", *more).file_problems())


def files_by_split(task):
    """Of each family, the first file of every sample."""
    if hasattr(task, "people"):
        parts = {"train": task.people.train, "val": task.people.val, "test": task.people.query}
        return {split: {shot.name for shot in shots} for split, shots in parts.items()}
    return {split: {each.name(index) for index in range(len(each))} for split, each in task.splits().items()}


@pytest.mark.parametrize(
    ("names", "split"),
    [
        ("val Val valid validation val2017 val_set ValData eval evaluation dev holdout hold-out my_val", "val"),
        ("minival val_from_train", "val"),
        ("test TEST testing Test_Set testset test-dev test2014 TestImages testa DUTS-TE", "test"),
        ("train Training train2014 trainval train_all", "train"),
        ("contest interval valley train_and_test latest device", None),
    ],
)
def test_what_a_folder_s_name_means(names, split):
    assert {split_named(name) for name in names.split()} == {split}


@every_family
@pytest.mark.parametrize("held", ["valid", "Eval_Set", "testing"])
def test_a_folder_for_validation_or_test_is_never_trained_on(name, held):
    for folder in ("train", held):
        RECIPES[name].write(f"d/{folder}", 4)
    shutil.rmtree(f"d/{held}/poses", ignore_errors=True)
    task = task_of(name)
    files = files_by_split(task)
    assert files["train"]
    assert not any(held in each for each in files["train"])
    assert any(held in each for each in task.table.used())


@pytest.mark.parametrize(
    ("name", "image", "label", "words"),
    [
        ("gscnn", "JPEGImages/{}.jpg", "SegmentationClass/{}.png", ()),
        ("gscnn", "img_dir/train/{}.jpg", "ann_dir/train/{}.png", ()),
        ("gscnn", "Image/{}.jpg", "Mask/{}_mask.png", ()),
        ("gscnn", "train/{}.jpg", "train/{}_mask.png", ()),
        ("gscnn", "images/{}.jpg", "images/{}.png", ()),
        ("gscnn", "images/train2014/{}.jpg", "annotations/train2014/{}.png", ()),
        ("gscnn", "images/day{}/0.jpg", "labels/day{}/0.png", ()),
        ("gscnn", "site{}/images/0.jpg", "site{}/labels/0.png", ()),
        ("gscnn", "train_images/{}.jpg", "train_masks/{}.png", ()),
        ("gscnn", "test_export/train/images/{}.jpg", "test_export/train/labels/{}.png", ("data.root=d/test_export",)),
        ("gscnn", "scans/raw/{}.jpg", "Drawn/{}.png", ("data.images=scans/raw", "data.labels=Drawn")),
        ("gscnn", "images/{}_sat.jpg", "masks/{}_mask.png", ()),
        ("gscnn", "train/{}_sat.jpg", "train/{}_mask.png", ()),
        ("gscnn", "images/a_{}_leftImg8bit.png", "labels/a_{}_gtFine_labelIds.png", ()),
        ("gscnn", "images/img00{}.jpg", "masks/mask_{}.png", ()),
        ("gscnn", "segmentation_data/case{}/image.png", "segmentation_data/case{}/mask.png", ()),
        ("gscnn", "Train/Rural/images_png/{}.png", "Train/Rural/masks_png/{}.png", ()),
        ("gscnn", "CameraRGB/F6-{}.png", "CameraSeg/F6-{}.png", ()),
        ("gscnn", "Task1_Training_Input/I_{}.jpg", "Task1_Training_GroundTruth/I_{}_segmentation.png", ()),
        ("dim", "clip_img/clip_0/{}.jpg", "matting/matting_0/{}.png", ()),
        ("dim", "person{}/photo.jpg", "person{}/alpha.png", ()),
        ("dmmnet", "clip{}/frames/frame_0.jpg", "clip{}/masks/mask_0.png", ()),
        ("dim", "train/blurred_image/{}.jpg", "train/mask/{}.png", ()),
        ("dim", "images/day{}/0.jpg", "mattes/day{}/0.png", ()),
        ("dim", "{}.jpg", "{}_alpha.png", ()),
        ("dim", "a/{}.jpg", "b/{}.png", ("data.images=a", "data.labels=b")),
        ("dmmnet", "day{}/frames/clip/0.jpg", "day{}/masks/clip/0.png", ()),
        ("dmmnet", "images/day{}/clip/0.jpg", "labels/day{}/clip/0.png", ()),
        ("dmmnet", "frames/test_drive{}/0.jpg", "masks/test_drive{}/0.png", ()),
    ],
)
def test_the_layouts_of_tools_and_public_sets(name, image, label, words):
    for index in range(3):
        write_image(Path("d", image.format(index)), PHOTO)
        write_image(Path("d", label.format(index)), MASK)
    task = task_of(name, "d", "data.val_fraction=0", *words)
    assert len(task.splits()["train"]) == 3
    assert task.table.used() == set(task.tree)


@pytest.mark.parametrize(
    "paths",
    [
        "room{}/left.png room{}/right.png room{}/left_disp.png room{}/right_disp.png",
        "images/left/{}.png images/right/{}.png disparity/left/{}.pfm disparity/right/{}.pfm",
        "train-left-image/day/{}.jpg train-right-image/day/{}.jpg train-disparity-map/day/{}.png",
        "left/left_{}.png right/right_{}.png disp/disp_{}.npy",
        "s{}/img_L.png s{}/img_R.png s{}/disp_L.png",
        "{}_left.png {}_right.png {}_disp.pfm",
    ],
)
def test_the_layouts_of_stereo_rigs(paths):
    files = [[Path("d", each.format(index)) for each in paths.split()] for index in range(3)]
    for file in (file for own in files for file in own):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    pairs = task_of("psmnet", "d", "data.val_fraction=0").pairs["train"]
    assert [[each.left, each.right, each.disparity] for each in pairs] == [own[:3] for own in files]
    assert len({each.name for each in pairs}) == 3


def test_middlebury_s_full_scenes():
    for name in ("im0.png", "im1.png", "disp0.pfm", "disp1.pfm"):
        write_image(Path("d/Desk-perfect", name), MASK.astype(np.float32) if "disp" in name else MASK)
    (pair,) = task_of("psmnet", "d", "data.name=middlebury").pairs["train"]
    assert pair.disparity.name == "disp0.pfm"


def test_files_with_other_numbers_or_names_are_not_paired():
    for image, label in (("1_sat", "3_mask"), ("2_sat", "4_mask"), ("cat", "dog")):
        write_image(Path(f"d/images/{image}.jpg"), PHOTO)
        write_image(Path(f"d/masks/{label}.png"), MASK)
    with pytest.raises(UserError, match="no labels file for"):
        task_of("gscnn").splits()


def test_pascal_voc_s_lists_give_the_splits_and_its_unlabelled_images_are_left_out():
    for index in range(5):
        write_image(Path(f"d/VOC2012/JPEGImages/{index}.jpg"), PHOTO)
        write_image(Path(f"d/VOC2012/SegmentationClass/{min(index, 3)}.png"), MASK)
    (lists := Path("d/VOC2012/ImageSets/Segmentation")).mkdir(parents=True)
    for name, text in {"train": "0\n1\n2\n", "val": "3\n", "trainval": "0\n1\n2\n3\n"}.items():
        (lists / f"{name}.txt").write_text(text)
    assert {split: len(each) for split, each in task_of("gscnn").splits().items()} == {"train": 3, "val": 1}


def test_mmagic_s_lists_need_no_merged_files():
    for name in ("fg", "bg", "alpha"):
        write_image(Path(f"d/{name}.png"), MASK * 255)
    paths = ", ".join(f'"{name}_path": "{name}.png"' for name in ("fg", "bg", "alpha", "merged"))
    Path("d/test_list.json").write_text(f"[{{{paths}}}]")
    (scene,) = task_for("dim_1gpu", "data.root=d").data["test"]
    assert scene.read().picture().shape == PHOTO.shape


def test_a_photograph_does_not_borrow_another_s_matte(cli):
    for path in ("image/dog.jpg", "image/dog_2.jpg", "alpha/dog.png"):
        write_image(Path("d", path), MASK * 255)
    assert "dog_2.jpg" in cli("data", *RECIPES["dim"].words("d"), status=2).err


@pytest.mark.parametrize("masks", ["d/{}/masks", "d/masks/{}", "d/{}/masks_sam"])
def test_a_folder_of_masks_is_neither_a_camera_nor_a_person(masks):
    RECIPES["reid"].write("d", 4)
    for person in range(4):
        write_image(Path(masks.format(person), "a.png"), MASK)
    assert {(shot.identity, shot.camera) for shot in task_of("reid", "d", "data.val_fraction=0").people.train} == {
        (str(person), None) for person in range(4)
    }


def test_identities_inside_cameras_with_their_masks_beside_them():
    for camera, person, file in product(("cam_a", "cam_b"), "wxyz", ("0.jpg", "0_mask.png")):
        write_image(Path("d", camera, person, file), PHOTO)
    shots = task_of("reid", "d", "data.val_fraction=0").people.train
    assert sorted((shot.camera, shot.identity) for shot in shots) == list(product("ab", "wxyz"))


def test_identities_that_may_be_a_level_deeper_are_questioned(cli):
    for day, person in product("12", "xyz"):
        write_image(Path(f"d/day{day}/{person}{day}/0.jpg"), PHOTO)
    assert "day1, day2 would be people" in cli("data", *RECIPES["reid"].words("d"), status=2).err


def test_a_run_that_splits_by_position_reads_the_folders_as_it_did():
    for folder in ("train", "valid"):
        RECIPES["psmnet"].write(f"d/{folder}", 5)
    assert len(task_of("psmnet", "d", split_by="position").pairs["train"]) == 9


FOLDERS = {
    "psmnet": (("left", ".png"), ("right", ".png"), ("disparity", ".pfm")),
    "dim": (("image", ".jpg"), ("alpha", ".png")),
    "gscnn": (("images", ".jpg"), ("labels", ".png")),
    "dmmnet": (("frames", ".jpg"), ("masks", ".png")),
    "reid": (("", ".jpg"),),
}


@given(st.sets(st.integers(0, 10**4), min_size=1), st.sets(st.integers(0, 10**4)), st.floats(0.05, 0.5))
def test_adding_or_removing_files_moves_no_other(one, other, fraction):
    always = [f"kept{index}" for index in range(200)]  # so that neither side is ever empty
    names = [[*always, *map(str, each)] for each in (one, other)]
    first, second = (drawn(each, fraction) for each in names)
    assert first.intersection(names[1]) == second.intersection(names[0])


@every_family
def test_a_new_file_moves_none_into_validation(name):
    RECIPES[name].write("d", 12)
    before = files_by_split(task_of(name, "d", "data.val_fraction=0.4"))
    RECIPES[name].write("d", 14)
    after = files_by_split(task_of(name, "d", "data.val_fraction=0.4"))
    assert before["train"] <= after["train"]
    assert before["val"] <= after["val"]


@pytest.mark.parametrize("form", ["frame{}", "case{}/image", "video{}/"])
def test_a_folder_round_all_the_data_moves_nothing(form):
    plain, wrapped = (drawn(map((root + form).format, range(100))) for root in ("", "my data/unpacked/"))
    assert wrapped == {f"my data/unpacked/{each}" for each in plain}


def test_a_run_s_own_names_outlast_any_draw():
    assert drawn("abcdefgh", 0.5, ["b"]) == {"b"}


def touch(name, place, *stems):
    for (folder, suffix), stem in product(FOLDERS[name], stems):
        (file := Path("d", place.format(folder), f"{stem}{suffix}")).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(str(file))


def splits_of(name):
    return files_by_split(task_of(name, "d", *["model.classes=2"] * (name == "gscnn")))


@pytest.mark.parametrize("name", ["psmnet", "dim", "gscnn", "dmmnet"])
def test_files_of_one_name_in_many_folders_keep_their_splits(name):
    for case in range(1, 41):
        touch(name, f"case{case:02}/{{}}/clip", "image")
    before = len((splits := splits_of(name))["val"])
    touch(name, "case00/{}/clip", "image")
    assert 0 < before < 10
    assert all(splits[split] <= splits_of(name)[split] for split in ("train", "val"))


@pytest.mark.parametrize("name", ["psmnet", "dim", "gscnn"])
@pytest.mark.parametrize(("file", "line"), [("val.txt", "{1}"), ("splits/Valid.txt", ".\\{0}\\{1}.png x/y.png")])
def test_a_list_holds_out_the_files_that_it_names(name, file, line):
    touch(name, "{}", *"abcdefgh")
    Path("d", file).parent.mkdir(exist_ok=True)
    Path("d", file).write_text("\n".join(line.format(FOLDERS[name][0][0], each) for each in "bdf"))
    splits = splits_of(name)
    assert ({Path(each).stem for each in splits["val"]}, len(splits["train"])) == (set("bdf"), 5)


@pytest.mark.parametrize("name", ["psmnet", "dim", "gscnn"])
def test_a_file_that_is_linked_into_validation_is_not_trained_on(name):
    touch(name, "train/{}", *"abcd")
    for folder, suffix in FOLDERS[name]:
        Path("d/val", folder).mkdir(parents=True)
        Path("d/val", folder, f"a{suffix}").symlink_to(Path("d/train", folder, f"a{suffix}").resolve())
    assert {Path(each).stem for each in splits_of(name)["train"]} == set("bcd")


def test_a_class_called_train_brings_no_validation_folder_into_training():
    for kind in ("car", "train"):
        touch("gscnn", f"val/{{}}/{kind}", *"ab")
    assert {split: len(each) for split, each in splits_of("gscnn").items() if each} == {"val": 4}
