"""Handling Ctrl-C, SIGTERM and SIGHUP, so that a run never stops in the middle of an update or a save.

Inside `deferred`, a signal is only noted. It is raised as `Interrupted` in the next `abandonable` context.
"""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

_STOPS = tuple(getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name))


class Interrupted(KeyboardInterrupt):
    """A signal that asks the run to stop. `status` is the exit status to end with."""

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
    """Hold the stop signals back in this context, except inside `abandonable`."""
    if threading.current_thread() is not threading.main_thread():  # which alone receives them
        yield
        return
    earlier = {number: signal.getsignal(number) for number in _STOPS}
    for number in _STOPS:
        if number.name != "SIGHUP" or earlier[number] is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, _receive)
    # Python drops what a finaliser raises. The signal is then still pending, so there is nothing to report.
    report = sys.unraisablehook
    sys.unraisablehook = lambda lost: None if isinstance(lost.exc_value, Interrupted) else report(lost)
    try:
        yield
    finally:
        sys.unraisablehook = report
        for number, handler in earlier.items():
            signal.signal(number, handler or signal.SIG_DFL)
        _state.pending = 0


@contextmanager
def abandonable() -> Iterator[None]:
    """Mark work that may be thrown away. A signal that is waiting or arrives raises `Interrupted` here."""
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
    """Turn any error into `Interrupted` while a signal is waiting.

    The signal reaches the other processes too, and waiting for one that has left raises an error.
    """
    try:
        yield
    except Exception as error:
        if _state.pending:
            raise Interrupted(_state.pending) from error
        raise


def _receive(number: int, frame: Any) -> None:
    _state.pending = _state.pending or number
    if _state.may_raise:
        _state.may_raise = False
        raise Interrupted(_state.pending)


def leave_workers_to_the_loader() -> None:
    """Remove PyTorch's SIGCHLD handler, so that a dead worker is reported only when the next batch is asked for.

    That handler raises wherever the program is, which may be in the middle of an update or a save.
    """
    if hasattr(signal, "SIGCHLD") and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)


def leave_quietly() -> None:
    """Make a loader worker exit with status 0 on a stop signal, so that its parent sees no error."""
    for number in _STOPS:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda *_: os._exit(0))
    # A parent that is stopped while it takes a batch breaks the connection, which the worker would report here.
    report = sys.excepthook
    sys.excepthook = lambda kind, *rest: None if issubclass(kind, ConnectionError | EOFError) else report(kind, *rest)
