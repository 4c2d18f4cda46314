"""A config as layers: the preset, then what onecard works out, then what the user said, which always wins."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from onecard.config.files import Settings, find_config, is_preset, literally, presets, read_settings, stored_config
from onecard.config.schema import Config, Kind, kinds_of
from onecard.config.typed import build, checked, earlier_defaults, parse_overrides, settings_of, upgraded
from onecard.messages import UserError


@dataclass(frozen=True)
class Layers:
    name: str  # names the run's folder
    schema: type[Config]
    published: Settings  # every key
    implied: Settings  # by the built-in sample or by the weights
    explicit: Settings
    run: Path | None = None  # the folder, if the config is a run's own
    given: frozenset[str] = frozenset()  # the keys on the command line

    def config(self) -> Config:
        return build(self.schema, self.published | self.implied | self.explicit)

    def implying(self, settings: Settings, source: str) -> "Layers":
        return replace(self, implied=self.implied | checked(self.schema, literally(settings), source))

    def departures(self) -> list[str]:
        """The ways in which the computation differs from the published one."""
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
    layers = _layers_of(files, path, overrides, schema_of)
    if path == stored_config(path.parent):
        lacked = {key: old for key, old in earlier_defaults(layers.schema).items() if key not in files[path.resolve()]}
        return replace(layers, run=path.parent, explicit=lacked | layers.explicit)
    return replace(layers, name=path.stem)


def stored_layers(
    path: Path, stored: Settings, overrides: Sequence[str], schema_of: Callable[[str], type[Config]]
) -> Layers:
    """From the config inside the weights at `path`: what was computed, but not where, or with how much memory."""
    task = stored.get("task")
    # A file must not be able to name code to import.
    if not isinstance(task, str) or ":" in task:
        raise UserError(
            f"{path} is for the task {task}, which is not onecard's. Add its --config: a run's folder will do."
        )
    local = ("memory.", "device", "out", "weights", "base", "data.val_limit", "train.smoke", "train.overfit")
    files = {
        path: {
            key: literally(value)
            for key, value in upgraded(schema_of(task), stored).items()
            if not key.startswith(local)
        }
    }
    if stored.get("base") in presets():
        files = _with_bases(presets()[stored["base"]]) | files
    return _layers_of(files, path, overrides, schema_of)


def _layers_of(
    files: dict[Path, Settings], path: Path, overrides: Sequence[str], schema_of: Callable[[str], type[Config]]
) -> Layers:
    task = next((settings["task"] for settings in reversed(files.values()) if settings.get("task")), None)
    if not isinstance(task, str):
        raise UserError(f"{path} names no task. Start it with a line such as `base: {next(iter(presets()))}`.")
    if task.rpartition(":")[0].endswith(".py"):  # which lies beside the file that names it
        file = next(file for file in reversed(files) if files[file].get("task"))
        task = files[file]["task"] = str(file.parent / task)
    schema = schema_of(task)

    preset = next((file for file in reversed(files) if is_preset(file)), None)
    explicit: Settings = {}
    for file, settings in files.items():
        if not is_preset(file):
            explicit |= checked(schema, settings, str(file))
    explicit.pop("base", None)

    if preset is not None:
        published = _published(schema, preset)
    else:
        # A file without a base is taken for an edited copy of the preset that it is nearest to.
        own = settings_of(schema()) | explicit
        family = [_published(schema, file) for file in presets().values() if _task_of(file) == task]
        published = min(family, key=lambda other: sum(own[key] != other[key] for key in own), default=own)
        explicit = {key: value for key, value in own.items() if value != published[key] and key != "base"}

    given = parse_overrides(schema, overrides)
    if fixed := given.keys() & {"task", "base"}:
        raise UserError(f"{fixed.pop()} cannot be set on the command line. Choose another --config.")
    return Layers(published["base"] or path.stem, schema, published, {}, explicit | given, None, frozenset(given))


def _with_bases(path: Path) -> dict[Path, Settings]:
    """The settings of `path` and of its bases, the deepest base first."""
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
