import re
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image
from scipy import ndimage

from onecard.data.images import normalise, resize_image, write_image
from onecard.data.seeds import Seeds
from onecard.data.segmentation import metrics, transforms
from onecard.data.segmentation.classes import CAMVID, IGNORE, classes_of
from onecard.data.segmentation.streets import Street
from onecard.messages import UserError
from onecard.models.gscnn.canny import canny_map
from onecard.tasks.gscnn.samples import as_uniform, training_sample
from tests.gscnn.files import write_cityscapes, write_folder, write_scene
from tests.helpers import task_for

label_maps = arrays(np.int16, st.tuples(st.integers(1, 9), st.integers(1, 9)), elements=st.integers(IGNORE, 2))
sizes = st.tuples(st.integers(1, 60), st.integers(1, 60))


def task_on(name, *overrides, root="root"):
    return task_for("gscnn_1gpu", f"data.name={name}", f"data.root={root}", *overrides)


def counts(task):
    assert not task.file_problems()
    return {split: len(samples) for split, samples in task.splits().items()}


def stripes(task, split="val"):
    """The labels along the first scene's top row, without repeats."""
    return list(dict.fromkeys(task.eval_set(split).sample(0, Seeds(0))["truth"][0].tolist()))


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"images": "leftImg8bit_trainvaltest", "labels": "gtFine_trainvaltest"},
        {"images": "cityscapes/leftImg8bit_trainvaltest", "labels": "cityscapes/gtFine"},
        {"kind": "labelTrainIds", "values": (0, 13, 255, 18)},
    ],
)
def test_cityscapes_layouts(layout):
    first, *_ = write_cityscapes("root", {"train": 3, "val": 2, "test": 1}, **layout)
    write_image(first.with_name("ulm_train0_000019_gtFine_color.png"), np.zeros((2, 2, 3), np.uint8))
    task = task_on("cityscapes")
    assert counts(task) == {"train": 3, "val": 2, "test": 1}
    assert stripes(task) == stripes(task, "train") == [0, 13, IGNORE, 18]
    with pytest.raises(UserError, match="onecard predict"):
        task.eval_set("test")


@pytest.mark.parametrize(
    ("images", "labels", "values"),
    [
        ("CamVid/{}/a.png", "CamVid/{}annot/a.png", (0, 8, 11)),
        ("{}/a.png", "{}_labels/a.png", (0, 8, 255)),
        ("{}/a.png", "{}_labels/a_L.png", ((128, 128, 128), (192, 128, 192), (0, 0, 0))),
        ("images/{}/a.png", "annotations/{}/a.png", (0, 8, 11)),
        ("{}/Images/a.JPG", "{}/Masks/a_mask.png", ((0, 0, 0), (8, 8, 8), (11, 11, 11))),
    ],
)
def test_camvid_layouts(images, labels, values):
    for split in ("train", "val", "test"):
        write_scene(Path("root", images.format(split)), Path("root", labels.format(split)), values)
    task = task_on("camvid")
    assert counts(task) == {"train": 1, "val": 1, "test": 1}
    assert stripes(task, "test") == [0, 8, IGNORE]
    assert task.classes is CAMVID


def test_real_camvid_files(samples, cli):
    root = samples / "gscnn" / "CamVid"
    result = cli("data", "--config", "gscnn_1gpu", "data.name=camvid", f"data.root={root}", "--json").json
    assert (result["splits"], result["problems"]) == ({"train": 9, "val": 4, "test": 2}, [])
    truth = task_on("camvid", root=root).eval_set("val").sample(0, Seeds(0))["truth"]
    assert CAMVID.names[np.bincount(truth[-20:].clip(0).ravel()).argmax()] == "road"


def test_a_folder_counts_its_classes_and_holds_some_images_out():
    write_folder("root", 10)
    task = task_on("folder")
    assert (task.config.model.classes, counts(task)) == (3, {"train": 9, "val": 1})
    assert stripes(task) == [0, 1, 2, IGNORE]
    assert counts(task_on("folder", "data.val_fraction=0.5")) == {"train": 6, "val": 4}
    assert stripes(task_on("folder", "data.ignore_label=0", "model.classes=256")) == [IGNORE, 1, 2, 255]


def test_sixteen_bit_and_palette_labels(caplog):
    write_folder("root", 2, (0, 255, 700), dtype=np.uint16)
    assert stripes(task_on("folder")) == [0, IGNORE, 700]
    assert "Class 255 is never trained" in caplog.text
    assert stripes(task_on("folder", "data.ignore_label=null")) == [0, 255, 700]
    for path in write_folder("root", 2, (2, 0, 1)):
        image = Image.fromarray(np.array(Image.open(path)))
        image.putpalette([9, 9, 9, 200, 0, 0, 0, 200, 0])
        image.save(path)
    assert stripes(task_on("folder")) == [2, 0, 1]


def test_black_and_white_masks_are_two_classes():
    write_folder("root", 2, (0, 255))
    assert stripes(task_on("folder")) == stripes(task_on("folder", "model.classes=2")) == [0, 1]
    Path("root/classes.txt").write_text("background 0 0 0\r\n\r\nmy object, 255, 255, 255\r\n", encoding="utf-8-sig")
    task = task_on("folder")
    assert (task.classes.names, stripes(task)) == (("background", "my object"), [0, 1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("one", "two or more"),
        ("a b\nA-B", "different classes"),
        ("a 1 2 3\nb", "colour of its own"),
        ("a 1 2 3\nb 1 2 300", "above 255"),
        ("a 1 2 3\nb 4 5 6", "holds 2, which is not among its classes"),
        ("a\nb", "holds 2, which is not among its classes"),
    ],
)
def test_a_wrong_class_list(text, message):
    write_folder("root", 2)
    Path("root/classes.txt").write_text(text)
    with pytest.raises(UserError, match=message):
        stripes(task_on("folder"))


def test_the_data_command_lists_every_bad_file(cli):
    labels = write_folder("root", 5)
    labels[0].write_bytes(b"not a picture")
    write_image(labels[1], np.zeros((5, 5), np.uint8))
    write_image(labels[2], np.full((24, 32, 3), (1, 2, 3), np.uint8))
    problems = cli("data", "--config", "gscnn_1gpu", "data.name=folder", "data.root=root", "--json", status=2).json
    for problem, words in zip(
        sorted(problems["problems"]), ("0.png is damaged", "1.png is 5x5", "2.png is a colour"), strict=True
    ):
        assert words in problem


def test_missing_and_misnamed_data(caplog):
    write_folder("root", 3)[1].unlink()
    assert re.search(r"no labels file for root.images.1\.jpg", task_on("folder").file_problems()[0])
    with pytest.raises(UserError, match=r"(?s)Expected: leftImg8bit.*Found: images/, labels/.*data.name=folder"):
        task_on("cityscapes").train_set()
    with pytest.raises(UserError, match="has 11 classes, but the network has 5"):
        task_on("camvid", "model.classes=5").train_set()
    for copy in ("a", "b"):
        write_cityscapes(f"two/{copy}", {"train": 1})
    assert "beside it: b/gtFine" in (task_on("cityscapes", root="two").file_problems() or caplog.text)


@pytest.mark.parametrize(
    "override",
    [
        "model.classes=1",
        "model.classes=[a,a]",
        "model.dropout=[1,0]",
        "model.gumbel_temperature=0",
        "data.crop=[8,64]",
        "data.scale_range=[2,1]",
        "data.jitter=1",
        "data.ignore_label=-1",
        "eval.scales=[]",
        "eval.boundary_tolerances=[0]",
    ],
)
def test_a_bad_setting_is_named(override):
    with pytest.raises(UserError, match=re.escape(override.partition("=")[0])):
        task_for("gscnn_1gpu", override)


@given(sizes, sizes, st.integers(0, 99))
def test_a_scaled_crop_is_a_crop_of_the_scaled_and_padded_scene(size, crop, seed):
    rgb, _ = Street("any").read()
    rows, columns = np.indices(rgb.shape[:2])
    top, left = corner = transforms.random_corner(size, crop, np.random.default_rng(seed))
    picture, numbers = transforms.scaled_crop(rgb, (100 * rows + columns).astype(np.int16), size, corner, crop)

    window = np.s_[60 + top : 60 + top + crop[0], 60 + left : 60 + left + crop[1]]
    whole = np.pad(resize_image(rgb, size), ((60, 60), (60, 60), (0, 0)))
    inside = np.pad(np.ones(size, bool), 60)[window]
    assert np.abs(picture.astype(int) - whole[window]).max() <= 1
    assert np.array_equal(numbers != transforms.PADDING, inside)
    for axis, source in enumerate(np.divmod(numbers, 100)):  # each label comes from the pixel under its centre
        centre = (np.indices(crop)[axis] + corner[axis] + 0.5) * rgb.shape[axis] / size[axis]
        assert np.abs(source + 0.5 - centre)[inside].max() <= 0.5 + 1e-9


def test_a_short_side_is_padded_by_half_its_deficit_and_one():
    rng = np.random.default_rng(0)
    tops, lefts = zip(*(transforms.random_corner((10, 22), (20, 20), rng) for _ in range(100)), strict=True)
    assert (set(tops), set(lefts)) == ({-6, -5, -4}, {0, 1, 2})


def test_training_samples_follow_their_seed_and_match_the_example():
    task = task_for("gscnn_1gpu", "data.name=sample", "data.jitter=0.25")
    one, same, other = (task.train_set().sample(0, Seeds(seed)) for seed in (1, 1, 2))
    for key, example in task.example().items():
        assert (one[key].shape, one[key].dtype) == (example.shape, example.dtype)
        assert torch.equal(one[key], same[key])
        assert not torch.equal(one[key], other[key])
    uniform = as_uniform(one["noise"], torch.float32)
    assert 0 < uniform.min() < 0.001 < 0.999 < uniform.max() < 1


def test_labels_stay_on_their_pixels_through_scaling_and_flipping():
    crops = task_for("gscnn_1gpu", "data.name=sample", "data.jitter=0", "data.crop=[96,128]").train_set()
    for seed in range(6):
        sample = crops.sample(0, Seeds(seed))
        red, _, blue = sample["image"]
        inner_car = (sample["labels"] == 13) & ~sample["edges"][0]
        assert (blue - red)[inner_car].min() > 1


@pytest.mark.parametrize(
    ("name", "setting", "beside_void", "at_padding"),
    [
        ("cityscapes", "edge_targets=auto", False, True),
        ("cityscapes", "edge_targets=all", True, False),
        ("camvid", "edge_targets=auto", True, False),
        ("camvid", "edges_at_padding=true", True, True),
        ("camvid", "edge_targets=released", False, True),
    ],
)
def test_only_the_authors_edges_skip_class_0_and_follow_the_padding(name, setting, beside_void, at_padding):
    Path("root").mkdir()
    config = task_on(name, f"data.{setting}").config

    def sample(left, right):
        labels = np.repeat(np.array([[left, right]], np.int16), 8, 1).repeat(16, 0)
        return training_sample(torch.zeros(3, 16, 16), labels, torch.zeros(()), config)

    assert sample(0, IGNORE)["edges"][0, 8, 6:10].all() == beside_void
    assert sample(1, 2)["edges"][0, 8, 5:11].tolist() == [False, True, True, True, True, False]
    padded = sample(1, transforms.PADDING)
    assert (padded["edges"].any(), padded["labels"].min()) == (at_padding, IGNORE)


def test_plain_canny_sees_the_picture_itself():
    rgb, _ = Street("any").read()
    assert np.array_equal(canny_map(torch.from_numpy(normalise(rgb)), "plain")[0], cv2.Canny(rgb, 10, 100) // 255)


@given(label_maps, st.integers(0, 99))
def test_boundary_f_equals_its_definition(truth, seed):
    prediction = np.random.default_rng(seed).integers(0, 3, truth.shape, np.int16)

    def boundary(mask):
        height, width = mask.shape
        return np.array(
            [[(mask[y : y + 2, x : x + 2] != mask[y, x]).any() for x in range(width)] for y in range(height)]
        )

    def share(one, other):
        return (ndimage.distance_transform_edt(~other)[one] <= 2).mean()

    for index, score in enumerate(metrics.boundary_f(prediction, truth, 3, [2])[0]):
        guessed, true = (boundary((each == index) & (truth != IGNORE)) for each in (prediction, truth))
        if guessed.any() and true.any():
            precision, recall = share(guessed, true), share(true, guessed)
            assert score == pytest.approx(2 * precision * recall / max(precision + recall, 1e-9))
        else:
            assert score == (guessed.any() == true.any())


def test_a_split_with_nothing_to_score_has_no_miou():
    nothing = metrics.tally(np.zeros((3, 3), np.int16), np.full((3, 3), IGNORE, np.int16), classes_of(2), [])
    assert np.isnan(metrics.combine([nothing], classes_of(2), [])["miou"])
