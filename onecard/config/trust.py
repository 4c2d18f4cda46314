"""Which runs may have their task imported. A run's folder may come from anybody, and importing a file runs it."""

import hashlib
import os
import sys
from contextlib import suppress
from pathlib import Path

from onecard.messages import UserError, user_path


def remember_own_run(folder: Path, task: str) -> None:
    """Record that the user trains `task` in `folder`. The record lies outside it, where no archive can bring one."""
    if ":" in task:
        with suppress(OSError):  # without a home to write to, the user names the task each time
            (record := _record_of(folder, task)).parent.mkdir(parents=True, exist_ok=True)
            record.touch()


def require_own_run(folder: Path, task: str) -> None:
    """Raise a UserError if importing `task` would run code that only the run in `folder` has named."""
    if ":" in task and not _is_imported(task) and not os.path.exists(_record_of(folder, task)):  # noqa: PTH110
        raise not_named_by_the_user(folder, task)


def not_named_by_the_user(source: Path, task: object) -> UserError:
    """Return the error for a task that only `source` has named."""
    return UserError(
        f"{source} is for the task {task}, which is not onecard's, and importing it would run its Python. "
        "If you wrote that file, or have read it and trust it, name it yourself: add task=FILE.py:CLASS."
    )


def _is_imported(task: str) -> bool:
    module = task.rpartition(":")[0]
    if not module.endswith(".py"):
        return module in sys.modules
    file = getattr(sys.modules.get(Path(module).stem), "__file__", None)
    return file is not None and Path(file).resolve() == Path(module).resolve()


def _record_of(folder: Path, task: str) -> Path:
    file, _, name = task.rpartition(":")
    task = f"{Path(file).resolve()}:{name}" if file.endswith(".py") else task
    state = user_path(os.environ.get("XDG_STATE_HOME") or "~/.local/state")
    return state / "onecard" / "runs" / hashlib.sha256(os.fsencode(f"{folder.resolve()}\n{task}")).hexdigest()
