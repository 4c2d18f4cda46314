"""Where a run lives. A new run never overwrites an old one."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from onecard.messages import UserError, user_path

LAST, PREVIOUS, BEST = "last.pt", "previous.pt", "best.pt"


def _can_resume(folder: Path) -> bool:
    return (folder / LAST).exists() or (folder / PREVIOUS).exists()  # a kill may fall between the two renamings


def choose_folder(out: str | None, name: str, resume: bool) -> Path:
    """`out`, or else runs/NAME, runs/NAME_2, ...: a new one, or with `resume` the latest that has a checkpoint."""
    if out is None:
        numbered = {1: Path("runs", name)} if Path("runs", name).exists() else {}
        for folder in Path("runs").glob(f"{glob.escape(name)}_*"):
            if (number := folder.name.removeprefix(f"{name}_")).isdecimal():
                numbered[int(number)] = folder
        if not (resume and numbered):
            return Path("runs", f"{name}_{max(numbered) + 1}" if numbered else name)
        folder = numbered[max(numbered, key=lambda number: (_can_resume(numbered[number]), number))]
    else:
        folder = user_path(out)
    if _can_resume(folder) and not resume:
        raise UserError(
            f"{folder} already holds a run. Add --resume to continue it, or choose another folder with out=."
        )
    if (folder / BEST).exists() and not _can_resume(folder):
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


def output_folder(name: str) -> Path:
    """For a command's results, which may replace earlier ones."""
    folder = user_path(name)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot make {folder}: {error.strerror}. Choose another folder with out=.") from error
    return folder
