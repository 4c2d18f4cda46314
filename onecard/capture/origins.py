"""Finding the line of the user's code that called an operation, for error messages."""

import os
import sys
from functools import cache
from pathlib import Path
from types import CodeType, FrameType

import torch

from onecard.capture.values import Origin

_FOLDERS = (Path(torch.__file__).parent, *map(Path(__file__).parent.with_name, ("capture", "planner", "runtime")))
_MACHINERY = tuple(f"{folder}{os.sep}" for folder in _FOLDERS)


@cache
def _is_the_user_s(file: str) -> bool:
    return not file.startswith(_MACHINERY)


def user_line() -> tuple[CodeType | None, int]:
    frame: FrameType | None = sys._getframe(3)
    while frame is not None and not _is_the_user_s(frame.f_code.co_filename):
        frame = frame.f_back
    return (None, 0) if frame is None else (frame.f_code, frame.f_lasti)


def in_words(origin: Origin) -> str:
    module, code, offset = origin
    line = code and next(line for start, end, line in code.co_lines() if start <= offset < end)
    return (f" in {module}" if module else "") + (f" ({code.co_filename}, line {line})" if code else "")
