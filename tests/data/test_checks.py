"""Labels are checked against their images, and a fault names the setting that mends it."""

import re
from itertools import product
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from onecard.data.images import Reading, read_rgb, write_image
from onecard.data.seeds import Seeds
from onecard.data.stereo.layouts import sample_pair
from onecard.data.stereo.pair import read_pair
from onecard.messages import UserError, notice_once
from onecard.trainer.data_checks import check_some, faults_in
from tests.data.test_layouts import task_of
from tests.helpers import task_for
from tests.reid.files import write_person
from tests.test_families import RECIPES, every_family


def faults(name, *words, split_by=None):
    task = task_of(name, "d", "data.val_fraction=0", *words, split_by=split_by)
    return "\n".join(faults_in(task, task.splits()))


def first_sample(name, *words):
    return task_of(name, "d", "data.val_fraction=0", *words).splits()["train"].sample(0, Seeds(0))


@pytest.fixture(scope="module")
def motorcycle():
    left, right, truth = read_pair(sample_pair())
    return left[200:360], right[200:360], np.nan_to_num(truth.disparity[200:360], posinf=0)


def write_rig(left, right, steps, suffix="png"):
    for name, picture in {"left/0.png": left, "right/0.png": right, f"disparity/0.{suffix}": steps}.items():
        write_image(Path("d", name), picture)


@pytest.mark.parametrize(
    ("scale", "dtype", "suffix"),
    [(100, np.uint16, "png"), (1, np.uint16, "png"), (4, np.uint8, "png"), (16, np.float32, "npy")],
)
def test_the_scale_that_fits_is_named_and_mends_it(motorcycle, scale, dtype, suffix):
    left, right, truth = motorcycle
    write_rig(left, right, np.rint(scale * truth).astype(dtype), suffix)
    with pytest.raises(UserError, match=f"data.disparity_scale={scale},"):
        check_some(task_of("psmnet"))
    assert not faults("psmnet", f"data.disparity_scale={scale}")
    read = first_sample("psmnet", f"data.disparity_scale={scale}")["truth"].disparity
    assert np.abs(read - truth)[truth > 0].max() <= 0.5


def test_swapped_views_stop_a_new_run_and_are_told_to_an_earlier_one(motorcycle, caplog):
    left, right, truth = motorcycle
    write_rig(right, left, truth, "pfm")
    assert "swapped" in faults("psmnet")
    assert not faults("psmnet", split_by="name")
    assert "swapped" in caplog.text


@pytest.mark.full
def test_scoring_questions_the_scale_too(cli, motorcycle):
    left, right, truth = (each[:64, 300:556] for each in motorcycle)
    write_rig(left, right, np.rint(100 * truth).astype(np.uint16))
    torch.save(task_of("psmnet").build_model().state_dict(), "net.pth")
    assert "data.disparity_scale=100" in cli("eval", *RECIPES["psmnet"].words("d"), "weights=net.pth").err


def test_depth_in_place_of_disparity_is_questioned(motorcycle, caplog):
    left, right, truth = motorcycle
    write_rig(left, right, np.where(truth, 900 / truth.clip(1), 0).astype(np.float32), "pfm")
    faults("psmnet")
    assert "not depth" in caplog.text


def test_a_sound_pair_under_another_exposure_passes_and_its_range_is_checked(motorcycle, caplog):
    left, right, truth = motorcycle
    write_rig(left, right // 2, truth, "pfm")
    assert not faults("psmnet", "model.max_disparity=32", "data.resize=0.5")
    assert "disparit" not in caplog.text.lower()
    assert not faults("psmnet", "model.max_disparity=32")
    assert "model.max_disparity" in caplog.text


def photographs(name):
    RECIPES[name].write("d", 4)
    inner = {"psmnet": ("left", "right"), "reid": "0123", "fdgan": "0123"}.get(name, [RECIPES[name].inner])
    return sorted(path for each in inner for path in Path("d", each).rglob("*.*"))


@every_family
def test_twelve_bits_in_sixteen(name):
    for path in photographs(name):
        rgb = read_rgb(path)
        rgb[:4] = 255
        path.unlink()
        write_image(path.with_suffix(".png"), rgb)
    clean = task_of(name).train_set().sample(0, Seeds(0))
    for path in [path for path in Path("d").rglob("*.png") if Image.open(path).mode == "RGB"]:
        cv2.imwrite(str(path), np.rint(read_rgb(path)[..., ::-1] * (4095 / 255)).astype(np.uint16))
    assert "data.bits=12" in faults(name)
    assert not faults(name, "data.bits=12")
    np.testing.assert_equal(
        *(plain(each) for each in (task_of(name, "d", "data.bits=12").train_set().sample(0, Seeds(0)), clean))
    )


def plain(sample):
    return {key: value.numpy() for key, value in sample.items() if hasattr(value, "numpy")}


@pytest.mark.parametrize("shape", [(4, 6), (4, 6, 3)])
def test_a_dark_tiff_is_refused_for_prediction_and_pointed_out_in_a_data_set(shape, caplog):
    tifffile.imwrite(
        name := f"{len(shape)}.tif", np.full(shape, 1023, np.uint16), photometric="rgb" if shape[2:] else None
    )
    assert (read_rgb(Path(name), 10) == 255).all()
    assert not caplog.text
    notice_once.cache_clear()
    with pytest.raises(UserError, match=r"would be black\. Set data\.bits=10"):
        read_rgb(Path(name))
    assert Reading().rgb(Path(name)).max() <= 4
    assert "data.bits" in caplog.text


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((24, 32, 4), {"photometric": "minisblack", "planarconfig": "contig"}),
        ((24, 32, 13), {"photometric": "minisblack", "planarconfig": "contig"}),
        ((3, 24, 32), {"photometric": "rgb", "planarconfig": "separate"}),
        ((5, 24, 32), {}),
    ],
)
def test_a_tiff_of_bands_is_neither_damaged_nor_scrambled(cli, shape, options):
    for path in photographs("gscnn"):
        tifffile.imwrite(path.with_suffix(".tif"), np.full(shape, 60_000, np.uint16), **options)
        path.unlink()
    said = cli("data", *RECIPES["gscnn"].words("d"), status=2).err
    assert f"{min(shape)} bands of uint16" in said
    assert "damaged" not in said


@pytest.mark.parametrize(
    ("name", "folder"), [("gscnn", "labels"), ("dim", "alpha"), ("dmmnet", "masks"), ("reid", "3")]
)
@pytest.mark.parametrize("suffix", [".tif", ".gif"])
def test_one_file_whose_pages_would_be_dropped_stops_a_run(name, folder, suffix):
    RECIPES[name].write("d", 4)
    page = Image.open(path := max(Path("d", folder).rglob("*.*"))).convert("L")
    page.save(path.with_suffix(suffix), save_all=True, append_images=[page.point(lambda grey: 255 - grey)])
    path.unlink()
    assert re.search(rf"{path.stem}{suffix} .*page", faults(name))


def retina(seed):
    """A bright round field on black with vessels of its own, and those."""
    rng, vessels = np.random.default_rng(seed), np.zeros((128, 128), np.uint8)
    cv2.polylines(vessels, list(rng.integers(20, 108, (6, 3, 2), np.int32)), False, 1)
    field = np.hypot(*np.indices((128, 128)) - 63.5) < rng.uniform(58, 59)
    return (field * (180 - 40 * vessels)).astype(np.uint8), vessels, field.astype(np.uint8)


@pytest.mark.parametrize("labels", ["vessels", "field"])
def test_retinas_are_no_copies_and_their_field_of_view_is_questioned_as_a_label(labels, caplog):
    for seed in range(12):
        for folder, picture in zip(("images", "vessels", "field"), retina(seed), strict=True):
            write_image(Path(f"d/{folder}/{seed}.png"), picture)
    other = {"vessels": "field", "field": "vessels"}[labels]
    assert not faults("gscnn", f"data.labels={labels}", f"data.ignore=[{other}]", "data.val_fraction=0.4")
    assert "copies" not in caplog.text
    assert ("field of view" in caplog.text) == (labels == "field")


@pytest.mark.parametrize(("crop", "advice"), [("[32,40]", None), ("[48,48]", "33% of a crop")])
def test_a_crop_that_is_mostly_padding_gets_advice(crop, advice, caplog):
    RECIPES["gscnn"].write("d", 2)
    faults("gscnn", f"data.crop={crop}")
    assert f"{advice}, and the rest is padding" in caplog.text if advice else "padding" not in caplog.text


@pytest.mark.parametrize("place", ["cam_{1}/{0:03}_{2}.png", "View {2}/{0}.png", "part_{1}/{0:04}_c{2}_1.png"])
def test_cameras_and_splits_are_no_people(place):
    for person, camera, turn in product(range(5), "ab", (1, 2)):
        write_person(Path("d", place.format(person, camera, turn)), person)
    assert "Give each person a folder" in faults("reid")


LAYOUTS = {
    "gscnn": ("images/0.png", "labels/0.png", 1, "truth"),
    "dim": ("image/0.png", "alpha/0.png", 255, "truth"),
    "dmmnet": ("frames/video0/00000.png", "masks/video0/00000.png", 1, "ids"),
    "psmnet": ("left/0.png", "disparity/0.png", 999, "truth"),
}


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize(("orientation", "width"), [(3, 64), (6, 48)])
@pytest.mark.parametrize("drawn_on", ["stored", "upright"])
def test_an_exif_turn_that_the_size_cannot_show(name, orientation, width, drawn_on, caplog):
    image, labels, value, key = LAYOUTS[name]
    RECIPES[name].write("d", 1)
    for path in [*Path("d").rglob("*.jpg"), *Path("d").rglob("*.png"), *Path("d").rglob("*.pfm")]:
        path.unlink()
    stored, exif = np.zeros((48, width), np.uint8), Image.Exif()
    stored[4:20, 6:18], exif[0x0112] = 1, orientation
    for path in [image, *["right/0.png"] * (name == "psmnet")]:
        Image.fromarray(200 * stored).save(Path("d", path), exif=exif)
    upright = read_rgb(Path("d", image))[..., 0] // 200
    drawn = stored if drawn_on == "stored" else upright
    write_image(Path("d", labels), drawn.astype(np.min_scalar_type(value)) * value)

    assert ("data.label_orientation=stored" in faults(name)) == (drawn_on == "stored")
    assert ("taken to be upright" in caplog.text) == (drawn_on == "upright")
    assert "EXIF" not in faults(name, f"data.label_orientation={drawn_on}")
    truth = first_sample(name, f"data.label_orientation={drawn_on}")[key]
    assert np.array_equal(np.isfinite(truth.disparity) if name == "psmnet" else truth > 0, upright)


@pytest.mark.parametrize(
    ("name", "folder", "nothing"),
    [("gscnn", "labels", np.uint8(255)), ("psmnet", "disparity", np.float32("inf")), ("dim", "alpha", np.uint8(0))],
)
def test_a_validation_without_truth_is_found_before_training(name, folder, nothing):
    for split in ("train", "val"):
        RECIPES[name].write(f"d/{split}", 2)
    check_some(task_of(name))
    for path in Path("d/val", folder).iterdir():
        write_image(path, np.full(Image.open(path).size[::-1], nothing))
    with pytest.raises(UserError, match=r"val split .* cannot be scored"):
        check_some(task_of(name))


def test_videos_with_first_masks_only_are_not_validated_on(caplog):
    for split in ("train", "valid"):
        RECIPES["dmmnet"].write(f"d/{split}", 3)
    for path in Path("d/valid/masks").rglob("*.png"):
        if path.stem != "00000":
            path.unlink()
    videos = task_of("dmmnet").videos
    assert {split: len(each) for split, each in videos.items()} == {"train": 2, "val": 1, "test": 3}
    assert "cannot be scored" in caplog.text


@pytest.mark.parametrize("name", ["reid", "fdgan"])
@pytest.mark.parametrize("place", ["{}/maps/{}-map.png", "{}/{}_outline.jpg", "{}/{}.bmp"])
def test_masks_beside_photographs_are_known_by_their_content(name, place):
    photos = photographs(name)
    for path in photos:
        write_image(Path("d", place.format(path.parent.name, path.stem)), 255 * np.tri(32, 16, dtype=np.uint8))
    assert [shot.path for shot in task_of(name, "d", "data.val_fraction=0").people.train] == photos
    assert len(task_of(name, "d", "data.val_fraction=0", split_by="name").people.train) == 2 * len(photos)


@pytest.mark.parametrize("folders", ["image_train image_query image_test", "Train Probe Gallery"])
def test_split_folders_are_no_people(folders):
    for folder, identities in zip(folders.split(), ("123", "8", "89"), strict=True):
        for name in (f"000{identity}_c00{camera}_7.jpg" for identity in identities for camera in "12"):
            write_person(Path("d", folder, name), name[3])
    people = task_of("reid").people
    assert [[shot.identity for shot in part[::2]] for part in (people.train, people.query, people.gallery)] == [
        list("123"),
        ["8"],
        list("89"),
    ]
    for number, path in enumerate(list(Path("d").rglob("*.jpg"))):
        path.rename(path.with_stem(str(number)))
    Path("d/notes").mkdir()
    with pytest.raises(UserError, match=r"holds no folder data.*without a place"):
        task_of("reid").splits()


@pytest.mark.parametrize("junk", ["00-1", "-001", "junk"])
@pytest.mark.parametrize(
    "file", ["0012C{}T0007F001.jpg", "0007/0012C{}T0007F001.jpg", "Camera 0{}/a.jpg", "a_c{}f0046.jpg"]
)
def test_junk_distractors_and_cameras_in_other_spellings(junk, file):
    for identity in ("train/0011", "train/0013", "test/0012", "test/0000", f"test/{junk}"):
        for camera in (1, 2):
            write_person(Path("d", identity, file.format(camera)), identity)
    people = task_of("reid").people
    assert [(shot.identity, shot.camera) for shot in people.query] == [("0012", "1"), ("0012", "2")]
    assert {shot.identity for shot in people.gallery} == {"0000", "0012"}


@pytest.mark.parametrize(
    ("preset", "name", "root"),
    [
        ("psmnet_1gpu", "middlebury", "psmnet"),
        ("psmnet_kitti2015_1gpu", "kitti2015", "psmnet"),
        ("gscnn_1gpu", "camvid", "gscnn/CamVid"),
        ("dim_1gpu", "folder", "dim/animals"),
        ("reid_1gpu", "folder", "reid/coil_as_market"),
        ("dmmnet_1gpu", "davis", "dmmnet/DAVIS2017"),
    ],
)
@pytest.mark.full
def test_real_data_raises_no_alarm(samples, caplog, preset, name, root):
    task = task_for(preset, f"data.name={name}", f"data.root={samples / root}")
    task.splits()
    assert not task.file_problems()
    caplog.clear()
    assert not list(task.faults())
    assert ["padding" in each for each in caplog.messages] == [True] * (name == "camvid")
