"""The user's own code, named as `module:name` or `file.py:name`."""

import importlib
import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from onecard.messages import UserError, user_path


def imported(spec: str, what: str) -> Any:
    """Import the object that `spec` names. `what` is how the user gave it, such as `--trick`, for messages."""
    module, _, name = spec.rpartition(":")
    folder = Path(os.curdir)  # as under `python -m`, which the `onecard` script does not give us
    if is_file := module.endswith(".py"):
        file = user_path(module)
        if not file.is_file():
            raise UserError(f"{what} {spec} cannot be imported, since there is no file {file}. Correct the path.")
        folder, module = file.parent, file.stem
    if str(folder.resolve()) not in sys.path:
        sys.path.append(str(folder.resolve()))  # which loader workers inherit
        importlib.invalidate_caches()
    try:
        found = importlib.import_module(module)
        if is_file and Path(found.__file__ or "").resolve() != file.resolve():
            raise UserError(f"{what} {spec} has the name of another module, {found.__file__}. Rename the file.")
        return getattr(found, name)
    except (ImportError, AttributeError, ValueError, TypeError, SyntaxError) as error:
        raise UserError(
            f"{what} {spec} cannot be imported ({error}). Write module:name, with its folder on PYTHONPATH, "
            "or file.py:name."
        ) from error


def required_arguments(function: Callable[..., Any]) -> list[str]:
    """Return the names of the positional arguments that have no default."""
    return [
        argument.name
        for argument in inspect.signature(function).parameters.values()
        if argument.default is argument.empty and argument.kind <= argument.POSITIONAL_OR_KEYWORD
    ]
