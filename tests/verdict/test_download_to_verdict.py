"""Each family's whole way: archives, `prepare`, two seeds of training, `eval` and `compare`."""

import csv
import statistics
from pathlib import Path

import pytest
from PIL import Image

from onecard.trainer.task.finding import families
from tests.helpers import logged
from tests.test_families import RECIPES
from tests.verdict import archives

_DETECTOR = ("proposals.detector=untrained", "proposals.short_side=64")
# The archives, further settings, the metric that is the mean of samples.csv, and the field's own files.
WAYS = {
    "psmnet": (archives.sceneflow, (), "epe", ()),
    "dim": (archives.composition1k, (), "sad", ()),
    "reid": (archives.market1501, ("batch.size=8", "batch.replicas=2"), "map", ("cmc.csv", "cmc.png")),
    "fdgan": (archives.posed_market1501, ("batch.size=2",), "map", ("cmc.csv", "cmc.png")),
    "gscnn": (archives.cityscapes, (), "pixel_accuracy", ("class_iou.csv", "confusion.csv", "confusion.png")),
    "dmmnet": (archives.youtubevos, _DETECTOR, "j_and_f", ("objects.csv",)),
}


def test_every_family_has_a_way():
    assert sorted(WAYS) == families()


@pytest.mark.full
@pytest.mark.parametrize("name", WAYS)
def test_from_archives_to_a_comparison(cli, name):
    write, more, metric, own_files = WAYS[name]
    write()
    words = ("--config", RECIPES[name].preset, "data.root=root", "data.workers=0", *RECIPES[name].settings, *more)
    assert cli("prepare", *words, archives.DOWNLOADS, "--json").json["missing"] == []

    for seed in (1, 2):
        trained = cli("train", *words, "train.max_steps=1", f"seed={seed}", f"out=runs/seed{seed}")
        assert "No published figure is shown" in trained.out
        assert "After 1 steps" not in trained.err

    scored = cli("eval", "weights=runs/seed1", "--json")
    assert scored.json["published"] is None
    assert "the data or the protocol differ from the paper's" in scored.err
    (out,) = Path("runs").glob("eval_seed1_*")
    assert {"metrics.csv", "samples.csv", "worst_1.png", *own_files} <= {path.name for path in out.iterdir()}
    assert all(Image.open(path).convert("L").entropy() > 0.3 for path in out.glob("*.png"))
    _, *samples = csv.reader((out / "samples.csv").read_text(encoding="utf-8").splitlines())
    values = [float(value) for _, value in samples]
    assert values == sorted(values, reverse=metric in ("epe", "sad"))
    assert statistics.fmean(values) == pytest.approx(scored.json[metric], rel=1e-5)

    (row,) = cli("compare", *Path("runs").iterdir(), "--json").json
    assert (sorted(row["seeds"]), row["differs"], row["warnings"]) == ([1, 2], {}, [])
    lasts = [logged(run, "val")[-1] for run in row["runs"]]
    assert row["metrics"].keys() == {key for line in lasts for key in line} - {"step", "epoch"}
    both = [line[metric] for line in lasts]
    assert row["metrics"][metric] == {"mean": statistics.fmean(both), "std": statistics.stdev(both), "values": both}
    assert Image.open("runs/compare/curves.png").width > 800
