"""The benchmark's plot of memory against time, with a line for each method."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from onecard.bench.tables import Metrics
from onecard.capture.specs import CPU
from onecard.device.budgets import card_budget
from onecard.device.cards import GIB

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Point = tuple[float, float]
_MARKERS = "osD^vP<>Xph"
_CARDS = ("2GB", "4GB", "8GB", "12GB", "24GB")


def frontier(points: Sequence[Point]) -> list[Point]:
    """Return the (memory, time) points that no other point beats in both, from the smallest to the largest."""
    best: list[Point] = []
    for point in sorted(points):
        if not best or point[1] < best[-1][1]:
            best.append(point)
    return best


def figure_of(panels: Mapping[str, Sequence[Metrics]]) -> "Figure":
    """Return a figure with a panel for each title, in which that title's rows are drawn.

    Names are in the legend and card sizes on the top axis, so that no texts overlap.
    """
    from matplotlib.figure import Figure  # slow to import
    from matplotlib.lines import Line2D

    names = list(dict.fromkeys(["onecard", *(row["series"] for rows in panels.values() for row in rows)]))
    styles: dict[str, Any] = {
        name: {"color": f"C{index % 10}", "marker": _MARKERS[index % len(_MARKERS)]} for index, name in enumerate(names)
    }
    columns = min(len(panels), 2)
    lines = math.ceil(len(panels) / columns)
    longest = max(16, *map(len, names))
    figure = Figure(figsize=(4.8 * columns + 0.12 * longest, 3.8 * lines), dpi=110, layout="constrained")
    shown = set()
    for index, (title, rows) in enumerate(panels.items(), 1):
        shown |= _draw(figure.add_subplot(lines, columns, index), title, rows, styles)
    handles = [Line2D([], [], label=name, **styles[name]) for name in names if name in shown]
    hollow = Line2D([], [], color="k", marker="o", fillstyle="none", linestyle="", label="hollow: inexact")
    legend = figure.legend(handles=[*handles, hollow], loc="outside right center", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _draw(axes: "Axes", title: str, rows: Sequence[Metrics], styles: dict[str, Any]) -> set[str]:
    """Draw one panel, and return the names of the series in it."""
    # A CPU has no bus to cross, so its times would flatter offloading.
    measured = [row for row in rows if row["allocated_bytes"]]
    key = "step_seconds" if measured else "estimated_step_seconds"
    drawn = [row for row in rows if row[key]]
    exact = defaultdict(list)
    for row in drawn:
        point = row["peak_bytes"] / GIB, row[key]
        spread = [[row[key] - row["fastest_seconds"]], [row["slowest_seconds"] - row[key]]] if measured else None
        axes.errorbar(*point, spread, fillstyle="full" if row["exact"] else "none", **styles[row["series"]])
        if row["exact"]:
            exact[row["series"]].append(point)
    for name, points in exact.items():
        width = 2.5 if name == "onecard" else 1.2
        axes.plot(*zip(*frontier(points), strict=True), color=styles[name]["color"], linewidth=width)

    how = f"measured on {measured[0]['timed_on']}" if measured else drawn and f"estimated: {drawn[0]['estimated_on']}"
    axes.set(xlabel="peak GiB (counted)", ylabel=f"seconds a step\n({how or 'no row was counted'})")
    axes.set_title(title, parse_math=False)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:.3g}")
    axes.set_ylim(bottom=0)
    axes.grid(axis="y", alpha=0.3)
    low, high = axes.get_xlim()
    room = {card: (card_budget(card, CPU).card or 0) / GIB for card in _CARDS}
    cards: dict[float, str] = {}
    for card, size in room.items():  # a label is about an eighth of the axis wide
        if low < size < high and size / max(cards, default=1e-9) > (high / low) ** (1 / 8):
            cards[size] = card
            axes.axvline(size, color="0.6", linestyle=":", zorder=0)
    top = axes.secondary_xaxis("top")
    top.set_xticks(list(cards), list(cards.values()), fontsize=9, color="0.3")
    top.minorticks_off()
    return {row["series"] for row in drawn}
