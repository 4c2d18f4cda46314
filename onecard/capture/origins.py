"""Finding the line of the user's code that an operation comes from, for messages and for `explain`."""

import os
import sys
from functools import cache, lru_cache
from pathlib import Path
from types import CodeType, FrameType
from typing import NamedTuple

import numpy as np
import torch

from onecard._torch import is_accumulating, next_sequence_number, running_node, sequence_number

_LIBRARY = "capture", "planner", "device", "runtime", "step"
_FOLDERS = Path(torch.__file__).parent, *map(Path(__file__).parent.with_name, _LIBRARY)
_MACHINERY = tuple(f"{folder}{os.sep}" for folder in _FOLDERS)
_REMEMBERED = 2**17  # forward operations


class Origin(NamedTuple):
    """Where in the user's code an operation was called."""

    module: str  # that was running, by its name in the model
    code: CodeType
    offset: int  # in its bytecode, since finding the line is slow

    @property
    def line(self) -> int:
        """The line's number in its file."""
        return next(line or 0 for start, end, line in self.code.co_lines() if start <= self.offset < end)


_origin = lru_cache(_REMEMBERED)(Origin)  # one object for each, so that the ring takes no more RAM as it fills
_by_autograd_node: list[Origin | None] = [None] * _REMEMBERED  # a ring, by the nodes' sequence numbers
_numbers = np.full(_REMEMBERED, -1)  # of the node in each place. A view has a node too, and writes nothing here.


def forward_origin(module: str, has_autograd_node: bool) -> Origin | None:
    """Return the origin of the operation that is being recorded, and keep it for that operation's backward pass."""
    frame: FrameType | None = sys._getframe(3)
    while frame is not None and _is_machinery(frame.f_code.co_filename):
        frame = frame.f_back
    origin = _origin(module, frame.f_code, frame.f_lasti) if frame else None
    if has_autograd_node:  # which autograd has just made
        number = next_sequence_number() - 1
        _by_autograd_node[number % _REMEMBERED], _numbers[number % _REMEMBERED] = origin, number
    return origin


def backward_origin() -> Origin | None:
    """Return the origin of the forward operation whose gradient autograd is computing."""
    if not (node := running_node()) or is_accumulating():
        return None
    number = sequence_number(node)()
    return _by_autograd_node[number % _REMEMBERED] if _numbers[number % _REMEMBERED] == number else None


def forget_origins() -> None:
    """Forget those of another thread's recording. Each thread numbers its nodes from 0."""
    _numbers.fill(-1)


@cache
def _is_machinery(file: str) -> bool:
    return file.startswith(_MACHINERY)
