"""Segmentation's confusion matrix, and what follows from it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from onecard.data.charts import chart, csv_bytes, label
from onecard.data.images import Array
from onecard.data.segmentation.classes import IGNORE, metric_name
from onecard.trainer.task import Guess, Inputs, Ranked, Review

_MOST_DRAWN = 40  # classes in a chart; the tables have all


class Confusion(NamedTuple):
    """The cells of one image's confusion matrix that are not zero."""

    true: Array
    predicted: Array
    pixels: Array


class SegmentationReview(Review[Confusion]):
    def observe(self, inputs: Inputs, outputs: Any, records: list[Any]) -> list[Confusion]:
        truth, count = inputs["truth"][0], len(self.task.classes)
        valid = truth != IGNORE
        cells = truth[valid].astype(np.int64) * count + outputs[0][0].numpy()[valid]
        present, pixels = np.unique(cells, return_counts=True)
        return [Confusion(present // count, present % count, pixels)]

    def constant_guess(self) -> Guess | None:
        true = self._pixels("true")
        if not true.any():
            return None
        # Only the commonest class has an IoU then, which is its share of the pixels.
        miou = 100 * true.max() / true.sum() / np.count_nonzero(true)
        return Guess(f"predicting {self.task.classes.names[true.argmax()]} everywhere", "miou", float(miou), "max")

    def never_predicted(self) -> Sequence[str]:
        unused = (self._pixels("true") > 0) & (self._pixels("predicted") == 0)
        return [self.task.classes.names[index] for index in np.flatnonzero(unused)]

    def by_sample(self) -> Ranked:
        shares = {
            index: 100 * float(note.pixels[note.true == note.predicted].sum() / note.pixels.sum())
            for index, note in enumerate(self.notes)
            if len(note.pixels)
        }
        return Ranked("pixel_accuracy", "max", shares)

    def files(self, metrics: Mapping[str, float]) -> dict[str, bytes]:
        true, predicted = self._pixels("true"), self._pixels("predicted")
        if not len(seen := np.flatnonzero(true + predicted)):
            return {}
        matrix = np.zeros((len(seen), len(seen)), np.int64)
        for note in self.notes:
            matrix[seen.searchsorted(note.true), seen.searchsorted(note.predicted)] += note.pixels
        names = [self.task.classes.names[index] for index in seen]
        ious = [metrics.get(f"iou_{metric_name(name)}") for name in names]
        table = zip(names, ious, true[seen].tolist(), predicted[seen].tolist(), strict=True)
        rows = ([name, *row] for name, row in zip(names, matrix.tolist(), strict=True))
        return {
            "confusion.csv": csv_bytes([["true \\ predicted", *names], *rows]),
            "class_iou.csv": csv_bytes([["class", "iou", "true_pixels", "predicted_pixels"], *table]),
            "confusion.png": _confusion_chart(matrix, names, ious),
        }

    def _pixels(self, side: str) -> Array:
        """Count each class's pixels, in the truth or in the predictions."""
        totals = np.zeros(len(self.task.classes), np.int64)
        for note in self.notes:
            np.add.at(totals, getattr(note, side), note.pixels)
        return totals


def _confusion_chart(matrix: Array, names: Sequence[str], ious: Sequence[float | None]) -> bytes:
    """Draw the matrix in percent of each true class, and each class's IoU beside its row."""
    drawn = np.sort(np.argsort(-matrix.sum(1), kind="stable")[:_MOST_DRAWN])
    shares = (100 * matrix / matrix.sum(1, keepdims=True).clip(min=1))[np.ix_(drawn, drawn)]
    places = range(len(drawn))
    labels = [label(names[index]) for index in drawn]
    side = 2.5 + 0.3 * len(drawn)
    with chart(side + 3.5, side + 0.8) as (figure, png):
        left, right = figure.subplots(1, 2, sharey=True, width_ratios=(side, 2.5))
        left.imshow(shares, cmap="Blues", vmin=0, vmax=100, aspect="auto")
        for row, column in np.argwhere(shares >= 0.5).tolist():
            share = shares[row, column]
            left.text(column, row, f"{share:.0f}", ha="center", va="center", size=8, c="w" if share > 55 else "k")
        left.set_xticks(places, labels, rotation=45, ha="right", rotation_mode="anchor")
        left.set_yticks(places, labels)
        some = f"\n(the {len(drawn)} commonest of {len(names)} classes)" * (len(drawn) < len(names))
        left.set(xlabel="predicted", ylabel="true", title=f"% of each true class's pixels{some}")
        values = [ious[index] for index in drawn]
        bars = right.barh(places, [value or 0 for value in values])
        right.bar_label(bars, ["" if value is None else f"{value:.1f}" for value in values], padding=2, size=8)
        right.set(xlim=(0, 118), xticks=(0, 50, 100), title="IoU, %")
    return png.getvalue()
