"""Telling the user when a trainer has built a model of its own, so that the one that was wrapped is never called."""

from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from onecard._torch import disable_dynamo
from onecard.messages import notice

_waiting: list[str] = []  # the class of the latest model that was wrapped, until any wrapped model is called
_handles: list[RemovableHandle] = []


def expect_a_call(name: str) -> None:
    """Give a notice if an optimiser steps before `stop_expecting`. The model itself may be gone by then."""
    _waiting[:] = [name]
    _handles[:] = _handles or [register_optimizer_step_post_hook(_after_a_step)]


def stop_expecting() -> None:
    """Take our hook off the optimisers again."""
    _waiting.clear()
    while _handles:
        _handles.pop().remove()


@disable_dynamo
def _after_a_step(*_: Any) -> None:
    if _waiting:
        notice(
            f"An optimiser has stepped, but the wrapped {_waiting.pop()} has not been called, so onecard saves "
            "nothing. If the trainer builds its model anew, as ultralytics does, wrap that one: see docs/trainers.md."
        )
