"""Nothing of the user's is lost, what they type stays, and a score is of what it claims."""

import csv
import os
import shutil
import signal
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

from onecard.config.schema import Kind, kinds_of
from onecard.data.files import written_atomically
from onecard.data.images import write_image
from onecard.data.results import Results
from onecard.messages import UserError
from onecard.trainer.run_folder import claimed
from onecard.trainer.setup import prepare
from onecard.trainer.task.finding import find_task
from tests import released
from tests.dmmnet import files as dmmnet
from tests.helpers import checkpoint, logged, start
from tests.standin import CONFIG
from tests.test_families import RECIPES

TRAIN = ("train", "--config", CONFIG, "data.workers=0")
PEOPLE = ("train", "--config", Path(__file__).with_name("people.yaml"))


def test_the_user_s_own_config_stays_in_the_run_s_folder(cli):
    Path("exp").mkdir()
    Path("exp/config.yaml").write_text(text := f"# my notes\nbase: {CONFIG}\n")
    cli("train", "--config", "exp/config.yaml", "out=exp", "train.max_steps=1", "optim.lr=0.5")
    cli("train", "--config", "exp", "--resume", "train.max_steps=2")
    assert Path("exp/config.yaml").read_text() == text


def test_an_earlier_run_s_metrics_and_notes_are_set_aside(cli):
    cli(*TRAIN, "out=run", "train.max_steps=2")
    before = Path("run/metrics.jsonl").read_bytes()
    for file in Path("run").glob("*.pt"):
        file.unlink()
    cli(*TRAIN, "out=run", "train.max_steps=1")
    assert Path("run/metrics.1.jsonl").read_bytes() == before
    for name, line in (("metrics.jsonl", '{"note": "no step"}\n'), ("config.yaml", "# my notes\n")):
        with Path("run", name).open("a") as file:
            file.write(line)
    cli("train", "--config", "run", "--resume", "train.max_steps=2")
    assert "no step" in Path("run/metrics.jsonl").read_text()
    assert "my notes" in Path("run/config.2.yaml").read_text()


def test_a_copy_of_a_run_leaves_the_original_alone(cli):
    cli(*TRAIN, "out=run", "train.max_steps=1")
    shutil.copytree("run", "copy", ignore=shutil.ignore_patterns("*.jsonl"))
    Path("mine.yaml").write_text("base: copy\n")
    for config in ("copy/config.yaml", "mine.yaml"):
        cli("train", "--config", config, "--resume", "train.max_steps=2")
    assert [checkpoint(each)["step"] for each in ("run", "copy", "runs/mine_sample")] == [1, 2, 2]


def test_the_folder_is_held_before_planning(cli, monkeypatch):
    def plan_run(*_):
        with claimed(None, "standin_sample", resume=False) as second:
            assert second.name == "standin_sample_2"
        with claimed("runs/standin_sample", "", resume=True):
            pass

    monkeypatch.setattr("onecard.train.plan_run", plan_run)
    assert "Another run is using" in cli(*TRAIN, status=2).err


@pytest.mark.full
def test_a_run_goes_on_after_its_weights_went_its_data_moved_and_files_came_and_went(cli):
    released.write_people()
    cli(*PEOPLE, "out=first", "train.max_steps=1")
    cli(*PEOPLE, "out=second", "weights=first", "train.max_steps=1")
    held = checkpoint("second")["held_out"]
    shutil.rmtree("first")
    Path("second").rename("third")
    Path("people").rename("moved")
    Path(next(each for each in Path("moved").iterdir() if each.name not in held), "a.png").unlink()
    RECIPES["reid"].write("more", 20)
    for person in range(12, 20):
        Path(f"more/{person}").rename(f"moved/{person}")
    said = cli("train", "--config", "third", "--resume", "train.max_steps=2", "data.root=moved").err
    assert "data.root was people and is now moved" in said
    assert "training samples and now has" in said
    assert "24 file(s), such as 12/a.png, are not in the run's table" in said
    assert checkpoint("third")["held_out"] == held
    assert cli("eval", "weights=third", "--json").json["valid_queries"] == 3 * len(held)
    assert "may score samples that it saw" in cli("eval", "weights=third", "data.val_fraction=0.5").err


@pytest.mark.parametrize(
    ("task", "key"),
    [("dmmnet", "proposals.folder"), ("fdgan", "poses.source"), ("reid", "eval.cascade"), ("gscnn", "eval.scales")],
)
def test_the_schema_says_what_a_resumed_run_may_not_change(task, key):
    kinds = kinds_of(find_task(task).schema)
    assert kinds[key] in (Kind.RESULT, Kind.PATH)
    assert {kinds[each] for each in ("data.workers", "data.split", "memory.card")} == {Kind.FREE}


def test_scores_of_another_kind_cannot_follow_in_one_run(cli):
    released.write_people()
    cli(*PEOPLE, "out=run", "train.max_steps=1")
    assert "eval.cascade was 100" in cli(*PEOPLE, "out=run", "--resume", "eval.cascade=0", status=2).err


@pytest.mark.full
def test_weights_carry_their_classes_and_their_scale(cli):
    recipe = RECIPES["gscnn"]
    recipe.write("d", 3)
    Path("d/classes.txt").write_text("sky\ncat\ndog\n")
    cli("train", *recipe.words("d"), "data.resize=0.5", "train.max_steps=1", "batch.replicas=1", "out=run")
    scores = cli("eval", "weights=run", "--json").json
    Path("d/classes.txt").write_text("dog\nsky\ncat\n")
    for file in Path("d/labels").iterdir():
        labels = np.asarray(Image.open(file))
        write_image(file, np.where(labels < 3, (labels + 1) % 3, labels))
    named = cli("eval", *recipe.words("d"), "weights=run", "--json")
    assert (named.json, "another order" in named.err) == (scores, True)
    assert cli("eval", "weights=run", "model.classes=[dog,sky,cat]", "--json").json == pytest.approx(scores)


def test_proposals_of_another_detector_are_not_served(cli, monkeypatch):
    monkeypatch.setattr("onecard.tasks.dmmnet.detection.Detecting.__call__", lambda *_: dmmnet.detections(2))
    dmmnet.write_folder("d", 2)
    shutil.rmtree("d/proposals")
    words = RECIPES["dmmnet"].words("d")
    cli("prepare", *words, "proposals.detector=untrained")
    assert "made with proposals.detector=untrained" in cli("prepare", *words, status=2).err
    assert "made with" in cli("data", *words, "proposals.short_side=400", status=2).err


def test_the_online_recipe_feeds_back_from_its_second_epoch_with_adam_s_state():
    config = prepare("dmmnet_online_1gpu", [], "plan").config
    assert (config.model.feedback_epoch, config.optim.restore) == (1, True)


def test_results_replace_only_their_own_earlier_files():
    def predict(*names):
        with Results(Path()) as results:
            for name in names:
                results.write(name, os.urandom(8), of=name[0] * (name[0] in "ab"))

    Path("c.png").write_bytes(b"the truth")
    with pytest.raises(UserError, match=r"overwrite c\.png"):
        predict("c.png")
    predict("a.png", "a_trimap.png", "b.png", "ranked/x.png", "ranked/edited.png")
    Path("ranked/edited.png").write_bytes(b"by hand")
    predict("a.png", "ranked/y.png")
    assert {each.name for each in Path().rglob("*.png")} == {"a.png", "b.png", "c.png", "y.png", "edited.png"}


def test_odd_file_names_are_files_and_never_formulas(cli):
    released.write_people()
    cli(*PEOPLE, "out=run", "train.max_steps=1")
    names = ("id=3.jpg", "=1+1.jpg", "@a.jpg", "road_edges.jpg")
    for name in names:
        write_image(Path(name), np.zeros((8, 8, 3), np.uint8))
    cli("predict", "weights=run", *names)
    cells = {
        cell
        for row in list(csv.reader(Path("predictions/ranking.csv").read_text().splitlines()))[1:]
        for cell in row[::2]
    }
    assert cells == {"id=3.jpg", "./=1+1.jpg", "./@a.jpg", "road_edges.jpg"}


@pytest.mark.parametrize("name", ["2024_01_05", "2024-01-05", "007", "1e3", "1.10", "12:30", "no"])
def test_names_stay_as_they_were_typed(name):
    Path(name.replace(":", "")).mkdir()
    Path("mine.yaml").write_text(f"base: gscnn_1gpu\nout: {name}\nmodel:\n  classes: [{name}, other]\n")
    config = prepare("mine.yaml", [], "plan").config
    assert (config.out, config.model.classes) == (name, [name, "other"])
    assert prepare("gscnn_1gpu", [f"model.classes=[{name},other]"], "plan").config.model.classes == [name, "other"]


def test_an_interpolation_sees_the_command_line():
    Path("mine.yaml").write_text("base: reid_1gpu\nout: runs/seed_${seed}\n")
    assert prepare("mine.yaml", ["seed=3"], "plan").config.out == "runs/seed_3"


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("batch.size=100000000", "at most 65,536"),
        ("batch.size=60000", "beyond the limit"),
        ("data.crop=[160000,160000]", "at most 8192"),
        ("data.root=" + "x" * 5000, "shorter path"),
    ],
    ids=range(4),
)
def test_what_is_beyond_a_limit_is_refused(cli, word, message):
    assert message in cli("plan", "--config", "psmnet_1gpu", word, status=2).err


def test_a_mask_that_is_a_pixel_narrower_is_predicted(cli):
    dmmnet.write_folder("d", 1)
    for file in Path("d/masks/video0").iterdir():
        Image.open(file).crop((0, 0, dmmnet.WIDTH - 1, dmmnet.HEIGHT)).save(file)
    setup = prepare("dmmnet_1gpu", dmmnet.TINY, "plan")
    torch.save(setup.build_model().state_dict(), "weights.pt")
    assert "by a pixel" in cli("predict", "--config", "dmmnet_1gpu", *dmmnet.TINY, "weights=weights.pt", "d").err


def test_a_reader_never_finds_the_checkpoint_missing():
    path, misses, done = Path("last.pt"), [], threading.Event()
    path.write_bytes(b"0")

    def watch():
        while not done.is_set():
            misses.extend([1] * (not path.exists()))

    (watcher := threading.Thread(target=watch)).start()
    for step in range(40):
        with written_atomically(path, keep_as="previous.pt", durable=False) as file:
            file.write(b"%d" % step)
    done.set()
    watcher.join()
    assert (misses, Path("previous.pt").read_bytes()) == ([], b"38")


def close_the_terminal(process):
    process.stdout.close()
    os.killpg(process.pid, signal.SIGHUP)


@pytest.mark.full
@pytest.mark.skipif(os.name == "nt", reason="Windows has neither signal")
@pytest.mark.parametrize(
    ("stop", "status"),
    [(close_the_terminal, 129), (lambda process: psutil.Process(process.pid).children()[0].kill(), 2)],
)
def test_the_steps_done_are_saved(stop, status, request):
    request.addfinalizer(partial(signal.signal, signal.SIGHUP, signal.signal(signal.SIGHUP, signal.SIG_DFL)))  # nohup
    process = start(
        "-m",
        "onecard",
        *TRAIN,
        "data.workers=1",
        "data.train=100000",
        "train.save_every=100000",
        "out=run",
        "device=cpu",
    )
    try:
        while not (Path("run/metrics.jsonl").exists() and Path("run/metrics.jsonl").stat().st_size > 1000):
            assert process.poll() is None
            time.sleep(0.1)
        stop(process)
        assert process.wait(60) in (status, 120)  # Python's own, when it cannot flush
    finally:
        process.kill()
    assert checkpoint("run")["step"] == logged("run", "train")[-1]["step"]


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such limit")
def test_a_limit_on_a_file_s_size(cli):
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, before[1]))
    try:
        said = cli(*TRAIN, "train.max_steps=1", status=2).err
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert "limit on a file's size" in said
