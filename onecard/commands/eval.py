"""`onecard eval`: the official metrics of a set of weights, beside the published ones, and a closer look at them."""

from argparse import Namespace
from collections.abc import Mapping
from functools import partial
from typing import Any

from onecard.messages import UserError, log, notice, some
from onecard.trainer.data_checks import question_data
from onecard.trainer.device import open_device
from onecard.trainer.evaluation import Evaluator, evaluator_for
from onecard.trainer.findings import write_findings
from onecard.trainer.health import score_warnings
from onecard.trainer.run_folder import BEST, LAST, output_folder
from onecard.trainer.setup import Setup, prepare
from onecard.trainer.task.review import Review
from onecard.trainer.verdict import verdict_on
from onecard.trainer.world import World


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
    log.info(
        f"{config.data.name}, data.split={config.data.split}, {len(samples):,} sample(s), {evaluator.precision.name}:"
    )
    log.info(verdict.describe(metrics, setup.task.metric_notes))
    if world.is_main:
        for warning in score_warnings(review, metrics):
            notice(warning)
        _write(setup, evaluator, review, metrics)
    return {"published": verdict.as_json(), **metrics}


def _write(setup: Setup, evaluator: Evaluator, review: Review[Any], metrics: Mapping[str, float]) -> None:
    """Scoring may have taken hours, so its result is still returned if the files cannot be written."""
    assert setup.weights
    path = setup.weights.path.absolute()
    name = {BEST: path.parent.name, LAST: f"{path.parent.name}_last"}.get(path.name, path.stem)
    try:
        out = output_folder(setup.config.out or f"runs/eval_{name}_{setup.config.data.split}")
        written = write_findings(evaluator, review, metrics, out)
    except (UserError, OSError) as error:
        notice(f"The charts and the worst samples were not all written. {error}")
    else:
        log.info(f"Wrote to {out}: {some([file.name for file in written], 12)}.")
