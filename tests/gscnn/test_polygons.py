"""Labels as annotation tools export them."""

import base64
import json
from pathlib import Path

import numpy as np
import pytest
from pycocotools import mask

from onecard.data.images import encoded, write_image
from onecard.data.segmentation.classes import IGNORE
from onecard.messages import UserError
from tests.data.test_layouts import task_of
from tests.dim.files import photo

SIZE = (20, 30)
BOX = np.zeros(SIZE, bool)
BOX[4:10, 6:16] = True


def write_coco(file, images, outline):
    """Each image is all grass, with a pond that is listed first."""
    whole, entries, shapes = [[0, 0, 30, 0, 30, 20, 0, 20]], [], []
    for number, (path, name) in enumerate(images.items()):
        write_image(Path("d", path), photo([number, *file.encode()], SIZE))
        entries.append({"id": number, "file_name": name, "height": 20, "width": 30})
        shapes.append({"image_id": number, "category_id": 7, "area": 60, "segmentation": outline})
        shapes += [{"image_id": number, "category_id": 2, "area": 600, "segmentation": whole}] * (number == 0)
    classes = [{"id": 0, "name": "all"}, {"id": 7, "name": "pond"}, {"id": 2, "name": "grass"}]
    Path("d", file).parent.mkdir(exist_ok=True)
    Path("d", file).write_text(json.dumps({"images": entries, "annotations": shapes, "categories": classes}))


@pytest.mark.parametrize(
    "outline",
    [
        [[6, 4, 16, 4, 16, 10, 6, 10]],
        [[6, 4, 11, 4, 11, 10, 6, 10], [11, 4, 16, 4, 16, 10, 11, 10]],
        {"size": SIZE, "counts": [124, *[6, 14] * 9, 6, 290]},
        {"size": SIZE, "counts": mask.encode(np.asfortranarray(BOX))["counts"].decode()},
    ],
)
@pytest.mark.parametrize(
    ("file", "image", "name"),
    [
        ("{}/_annotations.coco.json", "{}/{}.jpg", "{1}.jpg"),
        ("annotations/instances_{}2017.json", "{}2017/{}.jpg", "{1}.jpg"),
        ("{}.json", "photos/{}{}.jpg", "C:\\upload\\{}{}.jpg"),
    ],
)
def test_coco_s_polygons_and_run_lengths(outline, file, image, name):
    for split, count in (("train", 3), ("valid", 2)):
        write_coco(
            file.format(split), {image.format(split, at): name.format(split, at) for at in range(count)}, outline
        )
    task = task_of("gscnn")
    assert (task.classes.names, task.file_problems()) == (("background", "grass", "pond"), [])
    assert {split: len(scenes) for split, scenes in task.files.items()} == {"train": 3, "val": 2}
    for scene, ground in zip(task.files["val"], (1, 0), strict=True):
        np.testing.assert_array_equal(scene.read()[1], np.where(BOX, 2, ground))


def test_boxes_alone_are_refused():
    write_coco("result.json", {"0.jpg": "0.jpg"}, [])
    with pytest.raises(UserError, match="only a box"):
        task_of("gscnn").files["train"][0].read()


def edited_coco(change, outline=((6, 4, 16, 4, 16, 10, 6, 10),)):
    write_coco("a.json", {"0.JPG": "0.jpg", "Mu\u0308ller.jpg": "Müller.jpg"}, outline)
    change(content := json.loads(Path("d/a.json").read_text()))
    Path("d/a.json").write_text(json.dumps(content))
    return task_of("gscnn", "d", "data.val_fraction=0")


def test_ids_may_be_text_and_names_spelt_as_other_systems_do():
    task = edited_coco(lambda coco: [each.update(image_id=str(each["image_id"])) for each in coco["annotations"]])
    assert [(scene.read()[1] == 2).sum() for scene in task.files["train"]] == [BOX.sum()] * 2


def test_repeated_ids_and_points_from_0_to_1_are_refused():
    with pytest.raises(UserError, match=r"a\.json.*several images have one id"):
        edited_coco(lambda coco: coco["images"][1].update(id=0)).table.of("train")
    with pytest.raises(UserError, match=r"a\.json.*several images have one file_name"):
        edited_coco(lambda coco: coco["images"][1].update(file_name="0.JPG")).table.of("train")
    with pytest.raises(UserError, match="must be in pixels"):
        edited_coco(len, [[0.1, 0.1, 0.9, 0.1, 0.9, 0.9]]).files["train"][1].read()


@pytest.mark.parametrize("right", [16, 20])
def test_an_image_in_two_files_is_held_out_and_must_have_the_same_shapes(right):
    write_coco("train.json", {"0.jpg": "0.jpg", "1.jpg": "1.jpg"}, [[6, 4, 16, 4, 16, 10]])
    write_coco("val.json", {"2.jpg": "2.jpg", "1.jpg": "1.jpg"}, [[6, 4, right, 4, 16, 10]])
    task = task_of("gscnn")
    assert [row["image"] for row in task.table.of("train")] == ["0.jpg"]
    assert ("different shapes" in "".join(task.file_problems())) == (right != 16)


def write_labelme(*shapes, place="{}.json"):
    for index in range(2):
        write_image(Path(f"d/{index}.jpg"), photo(index, SIZE))
        Path("d", place.format(index)).parent.mkdir(exist_ok=True)
        Path("d", place.format(index)).write_text(json.dumps({"shapes": shapes, "imageHeight": 20, "imageWidth": 30}))


@pytest.mark.parametrize("place", ["{}.json", "annotations/{}.json"])
@pytest.mark.parametrize(
    "shape",
    [
        {"points": [[6, 4], [15, 4], [15, 9], [6, 9]]},
        {"shape_type": "rectangle", "points": [[15, 9], [6, 4]]},
        {
            "shape_type": "mask",
            "points": [[6, 4], [15, 9]],
            "mask": base64.b64encode(encoded(np.ones((6, 10), np.uint8), ".png")).decode(),
        },
    ],
)
def test_labelme_s_shapes(shape, place):
    write_labelme({"label": "pond"} | shape, place=place)
    task = task_of("gscnn")
    assert (task.classes.names, task.file_problems()) == (("background", "pond"), [])
    np.testing.assert_array_equal(task.files["train"][0].read()[1], BOX)


def test_labelme_s_list_orders_the_classes_and_its_void_is_ignored():
    write_labelme(
        {"label": "ant", "shape_type": "circle", "points": [[5, 5], [5, 8]]},
        {"label": "crack", "shape_type": "linestrip", "points": [[20, 0], [20, 19]]},
        {"label": "__ignore__", "shape_type": "point", "points": [[5, 18]]},
    )
    Path("d/labels.txt").write_text("__ignore__\n_background_\ncrack\nunseen\nant\n")
    task = task_of("gscnn")
    assert task.classes.names == ("_background_", "crack", "unseen", "ant")
    assert task.files["train"][0].read()[1][[5, 5, 5, 5, 18], [7, 10, 17, 28, 5]].tolist() == [3, 0, 1, 0, IGNORE]
