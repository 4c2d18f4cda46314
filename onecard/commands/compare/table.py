"""The rows of `onecard compare` as text: a column for each group of runs."""

from collections.abc import Mapping, Sequence
from typing import Any

from onecard.messages import gib

_LONGEST_CELL = 44


def table_of(rows: Sequence[Mapping[str, Any]]) -> str:
    def line(title: str, cells: Sequence[object]) -> list[str]:
        texts = map(str, cells)
        return [title, *(text if len(text) <= _LONGEST_CELL else f"...{text[3 - _LONGEST_CELL :]}" for text in texts)]

    def listed(key: str) -> list[str]:
        return [", ".join("-" if value is None else str(value) for value in dict.fromkeys(row[key])) for row in rows]

    metrics = dict.fromkeys(name for row in rows for name in row["metrics"])
    peaks = (row["peak_memory_bytes"] for row in rows)
    sections = [
        [line("", [f"[{number}]" for number, _ in enumerate(rows, 1)]), line("seeds", listed("seeds"))]
        + [line(key, [_setting(row["differs"][key]) for row in rows]) for key in rows[0]["differs"]],
        [line("validated at step", listed("scored_steps"))]
        + [line(name, [_spread(row["metrics"].get(name)) for row in rows]) for name in metrics],
        [
            line("steps", listed("steps")),
            line("last training loss", [_spread(row["last_loss"]) for row in rows]),
            line("seconds a step", [_spread(row["step_seconds"]) for row in rows]),
            line("hours in steps", [_spread(row["train_seconds"], 3600) for row in rows]),
            line("peak memory", ["-" if peak is None else gib(peak) for peak in peaks]),
            line("device", listed("devices")),
        ],
    ]
    widths = [max(map(len, column)) for column in zip(*(cells for part in sections for cells in part), strict=True)]
    parts = ["\n".join("   ".join(map(str.ljust, cells, widths)).rstrip() for cells in part) for part in sections]
    legend = "\n".join(f"[{number}] {', '.join(row['runs'])}" for number, row in enumerate(rows, 1))
    has_seeds = any(len(row["runs"]) > 1 for row in rows)
    return "\n\n".join([legend, *parts, *["A figure is the mean +- the standard deviation over seeds."] * has_seeds])


def _setting(value: object) -> str:
    return "null" if value is None else str(value)


def _spread(figure: Mapping[str, Any] | None, unit: float = 1) -> str:
    if not figure or figure["mean"] is None:
        return "-"
    return f"{figure['mean'] / unit:.5g}" + ("" if figure["std"] is None else f" +- {figure['std'] / unit:.2g}")
