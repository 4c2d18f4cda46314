"""`onecard plan`: will the run fit, how, and in how many hours. It needs no GPU and no data."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import torch

from onecard.bench.network_task import NetworkTask, plan_call, setup_for, source_of
from onecard.device.cards import GIB, named_card
from onecard.device.precision import Precision
from onecard.messages import UserError, gib, log, notice
from onecard.planner.report import row
from onecard.trainer.batches import cutter_for
from onecard.trainer.device import open_device, planned_precision
from onecard.trainer.plan import RunPlan
from onecard.trainer.planning import plan_run
from onecard.trainer.setup import Setup
from onecard.trainer.task import Task
from onecard.trainer.task.types import tensors_in
from onecard.trainer.workload import length_of

_PROCESS, _WORKER = 2 * GIB, GIB // 4  # Python with torch and CUDA's libraries; what a forked loader adds
_GROUPS_A_WORKER = 2  # the DataLoader's prefetch
_CHECKPOINTS = 4  # last, previous, best, and the one that is being written


def run(args: Namespace) -> dict[str, Any]:
    """Print the plan, and return it for `--json`."""
    setup = setup_for(source_of(args), args.overrides)
    config = setup.config
    is_given = config.memory.card.strip().lower() != "auto"
    try:
        device = open_device(config.device)
    except UserError as error:
        if not is_given or config.device != "auto":
            raise
        notice(str(error))  # a named card can be planned for all the same
        device = torch.device("cpu")

    precisions = [planned_precision(config.memory, device)]
    if device.type == "cpu" and config.memory.precision == "auto" and is_given and not named_card(config.memory.card):
        precisions.append(Precision("bf16"))  # fp16 takes the same memory
    where = "" if is_given or device.type == "cuda" else " (no GPU: this machine's free RAM; try memory.card=rtx3060)"
    is_a_network = isinstance(setup.task, NetworkTask)
    crop = "" if is_a_network or setup.task.has_a_dataset() else f" crop {config.data.crop[0]}x{config.data.crop[1]},"
    log.info(
        f"{setup.layers.name}: batch {config.batch.size} in {config.batch.replicas} replica(s),{crop} "
        f"memory.card={config.memory.card}{where}"
    )
    if not is_a_network and (departures := setup.layers.departures()):
        notice(f"This departs from the published setup: {', '.join(departures)}.")
    reports = {each.name: _report(setup, each, device, args.explain) for each in precisions}
    # The top level is the plan that training would use on the named card, or else on this machine.
    return reports[precisions[0].name] | {"precisions": reports}


def _report(setup: Setup, precision: Precision, device: torch.device, explain: bool) -> dict[str, Any]:
    """Plan in one precision, print that, and return it for JSON."""
    # Nobody trains in half precision on a CPU.
    is_elsewhere = named_card(setup.config.memory.card) is not None or (device.type == "cpu" and precision.is_half)
    if isinstance(setup.task, NetworkTask):
        plan, forecast = plan_call(setup, precision, device, is_elsewhere, explain), {}
        lines = [plan.describe()]
    else:
        plan = plan_run(setup, precision, device, is_elsewhere=is_elsewhere, explain=explain)
        forecast = _forecast(setup.task, plan)
        lines = [plan.describe(), *_in_words(forecast)]
    log.info("\n".join([plan.listing, *lines, *plan.breakdown()]))
    return plan.as_json() | forecast | ({"explanation": plan.listing} if explain else {})


def _forecast(task: Task[Any], plan: RunPlan) -> dict[str, Any]:
    """Estimate the hours, the RAM and the disk that the whole run takes, on one card that is never kept waiting.

    Validation is taken at its largest size, without the host's scoring.
    """
    config, (steps, validated) = task.config, length_of(task)
    per_image = plan.card.rates.seconds(plan.validation.work) / task.eval_batch_size()
    val_hours = validated * per_image / 3600 if validated else None
    sample = sum(each.nbytes for each in tensors_in(task.example()))
    workers = config.data.workers
    # A batch is pinned, and the next is loading. Saving takes a copy of the training state.
    waiting = 2 * config.batch.size + workers * _GROUPS_A_WORKER * cutter_for(task).largest_replica()
    average = plan.weights * (config.train.ema is not None)
    checkpoint = plan.weights + plan.state + average
    return {
        "steps": steps,
        "estimated_hours": steps and steps * plan.seconds / 3600 + (val_hours or 0),
        "estimated_val_hours": val_hours,
        "ram_bytes": _PROCESS + workers * _WORKER + waiting * sample + plan.host + average + checkpoint,
        "disk_bytes": _CHECKPOINTS * checkpoint,
    }


def _in_words(forecast: dict[str, Any]) -> Iterator[str]:
    if hours := forecast["estimated_hours"]:
        steps, val_hours = forecast["steps"], forecast["estimated_val_hours"]
        validation = "without validation" if val_hours is None else f"{_duration(val_hours)} of it validation"
        yield row("whole run", f"{_duration(hours)} for {steps:,} steps, {validation} (estimated)")
        yield row("", "a card may need half as long again, above all for 3D convolutions")
    else:
        yield row("whole run", "unknown without the data: give data.root or train.max_steps")
    ram, disk = gib(forecast["ram_bytes"]), gib(forecast["disk_bytes"])
    yield row("RAM and disk", f"{ram} of RAM, and {disk} of disk for checkpoints (estimated)")


def _duration(hours: float) -> str:
    return f"{hours:,.1f} h" if hours >= 1 else f"{60 * hours:.2g} min"
