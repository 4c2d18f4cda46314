"""A plan in words, and as JSON."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from onecard.device.cards import CARDS
from onecard.messages import gib, some
from onecard.planner.report import layers_in_words, row, savings_of
from onecard.trainer.plan import RunPlan
from onecard.trainer.savings import Savings


def as_json(plan: RunPlan) -> dict[str, Any]:
    """Return the keys of `plan --json`."""
    return {
        "fits": plan.fits,
        "precision": plan.precision.name,
        "budget_bytes": plan.budget.card,
        "reserved_budget_bytes": plan.budget.reserved,
        "train_peak_bytes": plan.train_peak,
        "val_peak_bytes": plan.validation.peak,
        "reserved_bytes": plan.reserved,
        "host_bytes": plan.host,
        "moved_bytes": plan.moved,
        "parameters": plan.parameters,
        "flops": round(plan.work.flops),
        "flops_ratio": plan.flops_ratio,
        "traffic_bytes": round(plan.work.traffic),
        "launches": round(plan.work.launches),
        "baseline_launches": round(plan.baseline.launches),
        "card": plan.card.name,
        "recording_seconds": plan.card.rates.recording,
        "estimated_step_seconds": plan.seconds,
        "baseline_step_seconds": plan.baseline_seconds,
        "time_ratio": plan.time_ratio,
        "step": "scheduled" if plan.savings.schedules else "eager",
        "refusal": None if plan.fits else remedy(plan),
        "channels_last": plan.savings.channels_last,
        "fused": any(each and each.fused for each in plan.savings.schedules),
        "tiles": max((math.prod(each.grid) for each in plan.savings.schedules if each), default=1),
        "tiled_layers": list(plan.tiled),
    }


def describe(plan: RunPlan, for_a_task: bool = True) -> str:
    """Return a plan as a table. Without `for_a_task` it is that of a wrapped network."""
    if plan.budget.card is None:
        verdict = "the least memory"
    else:
        verdict = f"{'fits' if plan.fits else 'does NOT fit'} a tensor budget of {gib(plan.budget.card)}"
    checked = plan.validation
    cuts = ""
    if strategy := checked.strategy:
        cuts += f", in {math.prod(strategy.grid)} tiles" if strategy.grid else ""
        cuts += f", {strategy.chunk} at a time" if strategy.chunk else ""
        cuts += f", with {gib(checked.pool)} offloaded" if checked.pool else ""
    allowed = f" of {gib(plan.budget.reserved)}" if plan.budget.reserved is not None else ""
    pace = f"{plan.seconds:.2g} s a step on {card_in_words(plan)}"
    rest = plan.train_peak - plan.weights - plan.state - plan.gradients
    rows = {
        "training peak": gib(plan.train_peak),
        "  weights": f"{gib(plan.weights)}, for {plan.parameters:,} parameters",
        "  gradients": gib(plan.gradients),
        "  optimiser state" if for_a_task else "  left free": gib(plan.state)
        + ", for inputs, outputs, the loss and the optimiser" * (not for_a_task),
        "  activations": f"{gib(rest)}, with inputs and temporaries",
        "validation peak": gib(checked.peak) + cuts,
        "reserved": f"{gib(plan.reserved)}{allowed}, with workspace and the allocator's waste (simulated)",
        "offloaded in RAM": f"{gib(plan.host)}, with {gib(plan.moved)} copied in a step",
        "arithmetic": f"{plan.work.flops / 1e12:.2f} TFLOP a step, {plan.flops_ratio:.2f} times the plain step",
        "estimated time": f"{pace}, {plan.time_ratio:.2f} times the plain step",
        "savings": "; ".join(_savings(plan.savings, for_a_task)) or "none are needed",
    }
    if plan.tiled:
        rows["in tiles"] = layers_in_words(plan.tiled)
    if not for_a_task:
        del rows["validation peak"]
    if not plan.host:
        del rows["offloaded in RAM"]
    if plan.savings.schedules:
        rows["  activations"] = "the rest"
    lines = [f"Plan in {plan.precision.name}: {verdict} (counted, not measured)"]
    lines += [row(name, text) for name, text in rows.items()]
    return "\n".join(lines if plan.fits else [*lines, f"  {remedy(plan, for_a_task)}"])


def card_in_words(plan: RunPlan) -> str:
    """Name the card that the times are for."""
    if plan.card.is_assumed:
        return "a card like the rtx3060"
    return f"the {plan.card.name}" if plan.card.name in CARDS else f"this {plan.card.name}"


def breakdown(plan: RunPlan) -> list[str]:
    """Return lines that say which blocks hold the activations."""
    groups: dict[str, int] = defaultdict(int)
    for name, size in plan.by_block.items():
        groups[_group_of(name)] += size
    heading = ["  one sample's activations by block, before any saving:"] if groups else []
    return heading + [f"    {name:<34}{size / 2**20:7.1f} MiB" for name, size in groups.items()]


def _group_of(block: str) -> str:
    """Numbered blocks go together: layer2.0 to layer2.15 are layer2."""
    return re.sub(r"\.(block)?\d+$", "", block)


def remedy(plan: RunPlan, for_a_task: bool = True) -> str:
    """Say what would help a plan that does not fit."""
    exact = ["a larger memory.card"]
    if not plan.precision.is_half:
        exact.append("memory.precision=bf16 or fp16" if for_a_task else "torch.autocast")
    if not plan.budget.holds(plan.train_peak, plan.train_reserved):
        part, departure = "Training", "a smaller data.crop or batch.size" if for_a_task else "a smaller batch"
        tensors, reserved = plan.train_peak, plan.train_reserved
        exact.append(f"more RAM for offloading than the {gib(plan.budget.host)} that memory.host allows")
        exact.append("leaving the other memory.* keys at their defaults")
    else:
        part, departure = "Validation", "data.resize"
        tensors, reserved = plan.validation.peak, plan.validation.reserved.total
    needed = f"{gib(tensors)}, and {gib(reserved)} with workspace and waste"
    why = f" {plan.bottleneck}" if plan.bottleneck and part == "Training" else ""
    return f"{part} needs {needed}.{why} Try {', or '.join(exact)}; or {departure}, which changes the result."


def _savings(savings: Savings, for_a_task: bool) -> Iterator[str]:
    if savings.rewrites and for_a_task:
        yield "the model's exact rewrites"
    if savings.channels_last:
        yield "channels last"
    if for_a_task and not savings.schedules:
        yield "replicas in turn"
    if savings.recompute:
        yield f"recomputing {some(list(savings.recompute))}"
    schedules = [
        ", ".join(savings_of(strategy)) if strategy else "eager" + ", offloading saved tensors" * bool(offloading)
        for strategy, offloading in zip_longest(savings.schedules, savings.offloading)
        if savings.schedules or any(savings.offloading)
    ]
    if len(set(schedules)) > 1:
        yield from (f"update {number} {each}" for number, each in enumerate(schedules, start=1))
    else:
        yield from schedules[:1]
