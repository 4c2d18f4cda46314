"""The built-in families. `task: name` in a config means `TASK` in `onecard.tasks.name.task`."""
