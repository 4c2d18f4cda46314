"""What is kept on disk so that a run starts quickly. Any of it may be deleted: it is made again."""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

_DIGEST = 32  # bytes
_MOST_FILES = 2048  # of one kind


def folder() -> Path:
    """Return the cache's folder: `ONECARD_CACHE`, or else one beside torch's own."""
    return Path(os.environ.get("ONECARD_CACHE") or Path(torch.hub.get_dir()).parent / "onecard").expanduser().absolute()


@cache
def _own_source() -> bytes:
    """Return a digest of our code. Between two releases the version stays the same while the code changes."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()


class Entry:
    """A file that is named after `key`, which must say all that it depends on beside onecard and torch."""

    def __init__(self, kind: str, key: object) -> None:
        self._key = _own_source() + repr((torch.__version__, key)).encode()
        self.path = folder() / kind / hashlib.sha256(self._key).hexdigest()[:32]

    def _digest(self, content: bytes) -> bytes:
        return hashlib.sha256(self._key + content).digest()

    def read(self) -> bytes | None:
        """Return what was written, or None if the file is missing or damaged."""
        try:
            stored = self.path.read_bytes()
        except OSError:
            return None
        with suppress(OSError):
            os.utime(self.path)  # so that what is in use is dropped last
        return stored[_DIGEST:] if stored[:_DIGEST] == self._digest(stored[_DIGEST:]) else None

    def write(self, content: bytes) -> None:
        """Store the content, and drop the files of this kind that have gone unused for longest, if there are too many.

        Other processes see the whole file or none. On a full or read-only disk nothing is kept.
        """
        with suppress(OSError):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.path.parent) as scratch:
                (draft := Path(scratch, "draft")).write_bytes(self._digest(content) + content)
                os.replace(draft, self.path)  # noqa: PTH105
            if len(files := list(self.path.parent.glob("?" * len(self.path.name)))) > _MOST_FILES:
                for file in sorted(files, key=os.path.getmtime)[: _MOST_FILES // 4]:
                    file.unlink()


def kept(kind: str, key: object, find: Callable[[], Any]) -> Any:
    """Return what `find` gave for this key in an earlier run, or else call it and keep its result, as JSON."""
    entry = Entry(kind, key)
    if stored := entry.read():
        return json.loads(stored)
    entry.write(json.dumps(found := find()).encode())
    return found
