"""`onecard data`: count a data set's splits, read every sample once, and picture what training is shown."""

import statistics
import time
from argparse import Namespace
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from onecard.data.images import Array, write_image
from onecard.data.pictures import captioned, grid, shrunk
from onecard.engine.evaluation import EVALUATION_SEEDS
from onecard.engine.progress import counted
from onecard.engine.run_folder import output_folder
from onecard.engine.setup import prepare
from onecard.messages import UserError, log
from onecard.seeds import Seeds
from onecard.tasks.base import Samples, Task

_ON_THE_SHEET = 12
_SHEET_WIDTH = 1800


def run(args: Namespace) -> dict[str, Any]:
    try:
        setup = prepare(args.config, args.overrides, "data")
        splits = setup.task.splits()
    except UserError as error:  # the config or the layout is at fault, so there is nothing to read
        log.error(str(error))
        return {"splits": {}, "problems": [str(error)], "sheet": None}
    problems = list(dict.fromkeys(_problems(splits, setup.config.data.workers)))  # splits may share files
    for problem in problems:
        log.error(problem)
    log.info(f"{len(problems)} problem(s).")

    sheet = None
    if splits.get("train") and (picture := _contact_sheet(setup.task)) is not None:
        sheet = output_folder(setup.config.out or f"runs/data_{setup.layers.name}") / "samples.png"
        write_image(sheet, picture)
        log.info(f"{sheet} shows samples as training sees them.")
    counts = {name: len(samples) for name, samples in splits.items()}
    return {"splits": counts, "problems": problems, "sheet": sheet and str(sheet)}


def _problems(splits: Mapping[str, Samples], threads: int) -> Iterator[str]:
    pool = ThreadPoolExecutor(max(1, threads))
    try:
        for name, samples in splits.items():
            log.info(f"{name}: {len(samples):,} sample(s)")
            results = pool.map(partial(_problem, samples), range(len(samples)))
            yield from filter(None, counted(results, len(samples), f"Reading {name}"))
    finally:
        pool.shutdown(cancel_futures=True)  # Ctrl-C should not wait for the rest


def _problem(samples: Samples, index: int) -> str | None:
    try:
        samples.sample(index, EVALUATION_SEEDS)
    except UserError as error:
        return str(error)
    return None


def _contact_sheet(task: Task[Any]) -> Array | None:
    """A small data set is gone through several times, which shows how its augmentation varies."""
    try:
        samples = task.train_set()
    except UserError as error:
        log.info(f"There is no contact sheet, since this data cannot be trained on. {error}")
        return None
    seeds, cells, seconds = Seeds(task.config.seed), [], []
    order = samples.order(seeds.at("order", 0).rng())
    for place in range(_ON_THE_SHEET):
        epoch, index = place // len(order), order[place % len(order)]
        with suppress(UserError):  # it has been listed
            began = time.perf_counter()
            sample = samples.sample(index, seeds.at("epoch", epoch))
            seconds.append(time.perf_counter() - began)
            if panels := task.sample_panels(sample):
                row = grid([captioned(shrunk(each, 290), text) for text, each in panels.items()], len(panels))
                cells.append(captioned(row, samples.name(index)[-(row.shape[1] // 9) :]))
    if seconds:
        log.info(f"One loader worker makes about {1 / statistics.median(seconds):,.1f} training samples a second here.")
    return grid(cells, max(1, _SHEET_WIDTH // cells[0].shape[1]), gap=16) if cells else None
