import logging
import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.io

from onecard.data.reid.people import identities_of
from onecard.messages import UserError
from tests.helpers import task_for
from tests.reid.files import write_folders, write_market, write_msmt, write_open_reid, write_person


def task_on(name, *overrides):
    return task_for("reid_1gpu", f"data.name={name}", "data.root=root", *overrides)


def counts(task):
    assert not task.file_problems()
    return {name: len(samples) for name, samples in task.splits().items()}


@pytest.mark.parametrize("place", ["root", "root/Market-1501-v15.09.15", "root/market1501/0001_c9 copy"])
def test_market_as_downloaded(cli, place):
    write_market(place)
    write_person(f"{place}/gt_bbox/0001_c1s1_000000_00.jpg", 1)
    write_person(f"{place}/query/0003_c2s1_000099_00.jpg.jpg", 3)
    result = cli("data", "--config", "reid_1gpu", "data.root=root", "--json")
    assert (result.json["splits"], result.json["problems"]) == ({"train": 12, "query": 3, "gallery": 8}, [])
    assert "2 distractors among them; 1 junk" in result.err
    assert "not comparable" in result.err
    assert {shot.camera for shot in task_on("market1501").people.train} == {"1", "2", "12"}


def test_a_damaged_image_is_named(cli):
    write_market("root")
    Path("root/query/0001_c1s1_000000_00.jpg").write_bytes(b"cut short")
    (problem,) = cli("data", "--config", "reid_1gpu", "data.root=root", "--json", status=2).json["problems"]
    assert "0001_c1s1_000000_00.jpg is damaged" in problem


def test_markets_real_names_under_both_protocols(samples, caplog):
    for table in (samples / "reid" / "market1501_names").glob("*.csv"):
        paths = [Path("root", row.partition(",")[2]) for row in table.read_text().split()]
        paths[0].parent.mkdir(parents=True)
        for path in [*paths, paths[0].with_name("Thumbs.db")]:
            path.touch()
    with caplog.at_level(logging.INFO, "onecard"):
        task = task_on("market1501")
        assert counts(task) == {"train": 12936, "query": 3368, "gallery": 15913}
    assert "2,798 distractors among them; 3,819 junk" in caplog.text
    assert "not comparable" not in caplog.text
    assert (len(task.train_set()), len(task.eval_set("val"))) == (51744, 1427)
    task.config.eval.protocol = "open_reid"
    assert counts(task) == {"train": 12936, "query": 16483, "gallery": 19281}


def test_open_reid_makes_every_test_image_a_query():
    write_open_reid("root/market1501")
    task = task_on("market1501")
    assert counts(task) == {"train": 6, "query": 6, "gallery": 9}
    assert (task.search("test").protocol, len(task.eval_set("test"))) == ("open_reid", 9)
    with pytest.raises(UserError, match="does not mark"):
        task_on("market1501", "eval.protocol=official").eval_set("test")


@pytest.mark.parametrize("folders", [("train", "test"), ("mask_train_v2", "mask_test_v2")])
def test_msmt17_keeps_identity_0_and_two_digit_cameras(folders):
    write_msmt("root/MSMT17", *folders)
    task = task_on("msmt17")
    assert counts(task) == {"train": 4, "query": 2, "gallery": 4}
    assert {shot.camera for shot in task.people.gallery} == {"11", "15"}
    assert identities_of(task.search("test").answerable()) == ["0", "1"]
    assert all(shot.path.is_file() for shot in task.people.train + task.people.gallery)


@pytest.mark.parametrize("boxes", ["detected", "labeled"])
def test_cuhk03_np_in_both_forms(boxes):
    names = [f"1_{person:03d}_{view}_0{view}.png" for person in (1, 2, 3) for view in (1, 2)]
    for kind in ("detected", "labeled"):
        write_market(f"root/cuhk03-np/{kind}")
        Path(f"lists/images_{kind}").mkdir(parents=True)
        columns = {"labels": [1, 1, 2, 2, 3, 3], "camId": [1, 2] * 3, "filelist": np.array(names, dtype=object)}
        numbers = {"train_idx": [1, 2], "query_idx": [3, 5], "gallery_idx": [4, 6]}
        scipy.io.savemat(f"lists/cuhk03_new_protocol_config_{kind}.mat", columns | numbers, oned_as="column")
    assert {shot.path.parts[2] for shot in task_on("cuhk03np", f"data.boxes={boxes}").people.train} == {boxes}
    query = task_on("cuhk03np", "data.root=lists", f"data.boxes={boxes}").people.query
    assert [(shot.path, shot.identity, shot.camera) for shot in query] == [
        (Path(f"lists/images_{boxes}", name), identity, "1") for name, identity in ((names[2], "2"), (names[4], "3"))
    ]


def test_layumis_folders_train_on_train_all():
    for part, people in {"train_all": "12", "train": "1", "val": "2", "query": "3", "gallery": ["-1", *"03"]}.items():
        write_folders(f"root/pytorch/{part}", people, ["x_c1s1_0.jpg", "x_c2s1_0.jpg"])
    assert counts(task_on("market1501")) == {"train": 4, "query": 2, "gallery": 4}


@pytest.mark.parametrize(
    ("names", "cameras"),
    [
        (["a.png", "c3f9.JPG", "pic1.png"], {None}),
        (["x_c1_0.png", "cam12-4.png", "Camera_03.png"], {"1", "12", "3"}),
        (["door/a.png", "door/b.png", "yard/a.png"], {"door", "yard"}),
    ],
)
def test_a_folder_for_each_identity_holds_whole_identities_out(names, cameras):
    write_folders("root/staff", ["Ann Lee", "Bo", "Çem", "Di", "Ed"], names)
    task = task_on("folder")
    assert counts(task) == {"train": 6, "query": 9, "gallery": 9, "val": 9}
    assert set(identities_of(task.people.train)).isdisjoint(identities_of(task.people.val))
    assert {shot.camera for shot in task.people.train} == cameras
    assert len(task.search("test").answerable()) == 9


def test_a_folders_own_splits_stand():
    for part, people in {"train": "abc", "val": "de", "test": "fghi"}.items():
        write_folders(f"root/{part}", people)
    assert counts(task_on("folder")) == {"train": 9, "query": 12, "gallery": 12, "val": 6}


def test_splits_are_not_taken_for_identities():
    write_folders("root", ["train", "query", "gallery"])
    with pytest.raises(UserError, match=r"(?s)holds no folder data.*Expected: <identity>"):
        task_on("folder").splits()


def test_validation_is_the_authors_unless_a_fraction_is_held_out(caplog, monkeypatch):
    monkeypatch.setattr("onecard.data.reid.protocols.PUBLISHED_VAL_IDENTITIES", 2)
    write_market("root")
    held = task_on("market1501", "data.val_fraction=0.5")
    assert set(held.eval_set("val").shots).isdisjoint(held.people.train)
    assert (len(held.people.train), "trained on" in caplog.text) == (6, False)
    assert identities_of(task_on("market1501").eval_set("val").shots) == ["10", "11"]
    assert "trained on" in caplog.text


def test_one_camera_is_explained_and_the_filter_can_be_turned_off():
    write_market("root", cameras=(1, 1, 1))
    with pytest.raises(UserError, match=r"own camera.*eval\.camera_filter=false"):
        task_on("market1501").eval_set("test")
    assert len(task_on("market1501", "eval.camera_filter=false").search("test").answerable()) == 2


def test_an_image_is_never_its_own_match():
    write_folders("root", "abcde", ["only.png"])
    with pytest.raises(UserError, match="no query's identity has another image"):
        task_on("folder", "eval.camera_filter=false").eval_set("test")


@pytest.mark.parametrize(
    ("write", "spoil", "message"),
    [
        (write_market, lambda: shutil.rmtree("root/query"), "0 queries and 8 gallery"),
        (write_open_reid, lambda: Path("root/meta.json").write_text("{"), "meta.json is not valid JSON"),
        (write_open_reid, lambda: Path("root/splits.json").write_text("[]"), "splits.json that fit together"),
        (write_open_reid, lambda: shutil.rmtree("root/images"), "not its images"),
        (write_msmt, lambda: Path("root/list_query.txt").write_text("\na.jpg 1"), "Line 2 of .*list_query.txt"),
        (Path.mkdir, lambda: (write_market("root/a"), write_market("root/b")), "several data sets"),
        (Path.mkdir, lambda: write_folders("root", "ab"), "set data.name=folder"),
        (Path.mkdir, lambda: Path("root/Market.zip").touch(), "Found: Market.zip"),
    ],
)
def test_a_faulty_data_set_is_explained(write, spoil, message):
    write(Path("root"))
    spoil()
    with pytest.raises(UserError, match=message):
        task_on("market1501").splits()


def test_identities_beside_a_val_folder_are_trained_on():
    write_folders("root", "abc")
    write_folders("root/valid", "yz")
    task = task_on("folder")
    sides = [{shot.identity for shot in part} for part in (task.people.train, task.people.val)]
    assert (sides, task.file_problems()) == ([set("abc"), set("yz")], [])


def test_a_picture_of_nobody_known_is_named():
    write_market("root")
    write_person("root/query/me.jpg", 1)
    assert "query/me.jpg: pictures without" in task_on("market1501").file_problems()[0]


def test_the_raw_cuhk03_is_said_not_to_be_read():
    Path("root").mkdir()
    Path("root/cuhk-03.mat").touch()
    with pytest.raises(UserError, match=r"cuhk03-np\.zip.*raw cuhk-03\.mat is not read"):
        task_on("cuhk03np").splits()


def test_duke_is_said_to_be_withdrawn(caplog):
    write_market("root")
    task_on("dukemtmc").splits()
    assert "withdrew" in caplog.text
