"""Time a card's plan against the plain step in alternation, which cancels a shared machine's drift.

The plan is made for the preset in bf16. Its savings are then timed on the CPU in fp32, under the given settings:

    python -m tools.side_by_side gscnn_1gpu 8GB batch.size=2 batch.replicas=2 "data.crop=[360,360]"
"""

import statistics
import sys
import timeit
from functools import partial

from onecard.compare.counting import count_row
from onecard.compare.measuring import BF16, FP32, savings_when_timed, step_for
from onecard.compare.rows import ROWS, Row
from onecard.compare.trial import random_batch
from onecard.engine.setup import prepare
from onecard.memory.fakes import CPU

ROUNDS = 3


def main(config: str, card: str, *timed_with: str) -> None:
    setup, small = prepare(config, [], "plan"), prepare(config, timed_with, "plan")
    steps, batch = {}, random_batch(small.task)
    for row in (ROWS[0], Row(f"onecard-{card}", card)):
        savings = savings_when_timed(count_row(setup, row, BF16).savings, setup, small, FP32.width / BF16.width)
        steps[row.name] = partial(step_for(small, row, FP32, savings, CPU), batch)
    rounds = [[timeit.timeit(step, number=1) for step in steps.values()] for _ in range(1 + ROUNDS)]
    for name, seconds in zip(steps, zip(*rounds[1:], strict=True), strict=True):  # the first round warms up
        print(f"{name}: {statistics.median(seconds):.3g} s ({min(seconds):.3g}-{max(seconds):.3g})")


if __name__ == "__main__":
    main(*sys.argv[1:])
