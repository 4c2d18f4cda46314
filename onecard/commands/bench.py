"""`onecard bench`: memory tricks side by side."""

import json
import statistics
import sys
from argparse import Namespace
from collections import defaultdict
from contextlib import closing
from pathlib import Path

from onecard.bench import plots, tables
from onecard.bench.comparison import TOLERANCES
from onecard.bench.measuring import Job
from onecard.bench.network_task import setup_for, source_of
from onecard.bench.rows import BenchRow, rows_for
from onecard.bench.tables import Metrics
from onecard.bench.worker import Worker
from onecard.messages import UserError, log
from onecard.trainer.device import open_device
from onecard.trainer.environment import environment
from onecard.trainer.run_folder import output_folder

# Every row has these keys. What could not be counted or measured is None, and `note` says why.
_KEYS = (
    *("precision", "peak_bytes", "simulated_bytes", "host_bytes", "moved_bytes", "flops_ratio", "fits"),
    *("estimated_step_seconds", "estimated_on", "timed_on", "timed_precision", "step_seconds", "fastest_seconds"),
    *("slowest_seconds", "allocated_bytes", "reserved_bytes", *TOLERANCES, "exact", "note"),
)


def run(args: Namespace) -> list[Metrics]:
    """Count, check and time the chosen rows, write the tables and the plot, and return each row's metrics."""
    source = source_of(args)
    setup = setup_for(source, [*args.overrides, *args.timed_with])
    if args.steps < 0:
        raise UserError(f"--steps {args.steps} is not valid: it must be 0, to count only, or more.")
    rows = rows_for(args.only, args.trick)
    out = output_folder(setup.config.out or f"runs/bench_{setup.layers.name}")
    blank = dict.fromkeys(_KEYS) | {"timed_with": args.timed_with, "note": None if args.steps else "counted only"}
    results: dict[BenchRow, Metrics] = {
        row: {"name": row.name, "series": row.series, **blank, "flags": {}} for row in rows
    }

    with closing(Worker(Job(source, tuple(args.overrides), tuple(args.timed_with)))) as worker:
        for row, result in results.items():
            log.info(f"Counting and checking {row.name}.")
            _add(result, worker("count", row))
            _add(result, worker("check", row))
            _judge(result)
        _time_in_alternation(worker, results, args.steps)

    about = environment(open_device(setup.config.device)) | {"command": ["onecard", *sys.argv[1:]]}
    _write(list(results.values()), about, setup.layers.name, out)
    return list(results.values())


def _add(result: Metrics, news: Metrics) -> None:
    result.update(news, flags=news.get("flags", {}) | result["flags"])  # the first failure is the cause


def _judge(result: Metrics) -> None:
    """Set whether a row is exact, from its errors, and flag it if it is not."""
    errors = {key: result[key] for key in TOLERANCES if result[key] is not None}
    wrong = [key.removesuffix("_error") for key, error in errors.items() if not error <= TOLERANCES[key]]
    result["exact"] = not wrong if errors else None
    if wrong:
        result["flags"]["inexact"] = f"inexact: not the plain step's {' or '.join(wrong)}"


def _time_in_alternation(worker: Worker, results: dict[BenchRow, Metrics], steps: int) -> None:
    """Time one step of each row in turn, `steps` times, so that a machine whose speed drifts favours no row."""
    times: dict[BenchRow, list[float]] = defaultdict(list)
    for step in range(steps):
        log.info(f"Timing step {step + 1} of {steps} of each row.")
        for row, result in results.items():
            if result["peak_bytes"] is None or len(times[row]) < step:
                continue
            news, own = worker("time", row), times[row]
            if "seconds" in news:
                own.append(news.pop("seconds"))
                news.update(step_seconds=statistics.median(own), fastest_seconds=min(own), slowest_seconds=max(own))
            _add(result, news)


def _write(results: list[Metrics], about: Metrics, title: str, out: Path) -> None:
    for result in results:
        result["note"] = "; ".join(filter(None, [*result["flags"].values(), result["note"]])) or None
    columns, method = tables.columns_of(results), tables.method(results)
    page = "\n\n".join([tables.markdown(columns), *tables.comparisons(results), method])
    log.info(f"\n{page}")
    files = {
        "bench.json": json.dumps(results, indent=1),
        "about.json": json.dumps(about, indent=1),
        "bench.md": f"{page}\n\n{tables.provenance(about)}\n",
        "bench.tex": tables.latex(columns, f"{title}. {method} {tables.provenance(about)}"),
        "bench.csv": tables.csv_of(results),
    }
    for name, text in files.items():
        (out / name).write_text(text, encoding="utf-8", newline="")
    figure = plots.figure_of({title: results})
    for suffix in ("png", "pdf", "svg"):
        figure.savefig(out / f"bench.{suffix}")
    log.info(f"Wrote about.json, and bench as .json, .csv, .md, .tex, .png, .pdf and .svg, to {out}.")
