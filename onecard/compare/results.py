"""The benchmark's metrics as a table and as a plot."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

Metrics = dict[str, Any]
GIB = 2**30
# Ours go below, and the peers' to the left, so that close points stay readable.
_LABEL: dict[bool, Any] = {True: {"xytext": (-8, -22), "color": "C0"}, False: {"xytext": (-7, -3), "ha": "right"}}


def table(rows: Sequence[Metrics]) -> str:
    def number(key: str, form: str, unit: float = 1) -> list[str]:
        return ["" if row[key] is None else format(row[key] / unit, form) for row in rows]

    spans = zip(*(number(f"{key}_seconds", ".3g") for key in ("step", "fastest", "slowest")), strict=True)
    columns = {
        "Row": [row["name"] for row in rows],
        "Peak GiB": number("peak_bytes", ".2f", GIB),
        "Allocated": number("allocated_bytes", ".2f", GIB),
        "Reserved": number("reserved_bytes", ".2f", GIB),
        "Arithmetic": number("flops_ratio", ".2f"),
        "Moved GiB": number("moved_bytes", ".1f", GIB),
        "Estimated s": number("estimated_step_seconds", ".2f"),
        "Timed s": [median and f"{median} ({low}-{high})" for median, low, high in spans],
        "Gradient error": number("gradient_error", ".0e"),
        "Buffer error": number("buffer_error", ".0e"),
        "Note": [row["note"] or "" for row in rows],
    }
    return markdown(columns)


def markdown(columns: dict[str, list[str]]) -> str:
    """A table of these cells under these titles, without the columns that are empty."""
    shown = [[title, "", *cells] for title, cells in columns.items() if any(cells)]
    padded = [
        [cell.ljust(max(map(len, each)), "-" if i == 1 else " ") for i, cell in enumerate(each)] for each in shown
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*padded, strict=True))


def plot(rows: Sequence[Metrics], title: str, path: Path) -> None:
    """Counted memory against the measured time or, if nothing was timed, the estimated one."""
    from matplotlib.figure import Figure  # slow to import

    timed = [row for row in rows if row["step_seconds"]]
    key = "step_seconds" if timed else "estimated_step_seconds"
    points: dict[tuple[int, bool], list[Metrics]] = {}
    for row in (row for row in rows if row[key]):  # our plans often coincide
        points.setdefault((row["peak_bytes"], row["name"].startswith("onecard")), []).append(row)

    figure = Figure(figsize=(6.4, 4), dpi=110, layout="constrained")
    axes = figure.subplots()
    for (peak, ours), same in points.items():
        row = same[-1]
        spread = [[row[key] - row["fastest_seconds"]], [row["slowest_seconds"] - row[key]]] if timed else None
        axes.errorbar(peak / GIB, row[key], spread, fmt="o" if ours else "s", color="C0" if ours else "C7", capsize=3)
        label = ", ".join([same[0]["name"], *(each["name"].removeprefix("onecard-") for each in same[1:])])
        axes.annotate(label, (peak / GIB, row[key]), textcoords="offset points", fontsize=8, **_LABEL[ours])
    how = f"measured on {timed[0]['timed_on']}" if timed else "estimated, not measured"
    axes.set(title=title, xlabel="peak GiB (counted)", ylabel=f"seconds a step ({how})")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.margins(0.18)
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.3)
    figure.savefig(path)
