"""Where a run lives. A new run never overwrites an old one, and no file is ever seen half written."""

import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from onecard.messages import UserError, user_path

LAST, BEST = "last.pt", "best.pt"


def choose_folder(out: str | None, name: str, resume: bool) -> Path:
    """`out`, or else runs/NAME, runs/NAME_2, ...: a new one, or with `resume` the latest that has a checkpoint."""
    if out is None:
        numbered = {1: Path("runs", name)} if Path("runs", name).exists() else {}
        for folder in Path("runs").glob(f"{glob.escape(name)}_*"):
            if (number := folder.name.removeprefix(f"{name}_")).isdecimal():
                numbered[int(number)] = folder
        if not (resume and numbered):
            return Path("runs", f"{name}_{max(numbered) + 1}" if numbered else name)
        folder = numbered[max(numbered, key=lambda number: ((numbered[number] / LAST).exists(), number))]
    else:
        folder = user_path(out)
    if (folder / LAST).exists() and not resume:
        raise UserError(
            f"{folder} already holds a run. Add --resume to continue it, or choose another folder with out=."
        )
    if (folder / BEST).exists() and not (folder / LAST).exists():
        raise UserError(f"{folder} has no {LAST}. Copy {BEST} to that name and add --resume, or choose another out=.")
    return folder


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


def output_folder(name: str) -> Path:
    """For a command's results, which may replace earlier ones."""
    folder = user_path(name)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot make {folder}: {error.strerror}. Choose another folder with out=.") from error
    return folder
