"""A run's plan: its figures, and those in words and as JSON."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from onecard.device.cards import CARDS, Card
from onecard.device.precision import Precision
from onecard.messages import gib, some
from onecard.planner.budget import Budget
from onecard.planner.report import layers_in_words, row, savings_of
from onecard.planner.work import Work
from onecard.step.estimates import Estimate
from onecard.trainer.savings import Savings


@dataclass(frozen=True)
class RunPlan:
    """How a run fits. Sizes are in bytes. Work, seconds and `moved` are those of a whole step on one device."""

    precision: Precision
    card: Card
    savings: Savings
    budget: Budget  # whose fixed bytes are the weights and the buffers
    weights: int
    state: int  # the optimisers', or the room that a wrapped network leaves
    gradients: int
    train_peak: int
    train_reserved: int
    reserved: int  # for training and validation together
    validation: Estimate  # of the largest batch
    host: int
    moved: int
    parameters: int
    work: Work
    seconds: float
    baseline: Work  # the plain step's, in the same precision and layout
    by_block: dict[str, int]  # one sample's activations in the plain step
    is_wrapped: bool  # a network under `wrap`, and not a task
    bottleneck: str = ""  # in words, why it does not fit
    tiled: tuple[str, ...] = ()  # modules
    listing: str = ""  # of the graphs after each stage, if that was asked for

    @property
    def fits(self) -> bool:
        """Return whether training and validation are both within the budget."""
        return self.budget.holds(max(self.train_peak, self.validation.peak), self.reserved)

    @property
    def flops_ratio(self) -> float:
        """Return the arithmetic, divided by the plain step's."""
        return self.work.flops / self.baseline.flops if self.baseline.flops else 1.0

    @property
    def baseline_seconds(self) -> float:
        """Return the plain step's estimated time, with unlimited memory."""
        return self.card.rates.seconds(self.baseline)

    @property
    def time_ratio(self) -> float:
        """Return the estimated time, divided by the plain step's."""
        return self.seconds / self.baseline_seconds

    def as_json(self) -> dict[str, Any]:
        """Return the keys of `plan --json`."""
        return {
            "fits": self.fits,
            "precision": self.precision.name,
            "budget_bytes": self.budget.card,
            "reserved_budget_bytes": self.budget.reserved,
            "train_peak_bytes": self.train_peak,
            "val_peak_bytes": self.validation.peak,
            "reserved_bytes": self.reserved,
            "host_bytes": self.host,
            "moved_bytes": self.moved,
            "parameters": self.parameters,
            "flops": round(self.work.flops),
            "flops_ratio": self.flops_ratio,
            "traffic_bytes": round(self.work.traffic),
            "launches": round(self.work.launches),
            "baseline_launches": round(self.baseline.launches),
            "card": self.card.name,
            "recording_seconds": self.card.rates.recording,
            "estimated_step_seconds": self.seconds,
            "baseline_step_seconds": self.baseline_seconds,
            "time_ratio": self.time_ratio,
            "step": "scheduled" if self.savings.schedules else "eager",
            "refusal": None if self.fits else self.remedy(),
            "channels_last": self.savings.channels_last,
            "fused": any(each and each.fused for each in self.savings.schedules),
            "tiles": max((math.prod(each.grid) for each in self.savings.schedules if each), default=1),
            "tiled_layers": list(self.tiled),
        }

    def describe(self) -> str:
        """Return the plan as a table."""
        if self.budget.card is None:
            verdict = "the least memory"
        else:
            verdict = f"{'fits' if self.fits else 'does NOT fit'} a tensor budget of {gib(self.budget.card)}"
        checked = self.validation
        cuts = ""
        if strategy := checked.strategy:
            cuts += f", in {math.prod(strategy.grid)} tiles" if strategy.grid else ""
            cuts += f", {strategy.chunk} at a time" if strategy.chunk else ""
            cuts += f", with {gib(checked.pool)} offloaded" if checked.pool else ""
        allowed = f" of {gib(self.budget.reserved)}" if self.budget.reserved is not None else ""
        pace = f"{self.seconds:.2g} s a step on {self.card_in_words()}"
        rest = self.train_peak - self.weights - self.state - self.gradients
        rows = {
            "training peak": gib(self.train_peak),
            "  weights": f"{gib(self.weights)}, for {self.parameters:,} parameters",
            "  gradients": gib(self.gradients),
            "  left free" if self.is_wrapped else "  optimiser state": gib(self.state)
            + ", for inputs, outputs, the loss and the optimiser" * self.is_wrapped,
            "  activations": f"{gib(rest)}, with inputs and temporaries",
            "validation peak": gib(checked.peak) + cuts,
            "reserved": f"{gib(self.reserved)}{allowed}, with workspace and the allocator's waste (simulated)",
            "offloaded in RAM": f"{gib(self.host)}, with {gib(self.moved)} copied in a step",
            "arithmetic": f"{self.work.flops / 1e12:.2f} TFLOP a step, {self.flops_ratio:.2f} times the plain step",
            "estimated time": f"{pace}, {self.time_ratio:.2f} times the plain step",
            "savings": "; ".join(_savings(self.savings, not self.is_wrapped)) or "none are needed",
        }
        if self.tiled:
            rows["in tiles"] = layers_in_words(self.tiled)
        if self.is_wrapped:
            del rows["validation peak"]
        if not self.host:
            del rows["offloaded in RAM"]
        if self.savings.schedules:
            rows["  activations"] = "the rest"
        lines = [f"Plan in {self.precision.name}: {verdict} (counted, not measured)"]
        lines += [row(name, text) for name, text in rows.items()]
        return "\n".join(lines if self.fits else [*lines, f"  {self.remedy()}"])

    def card_in_words(self) -> str:
        """Return the name of the card that the times are for."""
        if self.card.is_assumed:
            return "a card like the rtx3060"
        return f"the {self.card.name}" if self.card.name in CARDS else f"this {self.card.name}"

    def breakdown(self) -> list[str]:
        """Return lines that say which blocks hold the activations."""
        groups: dict[str, int] = defaultdict(int)
        for name, size in self.by_block.items():
            groups[re.sub(r"\.(block)?\d+$", "", name)] += size  # layer2.0 to layer2.15 go together as layer2
        heading = ["  one sample's activations by block, before any saving:"] if groups else []
        return heading + [f"    {name:<34}{size / 2**20:7.1f} MiB" for name, size in groups.items()]

    def remedy(self) -> str:
        """Return advice for a plan that does not fit."""
        exact = ["a larger memory.card"]
        if not self.precision.is_half:
            exact.append("torch.autocast" if self.is_wrapped else "memory.precision=bf16 or fp16")
        if not self.budget.holds(self.train_peak, self.train_reserved):
            part = "Training"
            departure = "a smaller batch" if self.is_wrapped else "a smaller data.crop or batch.size"
            tensors, reserved = self.train_peak, self.train_reserved
            exact.append(f"more RAM for offloading than the {gib(self.budget.host)} that memory.host allows")
            exact.append("leaving the other memory.* keys at their defaults")
        else:
            part, departure = "Validation", "data.resize"
            tensors, reserved = self.validation.peak, self.validation.reserved.total
        needed = f"{gib(tensors)}, and {gib(reserved)} with workspace and waste"
        why = f" {self.bottleneck}" if self.bottleneck and part == "Training" else ""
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
