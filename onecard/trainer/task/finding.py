"""Finding the class that a config's `task` names. A family is imported only when it is named."""

import importlib
import pkgutil
from typing import Any

from onecard.messages import UserError
from onecard.trainer.task.base import Task
from onecard.trainer.task.importing import imported

_PACKAGE = "onecard.tasks"


def families() -> list[str]:
    """Return the names of the built-in tasks."""
    return sorted(
        found.name for found in pkgutil.iter_modules(importlib.import_module(_PACKAGE).__path__) if found.ispkg
    )


def find_task(name: str) -> type[Task[Any]]:
    """Import a built-in task by its name, or the user's own as `module:Class` or `file.py:Class`."""
    if ":" not in name:
        if name not in families():
            raise UserError(f"task: {name} is unknown. The tasks are {', '.join(families())}.")
        return importlib.import_module(f"{_PACKAGE}.{name}.task").TASK
    task = imported(name, "task:")
    if not (isinstance(task, type) and issubclass(task, Task)):
        raise UserError(f"task: {name} must name a subclass of onecard.Task.")
    if missing := sorted(task.__abstractmethods__):
        raise UserError(f"task: {name} lacks {', '.join(missing)}. Give it a method of that name.")
    return task


def is_kind_of(task: type[Task[Any]], name: object) -> bool:
    """Return whether a checkpoint's task, `name`, is `task` or a parent. Files move, so only class names count."""
    if isinstance(name, str) and ":" in name:
        return name.rpartition(":")[2] in {each.__name__ for each in task.__mro__}
    built_in = [
        family for each in task.__mro__ for family in families() if each.__module__ == f"{_PACKAGE}.{family}.task"
    ]
    return name in built_in[:1]
