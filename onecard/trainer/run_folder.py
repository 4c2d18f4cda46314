"""Choosing and locking a run's folder. A run never overwrites another run's files, or the user's."""

import dataclasses
import glob
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout
from omegaconf import OmegaConf

from onecard.config.files import CONFIG_NAME, RESOLVED_CONFIG_NAME, literally, stored_config
from onecard.config.schema import Config
from onecard.data.files import read_text, write_file
from onecard.data.table import Table
from onecard.messages import UserError, notice, user_path

LAST, PREVIOUS, BEST = "last.pt", "previous.pt", "best.pt"
TABLE = "table.csv"
_LOCK = ".lock"


def _can_resume(folder: Path) -> bool:
    return (folder / LAST).exists() or (folder / PREVIOUS).exists()  # a kill may fall between two renamings


@contextmanager
def claimed(out: str | None, name: str, resume: bool) -> Iterator[Path]:
    """Yield the run's folder, locked against other runs.

    It is `out`, if that is given. Otherwise it is the first unused name after runs/NAME, runs/NAME_2 and so on or, with
    `resume`, the latest of those that has a checkpoint. The lock ends with the process. A new folder that is still
    empty at the end is removed.
    """
    folder = user_path(out) if out else _latest(name) if resume else None
    try:
        is_new = folder is None or not folder.exists()
        folder = folder or _made_anew(name)
        folder.mkdir(parents=True, exist_ok=True)
        (lock := FileLock(folder / _LOCK, blocking=False)).acquire()
    except Timeout as error:
        raise UserError(f"Another run is using {folder}. Stop it, or choose another folder with out=.") from error
    except OSError as error:
        raise UserError(f"Cannot write to {folder or 'runs'}: {error.strerror}. Choose another with out=.") from error
    try:
        if _can_resume(folder) and not resume:
            raise UserError(f"{folder} already holds a run. Add --resume to continue it, or choose another with out=.")
        if (folder / BEST).exists() and not _can_resume(folder):
            raise UserError(
                f"{folder} has no {LAST}. Copy {BEST} to that name and add --resume, or choose another out=."
            )
        yield folder
    finally:
        is_unused = is_new and {each.name for each in folder.glob("*")} <= {_LOCK}
        lock.release()
        with suppress(OSError):
            if is_unused:
                (folder / _LOCK).unlink(missing_ok=True)
                folder.rmdir()


def _numbered(name: str) -> dict[int, Path]:
    numbered = {1: Path("runs", name)} if Path("runs", name).exists() else {}
    for folder in Path("runs").glob(f"{glob.escape(name)}_*"):
        if (number := folder.name.removeprefix(f"{name}_")).isdecimal():
            numbered[int(number)] = folder
    return numbered


def _latest(name: str) -> Path:
    numbered = _numbered(name) or {1: Path("runs", name)}
    return numbered[max(numbered, key=lambda number: (_can_resume(numbered[number]), number))]


def _made_anew(name: str) -> Path:
    """Make the next numbered folder. Two runs that start together get different ones, since `mkdir` fails for one."""
    Path("runs").mkdir(exist_ok=True)
    while True:
        folder = Path("runs", f"{name}_{max(taken) + 1}" if (taken := _numbered(name)) else name)
        with suppress(FileExistsError):
            folder.mkdir()
            return folder


def write_config(folder: Path, config: Config, is_resumed: bool) -> None:
    """Write the run's config to its folder. Call this before anything else is written there."""
    path, text = stored_config(folder), OmegaConf.to_yaml(literally(dataclasses.asdict(config)))
    if path is None:
        path = folder / (RESOLVED_CONFIG_NAME if (folder / CONFIG_NAME).exists() else CONFIG_NAME)
    elif (earlier := read_text(path)) != text and (not is_resumed or "#" in earlier):
        set_aside(path)  # another run's, or one with the user's notes
    write_file(path, text.encode())


def write_table(folder: Path, table: Table) -> None:
    """Write a table of samples to a folder. One that differs is kept under another name, since it may be the user's."""
    path, content = folder / TABLE, table.as_csv()
    if path.is_file() and path.read_bytes() != content:
        set_aside(path)
    write_file(path, content)


def kept_table(folder: Path) -> tuple[Path, str] | None:
    """Return the file and the text of a run's table, if it has one."""
    return (path, read_text(path)) if (path := folder / TABLE).is_file() else None


def set_aside(path: Path) -> None:
    """Rename a file to NAME.1.EXT, or to the next free number, unless it is missing or empty."""
    if path.exists() and path.stat().st_size:
        names = (path.with_suffix(f".{number}{path.suffix}") for number in count(1))
        notice(f"The earlier {path.name} is kept as {path.rename(next(each for each in names if not each.exists()))}.")


def output_folder(name: str) -> Path:
    """Make the folder for a command's results if it is missing, and return it."""
    folder = user_path(name)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot make {folder}: {error.strerror}. Choose another folder with out=.") from error
    return folder
