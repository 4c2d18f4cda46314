"""Where a run lives. A new run never overwrites an old one, and no file is ever seen half written."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from onecard.messages import UserError

LAST, BEST = "last.pt", "best.pt"


def choose_folder(out: str | None, name: str, resume: bool) -> Path:
    """`out`, or else runs/NAME, runs/NAME_2, ...: the first free one, or with `resume` the latest one."""
    if out is not None:
        folder = Path(out).expanduser()
        if not resume and any((folder / file).exists() for file in (LAST, BEST)):
            raise UserError(f"out={out} already holds a run. Add --resume to continue it, or choose another folder.")
        return folder
    numbered = (Path("runs", name if number == 1 else f"{name}_{number}") for number in count(1))
    latest = None
    for folder in numbered:
        if not folder.exists():
            break
        latest = folder
    return latest if resume and latest else folder


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Hold the folder against other runs. The system releases the lock however the process ends."""
    lock = FileLock(folder / ".lock", blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout as error:
        raise UserError(f"Another run is using {folder}. Stop it, or choose another folder with out=.") from error
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another folder with out=.") from error
    try:
        yield
    finally:
        lock.release()


@contextmanager
def written_atomically(path: Path) -> Iterator[BinaryIO]:
    """After a kill, a power cut or a full disk, `path` is the old file or the new one, whole."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save reports a failed write as a RuntimeError
        raise UserError(
            f"Cannot write {path} ({error}). The earlier file is intact; free some space and --resume."
        ) from error
    finally:
        partial.unlink(missing_ok=True)
