import struct
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image

from onecard.data.files import read_text
from onecard.data.images import denormalise, image_size, normalise, read_rgb, turned_like, write_image
from onecard.data.matting.scene import Files
from onecard.data.reid.listed import find_listed
from onecard.data.segmentation.class_list import read_class_list
from onecard.data.segmentation.scene import Coding, SceneFiles
from onecard.data.splits import ByPosition, HoldOut
from onecard.data.stereo.pair import read_pfm
from onecard.data.tree import Tree
from onecard.messages import UserError
from onecard.trainer.task.prediction import files_by_stem
from tests.helpers import outcome

one_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
GREY = np.arange(0, 240, 20, dtype=np.uint8).reshape(3, 4)


@one_folder
@given(arrays(np.float32, array_shapes(min_dims=2, max_dims=2)))
def test_pfm_round_trip(values):
    write_image(Path("map.pfm"), values)
    np.testing.assert_array_equal(read_pfm(Path("map.pfm")), values)


@pytest.mark.parametrize(
    ("header", "order"),
    [
        (b"Pf\n1 2\n-0.003922\n", "<"),
        (b"Pf \n1 2 \n-1.0\n", "<"),
        (b"Pf\n1 2\n1\n", ">"),
    ],
)
def test_pfm_rows_run_upwards_and_the_scale_is_only_a_sign(header, order):
    blank = b"\n \n "  # a float whose bytes all look like white space
    Path("map.pfm").write_bytes(header + blank + struct.pack(f"{order}f", 7.5))
    assert read_pfm(Path("map.pfm")).tolist() == [[7.5], [struct.unpack(f"{order}f", blank)[0]]]


def test_a_pfm_that_was_written_in_text_mode_is_refused():
    Path("map.pfm").write_bytes(b"Pf\n1 2\n-1\n\n\0\0A\0\0\0A".replace(b"\n", b"\r\n"))
    with pytest.raises(UserError, match=r"map\.pfm .* binary mode"):
        read_pfm(Path("map.pfm"))


@one_folder
@given(
    st.sampled_from([b"", b"Pf\n", b"PF\n999999 999999\n-1\n", b"Pf\n0 0\n-1\n", b"Pf\n4 4\n-1\n"]),
    st.binary(max_size=40),
)
def test_a_broken_pfm_is_named(header, rest):
    Path("map.pfm").write_bytes(header + rest)
    with pytest.raises(UserError, match=r"map\.pfm"):
        read_pfm(Path("map.pfm"))


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGB", "RGBA", "CMYK", "I;16"])
def test_every_mode_reads_as_the_same_rgb(mode):
    image = Image.fromarray(GREY.astype(np.uint16) * 257) if mode == "I;16" else Image.fromarray(GREY).convert(mode)
    path = Path("image.tif" if mode == "CMYK" else "image.png")
    image.save(path)
    np.testing.assert_array_equal(read_rgb(path), np.dstack([GREY] * 3))


def test_a_png_s_exif_turn_counts_although_it_follows_the_pixels():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(GREY).save("before.png", exif=exif)
    data = Path("before.png").read_bytes()
    start, stop = data.index(b"eXIf") - 4, data.index(b"IDAT") - 4
    Path("after.png").write_bytes(data[:start] + data[stop:-12] + data[start:stop] + data[-12:])
    assert image_size(after := Path("after.png")) == read_rgb(after).shape[:2] == GREY.shape[::-1]
    assert np.array_equal(turned_like(after, GREY, Path("labels.npy")), read_rgb(after)[..., 0])


def test_exif_rotation_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(GREY).save("turned.png", exif=exif)
    np.testing.assert_array_equal(read_rgb(Path("turned.png"))[..., 0], np.rot90(GREY, -1))
    assert image_size(Path("turned.png")) == (4, 3)


def test_a_truncated_image_is_named():
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 64), np.uint8)).save("cut.png")
    Path("cut.png").write_bytes(Path("cut.png").read_bytes()[:2000])
    with pytest.raises(UserError, match=r"cut\.png is damaged"):
        read_rgb(Path("cut.png"))


def test_normalisation_is_imagenet_s():
    rgb = np.array([[[255, 0, 128]]], np.uint8)
    assert normalise(rgb).ravel() == pytest.approx([0.515 / 0.229, -0.456 / 0.224, (128 / 255 - 0.406) / 0.225])
    np.testing.assert_array_equal(denormalise(normalise(rgb)), rgb)


def test_listings_skip_litter_and_survive_link_loops(tmp_path):
    for name in ("b é.PNG", "a.jpg", "._a.jpg", ".DS_Store", "Thumbs.db"):
        Path(name).touch()
    Path("__MACOSX/wanted").mkdir(parents=True)
    Path("real/wanted").mkdir(parents=True)
    Path("real/loop").symlink_to(tmp_path, target_is_directory=True)
    assert list(files_by_stem(Path())) == ["a", "b é"]
    assert list(Tree.of(Path()).folders) == ["", "real/", "real/wanted/"]


@given(st.integers(2, 200), st.floats(0.001, 0.999))
def test_a_held_out_split_is_a_fixed_partition(count, fraction):
    groups = {str(at): at for at in range(count)}
    for kind in (HoldOut, ByPosition):
        val = kind(fraction).choose(groups)
        assert set() < val < set(groups)
        assert abs(len(val) - fraction * count) <= 1 + 2 * count**0.5 * (kind is HoldOut)
        assert kind(fraction).choose(groups) == val


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("drawn_upright", [False, True])
def test_labels_stay_on_their_pixels_under_exif_rotation(orientation, drawn_upright):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(GREY).save("photo.png", exif=exif)
    upright = read_rgb(Path("photo.png"))[..., 0]
    Image.fromarray(upright if drawn_upright else GREY).save("labels.png")

    scene = SceneFiles(Path("photo.png"), Path("labels.png"), Coding({each: each for each in range(256)}, ""))
    np.testing.assert_array_equal(scene.read()[1], upright)
    np.testing.assert_array_equal(Files(Path("labels.png"), Path("photo.png")).read().alpha, upright)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13_000, 60_000])
def test_an_image_beyond_the_limit_is_refused_from_its_header(side):
    Path("vast.pgm").write_bytes(f"P5 {side} {side} 255\n".encode())
    Path("vast.pfm").write_bytes(f"Pf\n{side} {side}\n-1\n".encode())
    for read, name in ((read_rgb, "vast.pgm"), (read_pfm, "vast.pfm")):
        with pytest.raises(UserError, match=f"{name} .*limit of 160,000,000"):
            read(Path(name))


@one_folder
@given(
    st.lists(st.text(st.characters(codec="utf-8", exclude_categories=["Cc", "Cf"])), min_size=1),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_a_list_reads_the_same_however_it_was_saved(names, encoding, ending):
    lines = [f"a{name}" for name in names]
    Path("list.txt").write_bytes(ending.join(lines).encode(encoding))
    assert read_text(Path("list.txt")).split("\n") == lines


@one_folder
@given(st.one_of(st.binary(max_size=60), st.text("01a_/ \n-²", max_size=40).map(str.encode)))
def test_any_list_is_read_or_named(content):
    Path("train").mkdir(exist_ok=True)
    for name, read in (
        ("list_train.txt", lambda path: find_listed(Tree.of(path.parent), "detected")),
        ("classes.txt", read_class_list),
    ):
        Path(name).write_bytes(content)
        assert outcome(read, Path(name)) in ("read", "named")
