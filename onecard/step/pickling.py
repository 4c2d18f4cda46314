"""Keeping onecard out of the files that a trainer writes.

A wrapped model that is pickled whole loads without onecard, and is then not wrapped. A copy is wrapped, and so is a
model that is handed to a new process.
"""

import copy
import sys
from functools import partial
from multiprocessing.context import get_spawning_popen
from typing import Any

KEY = -1  # of our hooks in every module. With a key for each, `torch.compile` would compile alike blocks one by one.


class Hook(partial[Any]):
    """One of our hooks or attributes. It does not count as watching a layer, as other people's hooks do."""


def hide_hooks(holder: Any) -> None:
    """Have a model, or a dict in which a module keeps its hooks, be pickled without ours."""
    vars(holder)["__reduce_ex__"] = Hook(_without_ours, holder)


def forget_hooks(holder: Any) -> None:
    """Undo `hide_hooks`, and take away our other attributes."""
    for name in [name for name, each in vars(holder).items() if isinstance(each, Hook)]:
        del vars(holder)[name]


def _without_ours(holder: Any, protocol: int) -> tuple[Any, ...]:
    whole = holder.__class__.__reduce_ex__(holder, protocol)
    if get_spawning_popen() or sys._getframe(1).f_globals is vars(copy):
        return whole
    parts: list[Any] = [*whole, None, None, None]
    make, arguments, state, values, items = parts[:5]
    items = items and (each for each in items if each[0] != KEY)
    return make, tuple(map(_attributes_of, arguments)), _attributes_of(state) or None, values, items


def _attributes_of(state: Any) -> Any:
    return {key: each for key, each in state.items() if not isinstance(each, Hook)} if type(state) is dict else state
