"""A plan in words, and as JSON."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from onecard.memory.counter import BYTES_PER_SECOND, FLOPS_PER_SECOND
from onecard.memory.plan import Plan, Savings
from onecard.messages import gib, some


def as_json(plan: Plan) -> dict[str, Any]:
    return {
        "fits": plan.fits,
        "precision": plan.precision.name,
        "budget_bytes": plan.budget.card,
        "train_peak_bytes": plan.train_peak,
        "val_peak_bytes": plan.val_peak,
        "host_bytes": plan.host,
        "moved_bytes": plan.moved,
        "parameters": plan.parameters,
        "flops": plan.flops,
        "flops_ratio": plan.flops_ratio,
        "estimated_step_seconds": plan.seconds,
        "step": "scheduled" if plan.savings.schedule else "eager",
    }


def describe(plan: Plan, validation: bool = True) -> str:
    if plan.budget.card is None:
        verdict = "the least memory"
    else:
        verdict = f"{'fits' if plan.fits else 'does NOT fit'} a tensor budget of {gib(plan.budget.card)}"
    rows = {
        "training peak": gib(plan.train_peak),
        "  weights": f"{gib(plan.weights)}, for {plan.parameters:,} parameters",
        "  gradients": gib(plan.gradients),
        "  optimiser state": gib(plan.resting - plan.weights),
        "  activations": f"{gib(plan.train_peak - plan.resting - plan.gradients)}, with inputs and temporaries",
        "validation peak": gib(plan.val_peak) + (f", in {plan.val_bands} bands" if plan.val_bands > 1 else ""),
        "arithmetic": f"{plan.flops / 1e12:.2f} TFLOP a step, {plan.flops_ratio:.2f} times the plain step",
        "savings": "; ".join(_savings(plan.savings)),
    }
    if not validation:
        del rows["validation peak"]
    if plan.host:
        rows["parked in RAM"] = f"{gib(plan.host)}, with {gib(plan.moved)} copied in a step"
    lines = [f"Plan in {plan.precision.name}: {verdict} (counted on fake tensors, not measured)"]
    lines += [f"  {name:<20}{text}" for name, text in rows.items()]
    return "\n".join(lines if plan.fits else [*lines, f"  {remedy(plan)}"])


def breakdown(plan: Plan, steps: int | None) -> str:
    """What `onecard plan` adds to `describe`: where the activations are, and how long `steps` may take."""
    groups: dict[str, int] = defaultdict(int)
    for name, size in plan.by_block.items():
        groups[_group_of(name)] += size
    whole_run = f", {plan.seconds * steps / 3600:,.1f} h for {steps:,} steps" if steps else ""
    rates = f"{FLOPS_PER_SECOND / 1e12:g} TFLOP/s, {BYTES_PER_SECOND / 1e9:g} GB/s"
    lines = [f"  {'rough time':<20}{plan.seconds:.2g} s a step{whole_run}, if a card sustains {rates}"]
    if groups:
        lines.append("  one sample's activations by block, before any saving:")
    return "\n".join(lines + [f"    {name:<34}{size / 2**20:7.1f} MiB" for name, size in groups.items()])


def _group_of(block: str) -> str:
    """Numbered blocks go together: layer2.0 to layer2.15 are layer2."""
    return re.sub(r"\.(block)?\d+$", "", block)


def remedy(plan: Plan) -> str:
    """What would help a plan that does not fit."""
    exact = ["a larger memory.card"]
    if not plan.precision.is_half:
        exact.append("memory.precision=bf16 or fp16")
    if plan.train_peak >= plan.val_peak:
        part, departure = "Training", "a smaller data.crop or batch.size"
        exact.append(f"more RAM for parking than the {gib(plan.budget.host)} that memory.host allows")
        exact.append("leaving the other memory.* keys at their defaults")
    else:
        part, departure = "Validation", "data.resize"
    needed = gib(max(plan.train_peak, plan.val_peak))
    return f"{part} needs {needed}. Try {', or '.join(exact)}; or {departure}, which changes the result."


def _savings(savings: Savings) -> Iterator[str]:
    schedule = savings.schedule
    if schedule is None:
        yield "replicas in turn"
    else:
        yield f"scheduled, in chunks of {f'{schedule.chunk} sample(s)' if schedule.chunk else 'one replica'}"
    if savings.rewrites:
        yield "the model's exact rewrites"
    if blocks := schedule.rule.blocks if schedule else savings.recompute:
        yield f"recomputing {some(list(blocks))}"
    if schedule and schedule.rule.reads:
        convolutions = f" and convolutions of up to {schedule.rule.flops:g} FLOPs a byte" if schedule.rule.flops else ""
        where = f" in the first {schedule.rule.depth:.0%} of the layers" if schedule.rule.depth < 1 else ""
        yield f"redoing cheap operations{convolutions}{where}"
    if schedule and not schedule.overlap:
        yield "waiting for each copy"
