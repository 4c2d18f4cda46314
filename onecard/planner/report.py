"""A plan in words."""

from collections.abc import Iterator, Sequence

from onecard.messages import gib, some
from onecard.planner.plan import Plan, Strategy

_MOST_LAYERS = 12


def row(name: str, text: str) -> str:
    """Return a line of a plan's table."""
    return f"  {name:<20}{text}"


def savings_of(strategy: Strategy) -> Iterator[str]:
    """Name each saving of a strategy, in words."""
    rule = strategy.rule
    pieces = [f"chunks of {strategy.chunk} sample(s)"] if strategy.chunk else []
    if strategy.grid:
        parts = [count for count in reversed(strategy.grid) if count > 1]
        pieces.insert(0, f"{' x '.join(map(str, parts))} tiles")
    yield f"scheduled in {' that each hold all samples, and elsewhere in '.join(pieces) or 'one chunk'}"
    if rule.max_read_ratio:
        convolutions = f" and convolutions of up to {rule.flops:g} FLOPs a byte" if rule.flops else ""
        where = f" in the first {rule.depth:.0%} of the layers" if rule.depth < 1 else ""
        yield f"recomputing cheap operations{convolutions}{where}"
    if strategy.fused:
        yield "fused kernels"
    if strategy.offload_idle:
        yield "offloading optimiser state"
    if not strategy.overlap:
        yield "waiting for each copy"


def layers_in_words(names: Sequence[str]) -> str:
    """Give each name only as many of its parts as keeps the list short."""
    for depth in range(max(name.count(".") for name in names) + 1, 0, -1):
        shortened = list(dict.fromkeys(".".join(name.split(".")[:depth]) for name in names))
        if len(shortened) <= _MOST_LAYERS:
            break
    return some(shortened, _MOST_LAYERS)


def savings_in_words(plan: Plan) -> str:
    """Name all of a plan's savings, on one line."""
    has_blocks = any(each.role.block for each in plan.program.instructions)
    savings = [*savings_of(plan.strategy), *(["recomputing the named blocks"] if has_blocks else [])]
    is_plain = plan.saves_nothing and not (has_blocks or plan.strategy.fused) and plan.strategy.chunk is None
    return "none are needed" if is_plain else ", ".join(savings)


def describe_call(plan: Plan, tiled: Sequence[str], state: int = 0) -> str:
    """Describe a forward pass, with its predicted backward pass. `state` is the optimisers' bytes in RAM."""
    card, figures = plan.budget.card, plan.predicted
    lines = [
        f"Plan for {'the least memory' if card is None else f'a tensor budget of {gib(card)}'} (counted, not measured)",
        row("peak", f"{gib(plan.peak)}, of which {gib(plan.fixed)} are weights, inputs, the reserve and other passes"),
        row("offloaded in RAM", gib(figures.host) + f", and {gib(state)} of the optimiser's state" * (state > 0)),
        row("savings", savings_in_words(plan)),
    ]
    return "\n".join([*lines, row("in tiles", layers_in_words(tiled))] if tiled else lines)
