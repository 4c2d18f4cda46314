"""`make gpu-check`: the CUDA tests, then every preset's step and validation under 4 and 8 GB caps."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import psutil
import torch

from onecard.compare.measuring import Job, measure_row
from onecard.compare.results import table
from onecard.compare.rows import Row
from onecard.config.files import presets

OUT = Path("runs", "gpu-check")


def check(preset: str, card: str) -> dict[str, Any]:
    job = Job(preset, ["device=cuda"], [], steps=1, reference=OUT / "no-reference")
    with get_context("spawn").Pool(1) as process:
        return process.apply(measure_row, (job, Row(f"{preset} {card}", card)))


def main() -> int:
    if not torch.cuda.is_available():
        print("torch sees no NVIDIA GPU here, so nothing was checked. docs/install.md names the build for each card.")
        return 0
    tests = subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "cuda"], check=False).returncode
    card = torch.cuda.get_device_properties(0)
    # Side by side where there is room, since planning takes most of the time. So the times mean little.
    together = min(card.total_memory // (9 * 2**30), psutil.virtual_memory().available // (14 * 2**30), 8)
    with ThreadPoolExecutor(max(1, together)) as pool:
        rows = list(pool.map(lambda pair: check(*pair), product(presets(), ("4GB", "8GB"))))
    untimed = [row | {"step_seconds": None, "estimated_step_seconds": None} for row in rows]
    caption = f"Peak is counted. Allocated and reserved are measured on {card.name}, torch {torch.__version__}."
    report = f"{caption}\n\n{table(untimed)}\n"
    OUT.mkdir(parents=True, exist_ok=True)
    (OUT / "memory.md").write_text(report, encoding="utf-8")
    (OUT / "memory.json").write_text(json.dumps(rows, indent=1), encoding="utf-8")
    print(report)
    return 1 if tests or any(row["note"] for row in rows) else 0


if __name__ == "__main__":
    sys.exit(main())
