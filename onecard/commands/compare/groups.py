"""Groups of runs that differ only in their seeds: each group's row, and what makes a comparison unfair."""

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from onecard.commands.compare.records import Run
from onecard.messages import some
from onecard.trainer.checkpoint import differing_facts

Group = list[Run]
# These change no score, time or memory of a run, apart from the seed.
_IGNORED = ("seed", "out", "base", "data.split", "train.save_every", "train.save_minutes", "train.max_hours")
# A key outside these says what is trained on, or how it is scored.
_METHOD = ("model.", "batch.", "optim.", "train.", "memory.", "data.workers", "weights", "device", "seed_setup")


def grouped(runs: Sequence[Run]) -> list[Group]:
    """Put the runs that differ only in their seeds together."""
    groups: list[Group] = []
    for run in runs:
        for group in groups:
            if not differing_keys([group[0], run]) and not differing_facts([each.facts for each in (*group, run)]):
                group.append(run)
                break
        else:
            groups.append([run])
    return groups


def differing_keys(runs: Sequence[Run]) -> list[str]:
    """Return the settings that are not the same in all."""
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    compared = (key for key in keys if key not in _IGNORED and not key.startswith("predict."))
    return [key for key in compared if any(run.settings.get(key) != runs[0].settings.get(key) for run in runs)]


def rows_of(groups: Sequence[Group]) -> list[dict[str, Any]]:
    """Return the value of `compare --json`."""
    runs = [run for group in groups for run in group]
    keys, between = differing_keys(runs), list(_warnings_between(runs))
    return [_row(group, keys) | {"warnings": [*between, *_warnings_within(group)]} for group in groups]


def _row(group: Group, keys: Sequence[str]) -> dict[str, Any]:
    names = dict.fromkeys(name for run in group for name in run.metrics)
    return {
        "runs": [str(run.folder) for run in group],
        "seeds": [run.settings["seed"] for run in group],
        "differs": {key: group[0].settings.get(key) for key in keys},
        "steps": [run.steps for run in group],
        "scored_steps": [run.scored_step for run in group],
        "metrics": {name: _over_seeds(run.metrics.get(name, math.nan) for run in group) for name in names},
        "last_loss": _over_seeds([math.nan, *run.column("loss")][-1] for run in group),
        "step_seconds": _over_seeds(
            statistics.median(_finite(run.column("step_seconds")) or [math.nan]) for run in group
        ),
        "train_seconds": _over_seeds(sum(run.column("step_seconds") + run.column("data_seconds")) for run in group),
        "peak_memory_bytes": max(
            _finite(peak for run in group for peak in run.column("peak_memory_bytes")), default=None
        ),
        "devices": list(dict.fromkeys(device for run in group for device in run.devices)),
    }


def _over_seeds(values: Iterable[float]) -> dict[str, Any]:
    """Return the mean and the deviation. If a value is not finite there is no mean, since the rest would flatter."""
    listed = list(values)
    is_whole = len(_finite(listed)) == len(listed)
    return {
        "mean": statistics.fmean(listed) if is_whole else None,
        "std": statistics.stdev(listed) if is_whole and len(listed) > 1 else None,
        "values": listed,
    }


def _finite(values: Iterable[float]) -> list[float]:
    return [value for value in values if math.isfinite(value)]


def _warnings_between(runs: Sequence[Run]) -> Iterator[str]:
    if keys := [key for key in differing_keys(runs) if key == "model.classes" or not key.startswith(_METHOD)]:
        yield f"The task, the data or the protocol differ ({some(keys, 8)}), so the scores may not compare."
    if facts := differing_facts([run.facts for run in runs]):
        how = "numbers" if set(facts) - {"names_digest"} else "names"
        yield f"The runs' data differ in the {how} of their samples, so the scores may not compare."
    if len(devices := {device for run in runs for device in run.devices}) > 1:
        yield f"The runs used different devices ({some(sorted(devices))}), so their times and memory do not compare."


def _warnings_within(group: Group) -> Iterator[str]:
    names = some([str(run.folder) for run in group])
    if len({run.steps for run in group}) > 1:
        yield f"{names} are averaged, but have taken different numbers of steps."
    if len({str(run.settings["seed"]) for run in group}) < len(group):
        yield f"Some of {names} have the same seed, so their deviation is too small."
    for run in group:
        if run.scored_step is None:
            yield f"{run.folder} has no validation, so it has no metrics."
        elif (latest := max(run.log["val"])) < run.steps:
            yield f"{run.folder} is unfinished: it has taken {run.steps:,} steps, and last validated at {latest:,}."
