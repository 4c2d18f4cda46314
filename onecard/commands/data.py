"""`onecard data`: write a data set's table, read every sample once, and picture what training is shown."""

import statistics
import time
from argparse import Namespace
from collections import Counter
from contextlib import suppress
from typing import Any

from onecard.data.images import Array, write_image
from onecard.data.pictures import captioned, grid, shrunk, with_legend
from onecard.data.seeds import Seeds
from onecard.messages import UserError, log, user_path
from onecard.trainer.data_checks import faults_in, problems_in, require_unpacked
from onecard.trainer.run_folder import LAST, TABLE, output_folder, write_table
from onecard.trainer.setup import prepare
from onecard.trainer.task import Task

_ON_THE_SHEET = 12
_SHEET_WIDTH = 1800


def run(args: Namespace) -> dict[str, Any]:
    """Read every file, report the faulty ones, write the table, and draw some samples."""
    try:
        setup = prepare(args.config, args.overrides, "data")
        require_unpacked(setup.task)
        splits = setup.task.splits()
    except UserError as error:  # the config or the layout is at fault, so there is nothing to read
        log.error(str(error))
        return {"splits": {}, "problems": [str(error)], "sheet": None, "table": None, "class_shares": {}}
    problems, pixels = list(faults_in(setup.task, splits)), Counter[str]()
    for name, samples in splits.items():
        log.info(f"{name}: {len(samples):,} sample(s)")
        problems += problems_in(setup.task, name, samples, pixels if name == "train" else Counter())
    problems = list(dict.fromkeys(problems))  # splits may share files
    total = max(1, pixels.total())
    shares = {name: count / total for name, count in pixels.items()}
    if shares:
        log.info(
            "\n".join(
                ["Shares of the training pixels:", *(f"  {name:<24}{each:8.2%}" for name, each in shares.items())]
            )
        )
    for problem in problems:
        log.error(problem)
    log.info(f"{len(problems)} problem(s).")

    sheet, table, out = None, None, setup.config.out
    if not out or (user_path(out) / LAST).exists():  # a run resumes from the table in its folder
        out = f"runs/data_{setup.layers.name}"
    if setup.task.has_a_table():
        table, stated = output_folder(out) / TABLE, setup.config.data.table
        if not (stated and table.exists() and table.samefile(user_path(stated))):  # which the user may have corrected
            write_table(table.parent, setup.task.table)
        log.info(f"{table} lists every sample. To change it, edit a copy and give that as data.table=FILE.csv.")
    if splits.get("train") and (picture := _contact_sheet(setup.task)) is not None:
        sheet = output_folder(out) / "samples.png"
        colours = {f"{name} {shares.get(name, 0):.1%}": rgb for name, rgb in setup.task.class_colours().items()}
        write_image(sheet, with_legend(picture, colours))
        log.info(f"{sheet} shows samples as training sees them.")
    counts = {name: len(samples) for name, samples in splits.items()}
    files = {"sheet": sheet and str(sheet), "table": table and str(table)}
    return {"splits": counts, "problems": problems, **files, "class_shares": shares}


def _contact_sheet(task: Task[Any]) -> Array | None:
    """Draw some training samples. A small data set is repeated, which shows how its augmentation varies."""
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
