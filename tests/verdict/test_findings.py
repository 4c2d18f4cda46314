"""The files that `onecard eval` writes."""

import csv
import io
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from onecard.data.results import Results
from onecard.tasks.gscnn.task import GatedSCNNTask
from onecard.trainer.task.review import Review
from tests.gscnn.files import write_folder
from tests.helpers import task_for
from tests.points import Points, config_for
from tests.verdict.reviews import reviewed


def rows_of(content):
    return list(csv.reader(content.decode().splitlines()))


def test_the_confusion_matrix_has_the_truth_in_rows_and_names_as_text():
    write_folder("root", 2, values=(0, 1, 2, 255))  # stripes of 192 pixels
    task = task_for("gscnn_1gpu", "data.name=folder", "data.root=root", r"model.classes=['=1+1','$\frac{$','道,路']")
    review, metrics = reviewed(task, lambda inputs: (torch.tensor(inputs["truth"][0]).clip(0, 1)[None],) * 2)
    files, names = review.files(metrics), ["'=1+1", r"$\frac{$", "道,路"]
    header, *rows = rows_of(files["confusion.csv"])
    assert header[1:] == [row[0] for row in rows] == names
    assert [row[1:] for row in rows] == [["192", "0", "0"], ["0", "192", "0"], ["0", "192", "0"]]
    assert [float(row[1]) for row in rows_of(files["class_iou.csv"])[1:]] == [100, 50, 0]
    assert Image.open(io.BytesIO(files["confusion.png"])).format == "PNG"


def test_the_cmc_curve_passes_through_the_ranks_that_are_reported():
    task = task_for("reid_1gpu", "data.name=sample", "model.backbone=resnet10t")
    model, generator = task.build_model(), torch.Generator().manual_seed(0)
    width = model.embed_model.classifier.in_features
    review, metrics = reviewed(task, lambda inputs: torch.randn(1, width, generator=generator), "test", model)
    header, *rows = rows_of(review.files(metrics)["cmc.csv"])
    assert header == ["rank", "distance", "cascade"]
    for rank in (1, 5, 10):
        expected = [rank, metrics[f"rank{rank}"], metrics[f"cascade_rank{rank}"]]
        assert list(map(float, rows[rank - 1])) == pytest.approx(expected)
    assert np.mean([*review.by_sample().values.values()]) == pytest.approx(metrics["map"])
    assert review.constant_guess().value == pytest.approx(metrics["map"], rel=0.4)  # the features are random


class Pictured(Points):
    def pictures(self, inputs, outputs):
        return {"loss": np.full((4, 4, 3), min(255, round(100 * outputs["loss"][0].item())), np.uint8)}


def test_a_task_of_one_s_own_gets_its_worst_samples_and_no_file_of_the_user_s_is_replaced(cli):
    cli("train", *config_for(Pictured), "train.max_steps=1", "out=run")
    scores = cli("eval", "--config", "run", "--json").json
    assert scores.pop("published") is None
    out = Path("runs/eval_run_val")
    assert {name: float(value) for name, value in rows_of((out / "metrics.csv").read_bytes())[1:]} == scores
    losses = [float(loss) for _, loss in rows_of((out / "samples.csv").read_bytes())[1:]]
    assert (losses, np.mean(losses)) == (sorted(losses, reverse=True), pytest.approx(scores["loss"]))
    shades = [np.array(Image.open(path))[-1, 0, 0] for path in sorted(out.glob("worst_*.png"))]
    assert shades == [min(255, round(100 * loss)) for loss in losses[:6]]

    with Results(out) as predicted:  # as `predict` writes, into the same folder
        predicted.write("submission.zip", b"predicted")
    cli("eval", "--config", "run")
    assert (out / "submission.zip").read_bytes() == b"predicted"

    (out / "samples.csv").write_text("mine")
    again = cli("eval", "--config", "run", "--json")
    assert again.json["loss"] == scores["loss"]
    assert "would overwrite" in again.err
    assert (out / "samples.csv").read_text() == "mine"


class OtherOutputs(GatedSCNNTask):
    def infer(self, model, inputs):
        return {"maps": super().infer(model, inputs)}


def test_a_variant_with_other_outputs_is_not_reviewed_as_its_family():
    task = task_for("gscnn_1gpu", "data.name=sample", f"task={__name__}:OtherOutputs")
    assert type(task.start_review(None, task.eval_set("val"))) is Review
