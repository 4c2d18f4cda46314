"""How onecard speaks to its user: progress lines, notices, and errors that need no traceback."""

import logging

log = logging.getLogger("onecard")


class UserError(Exception):
    """A mistake that the user can mend. The message names the file or key, and the remedy."""


def notice(message: str) -> None:
    """Say something that the user may not expect, and carry on."""
    log.warning(message)


def gib(size: float) -> str:
    """A number of bytes, for people."""
    return f"{size / 2**30:.2f} GiB"


def some(names: list[str], most: int = 4) -> str:
    """The first few names, and a count of the rest."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
