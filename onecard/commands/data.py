"""`onecard data`: count a data set's splits, and read every sample once."""

from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from onecard.engine.evaluation import EVALUATION_SEEDS
from onecard.engine.progress import counted
from onecard.engine.setup import prepare
from onecard.messages import UserError, log
from onecard.tasks.base import Samples


def run(args: Namespace) -> dict[str, Any]:
    setup = prepare(args.config, args.overrides, "data")
    splits = setup.task.splits()
    problems: dict[str, None] = {}  # an ordered set, since splits may share files
    pool = ThreadPoolExecutor(max(1, setup.config.data.workers))
    try:
        for name, samples in splits.items():
            log.info(f"{name}: {len(samples):,} sample(s)")
            results = counted(
                pool.map(partial(_problem, samples), range(len(samples))), len(samples), f"Reading {name}"
            )
            problems |= dict.fromkeys(filter(None, results))
    finally:
        pool.shutdown(cancel_futures=True)  # Ctrl-C should not wait for the rest
    for problem in problems:
        log.error(problem)
    log.info(f"{len(problems)} problem(s).")
    return {"splits": {name: len(samples) for name, samples in splits.items()}, "problems": list(problems)}


def _problem(samples: Samples, index: int) -> str | None:
    try:
        samples.sample(index, EVALUATION_SEEDS)
    except UserError as error:
        return str(error)
    return None
