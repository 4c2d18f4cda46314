"""Which of a model's marked blocks the eager step recomputes."""

from fnmatch import fnmatchcase

from torch import nn

from onecard.memory.auto_blocks import blocks_in
from onecard.memory.dry_run import Count, DryRun
from onecard.memory.rates import Rates
from onecard.messages import UserError, some

_MARGIN = 0.01  # of the budget, and of the step's time: less is not worth another count, which takes seconds


def cheapest_blocks(dry_run: DryRun, rewrites: bool, budget: int | None, rates: Rates) -> tuple[list[str], Count]:
    """Take blocks by bytes freed per second until the step fits, then give back those that are not needed.

    A block's figures only guide the search: every answer is a count of the whole step.
    """
    count, costs = dry_run.profile(rewrites)
    seconds = {name: rates.seconds(cost.work) for name, cost in costs.items()}
    waiting = sorted(
        (name for name in costs if costs[name].kept > 0), key=lambda name: seconds[name] / costs[name].kept
    )
    limit = budget or 0
    chosen: list[str] = []
    while count.peak > limit and waiting:
        excess = count.peak - limit * (1 - _MARGIN)
        while excess > 0 and waiting:
            chosen.append(waiting.pop(0))
            excess -= costs[chosen[-1]].kept
        count = dry_run.eager(chosen, rewrites)

    slack, fewer = limit - count.peak, list(chosen)
    for name in sorted(chosen, key=lambda name: -seconds[name]):
        if costs[name].kept <= slack:
            slack -= costs[name].kept
            fewer.remove(name)
    gain = sum(seconds[name] for name in chosen if name not in fewer)
    if gain > _MARGIN * rates.seconds(count.work) and (recount := dry_run.eager(fewer, rewrites)).peak <= limit:
        chosen, count = fewer, recount
    return [name for name in costs if name in chosen], count


def named_blocks(model: nn.Module, setting: str | list[str]) -> list[str]:
    """What `memory.recompute` names: all, none, or shell-style patterns."""
    blocks = list(blocks_in(model))
    if isinstance(setting, str):
        return blocks if setting == "all" else []
    for pattern in setting:
        if not any(fnmatchcase(name, pattern) for name in blocks):
            raise UserError(f"{pattern} in memory.recompute matches no block. The blocks are {some(blocks, 60)}.")
    return [name for name in blocks if any(fnmatchcase(name, pattern) for pattern in setting)]
