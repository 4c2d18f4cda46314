import struct
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image

from onecard.data.files import files_by_stem, find_folders
from onecard.data.images import denormalise, image_size, normalise, read_rgb
from onecard.data.pfm import read_pfm, write_pfm
from onecard.data.splits import hold_out
from onecard.messages import UserError

one_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
GREY = np.arange(0, 240, 20, dtype=np.uint8).reshape(3, 4)


@one_folder
@given(arrays(np.float32, array_shapes(min_dims=2, max_dims=2)))
def test_pfm_round_trip(values):
    write_pfm(Path("map.pfm"), values)
    np.testing.assert_array_equal(read_pfm(Path("map.pfm")), values)


@pytest.mark.parametrize(
    ("header", "order"),
    [
        (b"Pf\n1 2\n-0.003922\n", "<"),
        (b"Pf \n1 2 \n-1.0\n", "<"),
        (b"Pf\n1 2\n1\n", ">"),
        (b"Pf\r\n1 2\r\n-1\r\n", "<"),
    ],
)
def test_pfm_rows_run_upwards_and_the_scale_is_only_a_sign(header, order):
    blank = b"\n \n "  # a float whose bytes all look like white space
    Path("map.pfm").write_bytes(header + blank + struct.pack(f"{order}f", 7.5))
    assert read_pfm(Path("map.pfm")).tolist() == [[7.5], [struct.unpack(f"{order}f", blank)[0]]]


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
    assert list(find_folders(Path(), lambda folder: folder.name == "wanted", depth=9)) == [Path("real/wanted")]


@given(st.integers(2, 200), st.floats(0.001, 0.999))
def test_a_held_out_split_is_a_fixed_partition(count, fraction):
    train, val = hold_out(range(count), fraction)
    assert train
    assert val
    assert sorted(train + val) == list(range(count))
    assert abs(len(val) - fraction * count) <= 1
    assert hold_out(range(count), fraction) == (train, val)
