"""`make gpu-check`'s checks on the stand-in card, where memory is CUDA's real allocator's and time is simulated."""

import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import product
from typing import Any
from unittest.mock import patch

import torch

from onecard.bench import on_card
from onecard.bench.on_card import FUSED, UNFUSED, Check
from tests.card.launch import environment

MIB = {"4GB": 3900, "8GB": 7800, "12GB": 11900}  # what such cards report
ABOUT = {
    "card": "the stand-in, at an RTX 3060's peak rates unless another is named. Nothing here has run on a GPU",
    "is_cuda": True,
    "cards": ["4GB", "8GB"],
    "precisions": ["bf16", "fp16", "fp32"],
}
_UNLIMITED = 400_000  # MiB, for the rivals
_LEAST_ESTIMATE = 0.85  # of the simulated time


def every_plan(presets: Sequence[str]) -> Iterator[Check]:
    """Each size, unfused and fused: at an RTX 3060's rates without expandable segments, and at a 4070's with.

    A plan depends on the rates and not on the kind of segments, so this takes every plan once.
    """
    kinds = ("rtx3060", False), ("rtx4070", True)
    for preset, size, way, (name, expandable) in product(presets, MIB, (UNFUSED, FUSED), kinds):
        yield Check(preset, "bf16", size, "cuda", way, name, expandable)


def run_check(check: Check, finds_races: bool = False) -> dict[str, Any]:
    """Run a check in a process of its own: with values if it compares gradients, and otherwise at full size without.

    Args:
        finds_races: Look for them at full size too. That costs the host time, so the estimate is then not judged.
    """
    has_values = check.card is None and check.way in (UNFUSED, FUSED)
    mode = "parts" if has_values else "races" if finds_races else "dry"
    # A server spares each check the imports, and keeps the mode that it was started in.
    context = multiprocessing.get_context("forkserver" if mode == "dry" else "spawn")
    context.set_forkserver_preload([__name__, "tests.card.timeline"])
    variables = environment(mode) | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}  # or an import starts CUDA before the fork
    with patch.dict(os.environ, variables), ProcessPoolExecutor(1, context) as pool:
        return pool.submit(on_this_card, replace(check, rates=check.rates or "rtx3060"), mode).result()


def on_this_card(check: Check, mode: str) -> dict[str, Any]:
    """Run and judge a check, in a process that is on the stand-in."""
    from tests.card.driver import counters

    metrics = on_card.run_check(check) if mode == "parts" else _without_values(check)
    if counters.races:  # which no gradient shows, since copies happen at once here
        metrics["fault"] = f"{counters.races} accesses raced"
    elif metrics.get("expandable", check.expandable) != check.expandable:
        metrics["fault"] = "the allocator's segments are not of the kind that was asked for"
    elif check.card and not metrics["fault"]:
        metrics["fault"] = fault_in(metrics, judges_time=mode == "dry")
    return metrics


def _without_values(check: Check) -> dict[str, Any]:
    from tests.card import timeline
    from tests.card.driver import counters

    counters.total = (MIB[check.card] if check.card else _UNLIMITED) * 2**20
    rates = timeline.CARDS.get(f"{check.rates}-{check.card}") or timeline.CARDS[check.rates]

    def simulated(step: Callable[[], object], device: torch.device) -> dict[str, float]:
        seconds = timeline.simulate(step, rates, steps=2)
        return {"step_seconds": seconds.step, "host_seconds": seconds.host, "pinned_bytes": counters.pinned}

    return on_card.run_check(check, simulated, has_values=False)


def fault_in(metrics: dict[str, Any], judges_time: bool = True) -> str | None:
    """Judge one of our plans. Nothing else is using this card, so it has no excuse."""
    if "step_seconds" not in metrics:
        return metrics["note"]
    estimate = metrics["estimated_step_seconds"]
    faults = {
        "it ran out of memory": metrics["refusals"],
        "the allocator retried": metrics["retries"],
        "it reserved more than its budget": metrics["reserved_bytes"] > metrics["budget_bytes"],
        "the estimate is too low": judges_time and estimate < _LEAST_ESTIMATE * metrics["step_seconds"],
    }
    return ", and ".join(words for words, holds in faults.items() if holds) or None
