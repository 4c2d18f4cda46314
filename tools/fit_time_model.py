"""Fit the time model's two shares to published training speeds, and give its error on networks left out of the fit.

    python -m tools.fit_time_model rtx3090-training.csv

The file has timm's results for an RTX 3090 under AMP, in the columns timm_model, layout (nchw or channels_last),
image_size, batch and samples_per_second.
"""

import csv
import re
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import timm
import torch
from torch import nn
from torch.nn import functional as F

from onecard.bench.fakes import FakeMode, fake_copy
from onecard.capture.specs import CPU
from onecard.device.cards import CARDS
from onecard.device.precision import Precision
from onecard.planner.counter import Counter
from onecard.planner.rates import KERNEL_GAP
from onecard.planner.work import Work
from onecard.step.layout import lay_out

RATES, FP16 = CARDS["rtx3090"].rates, Precision("fp16")
LAYOUTS = ("nchw", "channels_last")


@dataclass(frozen=True)
class Timing:
    name: str
    layout: str
    is_dense: bool  # only ungrouped convolutions, and BatchNorm or no normalisation
    work: Work
    seconds: float

    @property
    def family(self) -> str:
        """Networks that are left out together, since one would give the others away."""
        return re.sub(r"^(wide_|se)|\d.*", "", self.name)

    @property
    def at_peak(self) -> list[float]:
        """The seconds of its arithmetic and of its traffic, at the card's peak rates."""
        return [self.work.half_flops / RATES.half, self.work.traffic / RATES.bandwidth]

    def error(self, shares: tuple[float, float]) -> float:
        return (np.divide(self.at_peak, shares).sum() + self.work.launches * KERNEL_GAP) / self.seconds - 1


def counted(name: str, layout: str, side: int, batch: int, samples_per_second: float) -> Timing:
    with torch.device("meta"):
        model = timm.create_model(name)
    lay_out(model, layout == "channels_last")
    others = nn.GroupNorm | nn.LayerNorm
    is_dense = not any(isinstance(each, others) or getattr(each, "groups", 1) > 1 for each in model.modules())
    mode = FakeMode()
    model = fake_copy(model, FP16, mode, CPU)
    with mode, Counter() as counter:
        with FP16.autocast(CPU):
            loss = F.cross_entropy(model(torch.empty(batch, 3, side, side)), torch.empty(batch, dtype=torch.int64))
        loss.backward()
    return Timing(name, layout, is_dense, counter.work, batch / samples_per_second)


def read(path: Path) -> list[Timing]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return [
            counted(
                row["timm_model"],
                row["layout"],
                int(row["image_size"]),
                int(row["batch"]),
                float(row["samples_per_second"]),
            )
            for row in csv.DictReader(file)
        ]


def fit(timings: list[Timing]) -> tuple[float, float]:
    """The shares of peak arithmetic and bandwidth with the least squared relative error."""
    terms = [np.divide(each.at_peak, each.seconds) for each in timings]
    wanted = [1 - each.work.launches * KERNEL_GAP / each.seconds for each in timings]
    arithmetic, bandwidth = 1 / np.linalg.lstsq(np.array(terms), np.array(wanted), rcond=None)[0]
    return arithmetic, bandwidth


def held_out_errors(timings: list[Timing]) -> dict[Timing, float]:
    """Each network's error under a fit to the dense networks of the other families."""
    dense = [each for each in timings if each.is_dense]
    return {each: each.error(fit([other for other in dense if other.family != each.family])) for each in timings}


def main(path: str) -> None:
    timings = read(Path(path))
    errors = held_out_errors(timings)
    for each, error in errors.items():
        print(f"{each.name:<24}{each.layout:<16}{'dense' if each.is_dense else 'other':<8}{error:+.0%}")
    for is_dense in (True, False):
        for layout in LAYOUTS:
            sizes = [abs(error) for each, error in errors.items() if (each.is_dense, each.layout) == (is_dense, layout)]
            kind = f"{len(sizes)} {'dense' if is_dense else 'other'} networks, {layout}"
            print(f"{kind}: median error {statistics.median(sizes):.1%}, largest {max(sizes):.0%}")
    shares = fit([each for each in timings if each.is_dense])
    print("Fitted to all dense networks: {:.2f} of peak arithmetic, {:.2f} of peak bandwidth".format(*shares))


if __name__ == "__main__":
    main(*sys.argv[1:])
