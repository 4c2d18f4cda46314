"""What is held out is unseen: its copies, the folders beside train/, and the lists that name it."""

from pathlib import Path

import numpy as np
import pytest
import skimage.data

from onecard.data.images import write_image
from tests.data.test_layouts import drawn, files_by_split, problems_of, splits_of, task_of, touch
from tests.reid.files import write_market
from tests.test_families import RECIPES

PAIRED = ["psmnet", "dim", "gscnn"]
COPIES = [
    "{0}_jpg.rf.{1}f3c9",
    "{0}_aug_{1}",
    "aug{1}_{0}",
    "{0}_rot{1}0_hflip",
    "{0} - Copy ({1})",
    "{0}_tile_0_{1}",
    "x_original_{0}.jpg_{1}b1f6c2e-1111-4222-8333-123456789abc",
]


@pytest.mark.parametrize("form", COPIES)
def test_copies_of_a_photograph_stay_on_one_side(form):
    photos = {form.format(f"yard{photo}", copy): photo for photo in range(40) for copy in range(3)}
    train, val = ({photos[name] for name in side} for side in (photos.keys() - drawn(photos), drawn(photos)))
    assert 0 < len(val) < 10
    assert train.isdisjoint(val)


def test_any_word_after_another_file_s_name_marks_a_copy_but_a_series_is_split():
    names = [f"yard{photo}{word}" for photo in range(40) for word in ("", "_sepia")]
    val = drawn(names)
    assert len({name.removesuffix("_sepia") for name in val}) == len(val) / 2
    assert 5 < len(drawn([f"{kind}_rot_{at}" for kind in "ab" for at in range(100)])) < 40


@pytest.mark.parametrize("name", [*PAIRED, "dmmnet"])
def test_every_family_keeps_copies_together_and_an_earlier_run_keeps_its_split(name):
    for stem in (f"yard{photo}_aug{copy}" for photo in range(12) for copy in range(3)):
        touch(name, f"{{}}/{stem}" if name == "dmmnet" else "{}", stem)
    assert len(val := splits_of(name)["val"]) == 3 * len({Path(each).stem[:-1] for each in val})
    earlier = task_of(name, "d", *["model.classes=2"] * (name == "gscnn"), split_by="name")
    assert {Path(each).stem for each in files_by_split(earlier)["val"]} == EARLIER[name == "dmmnet"]


EARLIER = (
    {"yard8_aug1", "yard0_aug0", "yard4_aug1", "yard8_aug0", "yard4_aug2"},
    {"yard6_aug0", "yard0_aug0", "yard8_aug0", "yard11_aug2", "yard4_aug2"},
)  # as commit 2ea5614 drew them


@pytest.mark.parametrize("name", [*PAIRED, "dmmnet"])
def test_a_folder_beside_train_is_not_trained_on(name, caplog):
    for folder in ("train", "Faces-50"):
        touch(name, f"{folder}/{{}}/{folder}1", *"abcd")
    words = "data.val_fraction=0", *["model.classes=2"] * (name == "gscnn")
    assert not any("Faces" in each for each in files_by_split(task_of(name, "d", *words))["train"])
    assert "Faces-50" in caplog.text
    assert len(files_by_split(task_of(name, "d", *words, split_by="name"))["train"]) == 8


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("val.txt", '"001"\n"004"\n'),
        ("val.txt", "001,2\n004,2\n"),
        ("val.txt", "# held out\n1\n\n4\n"),
        ("Valid.csv", ";file\n0;001.jpg\n1;004.jpg\n"),
        ("val.csv", "0,1\n1,4\n"),
        ("metadata.csv", "image_id,split\n001,valid\n004,valid\n" + "".join(f"00{each},train\n" for each in "0235")),
    ],
)
@pytest.mark.parametrize("name", [*PAIRED, "dmmnet", "reid"])
def test_a_list_as_people_save_it(name, file, text):
    for stem in (f"00{each}" for each in range(6)):
        touch(
            name,
            *(
                ("{}", stem)
                if name in PAIRED
                else (f"{{}}/{stem}".replace("{}/", "" if name == "reid" else "{}/"), "a")
            ),
        )
    Path("d", file).write_text(text)
    splits = splits_of(name)
    assert {Path(each).stem if name in PAIRED else Path(each).parent.name for each in splits["val"]} == {"001", "004"}
    assert len(splits["train"]) == 4


@pytest.mark.parametrize("name", ["reid", "fdgan"])
def test_identities_that_are_trained_on_do_not_choose_the_best_weights(name):
    write_market("d")
    tasks = task_of(name), task_of(name, "d", "data.val_fraction=0.5"), task_of(name, split_by="name")
    assert [task.best[0] for task in tasks] == ["step", "cascade_map", "cascade_map"]


def test_lists_leave_out_copies_and_what_they_do_not_name():
    touch("gscnn", "{}", "a", "a_flip", *"bcd")
    touch("gscnn", "test/{}", "z")
    Path("d/val.txt").write_text("a")
    assert {Path(each).stem for each in splits_of("gscnn")["train"]} == set("bcd")
    Path("d/train.txt").write_text("a\nb\nc")
    assert {Path(each).stem for each in splits_of("gscnn")["train"]} == set("bc")


def test_a_list_that_names_nothing_is_refused_and_a_stray_line_is_told(caplog):
    touch("gscnn", "{}", *"abcd")
    Path("d/val.txt").write_text("x\ny")
    assert "val.txt: a list for a split, but it names no sample" in problems_of("gscnn")
    Path("d/val.txt").write_text("y\na\nx")
    splits_of("gscnn")
    assert "name no sample here: x" in caplog.text


@pytest.mark.parametrize("name", [*PAIRED, "dmmnet", "reid"])
def test_a_mirrored_copy_under_another_name_is_noticed(name, caplog):
    for split in ("train", "val"):
        RECIPES[name].write(f"d/{split}", 2)
    images = [image for split in ("train", "val") for image, _ in task_of(name).labelled(split)]
    photo = skimage.data.chelsea()
    for at, image in enumerate(images):
        write_image(image, photo[20 * at : 20 * at + 64, 30 * at : 30 * at + 64])
    list(task_of(name).faults())
    assert "copies" not in caplog.text
    write_image(images[-1], np.fliplr(photo[:64, :64] // 2))
    list(task_of(name).faults())
    assert f"{images[-1]} and {images[0]}" in caplog.text
