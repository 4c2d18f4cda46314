"""A validation split for data that comes without one."""

from collections.abc import Sequence
from typing import TypeVar

from onecard.messages import notice
from onecard.seeds import Seeds

T = TypeVar("T")


def hold_out(items: Sequence[T], fraction: float | None, default: float = 0.1) -> tuple[list[T], list[T]]:
    """Split into (train, val), each in the given order.

    The draw ignores the run's seed, so that runs with different seeds share one validation set.
    """
    fraction = default if fraction is None else fraction
    if fraction == 0 or len(items) < 2:
        notice("Nothing is held out, so validation uses the training data: it shows fitting, not generalisation.")
        return list(items), list(items)
    count = min(max(1, round(fraction * len(items))), len(items) - 1)
    held = set(Seeds(0).at("split").rng().permutation(len(items))[:count].tolist())
    train = [item for i, item in enumerate(items) if i not in held]
    return train, [item for i, item in enumerate(items) if i in held]
