"""`onecard plan`: will the run fit, how, and in how many hours. It needs no GPU and no data."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import torch

from onecard.capture.precision import Precision
from onecard.compare.network_task import NetworkTask, plan_call, setup_for, source_of
from onecard.engine.device import open_device, planned_precision
from onecard.engine.forecast import Forecast, forecast, length_of
from onecard.engine.planning import plan_run
from onecard.engine.report import as_json, breakdown, describe, row
from onecard.engine.setup import Setup
from onecard.engine.world import World
from onecard.messages import UserError, gib, log, notice
from onecard.planner.cards import named_card


def run(args: Namespace) -> dict[str, Any]:
    setup = setup_for(source_of(args), args.overrides)
    config, world = setup.config, World()
    is_given = config.memory.card.strip().lower() != "auto"
    try:
        device = open_device(config.device, world)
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
    reports = dict((_of_a_network if is_a_network else _of_a_run)(setup, precisions, device))
    # The top level is the plan that training would use on the named card, or else on this machine.
    return reports[precisions[0].name] | {"precisions": reports}


def _is_elsewhere(setup: Setup, precision: Precision, device: torch.device) -> bool:
    """Nobody trains in half precision on a CPU."""
    return named_card(setup.config.memory.card) is not None or (device.type == "cpu" and precision.is_half)


def _of_a_network(setup: Setup, precisions: list[Precision], device: torch.device) -> Iterator[tuple[str, Any]]:
    for precision in precisions:
        plan = plan_call(setup, precision, device, _is_elsewhere(setup, precision, device))
        log.info("\n".join(["", describe(plan, for_a_task=False), *breakdown(plan)]))
        yield precision.name, as_json(plan)


def _of_a_run(setup: Setup, precisions: list[Precision], device: torch.device) -> Iterator[tuple[str, Any]]:
    if departures := setup.layers.departures():
        notice(f"This departs from the published setup: {', '.join(departures)}.")
    length = length_of(setup.task)
    for precision in precisions:
        plan = plan_run(setup, precision, device, World(), is_elsewhere=_is_elsewhere(setup, precision, device))
        whole = forecast(setup.task, plan, length)
        log.info("\n".join(["", describe(plan), *_in_words(whole), *breakdown(plan)]))
        yield precision.name, as_json(plan) | whole.as_json()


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
