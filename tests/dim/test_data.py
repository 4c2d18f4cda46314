"""Trimaps, augmentation, and the metrics' edge cases."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from onecard.data.matting import metrics
from onecard.data.matting.scene import Scene, composite
from onecard.data.matting.transforms import default_crop, mmagic_crop
from onecard.data.matting.trimaps import default_trimap, read_matte, read_trimap, trimap_from_mask
from onecard.data.seeds import Seeds
from onecard.messages import UserError, notice_once
from tests.dim.files import disc, photo, save, trimap, write_adobe
from tests.helpers import task_for

LABELS = trimap() // 127


def in_levels(*levels, dtype=np.uint8):
    return np.array(levels, dtype)[LABELS]


@pytest.mark.parametrize(
    ("array", "words"),
    [
        (trimap(), None),
        (np.dstack([trimap()] * 3 + [np.full_like(LABELS, 255)]), None),
        (in_levels(0, 128 * 257, 65535, dtype=np.uint16), None),
        (in_levels(0, 102, 255), "grey 102"),
        (in_levels(0, 192, 255), "grey 192"),
        (in_levels(3, 127, 250), "85 to 169"),
        (LABELS, "labels"),
        (LABELS.astype(np.uint16), "labels"),
    ],
)
def test_trimaps_in_any_encoding(caplog, array, words):
    notice_once.cache_clear()
    np.testing.assert_array_equal(read_trimap(save("trimap.png", array)), trimap())
    assert words in caplog.text if words else not caplog.text


def test_labels_with_a_coloured_palette_and_a_jpeg():
    image = Image.fromarray(LABELS)
    image.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
    image.save("labels.png")
    np.testing.assert_array_equal(read_trimap(Path("labels.png")), trimap())
    assert (read_trimap(save("lossy.jpg", trimap((200, 200)))) == trimap((200, 200))).mean() > 0.999


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (photo(0), "is in colour"),
        (photo(0)[..., 0], "grey levels"),
        (in_levels(0, 255, 255), "no unknown pixels.*mask_band"),
        (in_levels(0, 0, 0), "no unknown pixels"),
    ],
)
def test_what_is_not_a_trimap_is_refused(array, message):
    with pytest.raises(UserError, match=rf"wrong\.png.*{message}"):
        read_trimap(save("wrong.png", array))


@pytest.mark.parametrize("encode", [lambda mask: mask, lambda mask: 255 * mask, lambda m: np.dstack([m * 0, 255 * m])])
def test_a_mask_gets_a_band_on_both_sides_of_its_outline(encode):
    mask = np.tile(np.arange(20) >= 8, (5, 1)).astype(np.uint8)
    assert trimap_from_mask(save("mask.png", encode(mask)), 3).tolist() == [[0] * 5 + [128] * 6 + [255] * 9] * 5


def test_a_matte_is_its_transparency_only_if_it_has_some():
    opaque = np.dstack([disc()] * 3 + [np.full_like(disc(), 255)])
    for array in (opaque, np.dstack([photo(0), disc()]), disc().astype(np.uint16) * 257):
        np.testing.assert_array_equal(read_matte(save("matte.png", array)), disc())


def test_more_passes_widen_the_released_trimaps():
    def unknown(passes):
        return sum((default_trimap(disc(), np.random.default_rng(seed), passes) == 128).sum() for seed in range(20))

    assert unknown(19) > 2 * unknown(1)


@pytest.mark.parametrize("crop", [lambda *given: default_crop(*given, 1), mmagic_crop], ids=["default", "mmagic"])
@given(st.integers(1, 150), st.integers(1, 150), st.booleans(), st.integers(0, 1000))
def test_a_crop_keeps_its_layers_together(crop, height, width, empty, seed):
    alpha = disc((height, width)) * np.uint8(not empty)
    foreground, background = (np.full((height, width, 3), level, np.uint8) for level in (255, 0))
    scene, guide = crop(Scene(alpha, foreground, background), (32, 48), np.random.default_rng(seed))
    assert scene.alpha.shape == guide.shape == scene.picture().shape[:2] == (32, 48)
    assert np.abs(scene.picture()[..., 0].astype(int) - scene.alpha).max() <= 2  # white over black is the matte
    np.testing.assert_array_equal(scene.alpha[guide != 128], guide[guide != 128])


def test_windows_are_centred_on_the_unknown_in_three_sizes_and_flipped():
    alpha = np.zeros((200, 200), np.uint8)
    alpha[100, 100] = 99
    ramp = np.dstack([np.indices(alpha.shape, np.uint8)[1]] * 3)
    for crop in (lambda *given: default_crop(*given, 1), mmagic_crop):
        spans = set()
        for seed in range(40):
            row = crop(Scene(alpha, ramp, ramp, ramp), (32, 32), np.random.default_rng(seed))[0].picture()[0, :, 0]
            assert abs(row.mean() - 100) < 4
            spans.add(round((int(row[-1]) - int(row[0])) / 15.5))
        assert spans == {-4, -3, -2, 2, 3, 4}


def test_the_default_recipe_pads_where_mmagic_enlarges():
    white = np.full((8, 8, 3), 255, np.uint8)
    scene, rng = Scene(white[..., 0] // 2, white, white, white), np.random.default_rng(0)
    assert not default_crop(scene, (32, 32), rng, 1)[0].picture()[8:].any()
    assert mmagic_crop(scene, (32, 32), rng)[0].picture().all()


@pytest.mark.parametrize("preset", ["dim_1gpu", "dim_stage1_1gpu", "dim_stage2_1gpu"])
def test_a_training_sample_follows_its_seed_and_has_the_planned_shapes(preset):
    write_adobe("root")
    task = task_for(preset, "data.root=root", "data.crop=[32,32]")
    first, again, other = (task.train_set().sample(0, Seeds(seed)) for seed in (1, 1, 2))
    torch.testing.assert_close(first, again, rtol=0, atol=0)
    assert not torch.equal(first["input"], other["input"])
    assert torch.equal(first["unknown"], first["input"][3] == 128 / 255)
    shapes = [{key: (value.shape, value.dtype) for key, value in each.items()} for each in (first, task.example())]
    assert shapes[0] == shapes[1]


def test_compositing_keeps_opaque_and_clear_pixels():
    np.testing.assert_array_equal(composite(photo(0), photo(1), np.full_like(disc(), 255)), photo(0))
    np.testing.assert_array_equal(composite(photo(0), photo(1), np.zeros_like(disc())), photo(1))


def test_known_pixels_do_not_count_and_an_image_without_unknown_has_no_mse():
    wrong_outside = np.where(trimap() == 128, disc(), 77).astype(np.uint8)
    assert metrics.errors(wrong_outside, disc(), trimap()) == {"sad": 0, "mse": 0, "grad": 0, "conn": 0}
    blank = np.zeros_like(disc())
    assert metrics.mean_errors([metrics.errors(blank, blank, blank), {"sad": 2, "mse": 4, "grad": 0, "conn": 0}]) == {
        "sad": 1,
        "mse": 4,
        "grad": 0,
        "conn": 0,
    }


def test_of_equal_regions_the_first_in_column_order_is_the_connected_one():
    truth = np.array([[0, 0, 153], [0, 0, 0], [153, 0, 0]], np.uint8)
    prediction = truth.copy()
    prediction[2, 0] = 178  # connected up to 0.6 exactly, and within 0.15 of that, so it costs nothing
    assert metrics.errors(prediction, truth, np.full_like(truth, 128))["conn"] == 0
    assert metrics.errors(prediction.T, truth, np.full_like(truth, 128))["conn"] == pytest.approx(25 / 255 / 1000)
