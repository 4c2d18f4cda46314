"""`onecard eval`: the official metrics of a set of weights, beside the published ones, and a closer look at them."""

import math
from argparse import Namespace
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from onecard.data.charts import csv_bytes
from onecard.data.images import Array
from onecard.data.pictures import captioned, shrunk
from onecard.data.results import Results
from onecard.messages import UserError, log, notice, some
from onecard.trainer.data_checks import question_data
from onecard.trainer.device import open_device
from onecard.trainer.evaluation import Evaluator, evaluator_for
from onecard.trainer.health import score_warnings
from onecard.trainer.run_folder import BEST, LAST, output_folder
from onecard.trainer.setup import Setup, prepare
from onecard.trainer.task import Review, Task
from onecard.trainer.verdict import verdict_on
from onecard.trainer.world import World

_WORST = 6  # samples that are pictured
_LONGEST_SIDE, _LEAST_WIDTH = 1600, 480  # of a picture; the second leaves room for its caption
_LETTER = 8  # pixels


def run(args: Namespace) -> dict[str, Any]:
    """Score the weights, and return the metrics."""
    setup = prepare(args.config, args.overrides, "eval")
    config, world = setup.config, World.from_environment()
    device = open_device(config.device, world, config.memory.cudnn_benchmark)
    with world.connected(device):
        evaluator = evaluator_for(setup, device, world)
        if setup.uses_built_in_sample:
            notice(f"These scores are for the built-in sample, not for a benchmark. {setup.missing_data}".strip())
        samples = setup.task.eval_set(config.data.split)
        world.from_main(partial(question_data, setup.task))
        review = setup.task.start_review(evaluator.model, samples)
        metrics, _ = evaluator.score(samples, review=review)
    verdict = verdict_on(setup.task, config.data.split, samples)
    precision = evaluator.inference.precision.name
    log.info(f"{config.data.name}, data.split={config.data.split}, {len(samples):,} sample(s), {precision}:")
    log.info(verdict.describe(metrics, setup.task.metric_notes))
    if world.is_main:
        for warning in score_warnings(review, metrics):
            notice(warning)
        _write(setup, evaluator, review, metrics)
    return {"published": verdict.as_json(), **metrics}


def _write(setup: Setup, evaluator: Evaluator, review: Review[Any], metrics: Mapping[str, float]) -> None:
    """Write the findings. A failure is only a notice, since scoring may have taken hours."""
    assert setup.weights
    path = setup.weights.path.absolute()
    name = {BEST: path.parent.name, LAST: f"{path.parent.name}_last"}.get(path.name, path.stem)
    try:
        out = output_folder(setup.config.out or f"runs/eval_{name}_{setup.config.data.split}")
        written = _write_findings(evaluator, review, metrics, out)
    except (UserError, OSError) as error:
        notice(f"The charts and the worst samples were not all written. {error}")
    else:
        log.info(f"Wrote to {out}: {some([file.name for file in written], 12)}.")


def _write_findings(evaluator: Evaluator, review: Review[Any], metrics: Mapping[str, float], out: Path) -> list[Path]:
    """Write the scores, the task's charts and pictures of the worst samples to `out`, and return their paths.

    The files of an earlier `eval` are replaced, and no others.
    """
    samples, has_pictures = review.samples, type(review.task).pictures is not Task.pictures
    with Results(out, "<eval>") as results:
        results.write("metrics.csv", csv_bytes([("metric", "value"), *metrics.items()]))
        for name, content in review.files(metrics).items():
            results.write(name, content)
        if (ranked := review.by_sample()) and ranked.values:
            sign = 1 if ranked.direction == "max" else -1
            values = ranked.values
            order = sorted(values, key=lambda index: -math.inf if math.isnan(values[index]) else sign * values[index])
            rows = ((samples.name(index), values[index]) for index in order)
            results.write("samples.csv", csv_bytes([("sample", ranked.metric), *rows]))
            can_draw = has_pictures or type(review).picture is not Review.picture
            for place, index in enumerate(order[:_WORST] if can_draw else (), 1):
                if (picture := review.picture(index, partial(evaluator.run_one, samples))) is not None:
                    score = f"{ranked.metric} {values[index]:.4g}: "
                    results.write(f"worst_{place}.png", _titled(picture, score, samples.name(index)))
    return results.written


def _titled(picture: Array, score: str, name: str) -> Array:
    """Return a picture under a caption. A long name keeps its end, which tells the samples apart."""
    picture = shrunk(np.ascontiguousarray(picture), _LONGEST_SIDE)
    picture = np.pad(picture, ((0, 0), (0, max(0, _LEAST_WIDTH - picture.shape[1])), (0, 0)), constant_values=255)
    return captioned(picture, score + name[-max(1, picture.shape[1] // _LETTER - len(score)) :])
