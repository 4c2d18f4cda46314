"""A config as layers: the preset, then what onecard works out, then what the user said, which always wins."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from onecard.config.files import (
    Settings,
    find_config,
    is_preset,
    literally,
    presets,
    read_settings,
    run_folder_of,
    stored_config,
)
from onecard.config.migration import migrate, refuse_stored_keys, with_todays_keys
from onecard.config.schema import Config, Kind, kinds_of
from onecard.config.trust import not_named_by_the_user, require_own_run
from onecard.config.typed import build, checked, key_types, parse_overrides, settings_of, split_overrides
from onecard.messages import UserError, user_path


@dataclass(frozen=True)
class Layers:
    """A config's settings by where they come from. `explicit` wins over `implied`, and that over `published`."""

    name: str  # names the run's folder
    schema: type[Config]
    published: Settings  # every key
    implied: Settings  # by the built-in sample or by the weights
    explicit: Settings
    run: Path | None = None  # the folder, if the config is a run's own
    given: frozenset[str] = frozenset()  # the keys on the command line

    def config(self) -> Config:
        """Merge the layers into a new typed config."""
        return build(self.schema, self.published | self.implied | self.explicit)

    def implying(self, settings: Settings, source: str) -> "Layers":
        """Return a copy with `settings` added to the implied layer. `source` names them in error messages."""
        return replace(self, implied=self.implied | checked(self.schema, literally(settings), source))

    def departures(self) -> list[str]:
        """Return, in words, the ways in which the computation differs from the published one."""
        kinds = kinds_of(self.schema)
        return [
            f"{key}={value} (published: {self.published[key]})"
            for key, value in settings_of(self.config()).items()
            if "." in key
            and kinds[key] in (Kind.RESULT, Kind.EXTENT)
            and value != self.published[key]
            and self.published["base"]
        ]


def load_layers(name: str, overrides: Sequence[str], schema_of: Callable[[str], type[Config]]) -> Layers:
    """Read a preset or a user's file, the files that it names as its `base`, and the command line."""
    path = find_config(name)
    files = _with_bases(path)
    task = _typed_task(overrides) or _task_named_in(files, name)
    schema = schema_of(task)
    for file, settings in files.items():
        if file == stored_config(file.parent):  # a new run that only builds on it behaves as today's do
            files[file] = (migrate if file == path.resolve() else with_todays_keys)(settings, key_types(schema))
        else:
            refuse_stored_keys(settings, str(file), in_a_file=True)
    layers = _layers_of(files, path, task, overrides, schema)
    return replace(layers, run=path.parent) if path == stored_config(path.parent) else replace(layers, name=path.stem)


def stored_layers(
    path: Path, stored: Settings, overrides: Sequence[str], schema_of: Callable[[str], type[Config]]
) -> Layers:
    """Read the config inside the weights at `path`: what was computed, but not where, or with how much memory."""
    task = _typed_task(overrides) or stored.get("task")
    if not isinstance(task, str) or (":" in task and not _typed_task(overrides)):
        raise not_named_by_the_user(path, task)
    local = ("memory.", "device", "out", "weights", "base", "data.val_limit", "train.smoke", "train.overfit")
    migrated = migrate(stored, key_types(schema := schema_of(task)))
    files = {path: {key: literally(value) for key, value in migrated.items() if not key.startswith(local)}}
    if stored.get("base") in presets():
        files = _with_bases(presets()[stored["base"]]) | files
    return _layers_of(files, path, task, overrides, schema)


def stored_settings(schema: type[Config], stored: Settings) -> Settings:
    """Return every key of today's `schema` with the value that it had in a stored run. A newer key had its default."""
    return settings_of(schema()) | migrate(stored, key_types(schema))


def _typed_task(overrides: Sequence[str]) -> str | None:
    """Return the task of the user's own that the command line names."""
    task = split_overrides(overrides).get("task")
    if task is not None and ":" not in task:
        raise UserError(f"task={task} cannot be set on the command line. Choose another --config, or FILE.py:CLASS.")
    return task and _located(task, Path.cwd())


def _task_named_in(files: dict[Path, Settings], name: str) -> str:
    """Return the task of the config `name`. One that is reached by way of a run's folder must be the user's own."""
    beside, run = Path(), None
    for file, settings in reversed(files.items()):
        run = run or run_folder_of(name, beside)
        if isinstance(task := settings.get("task"), str) and task:
            task = _located(task, file.parent)
            if run:
                require_own_run(run, task)
            return task
        name, beside = str(settings.get("base")), file.parent
    raise UserError(f"{[*files][-1]} names no task. Start it with a line such as `base: {next(iter(presets()))}`.")


def _located(task: str, folder: Path) -> str:
    file, _, name = task.rpartition(":")
    return f"{folder / user_path(file)}:{name}" if file.endswith(".py") else task


def _layers_of(
    files: dict[Path, Settings], path: Path, task: str, overrides: Sequence[str], schema: type[Config]
) -> Layers:
    preset = next((file for file in reversed(files) if is_preset(file)), None)
    explicit: Settings = {}
    for file, settings in files.items():
        if not is_preset(file):
            explicit |= checked(schema, settings, str(file))
    explicit.pop("base", None)
    explicit["task"] = literally(task)

    if preset is not None:
        published = _published(schema, preset)
    else:
        # A file without a base is taken for an edited copy of the preset that it is nearest to.
        own = settings_of(schema()) | explicit
        family = [_published(schema, file) for file in presets().values() if _task_of(file) == task]
        published = min(family, key=lambda other: sum(own[key] != other[key] for key in own), default=own)
        explicit = {key: value for key, value in own.items() if value != published[key] and key != "base"}

    given = parse_overrides(schema, overrides)
    if "base" in given:
        raise UserError("base cannot be set on the command line. Choose another --config.")
    given.pop("task", None)
    return Layers(published["base"] or path.stem, schema, published, {}, explicit | given, None, frozenset(given))


def _with_bases(path: Path) -> dict[Path, Settings]:
    """Return the settings of `path` and of its bases, the deepest base first."""
    files = {path.resolve(): read_settings(path)}
    while base := next(iter(files.values())).get("base"):
        child = next(iter(files))
        parent = find_config(str(base), beside=child.parent).resolve()
        if parent == child and child.stem in presets():
            parent = presets()[child.stem]  # the user's file has the name of the preset that it builds on
        if parent in files:
            raise UserError(f"The `base: {base}` line in {child} leads back to {parent}. Remove it.")
        files = {parent: read_settings(parent)} | files
        if parent == stored_config(parent.parent):
            files[parent].pop("out", None)  # which is that run's own
    return files


def _task_of(preset: Path) -> str:
    return next(settings["task"] for settings in _with_bases(preset).values() if "task" in settings)


def _published(schema: type[Config], preset: Path) -> Settings:
    published = settings_of(schema())
    for file, settings in _with_bases(preset).items():
        published |= checked(schema, settings, str(file))
    return published | {"base": preset.stem}
