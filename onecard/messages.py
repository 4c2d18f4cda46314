"""Talking with the user: progress lines, notices, errors that need no traceback, and paths as they are typed."""

import logging
import os
from functools import lru_cache
from pathlib import Path

log = logging.getLogger("onecard")


class UserError(Exception):
    """A mistake that the user can mend. The message names the file or key, and the remedy."""


def notice(message: str) -> None:
    """Say something that the user may not expect, and carry on."""
    log.warning(message)


@lru_cache(maxsize=1)
def notice_once(message: str) -> None:
    """For what thousands of files in a row have in common."""
    notice(message)


def gib(size: float) -> str:
    """A number of bytes, for people."""
    return f"{size / 2**30:.2f} GiB"


def some(names: list[str], most: int = 4) -> str:
    """The first few names, and a count of the rest."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def user_path(text: str) -> Path:
    """With `~` expanded. Unlike `Path.expanduser`, a home that does not exist is left for the usual messages."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def require(holds: bool, key: str, value: object, wanted: str) -> None:
    """Raise a UserError unless `holds`. `wanted` finishes the sentence "it must be"."""
    if not holds:
        raise UserError(f"{key}={value} is not valid: it must be {wanted}.")
