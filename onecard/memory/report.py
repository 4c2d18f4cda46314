"""A plan in words, and as JSON."""

from typing import Any

from onecard.memory.plan import Plan, Savings
from onecard.messages import gib, some


def as_json(plan: Plan) -> dict[str, Any]:
    return {
        "fits": plan.fits,
        "precision": plan.precision.name,
        "budget_bytes": plan.budget,
        "train_peak_bytes": plan.train_peak,
        "val_peak_bytes": plan.val_peak,
        "host_bytes": plan.host,
        "moved_bytes": plan.moved,
        "parameters": plan.parameters,
        "flops": plan.flops,
        "flops_ratio": plan.flops_ratio,
        "recompute": list(plan.savings.recompute),
    }


def describe(plan: Plan) -> str:
    if plan.budget is None:
        verdict = "the least memory"
    else:
        verdict = f"{'fits' if plan.fits else 'does NOT fit'} a tensor budget of {gib(plan.budget)}"
    rows = {
        "training peak": gib(plan.train_peak),
        "validation peak": gib(plan.val_peak),
        "weights, optimiser": f"{gib(plan.resting)} of each, for {plan.parameters:,} parameters",
        "arithmetic": f"{plan.flops / 1e12:.2f} TFLOP a step, {plan.flops_ratio:.2f} times the plain step",
        "savings": _savings(plan.savings),
    }
    lines = [f"Plan in {plan.precision.name}: {verdict} (counted on fake tensors, not measured)"]
    lines += [f"  {name:<20}{text}" for name, text in rows.items()]
    return "\n".join(lines if plan.fits else [*lines, f"  {remedy(plan)}"])


def remedy(plan: Plan) -> str:
    """What would help a plan that does not fit."""
    exact = ["a larger memory.card"]
    if not plan.precision.is_half:
        exact.append("memory.precision=bf16 or fp16")
    if plan.train_peak >= plan.val_peak:
        part, departure = "Training", "a smaller data.crop or more batch.replicas"
        exact.append("leaving the other memory.* keys at their defaults")
    else:
        part, departure = "Validation", "data.resize"
    needed = gib(max(plan.train_peak, plan.val_peak))
    return f"{part} needs {needed}. Try {', or '.join(exact)}; or {departure}, which changes the result."


def _savings(savings: Savings) -> str:
    parts = ["replicas in turn"]
    if savings.rewrites:
        parts.append("the model's exact rewrites")
    if savings.recompute:
        parts.append(f"recomputing {some(list(savings.recompute))}")
    return "; ".join(parts)
