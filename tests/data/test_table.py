"""Every data set is one table. Any file is in it or is named, and a user or a run can state it."""

import csv
import io
import json
import os
import random
import shutil
from itertools import product
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onecard.data.table import Table, picture_of
from onecard.data.tree import Tree
from onecard.messages import UserError
from onecard.trainer.task import remembering
from tests.data.test_formats import one_folder
from tests.data.test_layouts import problems_of, task_of
from tests.helpers import assert_same_run
from tests.reid.files import write_folders, write_person
from tests.test_families import RECIPES, every_family


def sides(task):
    return {picture_of(row): row["split"] for row in task.table.rows}


def entry(row):
    """What a list calls a sample."""
    return row["group"].rstrip("/")


def add_a_list(rng, rows, name):
    """In any format, under any name, anywhere."""
    held = {entry(row) for row in rng.sample(rows, 2)}
    splits = {entry(row): "test" if entry(row) in held else "train" for row in rows}
    listed = {split: [each for each in splits if splits[each] == split] for split in ("train", "test")}
    file, text = rng.choice(
        [
            (rng.choice(["test.txt", "my_test_ids.lst", "TestSet"]), "".join(f"{each} 1 2\n" for each in held)),
            ("folds.csv", "id;set\n" + "".join(f"{each};{split}\n" for each, split in splits.items())),
            ("protocol.json", json.dumps(listed)),
            ("records.json", json.dumps([{"subset": split, "id": each} for each, split in splits.items()])),
            ("setup.yaml", "".join(f"'{each}': {split}\n" for each, split in splits.items())),
        ]
    )
    (path := Path("d", rng.choice(["", "annotations", "meta/lists"]), file)).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path, lambda task: {entry(row) for row in task.table.of("test")} == held, True


def add_a_table(rng, rows, name):
    """Notes on the samples, which give no split."""
    names = rng.sample(sorted({entry(row) for row in rows}), 5)
    (path := Path("d", rng.choice(["quality.csv", "fold_3.txt", "test.txt"]))).write_text(
        "".join(f"{each * (1 + 9 * (path.stem == 'test'))},{rng.random():.3f}\n" for each in names)
    )
    return path, lambda task: False, False


def add_a_folder(rng, rows, name):
    folder = Path("d", rng.choice(["extra", "depth/raw", "valid", "drafts/2024/may/1"]))
    if rng.random() < 0.5:
        RECIPES[name].write(folder, 2)
        shutil.rmtree(folder / "proposals", ignore_errors=True)
    else:
        write_person(folder / rng.choice(["a.png", "0.png", "0_mask.png"]), 1)
        (folder / rng.choice(["b.heic", "b.xml", "b.bin"])).write_bytes(rng.randbytes(9))
    added = {path.relative_to("d").as_posix() for path in folder.rglob("*.*") if "poses" not in path.parts}

    def is_taken_in(task):
        trained = {cell for row in task.table.of("train") for cell in row.values()}
        return added <= task.table.used() and (folder.name != "valid" or trained.isdisjoint(added))

    return Path(folder.parts[1]), is_taken_in, False


def add_a_copy(rng, rows, name):
    """Of a whole sample, person or video, under an unrelated name."""
    group = rng.choice(rows)["group"]
    for row in (row for row in rows if row["group"] == group):
        for file in (row[column] for column in task_of(name).file_columns if column in row):
            copy = Path("d", file.replace(entry(row), "zebra", 1))
            copy.parent.mkdir(exist_ok=True)
            shutil.copy(Path("d", file), copy)

    def is_taken_in(task):
        return len({row["split"] for row in task.table.rows if row["group"] in (group, "zebra")} - {"unused"}) == 1

    return Path("zebra"), is_taken_in, True


@every_family
@pytest.mark.parametrize("add", [add_a_list, add_a_table, add_a_folder, add_a_copy])
def test_what_is_added_to_a_sound_data_set_is_taken_in_rightly_or_is_named(name, add):
    RECIPES[name].write("sound", 9)
    for seed in range(int(os.environ.get("ONECARD_TABLE_SEEDS", 3))):
        shutil.rmtree("d", ignore_errors=True)
        shutil.copytree("sound", "d")
        rows = task_of(name).table.rows
        path, is_taken_in, must_be = add(random.Random(f"{name} {seed}"), rows, name)
        try:
            problems = "\n".join((task := task_of(name, "d", "data.val_fraction=0.4")).file_problems())
        except UserError as error:
            problems = str(error)
        assert path.name in problems and not must_be if problems else is_taken_in(task), (seed, path, problems)


@every_family
def test_one_message_names_the_strays_and_its_own_remedy_lets_the_run_start(cli, name):
    RECIPES[name].write("d/train", 4)
    for file in ("README.md", "LICENSE", "train/Thumbs.db", "train.zip", "look.py"):
        Path("d", file).write_text("harmless")
    assert not problems_of(name)
    for file in ("odds/and [ends]/a/b/1.png", "license_plate.png"):
        write_person(Path("d", file), 1)
    for file in ("phone.HEIC", "val.zip", *(f"train/{index}.xml" for index in range(5))):
        Path("d", file).touch()
    said = cli("train", *RECIPES[name].words("d"), "out=run", status=2).err
    for words in (
        "9 file(s)",
        "b/1.png",
        "license_plate.png: pictures",
        ".heic files are not read",
        "val.zip: archives",
    ):
        assert words in said
    assert not Path("run").exists()
    assert not problems_of(name, said.rpartition("add: ")[2].strip().strip("'"))


def test_the_labels_that_the_user_names_rule_the_usual_ones_out():
    RECIPES["gscnn"].write("d/training", 4)
    for index in range(4):
        shutil.copy(
            f"d/training/labels/{index}.png",
            Path("d/training/1st_manual").mkdir(exist_ok=True) or f"d/training/1st_manual/{index}_manual1.png",
        )
    assert "0_manual1.png, training/1st_manual/1_manual1.png" in problems_of("gscnn")
    task = task_of("gscnn", "d", "data.labels=1st_manual")
    assert [row["labels"][-13:] for row in task.table.rows] == [f"{index}_manual1.png" for index in range(4)]
    assert not task.file_problems()


@every_family
def test_the_written_table_gives_the_same_samples_and_a_corrected_one_is_followed(cli, name):
    RECIPES[name].write("d", 6)
    Path("d/val.txt").write_text("\n".join({entry(row) for row in task_of(name).table.rows[-4:]}))
    first = cli("data", *RECIPES[name].words("d"), "out=a", "--json").json
    again = cli("data", *RECIPES[name].words("d"), f"data.table={first['table']}", "out=b", "--json").json
    for file in ("table", "sheet"):
        assert Path(again[file]).read_bytes() == Path(first[file]).read_bytes()

    # As a spreadsheet saves it in much of Europe, with the splits exchanged.
    rows = list(csv.reader(io.StringIO(Path(first["table"]).read_text("utf-8-sig"))))
    swapped = {"train": "Validation", "val": "", "split": "Split"}
    csv.writer(text := io.StringIO(), delimiter=";").writerows([swapped[split], *rest] for split, *rest in rows)
    Path("a/table.csv").write_text(corrected := text.getvalue(), newline="")
    other = {"train": "val", "val": "train"}
    assert sides(task_of(name, "d", "data.table=a/table.csv")) == {
        file: other[split] for file, split in sides(task_of(name)).items()
    }
    cli("data", *RECIPES[name].words("d"), "data.table=a/table.csv", "out=a")
    cli("data", *RECIPES[name].words("d"), "out=a")
    assert Path("a/table.1.csv").read_bytes() == corrected.encode()


def test_a_layout_that_nothing_knows_can_be_stated_and_its_groups_are_held_out_whole():
    for camera in "ab":
        write_folders("d", [f"cam_{camera}"], [f"{person:03}_{camera}.png" for person in range(20)])
    lines = [f"cam_{camera}\\{person:03}_{camera}.png,{person},{camera},,ok" for camera in "ab" for person in range(20)]
    Path("d/mine.csv").write_text("\n".join(["My people", "Image,Group,Camera,Split,Remarks", *lines]))
    task = task_of("reid", "d", "data.table=d/mine.csv")
    assert not task.file_problems()
    train, val = ({shot.identity for shot in part} for part in (task.people.train, task.people.val))
    assert (len(train | val), train & val, len(task.search("val").answerable())) == (20, set(), 2 * len(val))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("images/0.jpg,labels/0.png", "no header"),
        ("image,mask\nimages/0.jpg,labels/0.png", "unknown or repeated column mask"),
        ("split,image\ntuning,images/0.jpg", "tuning,images/0.jpg"),
        ("image,labels\nimages/0,5.jpg,labels/0.png", "no more cells"),
        ("image,labels\nd/images/0.jpg,labels/0.png", "not there: d/images/0.jpg.*start at data.root"),
        ("image,labels\nimages/0.jpg,", "no labels file for"),
    ],
)
def test_a_faulty_table_is_explained(text, words):
    RECIPES["gscnn"].write("d", 1)
    Path("mine.csv").write_text(text)
    with pytest.raises(UserError, match=words):
        task_of("gscnn", "d", "data.table=mine.csv")


NAMES = st.sampled_from(
    ["007", "1-2", "1e5", "=1+1", "-1", "TRUE", "@a", "'x", "#3", 'a,"b";c', "forêt", "a\nb", "e\u0301", "\udcff"]
)


@one_folder
@given(st.lists(st.tuples(NAMES, NAMES), min_size=1))
def test_names_stay_text_in_a_spreadsheet_and_come_back_unchanged(names):
    rows = [{"split": "val", "group": group, "image": f"{stem}.png"} for group, stem in names]
    Path("t.csv").write_bytes(Table(Path(), ["image"], ["group"], rows).as_csv())
    text = Path("t.csv").read_text("utf-8-sig", "surrogatepass")
    for _, group, image in list(csv.reader(io.StringIO(text)))[1:]:
        assert group[0] == "'"
        assert image[0].isalnum() or image.startswith("./")
    (table := Table(Path(), ["image"], ["group"], [])).read(
        Path("t.csv"), text, Tree(Path(), {"": [row["image"] for row in rows]}), ["val"]
    )
    assert table.rows == rows


def test_a_run_resumes_from_its_own_table(cli):
    RECIPES["reid"].write("d", 6)
    cli("data", *RECIPES["reid"].words("d"), "out=mine")
    train = ("train", *RECIPES["reid"].words("d"), "data.table=mine/table.csv", "batch.size=4", "batch.replicas=1")
    cli(*train, "train.max_steps=2", "out=straight")
    cli(*train, "train.max_steps=1", "out=run")
    shutil.rmtree("mine")
    write_folders("d", ["00", "new"])
    Path("d/val.txt").write_text("0\n1\n2")
    assert "6 file(s), such as 00/a.png, are not in" in cli(*train, "train.max_steps=2", "out=run", "--resume").err
    assert_same_run("run", "straight")


@pytest.mark.parametrize("name", ["psmnet", "dim", "gscnn", "dmmnet", "reid"])
@pytest.mark.parametrize(("first", "later"), [("train", "val"), ("train", "test"), ("val", "test")])
def test_a_copy_of_a_held_out_file_is_taken_out_but_not_from_a_stored_run(name, first, later, caplog):
    for split in ("train", "val", "test"):
        RECIPES[name].write(f"d/{split}", 2)
    before = sides(task_of(name))
    one, other = (max(file for file in before if file.startswith(split)) for split in (first, later))
    shutil.copy(f"d/{other}", f"d/{one}")
    assert sides(task_of(name)) == before | {one: "unused"}
    assert sides(task_of(name, split_by="source")) == before
    assert "will flatter" in caplog.text


def test_a_validation_that_is_a_copy_of_all_training_is_refused():
    RECIPES["gscnn"].write("d/train", 3)
    shutil.copytree("d/train", "d/val")
    assert "All training pictures" in problems_of("gscnn")


@pytest.mark.parametrize(("query", "gallery"), [("a.png", "b.png"), ("c1_a.png", "c2_b.png")])
def test_a_query_s_own_copy_is_no_match(query, gallery):
    write_folders("d/train", "ab")
    for person in "cd":
        write_folders("d/query", person, [query])
        write_folders("d/gallery", person, [gallery])
    shutil.copy(f"d/query/c/{query}", f"d/gallery/c/{gallery}")
    assert [shot.identity for shot in task_of("reid").search("test").answerable()] == ["d"]


def test_a_file_is_read_again_only_if_it_has_changed(monkeypatch):
    for name, text in {"a": "same", "b": "same", "c": "else", "d": "its own size"}.items():
        Path(name).write_text(text)
    digest, read = remembering._digest, []
    monkeypatch.setattr(remembering, "_digest", lambda file: read.append(file.name) or digest(file))
    assert remembering.twins_among(Path(), "abcd") == {"a": "a", "b": "a"}
    Path("b").write_text("else")
    os.utime("b", (1, 1))
    assert remembering.twins_among(Path(), "abcd") == {"b": "b", "c": "b"}
    assert read == list("abcb")


def test_a_run_keeps_its_table_from_data_and_eval_scores_on_its_split(cli):
    RECIPES["reid"].write("d", 6)
    words = (*RECIPES["reid"].words("d"), "batch.size=4", "batch.replicas=1", "out=run")
    cli("train", *words, "train.max_steps=1")
    table, scores = Path("run/table.csv").read_bytes(), cli("eval", "weights=run", "--json").json
    trained = sorted({row["group"] for row in task_of("reid").table.of("train")})
    Path("d/val.txt").write_text("\n".join(trained[:3]))
    assert not cli("data", *words, "--json").json["table"].startswith("run/")
    assert Path("run/table.csv").read_bytes() == table
    again = cli("eval", "weights=run", "--json")
    assert (again.json, "split has changed" in again.err) == (scores, True)


def test_a_composite_whose_foreground_is_held_out_is_not_trained_on():
    for split in ("train", "val"):
        for name in "ab":
            for folder, file in (("fg", name), ("alpha", name), ("merged", f"{name}_0")):
                write_person(Path("d", split, folder, f"{file}.png"), f"{split}{name}")
    shutil.copy("d/val/fg/a.png", "d/train/fg/b.png")
    assert sides(task_of("dim"))["train/merged/b_0.png"] == "unused"
    assert sides(task_of("dim"))["train/merged/a_0.png"] == "train"


@pytest.mark.parametrize("path", ["{place}/{person:04}/{shot}.png", "{place}/person{person}_{shot}.png"])
def test_places_are_not_taken_for_people(path):
    for place, person, shot in product(["door", "hall", "yard"], range(5), range(2)):
        write_person(Path("d", path.format(place=place, person=person, shot=shot)), person)
    assert "Give each person a folder" in problems_of("reid")
