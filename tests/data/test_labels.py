"""A label means what its maker meant, or is refused."""

import json
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import pytest
from PIL import Image

from onecard.data.images import image_size, read_rgb, write_image
from onecard.data.labels import read_numbers
from onecard.data.matting.trimaps import read_matte
from onecard.data.reid.people import Shot
from onecard.data.reid.poses import Pose, find_poses
from onecard.data.seeds import Seeds
from onecard.data.segmentation.class_list import read_class_list
from onecard.data.segmentation.classes import IGNORE
from onecard.data.segmentation.metrics import tally
from onecard.data.stereo.pair import read_disparity
from onecard.data.tree import Tree
from onecard.data.video import metrics
from onecard.data.video.masks import read_ids, with_palette
from onecard.messages import UserError
from tests.data.test_layouts import task_of
from tests.gscnn.files import write_folder, write_scene
from tests.helpers import task_for
from tests.test_families import RECIPES

RED, GREEN = (255, 0, 0), (0, 255, 0)
COLOURED = "background 0 0 0\ncat 255 0 0\ndog 0 255 0\n"


def stripes(*values, dtype=np.uint8):
    return np.repeat(np.array(values, dtype), 48 // len(values), 0)[None].repeat(48, 0)


def saved(picture, name="label.png"):
    write_image(Path(name), picture)
    return Path(name)


def segmentation(picture, classes=None, suffix="png"):
    for index in range(2):
        saved(np.zeros((48, 48, 3), np.uint8), f"d/images/{index}.png")
        saved(picture, f"d/labels/{index}.{suffix}")
    if classes:
        Path("d/Classes.TXT").write_text(classes)
    return task_for(*RECIPES["gscnn"].words("d")[1:]).splits()["train"].sample(0, Seeds(0))["truth"]


SOFT = cv2.blur(stripes(0, 255, 0), (2, 2))


@pytest.mark.parametrize(
    ("picture", "classes"),
    [
        (stripes(0, 1, 2), COLOURED),
        (stripes(0, 1, 2, dtype=np.uint16), COLOURED),
        (with_palette(stripes(0, 1, 2)), COLOURED),
        (stripes((0, 0, 0), RED, GREEN), COLOURED),
        (Image.fromarray(stripes((0, 0, 0), RED, GREEN)).quantize(), COLOURED),
        (stripes(0, 128, 255), "a 0 0 0\nb 128 128 128\nc 255 255 255"),
        (np.dstack([stripes(0, 1, 2)] * 3), None),
    ],
)
def test_classes_by_number_or_colour(picture, classes):
    assert np.array_equal(segmentation(picture, classes), stripes(0, 1, 2))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((SOFT,), "smoothed"),
        ((cv2.GaussianBlur(stripes(0, 255, 0), (0, 0), 3), "a\nb"), "smoothed"),
        ((stripes(0, 76, 150),), "greys for the eye"),
        ((stripes(0, 1), None, "jpg"), "JPEG"),
        ((stripes(RED, GREEN),), "colour picture"),
        ((stripes(RED, (0, 0, 255)), COLOURED), r"not among its classes' colours: \[0, 0, 255\]"),
        ((stripes(0, 1), "0 sky\n1 cat\ndog"), "'dog' in .* has no number"),
        ((stripes(0, 1, 3), "# mine\na\nb\nc"), "holds 3"),
    ],
)
def test_what_is_no_map_of_classes(arguments, words):
    with pytest.raises(UserError, match=words):
        segmentation(*arguments)


@pytest.mark.parametrize(
    "text",
    [
        "# mine\nsky\n\ncat",
        "0 sky\n1 cat",
        "0: sky\n1: cat",
        "cat 1\nsky 0",
        "0 0 0 sky\n9 9 9\tcat",
        "__ignore__\nsky\ncat",
        "name,r,g,b\nsky,0,0,0\ncat,9,9,9",
        "# label:color\nsky:0,0,0::\ncat:9,9,9::",
        "Pixel Value, Class\n0, sky\n1, cat",
        "sky,0,0,0,\ncat,9,9,9,\n,,,,",
        '"sky"\n"cat"',
        "My classes\n\nid;name;remarks\n1;cat;a pet\n0;sky;",
        ",name\n0,sky\n1,cat",
        "name\tcolor\nsky\t#000000\ncat\t#090909",
        'class,rgb\nsky,"(0, 0, 0)"\ncat,"(9, 9, 9)"',
        "0.0,sky,0.0,0.0,0.0\n1.0,cat,9E+00,1.28E+02,9.0",
        "0 0 0 0 sky\n1 9 9 9 cat",
    ],
)
def test_class_lists_as_tools_write_them(text):
    Path("classes.txt").write_text(text)
    assert read_class_list(Path("classes.txt"))[0] == ["sky", "cat"]


def shares(cli, labels, text, *words, file="classes.txt", split_by=None):
    for index in range(2):
        saved(np.zeros((48, 48, 3), np.uint8), f"d/images/{index}.png")
        saved(labels, f"d/labels/{index}.png")
    Path("d", file).write_text(text)
    result = cli("data", *RECIPES["gscnn"].words("d", split_by), *words, "--json")
    return {name: share for name, share in result.json["class_shares"].items() if share}, result.err


@pytest.mark.parametrize(
    ("labels", "text", "ignored"),
    [
        ((0, 1, 2, 2), "wall\nsky\nflag", 0),
        ((0, 1, 2, 2), "wall\nsky", 0),
        ((0, 1, 2, 2), "void\nwall\nsky", 0),
        ((0, 2, 3, 3), "background\nwall\nsky", 0),
        ((0, 1, 2, 2), "1 wall\n2 sky", 0),
        ((255, 1, 2, 2), "1 wall\n2 sky", 255),
        ((255, 0, 1, 1), "0 wall\n1 sky\n255 void", 255),
        ((9, 7, 255, 255), "7 wall\n255 sky", 9),
    ],
)
def test_each_name_goes_to_its_own_label(cli, labels, text, ignored):
    found, _ = shares(cli, stripes(*labels), text, f"data.ignore_label={ignored}")
    assert found == {"wall": 0.25, "sky": 0.5, "(ignored)": 0.25}


def test_an_earlier_run_keeps_its_names_and_is_told(cli):
    found, said = shares(cli, stripes(0, 1, 2, 2), "wall\nsky\nflag", "data.ignore_label=0", split_by="name")
    assert found == {"sky": 0.25, "flag": 0.5, "(ignored)": 0.25}
    assert "wall is taken for label 0" in said


def test_line_numbers_are_not_taken_for_labels():
    with pytest.raises(UserError, match="numbered from 1 to 3, but the labels run from 0 to 2"):
        segmentation(stripes(0, 1, 2), "1. sky\n2. cat\n3. dog")


def test_an_export_s_table_with_two_backgrounds_and_channels_in_another_order(cli):
    text = "name,b,g,r\nBackground,0,255,0\nrock,0,0,255\nbackground,0,0,0"
    found, _ = shares(cli, stripes(GREEN, RED, RED, (0, 0, 0)), text, file="_classes.csv")
    assert found == {"Background": 0.25, "rock": 0.5, "background 2": 0.25}


def test_the_ignored_label_is_no_class_in_the_mean():
    truth = segmentation(stripes(0, 1, 2), "void\nwall\nsky")
    task = task_for(*RECIPES["gscnn"].words("d")[1:], "data.ignore_label=0")
    record = tally(stripes(0, 1, 1, 1, 2, 0), np.where(truth, truth, -1), task.classes, [3, 5, 9, 12])
    assert task.summarise(None, [record])["miou"] == 75


def test_time_grows_linearly_with_the_classes():
    """In comparisons of two names, which a profiler does not see."""

    class Name(str):
        compared = 0
        __hash__ = str.__hash__

        def __eq__(self, other):
            Name.compared += 1
            return str.__eq__(self, other)

    names = [f"kind{index}" for index in range(300)]
    segmentation(stripes(0, 1), "\n".join(names))
    labels = task_for(*RECIPES["gscnn"].words("d")[1:]).own_labels
    with mock.patch("onecard.data.segmentation.own_labels.metric_name", Name):
        labels.coding(names[::-1])
    assert 300 <= Name.compared < 3000


def test_palettes_that_differ_between_files_need_a_list_of_colours():
    segmentation(with_palette(stripes(0, 1)), "sky\ncat")
    saved(Image.fromarray(stripes((0, 0, 0), GREEN)).quantize(), "d/labels/1.png")
    with pytest.raises(UserError, match=r"0\.png, but .*1\.png.*NAME R G B"):
        task_for(*RECIPES["gscnn"].words("d")[1:]).splits()


def test_white_is_not_ignored_in_silence(cli):
    segmentation(stripes(0, 1), COLOURED)
    saved(stripes((0, 0, 0), (255, 255, 255)), "d/labels/1.png")
    assert "White" in cli("data", *RECIPES["gscnn"].words("d")).err


@pytest.mark.parametrize("classes", [None, "a\nb"])
@pytest.mark.parametrize(("other", "white"), [((0, 1), 1), ((0, 1, 255), IGNORE)])
def test_white_is_an_object_unless_a_mask_has_it_beside_1(classes, other, white):
    segmentation(stripes(0, 255), classes)
    saved(stripes(*other), "d/labels/1.png")
    scenes = task_for(*RECIPES["gscnn"].words("d")[1:], "data.val_fraction=0").files["train"]
    assert [scene.read()[1][0, [0, 24, 47]].tolist() for scene in scenes] == [[0, white, white], [0, 1, white]]


@pytest.mark.parametrize("greys", [(0, 255), (255, 255), (0, 128, 255), (0, 1, 5)])
def test_a_gif_keeps_its_greys(greys):
    path = saved(stripes(*greys), "mask.gif")
    assert np.array_equal(read_numbers(path), stripes(*greys))
    assert np.array_equal(read_ids(path), read_ids(saved(stripes(*greys))))


def test_gif_masks_are_found():
    assert np.array_equal(segmentation(stripes(0, 255), suffix="gif"), stripes(0, 1))


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("labels.txt", "sky\nmeadow\nlake"),
        ("meta/id2label.json", '{"0": "sky", "2": "lake", "1": "meadow"}'),
        ("label2id.json", '{"lake": 2, "sky": 0, "meadow": 1}'),
        ("dataset.yml", "names: [sky, meadow, lake]"),
        ("legend", '[{"id": 0, "name": "sky"}, {"id": 1, "name": "meadow"}, {"id": 2, "name": "lake"}]'),
    ],
)
def test_a_list_of_classes_is_known_by_its_content(cli, file, text):
    Path("d/meta").mkdir(parents=True)
    found, said = shares(cli, stripes(0, 1, 2, 2), text, file=file)
    assert found == {"sky": 0.25, "meadow": 0.25, "lake": 0.5}
    assert "taken for the list of classes" in said


def test_a_text_of_another_length_is_no_list_of_classes_and_two_lists_must_agree():
    segmentation(stripes(0, 1, 2))
    Path("d/to do.txt").write_text("wash\ndry")
    assert "to do.txt" in task_for(*RECIPES["gscnn"].words("d")[1:]).file_problems()[0]
    Path("d/images/classes.txt").write_text("sky\ngoat\nhen")
    with pytest.raises(UserError, match="list different classes"):
        segmentation(stripes(0, 1, 2), "sky\nhen\ngoat")


@pytest.mark.parametrize(
    ("numbers", "are_objects"), [([1, 2, 3, 4], True), ([1, 2, 3, 2], False), ([2, 1, 4, 3], False)]
)
def test_numbers_that_count_objects_are_refused(numbers, are_objects):
    for count in range(1, 5):
        saved(np.full((48, 48, 3), count, np.uint8), f"d/images/{count}.png")
        row = [value for each in [*numbers[:count], 0, 0, 0][:4] for value in (each, 0)]
        saved(np.vstack([stripes(*row)[:24], stripes(*row[:: 1 if are_objects else -1])[:24]]), f"d/labels/{count}.png")
    with pytest.raises(UserError, match="like instances") if are_objects else nullcontext():
        task_for(*RECIPES["gscnn"].words("d")[1:])
    assert task_for(*RECIPES["gscnn"].words("d")[1:], "model.classes=5").files["train"]


def test_an_object_s_number_past_a_byte_is_named():
    with pytest.raises(UserError, match="has the number 2001"):
        read_ids(saved(stripes(0, 1001, 2001, dtype=np.uint16)))


def test_disparity_may_have_an_axis_for_its_one_channel():
    assert read_disparity(saved(np.full((4, 6, 1), 24, np.float32), "map.npy")).tolist() == [[24] * 6] * 4


def test_each_class_s_share_is_shown_and_training_checks_the_files_first(cli):
    segmentation(stripes(0, 1, 1, 255), "sky\ncat")
    words = RECIPES["gscnn"].words("d")
    assert cli("data", *words, "--json").json["class_shares"] == {"sky": 0.25, "cat": 0.5, "(ignored)": 0.25}
    saved(SOFT, "d/labels/1.png")
    said = cli("train", *words, "data.val_fraction=0", status=2)
    assert "smoothed" in said.err
    assert "Plan in" not in said.out


@pytest.mark.parametrize(
    "picture",
    [
        stripes(0, 1),
        stripes(0, 1, dtype=bool),
        stripes(0, 255, dtype=np.uint16),
        stripes(0, 65535, dtype=np.uint16),
        with_palette(stripes(0, 1)),
        stripes(0, 1, dtype=np.float32),
    ],
)
def test_a_matte_on_any_whole_scale(picture):
    assert np.array_equal(read_matte(saved(picture, "matte.tif")), stripes(0, 255))


@pytest.mark.parametrize(
    ("picture", "words"),
    [
        (stripes((0, 0, 0), GREEN), "colour picture"),
        (stripes(0, 50, 100), "another scale"),
        (stripes(0, 4095, dtype=np.uint16), "another scale"),
    ],
)
def test_what_is_no_matte(picture, words):
    with pytest.raises(UserError, match=words):
        read_matte(saved(picture))


@pytest.mark.parametrize(
    ("greys", "ids"),
    [
        ((0, 255), (0, 1)),
        ((0, 128, 255), (0, 128, 1)),
        ((0, 85, 170, 255), (0, 85, 170, 1)),
        ((0, 1, 2, 255), (0, 1, 2, 0)),
    ],
)
def test_a_grey_video_mask_keeps_its_white_object(greys, ids):
    for mode in "LP":
        assert np.array_equal(read_ids(saved(Image.fromarray(stripes(*greys)).convert(mode))), stripes(*ids))


@pytest.mark.parametrize(
    ("picture", "name"), [(SOFT, "mask.png"), (stripes(0, 255), "mask.jpg"), (stripes(RED, GREEN), "mask.png")]
)
def test_what_is_no_video_mask(picture, name):
    with pytest.raises(UserError, match=name):
        read_ids(saved(picture, name))


@pytest.mark.parametrize("is_the_user_s", [False, True])
@pytest.mark.parametrize("values", [(-20, -20), (-20, -30, -5, 2)])
def test_negative_disparity_is_refused_in_every_layout(values, is_the_user_s):
    with pytest.raises(UserError, match="negative"):
        read_disparity(saved(stripes(*values, dtype=np.float32), "map.pfm"), is_the_user_s)


def test_a_marker_for_unknown_is_not_negative_disparity_and_unscaled_disparity_is_refused():
    assert np.isinf(read_disparity(saved(stripes(-1, -1, 9, dtype=np.float32), "map.pfm"), True)).mean() == 2 / 3
    with pytest.raises(UserError, match="another scale"):
        read_disparity(saved(stripes(0, 60, dtype=np.uint16)))
    with pytest.raises(UserError, match="another scale"):
        read_disparity(saved(stripes(5120, 9000, dtype=np.float32), "map.pfm"), True)
    assert read_disparity(saved(stripes(20, 30, dtype=np.float32), "map.tif")).mean() == 25


def test_pose_coordinates_from_0_to_1_are_refused():
    Path("pose.txt").write_text("0.4 0.5\n" * 18)
    with pytest.raises(UserError, match="from 0 to 1"):
        Pose(Path("pose.txt")).landmarks((128, 64), (256, 128))


@pytest.mark.parametrize("form", ["{} {}", "{},{},", '"{}";"{}"', "{},0;{},0", "{}.0\t{}.0"])
@pytest.mark.parametrize("header", ["", "row column\n", "# of 7.jpg\n\n"])
def test_a_pose_file_as_a_spreadsheet_saves_it(form, header):
    points = [[2 * index, index] for index in range(18)]
    Path("pose.txt").write_text(header + "\n".join(form.format(*each) for each in points))
    assert Pose(Path("pose.txt")).landmarks((128, 64), (128, 64)).tolist() == points


def test_a_pose_file_s_header_says_which_column_is_which():
    Path("pose.txt").write_text("point,x,y,score\n" + "".join(f"{index},5,9,0.8\n" for index in range(18)))
    assert Pose(Path("pose.txt")).landmarks((128, 64), (128, 64)).tolist() == [[9, 5]] * 18


POINTS = [[index + 2, 2 * index + 2, 0.9] for index in range(25)]


@pytest.mark.parametrize(
    ("name", "content", "right_hip"),
    [
        ("poses/0007_keypoints.json", {"people": [{"pose_keypoints_2d": np.ravel(POINTS).tolist()}]}, 9),
        ("poses/0007_keypoints.json", {"people": [{"pose_keypoints_2d": np.ravel(POINTS[:18]).tolist()}]}, 8),
        ("poses/0007.json", [{"keypoints": [each[:2] for each in POINTS[:17]], "keypoint_scores": [0.9] * 17}], 12),
        ("poses.json", [{"image_id": 7, "keypoints": np.ravel(POINTS[:17]).tolist(), "score": 1}], 12),
        ("poses.json", [{"image_id": "0007.jpg", "keypoints": np.ravel(POINTS[:17]).tolist()}], 12),
    ],
)
def test_poses_as_estimators_write_them(name, content, right_hip):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(json.dumps(content))
    (pose,) = find_poses([Shot(Path("anna/0007.jpg"), "anna")], Tree.of(Path()), None).values()
    assert pose.landmarks((128, 64), (128, 64))[8].tolist() == POINTS[right_hip][1::-1]


def test_youtube_vos_s_seen_and_unseen_scores():
    objects = [("dog", [(1, 0.5)]), ("dog", [(0.5, 0.5), (0.5, 0)]), ("yak", [(0.25, 0.75)]), ("yak", [])]
    assert metrics.by_category(objects, {"dog"}) == {
        "j_seen": 75,
        "f_seen": 37.5,
        "j_unseen": 25,
        "f_unseen": 75,
        "g": 53.125,
    }


@pytest.mark.parametrize(
    ("entry", "size"),
    [(b"\x01\x12\x00\x02\x00\x00\x00\x04top\0", (4, 6)), (b"\x01\x12\x00\x03\x00\x00\x00\x01\x00\x06\0\0", (6, 4))],
)
def test_mistyped_exif_tags(entry, size):
    resolution_as_text = b"\x01\x1a\x00\x02\x00\x00\x00\x04abc\0"
    exif = b"Exif\0\0MM\0*\0\0\0\x08\0\x02" + entry + resolution_as_text + b"\0\0\0\0"
    Image.new("RGB", (6, 4)).save("photo.jpg", exif=exif)
    assert read_rgb(Path("photo.jpg")).shape[:2] == image_size(Path("photo.jpg")) == size


def test_grey_gifs_need_not_hold_every_class():
    for at, file in enumerate(write_folder("d", 4, (0, 1, 2))):
        Image.fromarray(np.maximum(np.asarray(Image.open(file)), at % 3)).save(file.with_suffix(".gif"))
        file.unlink()
    scenes = task_of("gscnn", "d", "data.val_fraction=0").files["train"]
    assert [np.unique(each.read()[1]).tolist() for each in scenes] == [[0, 1, 2], [1, 2], [2], [0, 1, 2]]


def test_white_that_may_be_an_object_or_void_is_questioned():
    for at, values in enumerate([(0, 1), (0, 255), (0, 255), (0, 1, 255)]):
        write_scene(f"d/images/{at}.jpg", f"d/labels/{at}.png", values)
    with pytest.raises(UserError, match="Save all objects as 1"):
        task_of("gscnn").files["train"][0].read()


def test_the_names_in_yolo_s_yaml_are_a_class_list():
    write_folder("d", 3)
    Path("d/data.yaml").write_text("train: images\nnc: 3\nnames:\n  0: sky\n  1: meadow\n  2: lake\n")
    assert task_of("gscnn").classes.names == ("sky", "meadow", "lake")
