"""One benchmark row from start to end. Each is run in a process of its own, so that none inherits another's state."""

import math
import statistics
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import torch

from onecard.compare.counting import Counted, count_row
from onecard.compare.network_task import Source, setup_for
from onecard.compare.plain import PlainRunner
from onecard.compare.rows import Row
from onecard.compare.trial import random_batch, random_model, result_of
from onecard.engine.batches import cutter_for
from onecard.engine.device import choose_precision, device_name, open_device
from onecard.engine.evaluation import validator_for
from onecard.engine.setup import Setup
from onecard.engine.step import Step, spans_replicas
from onecard.engine.world import World
from onecard.memory.budgets import USABLE, cap_allocator, card_budget
from onecard.memory.out_of_memory import OutOfMemory, is_out_of_memory
from onecard.memory.precision import Precision
from onecard.memory.rates import wait_for
from onecard.memory.savings import Savings
from onecard.memory.self_check import relative_error
from onecard.messages import UserError

FP32, BF16 = Precision("fp32"), Precision("bf16")
# Every row has these keys. What could not be counted or measured is None, and `note` says why.
METRICS = (
    *("precision", "peak_bytes", "host_bytes", "moved_bytes", "flops_ratio", "estimated_step_seconds"),
    *("timed_on", "timed_precision", "step_seconds", "fastest_seconds", "slowest_seconds"),
    *("gradient_error", "buffer_error", "allocated_bytes", "reserved_bytes", "note"),
)


@dataclass(frozen=True)
class Job:
    source: Source
    overrides: list[str]
    timed_with: list[str]  # further overrides, for a smaller timed step
    steps: int
    reference: Path  # the plain row's result, which that row writes and the others read


def measure_row(job: Job, row: Row, reference_only: bool = False) -> dict[str, Any]:
    metrics: dict[str, Any] = {"name": row.name} | dict.fromkeys(METRICS)
    setup = setup_for(job.source, job.overrides)
    small = setup_for(job.source, [*job.overrides, *job.timed_with])
    device = open_device(setup.config.device, World(), setup.config.memory.cudnn_benchmark)
    timed = choose_precision(setup.config.memory.precision, device, World())
    # Without a GPU, count what a card would run, and time what a CPU runs well.
    counted = BF16 if device.type == "cpu" and setup.config.memory.precision == "auto" else timed
    if not row.half and counted.is_half:
        counted = timed = FP32
    elif row.name == "amp" and not timed.is_half:
        counted = timed = BF16
    try:
        count = count_row(setup, row, counted, device)
        metrics |= {
            "precision": counted.name,
            "peak_bytes": count.peak,
            "host_bytes": count.host,
            "moved_bytes": count.moved,
            "flops_ratio": count.flops_ratio,
            "estimated_step_seconds": count.seconds,
        }
        width = timed.width / counted.width
        scale = width * _group_pixels(small) / _group_pixels(setup)
        metrics["note"] = _why_not_run(count, scale, device, timed) if job.steps else "counted only"
        if not metrics["note"]:
            as_planned = not job.timed_with and width == 1
            savings = count.savings if as_planned else savings_when_timed(count.savings, setup, small, width)
            metrics |= _run(job, row, step_for(small, row, timed, savings, device), 0 if reference_only else job.steps)
    except OutOfMemory:
        metrics["note"] = "did not run: out of memory"
    except UserError:
        raise
    except Exception as error:  # a peer that fails here is a result too
        reason = "out of memory" if is_out_of_memory(error) else f"{type(error).__name__}: {error}"
        metrics["note"] = f"did not run: {reason.strip().splitlines()[0][:160]}"
    return metrics


def savings_when_timed(savings: Savings, planned: Setup, timed: Setup, width_ratio: float) -> Savings:
    bytes_ratio = width_ratio * _group_pixels(timed) / _group_pixels(planned)
    smaller = savings.scaled_down(cutter_for(timed.task).largest_replica(), bytes_ratio, width_ratio)
    # `auto` chose the layout for the tensor cores, which a step in another precision does not use.
    return smaller if width_ratio == 1 else replace(smaller, channels_last=False)


def _group_pixels(setup: Setup) -> int:
    """What the activations are roughly proportional to."""
    samples = setup.config.batch.size if spans_replicas(setup.task) else cutter_for(setup.task).largest_replica()
    return samples * math.prod(setup.config.data.crop)


def _why_not_run(count: Counted, scale: float, device: torch.device, precision: Precision) -> str | None:
    card, host, free = count.peak * scale, count.host * scale, psutil.virtual_memory().available
    if device.type == "cpu":
        card, host = 0, host + 1.25 * card  # its kernels need workspace
    if host > USABLE * free or card > (card_budget("auto", device).card or 0):
        return "counted only: too large for this machine"
    if device.type == "cpu" and precision.name == "bf16" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return "counted only: this CPU has no bf16"
    return None


def step_for(setup: Setup, row: Row, precision: Precision, savings: Savings, device: torch.device) -> Step:
    if row.card:
        cap_allocator(device, card_budget(row.card, device).reserved)
    model = random_model(setup).to(device)
    step = Step(setup.task, model, precision, savings, World())
    if not row.card:
        step.run_with(PlainRunner(setup.task, model, precision, row.accumulate, row.load_trick()))
    return step


def _run(job: Job, row: Row, step: Step, steps: int) -> dict[str, Any]:
    """The first step gives the errors, and warms up for the timed ones."""
    batch, on_cuda = random_batch(step.task), step.device.type == "cuda"
    result = result_of(step, batch)
    if row.name == "plain":
        torch.save((result.gradients, result.buffers), job.reference)
    metrics: dict[str, Any] = {"timed_on": device_name(step.device), "timed_precision": step.precision.name}
    if job.reference.exists():
        gradients, buffers = torch.load(job.reference, weights_only=True, mmap=True)
        metrics["gradient_error"] = relative_error(result.gradients, gradients)
        metrics["buffer_error"] = relative_error(result.buffers, buffers)
    del result

    seconds = []
    for _ in range(steps):
        began = time.perf_counter()
        step(batch)
        wait_for(step.device)
        seconds.append(time.perf_counter() - began)
    if seconds:
        metrics |= {
            "step_seconds": statistics.median(seconds),
            "fastest_seconds": min(seconds),
            "slowest_seconds": max(seconds),
        }
    if on_cuda:
        metrics |= {
            "allocated_bytes": torch.cuda.max_memory_allocated(),
            "reserved_bytes": torch.cuda.max_memory_reserved(),
        }
        if row.card:
            _validate(step, row.card)
    return metrics


def _validate(step: Step, card: str) -> None:
    """The largest validation image must pass under the cap too, beside the training state."""
    validator_for(step, card_budget(card, step.device), torch.cuda.memory_allocated()).infer(step.task.eval_inputs())
