"""The built-in families. `task: name` in a config means `TASK` in `onecard.tasks.name.task`."""

from copy import deepcopy
from dataclasses import field
from typing import Any


def default(value: Any) -> Any:
    """Declare the default of a list or a section in a family's schema. Each config gets its own copy."""
    return field(default_factory=lambda: deepcopy(value))
