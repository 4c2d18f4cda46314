"""What a run's folder says of it. A task of the user's own is never imported, since the folder may be anybody's."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from onecard.config.files import Settings, plain, read_settings, stored_config
from onecard.config.layers import stored_settings
from onecard.data.files import describe
from onecard.data.results import MANIFEST
from onecard.messages import UserError, notice, user_path
from onecard.trainer.checkpoint import read_facts
from onecard.trainer.logbook import LOG_NAME, Log, read_log
from onecard.trainer.run_folder import BEST, LAST
from onecard.trainer.setup import built_in_schema

At = Literal["last", "best"]


@dataclass(frozen=True)
class Run:
    """What a run's folder says of it."""

    folder: Path
    settings: Settings
    log: Log
    scored_step: int | None  # of the validation that is compared
    facts: dict[str, object]  # from `read_facts`; empty without a checkpoint
    devices: tuple[str, ...]

    @property
    def steps(self) -> int:
        """Return the number of steps that it has taken."""
        return max(self.log["train"], default=0)

    @property
    def metrics(self) -> dict[str, float]:
        """Return the metrics of the validation that is compared."""
        return {} if self.scored_step is None else self.log["val"][self.scored_step]

    def column(self, name: str) -> list[float]:
        """Return a value for each training step, with NaN where it was not logged."""
        return [line.get(name, math.nan) for line in self.log["train"].values()]


def find_runs(names: Sequence[str]) -> list[Path]:
    """Return the runs that are named, or that lie in a named folder. Other commands' results are passed over."""
    found: dict[Path, Path] = {}
    for path in map(user_path, names):
        if not path.is_dir():
            fault = "is a file" if path.exists() else "does not exist"
            raise UserError(f"{path} {fault}. Give the folders of runs, such as those in runs/.")
        runs = [path] if _is_a_run(path) else sorted(filter(_is_a_run, path.glob("[!.]*/")))
        if not runs and not ((path / MANIFEST).exists() or (path / "samples.png").exists()):
            raise UserError(f"{path} is not a run's folder: it has no {LOG_NAME}. It holds {describe(path)}.")
        for run in runs:
            found.setdefault(run.resolve(), run)
    if not found:
        raise UserError("compare needs the folders of one or more runs, such as those in runs/.")
    return list(found.values())


def read_run(folder: Path, at: At) -> Run:
    """Read a run's folder. `at` says which validation counts: `last` or `best`."""
    log, facts = read_log(folder), read_facts(folder / LAST)
    if not log["train"]:
        notice(f"{folder / LOG_NAME} has no training step yet.")
    step = max(log["val"], default=None)
    if at == "best" and (step := read_facts(folder / BEST).get("step")) not in log["val"]:
        raise UserError(f"{folder} has no readable {BEST} whose validation is in its log. Leave out --at best.")
    return Run(folder, _settings_in(folder), log, step, facts, _devices_of(folder))


def _is_a_run(folder: Path) -> bool:
    return (folder / LOG_NAME).is_file()


def _settings_in(folder: Path) -> Settings:
    """Return every key by today's name, so that runs of two releases differ only where they computed otherwise."""
    if (path := stored_config(folder)) is None:
        raise UserError(f"{folder} has no config.yaml, so its settings are unknown. Copy the run's whole folder.")
    stored = {key: plain(value) for key, value in read_settings(path).items()}
    if not stored.get("task"):
        raise UserError(f"{path} names no task, so it is not the config that the run wrote. Copy that one again.")
    settings = stored_settings(built_in_schema(stored["task"]), stored)
    if isinstance(root := settings["data.root"], str):
        settings["data.root"] = str(user_path(root))  # without a closing slash
    return settings


def _devices_of(folder: Path) -> tuple[str, ...]:
    path, devices = folder / "environment.jsonl", []
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        with suppress(ValueError, KeyError, TypeError):  # a kill may have cut it short
            start = json.loads(line)
            devices.append(f"{start['processes']} x " * (start["processes"] > 1) + start["device"])
    return tuple(dict.fromkeys(devices))
