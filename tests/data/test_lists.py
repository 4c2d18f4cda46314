"""A list holds out the samples that it names and no others, and what only looks like a list changes nothing."""

import json
import zipfile
from pathlib import Path

import pytest

from onecard.data.table import picture_of
from tests.data.test_layouts import problems_of, task_of
from tests.gscnn.files import write_folder
from tests.test_families import RECIPES

NAMES = [f"{number}.jpg" for number in range(8)]


def split_of(name, split):
    return {picture_of(row) for row in task_of(name).table.of(split)}


def beside_eight_scenes(files):
    write_folder("d", 8)
    for name, content in files.items():
        Path("d", name).parent.mkdir(parents=True, exist_ok=True)
        Path("d", name).write_text(content if isinstance(content, str) else json.dumps(content))


@pytest.mark.parametrize("name", ["psmnet", "dim", "gscnn"])
@pytest.mark.parametrize("start", ["", "/home/ann/d/", "C:\\sets\\"])
@pytest.mark.parametrize("with_partners", [False, True])
def test_a_whole_path_tells_files_of_one_name_apart(name, start, with_partners):
    for site in ("north", "south", "east"):
        RECIPES[name].write(f"d/{site}", 3)
    table = task_of(name).table
    row = next(row for row in table.rows if "south" in picture_of(row))
    files = [row[column] for column in table.files if column in row][: None if with_partners else 1]
    Path("d/test.txt").write_text(" ".join(start + each for each in files))
    assert (split_of(name, "test"), problems_of(name)) == ({picture_of(row)}, "")


def test_a_list_takes_a_file_out_of_train_though_val_has_one_of_its_name():
    for split in ("train", "val"):
        write_folder(f"d/{split}", 3)
    Path("d/val.txt").write_text("train/images/0.jpg")
    assert split_of("gscnn", "train") == {"train/images/1.jpg", "train/images/2.jpg"}


@pytest.mark.parametrize(
    "files",
    [
        {"split.txt": "".join(f"{each} {'test' if each < '2' else 'train'}\n" for each in NAMES)},
        {"splits_final.json": [{"train": NAMES[2:], "test": NAMES[:2]}]},
        {"test.md": "0\n1"},
        {"possums_test.txt": "0.JPG\n1.jpg"},
        {
            "test.json": {
                "images": [{"id": 5 + at, "file_name": NAMES[at]} for at in (0, 1)],
                "annotations": [{"id": 1}],
            }
        },
    ],
)
def test_more_forms_of_a_list(files):
    beside_eight_scenes(files)
    assert (split_of("gscnn", "test"), problems_of("gscnn")) == ({"images/0.jpg", "images/1.jpg"}, "")


@pytest.mark.parametrize(
    "files",
    [
        {"eval.py": "batch = 4\nseed = 0\n"},
        {"train.md5": "abc  images/0.jpg\n"},
        {"README.md": "| image | split |\n| 0.jpg | train |\n| 1.jpg | train |"},
        {"requirements.txt": "torch\nnumpy\npillow"},
    ],
)
def test_code_and_notes_are_no_lists(files):
    beside_eight_scenes(files)
    task = task_of("gscnn", "d", "data.val_fraction=0")
    assert (len(task.table.of("train")), task.classes.names, task.file_problems()) == (8, ("0", "1", "2"), [])


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"val_metrics.csv": "epoch,miou\n0,0.25\n1,0.35"}, "epochs or classes"),
        ({"val.txt": "cat 0\ndog 1"}, "epochs or classes"),
        ({"split.csv": "image,split\n0.jpg,val\n1.jpg,val\n2.jpg,test_public"}, "[test_public] in place of a split"),
        ({"train.csv": "image,is_valid\n" + "\n".join(f"{each},{each < '2'}" for each in NAMES)}, "other splits"),
        ({"train.csv": "image,kind\n0.jpg,scratch\n1.jpg,dent"}, "an annotation"),
        ({"fold0/val.txt": "0\n1", "fold1/val.txt": "2\n3"}, "another fold than fold0/val.txt"),
    ],
)
def test_what_may_or_may_not_be_a_list_stops_the_run(files, words):
    beside_eight_scenes(files)
    assert words in problems_of("gscnn")
    assert max(files) in problems_of("gscnn")


@pytest.mark.parametrize(("member", "is_unpacked"), [("images/0.jpg", True), ("images/new.jpg", False)])
def test_an_archive_is_harmless_only_if_its_images_are_there(member, is_unpacked):
    write_folder("d", 3)
    with zipfile.ZipFile("d/images.zip", "w") as archive:
        archive.writestr(member, "pixels")
    assert ("images.zip" not in problems_of("gscnn")) == is_unpacked


def test_what_a_benchmark_would_bring_along_is_questioned_in_other_data():
    RECIPES["reid"].write("d", 6)
    Path("d/list_train.txt").write_text("\n".join(f"{person}/a.png {person}" for person in range(6)))
    assert problems_of("reid") == ""
    Path("d/list_val.txt").write_text("ann\nbob")
    assert "list_val.txt" in problems_of("reid")
