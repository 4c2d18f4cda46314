"""`onecard bench`: memory tricks side by side."""

import json
import multiprocessing
import tempfile
from argparse import Namespace
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from pathlib import Path
from typing import Any

from onecard.compare.measuring import METRICS, Job, measure_row
from onecard.compare.network_task import setup_for, source_of
from onecard.compare.results import plot, table
from onecard.compare.rows import ROWS, Row
from onecard.engine.run_folder import output_folder
from onecard.messages import UserError, log


def run(args: Namespace) -> list[dict[str, Any]]:
    source = source_of(args)
    setup = setup_for(source, [*args.overrides, *args.timed_with])
    if args.steps < 0:
        raise UserError(f"--steps {args.steps} is not valid: it must be 0, to count only, or more.")
    rows = _rows(args.only, args.trick)
    out = output_folder(setup.config.out or f"runs/bench_{setup.layers.name}")

    results = []
    with tempfile.TemporaryDirectory() as scratch:
        job = Job(source, args.overrides, args.timed_with, args.steps, Path(scratch, "plain.pt"))
        if args.steps and ROWS[0] not in rows:
            log.info("Running the plain step, to compare with.")
            _in_a_new_process(job, ROWS[0], reference_only=True)
        for row in rows:
            log.info(f"Running {row.name}.")
            results.append(_in_a_new_process(job, row) | {"timed_with": args.timed_with})

    log.info(f"\n{table(results)}\n\nPeak, arithmetic and bytes moved are counted on fake tensors, for training.")
    if timed := [row for row in results if row["step_seconds"]]:
        size = f" with {' '.join(args.timed_with)}" if args.timed_with else ""
        log.info(
            f"Times (the median of {args.steps}, and the range) and errors are measured on {timed[-1]['timed_on']} "
            f"in {timed[-1]['timed_precision']}{size}."
        )
    (out / "bench.json").write_text(json.dumps(results, indent=1), encoding="utf-8")
    plot(results, setup.layers.name, out / "bench.png")
    log.info(f"Wrote bench.json and bench.png to {out}.")
    return results


def _rows(only: str | None, tricks: list[str]) -> list[Row]:
    names = [row.name for row in ROWS]
    wanted = names if only is None else [name.strip() for name in only.split(",")]
    own = [Row(trick, trick=trick) for trick in tricks]
    for name in wanted:
        if name not in names + tricks:
            raise UserError(f"--only has no row {name}. The rows are {', '.join(names)}.")
    for row in own:
        row.load_trick()  # so that a mistake shows before the other rows have run
    return [row for row in ROWS if row.name in wanted] + own


def _in_a_new_process(job: Job, row: Row, reference_only: bool = False) -> dict[str, Any]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(measure_row, job, row, reference_only).result()
        except BrokenExecutor:
            return {"name": row.name} | dict.fromkeys(METRICS) | {"note": "its process died, perhaps for lack of RAM"}
