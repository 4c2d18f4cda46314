"""The files of `onecard eval`: the scores, the field's own charts, and the worst samples."""

import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from onecard.data.charts import csv_bytes
from onecard.data.images import Array
from onecard.data.pictures import captioned, shrunk
from onecard.data.results import Results
from onecard.trainer.evaluation import Evaluator
from onecard.trainer.task.base import Task
from onecard.trainer.task.review import Review

WORST = 6  # samples that are pictured
_LONGEST_SIDE, _LEAST_WIDTH = 1600, 480  # of a picture; the second leaves room for its caption
_LETTER = 8  # pixels


def write_findings(evaluator: Evaluator, review: Review[Any], metrics: Mapping[str, float], out: Path) -> list[Path]:
    """Write the scores, the task's charts and pictures of the worst samples to `out`, and return their paths.

    The files of an earlier `eval` are replaced, and no others.
    """
    samples, has_pictures = review.samples, type(review.task).pictures is not Task.pictures
    with Results(out, "<eval>") as results:
        results.write("metrics.csv", csv_bytes([("metric", "value"), *metrics.items()]))
        for name, content in review.files(metrics).items():
            results.write(name, content)
        if (ranked := review.by_sample()) and ranked.values:
            sign, values = 1 if ranked.direction == "max" else -1, ranked.values
            order = sorted(values, key=lambda index: -math.inf if math.isnan(values[index]) else sign * values[index])
            rows = ((samples.name(index), values[index]) for index in order)
            results.write("samples.csv", csv_bytes([("sample", ranked.metric), *rows]))
            can_draw = has_pictures or type(review).picture is not Review.picture
            for place, index in enumerate(order[:WORST] if can_draw else (), 1):
                if (picture := review.picture(index, partial(evaluator.run_one, samples))) is not None:
                    score = f"{ranked.metric} {values[index]:.4g}: "
                    results.write(f"worst_{place}.png", _titled(picture, score, samples.name(index)))
    return results.written


def _titled(picture: Array, score: str, name: str) -> Array:
    """Return a picture under a caption. A long name keeps its end, which tells the samples apart."""
    picture = shrunk(np.ascontiguousarray(picture), _LONGEST_SIDE)
    picture = np.pad(picture, ((0, 0), (0, max(0, _LEAST_WIDTH - picture.shape[1])), (0, 0)), constant_values=255)
    return captioned(picture, score + name[-max(1, picture.shape[1] // _LETTER - len(score)) :])
