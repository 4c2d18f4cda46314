"""Saying what cannot be scheduled, where it is, and what to do about it."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from types import FrameType

import torch
from torch import fx

import onecard
from onecard.messages import UserError

# Neither these nor the standard library are "the user's code". Our own networks are.
_MACHINERY = (f"{Path(torch.__file__).parent}{os.sep}", str(Path(onecard.__file__).parent / "memory"), "<frozen")


class Unschedulable(UserError):
    """The scheduled step could not run this network or loss exactly."""

    def __init__(self, what: str, remedy: str) -> None:
        super().__init__(f"The scheduled step cannot run {what}. {remedy}")
        self.what, self.remedy = what, remedy


def user_s_line(frames: Iterable[tuple[FrameType, int]]) -> str | None:
    """The first of these that is in the user's code."""
    for frame, line in frames:
        if is_user_s(file := frame.f_code.co_filename) and not file.startswith("<"):
            return f"{file}, line {line}"
    return None


def is_user_s(file: str) -> bool:
    return not file.startswith(_MACHINERY) and ("site-packages" in file or not file.startswith(sys.base_prefix))


def place_in_words(module: str | None, line: str | None) -> str:
    return f"in {module or 'the loss or the top-level forward'}" + (f" ({line})" if line else "")


def in_words(node: fx.Node) -> str:
    """An operation, the innermost module that ran it, and the line that called it."""
    if not node.meta.get("forward"):
        return f"{node.target} in the backward pass"
    return f"{node.target} {place_in_words(node.meta.get('module'), node.meta.get('line'))}"
