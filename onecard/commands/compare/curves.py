"""The training loss and the validation metrics of several runs in one picture."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from onecard.commands.compare.groups import Group, differing_keys
from onecard.commands.compare.records import Run
from onecard.data.charts import chart, label
from onecard.messages import UserError, some

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_METRICS, _COLUMNS = 5, 3
_MOST_POINTS = 200  # of a line; a longer one is drawn as the means of consecutive steps
_STYLES = ("-", "--", ":", "-.")  # once the ten colours are used up


def curves_of(groups: Sequence[Group], metrics: Sequence[str]) -> bytes:
    """Return a PNG file with a colour for each group and a line for each run.

    It has a panel for the training loss and one for each of `metrics`. If that is empty, the first few are drawn.
    """
    runs = [run for group in groups for run in group]
    known = list(dict.fromkeys(name for run in runs for line in run.log["val"].values() for name in line))
    if unknown := [name for name in metrics if name not in known]:
        raise UserError(f"--metric {unknown[0]} is in no run's log. The metrics are {some(known, 40) or 'none'}.")
    panels = [("train", "loss"), *(("val", name) for name in metrics or known[:_MOST_METRICS])]
    columns = min(len(panels), _COLUMNS)
    lines, keys = math.ceil(len(panels) / columns), differing_keys(runs)
    with chart(max(8, 4.2 * columns), 3.2 * lines + 0.25 * len(groups) + 0.2) as (figure, png):
        for place, (split, name) in enumerate(panels, 1):
            axes = figure.add_subplot(lines, columns, place)
            axes.set(xlabel="step", title=f"{'training' if split == 'train' else 'validation'} {label(name)}")
            axes.locator_params("x", integer=True, nbins=5)
            axes.grid(alpha=0.3)
            handles = [_draw(axes, group, number, split, name) for number, group in enumerate(groups)]
        names = [_name_of(group, number, keys) for number, group in enumerate(groups, 1)]
        figure.legend(handles, names, loc="outside lower left", frameon=False)
    return png.getvalue()


def _draw(axes: "Axes", group: Group, number: int, split: str, name: str) -> Any:
    """Draw a line for each run of a group. Return the last, which stands for the group in the legend."""
    style: dict[str, Any] = {"color": f"C{number % 10}", "linestyle": _STYLES[number // 10 % len(_STYLES)]}
    for run in group:
        steps, values = _points(run, split, name)
        (line,) = axes.plot(steps, values, marker="o" * (len(steps) <= 30), markersize=3, linewidth=1.2, **style)
    return line


def _points(run: Run, split: str, name: str) -> tuple[list[float], list[float]]:
    points = [(step, line[name]) for step, line in run.log[split].items() if math.isfinite(line.get(name, math.nan))]
    means = [part.mean(0) for part in np.array_split(points, min(len(points), _MOST_POINTS))] if points else []
    return [step for step, _ in means], [value for _, value in means]


def _name_of(group: Group, number: int, keys: Sequence[str]) -> str:
    more = f" and {len(group) - 1} more" * (len(group) > 1)
    settings = some([f"{key}={group[0].settings.get(key)}" for key in keys], 3)
    return label(f"[{number}] {group[0].folder.resolve().name}{more}{': ' * bool(keys)}{settings}", 90)
