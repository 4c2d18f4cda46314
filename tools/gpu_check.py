"""`make gpu-check`: what onecard does on this card, as a report to paste into a bug report.

    python -m tools.gpu_check [--minutes 30] [PRESET ...]

The most telling checks come first, and the report is rewritten after each, so it may be stopped at any time.
"""

import argparse
import json
import multiprocessing
import platform
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from onecard.bench.tables import markdown
from onecard.compare.on_card import FUSED, RESNET, RIVALS, UNFUSED, Check, about_the_card, run_check
from onecard.messages import UserError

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
        "Reserved GiB / simulated": cells(".2f", "reserved_bytes", "simulated_bytes", unit=GIB),
        "Step s / estimated": cells(".3g", "step_seconds", "estimated_step_seconds"),
        "First step s": cells(".0f", "first_step_seconds"),
        "Allocator retries": cells(".0f", "retries"),
        "Result": [(row["fault"] and f"FAILED: {row['fault']}") or row.get("note") or "ok" for row in rows],
    }
    heading = [f"- {name}: {value}" for name, value in about.items() if isinstance(value, str)]
    return "\n".join([*heading, "", "In each pair, the first figure is measured.", "", markdown(columns), "", *remarks])


def _in_words(row: dict[str, Any]) -> str:
    return row["way"] if row["way"] in RIVALS else f"{row['way']}, {row['card'] or 'gradients only'}"


def _in_a_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """So that no check inherits another's memory, and this process takes none of a small card's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m tools.gpu_check", description=__doc__.partition("\n")[0])
    parser.add_argument("presets", nargs="*", default=SYSTEMS, metavar="PRESET", help="by default, one of each system")
    parser.add_argument("--minutes", type=float, default=30, help="start no check after so many (default 30)")
    parser.add_argument("--device", default="auto", help="cuda:N for another card; cpu only tries this program")
    args, began = parser.parse_args(argv), time.monotonic()
    try:
        about = {"system": f"{platform.platform()}, Python {platform.python_version()}, torch {torch.__version__}"}
        about |= (found := _in_a_new_process(about_the_card, args.device))
    except UserError as error:
        print(error)
        return 2
    if not found["is_cuda"] and args.device != "cpu":
        print("torch sees no NVIDIA GPU here, so nothing was checked. docs/install.md names the build for each card.")
        return 0

    waiting, rows = list(checks(args.presets, found["precisions"], found["cards"], args.device)), []
    remarks: list[str] = []

    def write() -> None:
        left = [f"{len(waiting)} check(s) were not run."] if waiting else []
        OUT.mkdir(parents=True, exist_ok=True)
        (OUT / "report.md").write_text(report(about, rows, remarks + left) + "\n", encoding="utf-8")
        (OUT / "report.json").write_text(json.dumps({"about": about, "checks": rows}, indent=1), encoding="utf-8")

    def has_time() -> bool:
        return time.monotonic() - began < 60 * args.minutes

    tests = None
    print(f"Writing {OUT / 'report.md'} as the checks finish.", flush=True)
    write()
    while waiting and has_time():
        check = waiting.pop(0)
        try:
            rows.append(asdict(check) | _in_a_new_process(run_check, check))
        except BrokenExecutor:
            rows.append(asdict(check) | {"fault": "its process died, perhaps for lack of RAM"})
        print(f"{check.preset} {check.precision} {_in_words(rows[-1])}: {rows[-1]['fault'] or 'done'}", flush=True)
        if found["is_cuda"] and len(rows) == len(found["precisions"]):  # these compare with the CPU, in float64
            tests = subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "cuda"], capture_output=True, text=True)
            remarks += ["The CUDA tests:", "```", *tests.stdout.splitlines()[-12 if tests.returncode else -1 :], "```"]
        write()
    print((OUT / "report.md").read_text(encoding="utf-8"))
    return int(any(row["fault"] for row in rows) or bool(tests and tests.returncode))


if __name__ == "__main__":
    sys.exit(main())
