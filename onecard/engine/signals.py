"""Ctrl-C and SIGTERM. Either is raised only where the work in hand may be thrown away, and waits elsewhere."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

_STOPS = (signal.SIGINT, signal.SIGTERM)


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.status = 128 + number  # as a shell reports it


@dataclass
class _State:
    pending: int = 0
    may_raise: bool = False


_state = _State()


@contextmanager
def deferred() -> Iterator[None]:
    """Hold both signals back, except inside `abandonable`."""
    if threading.current_thread() is not threading.main_thread():  # which alone receives them
        yield
        return
    numbers = [*_STOPS, signal.SIGCHLD] if hasattr(signal, "SIGCHLD") else _STOPS
    earlier = {number: signal.getsignal(number) for number in numbers}
    for number in _STOPS:
        signal.signal(number, _receive)
    try:
        yield
    finally:
        for number, handler in earlier.items():
            if number in _STOPS or _state.pending:
                signal.signal(number, handler or signal.SIG_DFL)
        _state.pending = 0


@contextmanager
def abandonable() -> Iterator[None]:
    with errors_as_interruption():
        try:
            _state.may_raise = True
            if _state.pending:
                raise Interrupted(_state.pending)
            yield
        finally:
            _state.may_raise = False


@contextmanager
def errors_as_interruption() -> Iterator[None]:
    """The signal reaches the other processes too, and waiting for one that has left is an error."""
    try:
        yield
    except Exception as error:
        if _state.pending:
            raise Interrupted(_state.pending) from error
        raise


def _receive(number: int, frame: Any) -> None:
    _state.pending = _state.pending or number
    if hasattr(signal, "SIGCHLD"):
        # torch would report a dead loader worker by raising wherever we are: in the middle of the save, say.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if _state.may_raise:
        _state.may_raise = False
        raise Interrupted(_state.pending)


def leave_quietly() -> None:
    """For a loader worker, which may get the signal before its parent does. A clean exit raises nothing there."""
    for number in _STOPS:
        signal.signal(number, lambda *_: os._exit(0))
