"""`onecard plan`: will the run fit, how, and in how many hours. It needs no GPU and no data."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import torch

from onecard.bench.network_task import NetworkTask, plan_call, setup_for, source_of
from onecard.device.cards import named_card
from onecard.device.precision import Precision
from onecard.messages import UserError, gib, log, notice
from onecard.trainer.device import open_device, planned_precision
from onecard.trainer.forecast import Forecast, forecast, length_of
from onecard.trainer.planning import plan_run
from onecard.trainer.report import as_json, breakdown, describe, row
from onecard.trainer.setup import Setup
from onecard.trainer.world import World


def run(args: Namespace) -> dict[str, Any]:
    """Print the plan, and return it for `--json`."""
    setup = setup_for(source_of(args), args.overrides)
    config = setup.config
    is_given = config.memory.card.strip().lower() != "auto"
    try:
        device = open_device(config.device, World())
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
        plan, whole = plan_call(setup, precision, device, is_elsewhere, explain), None
    else:
        plan = plan_run(setup, precision, device, World(), None, is_elsewhere, explain)
        whole = forecast(setup.task, plan, length_of(setup.task))
    lines = [plan.listing, describe(plan, whole is not None), *(_in_words(whole) if whole else ()), *breakdown(plan)]
    log.info("\n".join(lines))
    return as_json(plan) | (whole.as_json() if whole else {}) | ({"explanation": plan.listing} if explain else {})


def _in_words(whole: Forecast) -> Iterator[str]:
    if whole.length and whole.train_hours:
        validation = (
            "without validation" if whole.val_hours is None else f"{_duration(whole.val_hours)} of it validation"
        )
        hours = _duration(whole.train_hours + (whole.val_hours or 0))
        yield row("whole run", f"{hours} for {whole.length.steps:,} steps, {validation} (estimated)")
        yield row("", "a card may need half as long again, above all for 3D convolutions")
    else:
        yield row("whole run", "unknown without the data: give data.root or train.max_steps")
    yield row("RAM and disk", f"{gib(whole.ram)} of RAM, and {gib(whole.disk)} of disk for checkpoints (estimated)")


def _duration(hours: float) -> str:
    return f"{hours:,.1f} h" if hours >= 1 else f"{60 * hours:.2g} min"
