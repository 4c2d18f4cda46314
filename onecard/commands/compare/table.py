"""The rows of `onecard compare` as text: a column for each group of runs."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from onecard.messages import gib

_LONGEST_CELL = 44


def table_of(rows: Sequence[Mapping[str, Any]]) -> str:
    """Return the table: a legend, and then the settings that differ, the metrics and the costs."""

    def listed(key: str) -> list[str]:
        return [", ".join("-" if value is None else str(value) for value in dict.fromkeys(row[key])) for row in rows]

    def spread(key: str, unit: float = 1) -> list[str]:
        return [_spread(row[key], unit) for row in rows]

    labels = [f"[{number}]" for number, _ in enumerate(rows, 1)]
    settings = {key: [_setting(row["differs"][key]) for row in rows] for key in rows[0]["differs"]}
    metrics = {name: [_spread(row["metrics"].get(name)) for row in rows] for each in rows for name in each["metrics"]}
    costs = {
        "steps": listed("steps"),
        "last training loss": spread("last_loss"),
        "seconds a step": spread("step_seconds"),
        "hours in steps": spread("train_seconds", 3600),
        "peak memory": ["-" if (peak := row["peak_memory_bytes"]) is None else gib(peak) for row in rows],
        "device": listed("devices"),
    }
    sections = (
        {"": labels, "seeds": listed("seeds"), **settings},
        {"validated at step": listed("scored_steps"), **metrics},
        costs,
    )
    blocks = [[[title, *map(_shortened, cells)] for title, cells in section.items()] for section in sections]
    widths = [max(map(len, column)) for column in zip(*chain(*blocks), strict=True)]
    parts = ["\n".join("   ".join(map(str.ljust, line, widths)).rstrip() for line in block) for block in blocks]
    legend = "\n".join(f"[{number}] {', '.join(row['runs'])}" for number, row in enumerate(rows, 1))
    if any(len(row["runs"]) > 1 for row in rows):
        parts.append("A figure is the mean +- the standard deviation over seeds.")
    return "\n\n".join([legend, *parts])


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_CELL else f"...{text[3 - _LONGEST_CELL :]}"


def _setting(value: object) -> str:
    return "null" if value is None else str(value)


def _spread(figure: Mapping[str, Any] | None, unit: float = 1) -> str:
    if not figure or figure["mean"] is None:
        return "-"
    return f"{figure['mean'] / unit:.5g}" + ("" if figure["std"] is None else f" +- {figure['std'] / unit:.2g}")
