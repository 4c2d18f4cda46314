"""Each preset's step on a 4 GB stand-in card under default settings, over its plain step with unlimited memory.

    python -m tools.slowdown [PRESET ...]

The host's time is measured, so run this on a quiet machine. Its status is 1 if a ratio is above 1.1.
"""

import sys
from itertools import product

from onecard.bench.on_card import DEFAULT, Check
from onecard.config.files import presets
from tools.simulated import run_check

MOST = 1.1


def main(names: list[str]) -> int:
    ratios = []
    print("| Preset | Rates | Plain, s | onecard, s | Of which the host | Ratio |\n|---|---|---|---|---|---|")
    for preset, rates in product(names or presets(), ("rtx3060", "rtx4070")):
        plain = run_check(Check(preset, "bf16", None, "cuda", "plain", rates))
        ours = run_check(Check(preset, "bf16", "4GB", "cuda", DEFAULT, rates))
        ratios.append(ours["step_seconds"] / plain["step_seconds"])
        figures = plain["step_seconds"], ours["step_seconds"], ours["host_seconds"], ratios[-1]
        print(f"| {preset} | {rates} | {' | '.join(f'{each:.3f}' for each in figures)} |", flush=True)
    return int(max(ratios) > MOST)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
