"""`make gpu-check`: what onecard does on this card, as a report to paste into a bug report.

    python -m tools.gpu_check [--minutes 30] [--stand-in] [--every-plan] [PRESET ...]

The most telling checks come first, and the report is rewritten after each, so it may be stopped at any time.
Without a GPU it runs on the stand-in card.
"""

import argparse
import json
import math
import multiprocessing
import os
import platform
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from onecard.bench.on_card import FUSED, RESNET, RIVALS, UNFUSED, Check, about_the_card, run_check
from onecard.bench.tables import markdown
from onecard.config.files import presets as all_presets
from onecard.messages import UserError
from tests.card.launch import environment, why_not
from tools import simulated

OUT = Path("runs", "gpu-check")
# One of each system, and ResNet-50 under `wrap`. The first two use the most of the machinery.
SYSTEMS = ("gscnn_1gpu", "reid_1gpu", "psmnet_1gpu", "dim_1gpu", "fdgan_stage3_1gpu", "dmmnet_1gpu", RESNET)
GIB = 2**30


def checks(presets: Sequence[str], precisions: Sequence[str], cards: Sequence[str], device: str) -> Iterator[Check]:
    """Gradients in every precision; then the four ways side by side in the card's own; then the other plans."""
    (own, *others), (smallest, *larger) = precisions, cards
    yield from (Check(presets[0], precision, None, device) for precision in precisions)
    yield Check(presets[0], own, None, device, FUSED)
    for preset in presets:
        yield from (Check(preset, own, smallest, device, way) for way in (UNFUSED, FUSED))
        yield Check(preset, own, None, device, "plain")
    yield from (Check(preset, own, None, device, "torch.compile") for preset in presets)  # the slowest to start
    yield from (Check(preset, own, card, device, FUSED) for card in larger for preset in presets)
    yield from (Check(preset, precision, smallest, device) for precision in others for preset in presets)


def report(about: dict[str, Any], rows: Sequence[dict[str, Any]], remarks: Sequence[str]) -> str:
    def cells(form: str, *keys: str, unit: float = 1) -> list[str]:
        return [" / ".join(format(row[key] / unit, form) for key in keys if row.get(key) is not None) for row in rows]

    presets, ways = [row["preset"] for row in rows], [*RIVALS, UNFUSED, FUSED]
    rows = sorted(rows, key=lambda row: (presets.index(row["preset"]), row["precision"], ways.index(row["way"])))
    columns = {
        "Preset": [row["preset"] for row in rows],
        "Precision": [row["precision"] for row in rows],
        "Step": list(map(_in_words, rows)),
        "Gradient error / tolerated": cells(".0e", "gradient_error", "tolerance"),
        "Allocated GiB / counted": cells(".2f", "allocated_bytes", "counted_bytes", unit=GIB),
        "Reserved GiB / simulated / budget": cells(
            ".2f", "reserved_bytes", "simulated_bytes", "budget_bytes", unit=GIB
        ),
        "Pinned GiB / offloaded": cells(".2f", "pinned_bytes", "offloaded_bytes", unit=GIB),
        "Step s / estimated": cells(".3g", "step_seconds", "estimated_step_seconds"),
        "Host s": cells(".3g", "host_seconds"),
        "First step s": cells(".0f", "first_step_seconds"),
        "Allocator retries": cells(".0f", "retries"),
        "Result": [(row["fault"] and f"FAILED: {row['fault']}") or row.get("note") or "ok" for row in rows],
    }
    heading = [f"- {name}: {value}" for name, value in about.items() if isinstance(value, str)]
    first = "is measured"
    if about.get("is_stand_in"):
        first += " on the stand-in, and a step's time is simulated there"
    else:
        del columns["Pinned GiB / offloaded"], columns["Host s"]
    return "\n".join([*heading, "", f"In each cell, the first figure {first}.", "", markdown(columns), "", *remarks])


def _in_words(row: dict[str, Any]) -> str:
    words = [row["way"], None if row["way"] in RIVALS else row["card"] or "gradients only", row["rates"]]
    return ", ".join(filter(None, [*words, None if row["expandable"] else "no expandable segments"]))


def _in_a_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """So that no check inherits another's memory, and this process takes none of a small card's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m tools.gpu_check", description=__doc__.partition("\n")[0])
    parser.add_argument("presets", nargs="*", metavar="PRESET", help="by default, one of each system")
    parser.add_argument("--minutes", type=float, help="start no check after so many (default 30)")
    parser.add_argument("--device", default="auto", help="cuda:N for another card; cpu only tries this program")
    parser.add_argument("--stand-in", action="store_true", help="use the stand-in card, even if there is a GPU")
    parser.add_argument(
        "--every-plan", action="store_true", help="on the stand-in, take every preset's plans for 4, 8 and 12 GB"
    )
    return parser.parse_args(argv)


def _run_cuda_tests(is_stand_in: bool) -> tuple[bool, list[str]]:
    """Return whether they pass, and lines for the report."""
    command = [sys.executable, "-m", "pytest", "-q", "-m", "cuda and not full"]
    tests = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | (environment() if is_stand_in else {})
    )
    lines = tests.stdout.splitlines()[-12 if tests.returncode else -1 :]
    return not tests.returncode, ["The CUDA tests:", "```", *lines, "```"]


def main(argv: Sequence[str] | None = None) -> int:
    args, began = _arguments(argv), time.monotonic()
    about = {"system": f"{platform.platform()}, Python {platform.python_version()}, torch {torch.__version__}"}
    try:
        found = {} if args.stand_in or args.every_plan else _in_a_new_process(about_the_card, args.device)
    except UserError as error:
        print(error)
        return 2
    if is_stand_in := not found or (not found["is_cuda"] and args.device != "cpu"):
        if found:
            print("torch sees no NVIDIA GPU here. docs/install.md names the build for each card.")
        if reason := why_not():
            print(f"The stand-in card {reason}, so nothing was checked.")
            return 0 if found else 2
        print("The checks run on the stand-in card.")
        found = simulated.ABOUT
    about |= found | {"is_stand_in": is_stand_in}
    run = simulated.run_check if is_stand_in else partial(_in_a_new_process, run_check)

    if args.every_plan:
        waiting = list(simulated.every_plan(args.presets or all_presets()))
    else:
        waiting = list(checks(args.presets or SYSTEMS, found["precisions"], found["cards"], args.device))
    rows: list[dict[str, Any]] = []
    remarks: list[str] = []

    def write() -> None:
        left = [f"{len(waiting)} check(s) were not run."] if waiting else []
        OUT.mkdir(parents=True, exist_ok=True)
        (OUT / "report.md").write_text(report(about, rows, remarks + left) + "\n", encoding="utf-8")
        (OUT / "report.json").write_text(json.dumps({"about": about, "checks": rows}, indent=1), encoding="utf-8")

    def has_time() -> bool:
        return time.monotonic() - began < 60 * (args.minutes or (math.inf if args.every_plan else 30))

    tests_pass = True
    print(f"Writing {OUT / 'report.md'} as the checks finish.", flush=True)
    write()
    while waiting and has_time():
        check = waiting.pop(0)
        try:
            rows.append(asdict(check) | run(check))
        except BrokenExecutor:
            rows.append(asdict(check) | {"fault": "its process died, perhaps for lack of RAM"})
        print(f"{check.preset} {check.precision} {_in_words(rows[-1])}: {rows[-1]['fault'] or 'done'}", flush=True)
        if found["is_cuda"] and len(rows) == len(found["precisions"]) and not args.every_plan:
            tests_pass, remarks[:] = _run_cuda_tests(is_stand_in)
        write()
    print((OUT / "report.md").read_text(encoding="utf-8"))
    return int(any(row["fault"] for row in rows) or not tests_pass)


if __name__ == "__main__":
    sys.exit(main())
