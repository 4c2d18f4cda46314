"""Counting, checking and timing one row of the benchmark. This runs in the process that `worker.py` starts."""

import gc
import math
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import torch

from onecard._torch import cpu_has_bf16
from onecard.bench.comparison import Comparison, Planned
from onecard.bench.counting import Counted, count_plan, count_trick
from onecard.bench.network_task import Subject, setup_for
from onecard.bench.rows import AMP, BenchRow
from onecard.bench.tables import Metrics
from onecard.bench.trial import random_batch, random_model, samples_at_once, small_in_float64
from onecard.bench.trick import Trick, TrickStep
from onecard.capture.specs import CPU
from onecard.device.budgets import USABLE, cap_allocator, card_budget, host_budget, host_memory
from onecard.device.cards import card_for
from onecard.device.measuring import timed
from onecard.device.out_of_memory import OutOfMemory, is_out_of_memory
from onecard.device.precision import Precision
from onecard.messages import UserError, gib
from onecard.step.layout import lay_out
from onecard.trainer.device import choose_precision, device_name, open_device
from onecard.trainer.savings import Savings
from onecard.trainer.setup import Setup
from onecard.trainer.world import World

FP32 = Precision("fp32")
_SAME = 0.002  # a count that differs from `amp`'s by less has changed nothing
_SIZES = ("2GB", "4GB", "6GB", "8GB", "12GB")


@dataclass(frozen=True)
class Job:
    """What the command line asks to benchmark, in a form that can be sent to another process."""

    source: Subject
    overrides: tuple[str, ...]
    timed_with: tuple[str, ...]  # further overrides, for a smaller timed step


def measure(job: Job, method: str, row: BenchRow) -> Metrics:
    """Return the metrics of `Bench.count`, `check` or `time` for a row, or else a flag that says why that failed."""
    bench = _bench(job)
    gc.collect()  # what the row before has left in cycles
    try:
        return getattr(bench, method)(row)
    except Exception as error:
        return {"flags": {"failed": f"could not {method} it: {reason_for(error)}"}}


def reason_for(error: Exception) -> str:
    """Return an error as one short line, for a cell of a table."""
    if isinstance(error, OutOfMemory) or is_out_of_memory(error):
        return "out of memory"
    reason = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
    return reason.strip().splitlines()[0][:200]


def measured_peaks(device: torch.device) -> Metrics:
    """Return the most that CUDA's allocator has allocated and reserved since its last reset. A CPU gives nothing."""
    if device.type != "cuda":
        return {}
    return {
        "allocated_bytes": torch.cuda.max_memory_allocated(device),
        "reserved_bytes": torch.cuda.max_memory_reserved(device),
    }


class Bench:
    """Counts, checks and times the rows of one job. What several rows need is computed once."""

    def __init__(self, job: Job) -> None:
        self.setup = setup_for(job.source, job.overrides)
        self.small = setup_for(job.source, [*job.overrides, *job.timed_with]) if job.timed_with else self.setup
        self.memory = self.setup.config.memory
        self.device = open_device(self.setup.config.device, cudnn_benchmark=self.memory.cudnn_benchmark)
        self.card = card_for(self.memory.card, self.device)
        self.host = host_budget(self.memory.host)
        self._counts: dict[BenchRow, Counted] = {}
        self._errors: dict[Savings, Metrics] = {}  # plans often coincide

    @cached_property
    def comparison(self) -> Comparison:
        """Return the comparison on small inputs that checks every row."""
        return Comparison(small_in_float64(self.setup), self.device)

    def precisions(self, row: BenchRow) -> tuple[Precision, Precision]:
        """Return the precision that a row is counted in, and the one that it is timed in.

        They differ without a GPU: the count is for the card, and the timing uses what a CPU runs well.
        """
        timed_in = choose_precision(self.memory.precision, self.device, World())
        counted_in = self.card.precision if self.memory.precision == "auto" else timed_in
        if not row.half and counted_in.is_half:
            return FP32, FP32
        return counted_in, counted_in if row == AMP else timed_in

    def counted(self, row: BenchRow) -> Counted:
        """Return a row's count at the config's full size."""
        if row not in self._counts:
            precision = self.precisions(row)[0]
            if row.card:
                self._counts[row] = count_plan(self.setup, row.card, precision, self.card)
            else:
                self._counts[row] = count_trick(self.setup, row.trick(), precision, self.card)
        return self._counts[row]

    def count(self, row: BenchRow) -> Metrics:
        """Return a row's counted memory and estimated time as metrics, with the flags that follow from them."""
        count = self.counted(row)
        amp = self.counted(AMP)
        card = row.card or row.trick().card
        flags = {}
        needs = count.peak, count.reserved
        if card and not card_budget(card, CPU).holds(*needs):
            flags["over_budget"] = f"does not fit {card}"
        elif count.host > self.host:
            flags["over_budget"] = f"needs {gib(count.host)} of RAM, more than memory.host"
        pairs = (count.peak, amp.peak), (count.seconds, amp.seconds)
        if row.source is not Trick and all(math.isclose(*pair, rel_tol=_SAME) for pair in pairs):
            flags["no_change"] = "changes nothing: it has the same memory and time as amp"
        return {
            "precision": self.precisions(row)[0].name,
            "peak_bytes": count.peak,
            "simulated_bytes": count.reserved,
            "host_bytes": count.host,
            "moved_bytes": count.moved,
            "flops_ratio": count.work.flops / amp.work.flops if amp.work.flops else 1.0,
            "fits": [size for size in _SIZES if card_budget(size, CPU).holds(*needs) and count.host <= self.host],
            "estimated_step_seconds": count.seconds,
            "estimated_on": self.card.name,
            "flags": flags,
        }

    def check(self, row: BenchRow) -> Metrics:
        """Return a row's errors against the plain step, on small inputs in float64."""
        if not row.card:
            trick = row.trick()
            return self.comparison.sizes(trick, with_updates=type(trick).optimizer is not Trick.optimizer)
        savings = self.comparison.scaled_down(self.counted(row).savings, self.precisions(row)[0])
        if savings not in self._errors:
            self._errors[savings] = self.comparison.sizes(Planned(savings))
        return self._errors[savings]

    def time(self, row: BenchRow) -> Metrics:
        """Time one step of a row, after one that warms up. On a GPU, measure its memory too.

        The network is built anew for each call, since the card cannot hold all rows at once.
        """
        count, (counted_in, timed_in), device = self.counted(row), self.precisions(row), self.device
        cap_allocator(device)
        width = timed_in.width / counted_in.width
        scale = width * _group_pixels(self.small) / _group_pixels(self.setup)
        if note := _why_not_run(count, scale, device, timed_in):
            return {"note": note}
        savings = count.savings
        if scale != 1 or self.small is not self.setup:
            savings = savings.scaled_down(samples_at_once(self.small.task), scale, width)
            # `auto` chose the layout for the tensor cores, which a step in another precision does not use.
            savings = savings if width == 1 else replace(savings, channels_last=False)
        trick = Planned(savings) if row.card else row.trick()
        model = random_model(self.small)
        lay_out(model, savings.channels_last)
        if device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(device)
        cap_allocator(device, card_budget(row.card or trick.card or "min", device).reserved)
        step = partial(TrickStep(self.small.task, model.to(device), timed_in, trick), random_batch(self.small.task))
        timed(step, device)
        metrics = {"seconds": timed(step, device), "timed_on": device_name(device), "timed_precision": timed_in.name}
        return metrics | measured_peaks(device)


_bench = cache(Bench)


def _group_pixels(setup: Setup) -> int:
    """Return the pixels that the network sees at once. Its activations are roughly proportional to that."""
    return samples_at_once(setup.task) * math.prod(setup.config.data.crop)


def _why_not_run(count: Counted, scale: float, device: torch.device, precision: Precision) -> str | None:
    """Return why this machine cannot time a step of `scale` times the counted size, or None if it can."""
    card, host, free = count.peak * scale, count.host * scale, host_memory().available
    if device.type == "cpu":
        card, host = 0, host + 1.25 * card  # its kernels need workspace
    if host > USABLE * free or card > (card_budget("auto", device).card or 0):
        return "counted only: too large for this machine"
    if device.type == "cpu" and precision.name == "bf16" and not cpu_has_bf16():
        return "counted only: this CPU has no bf16"
    return None
