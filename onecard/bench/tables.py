"""The benchmark's results as Markdown, LaTeX and CSV."""

import shlex
from collections.abc import Sequence
from typing import Any

from onecard.data.charts import csv_bytes
from onecard.device.cards import GIB

Metrics = dict[str, Any]
Columns = dict[str, list[str]]
_LATEX = str.maketrans(
    {letter: f"\\{letter}" for letter in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "-": "{-}"}
)


def columns_of(rows: Sequence[Metrics]) -> Columns:
    """Return the table's cells as text, by the title of their column."""

    def number(key: str, form: str, unit: float = 1) -> list[str]:
        return ["" if row[key] is None else format(row[key] / unit, form) for row in rows]

    spans = zip(*(number(f"{key}_seconds", ".3g") for key in ("step", "fastest", "slowest")), strict=True)
    return {
        "Row": [row["name"] for row in rows],
        "Peak GiB": number("peak_bytes", ".2f", GIB),
        "Allocated": number("allocated_bytes", ".2f", GIB),
        "Reserved": number("reserved_bytes", ".2f", GIB),
        "RAM GiB": number("host_bytes", ".1f", GIB),
        "Moved GiB": number("moved_bytes", ".1f", GIB),
        "Arithmetic": number("flops_ratio", ".2f"),
        "Estimated s": number("estimated_step_seconds", ".2f"),
        "Timed s": [median and f"{median} ({low}-{high})" for median, low, high in spans],
        "Gradient error": number("gradient_error", ".0e"),
        "Buffer error": number("buffer_error", ".0e"),
        "Update error": number("update_error", ".0e"),
        "Flags": ["; ".join(row["flags"].values()) for row in rows],
    }


def method(rows: Sequence[Metrics]) -> str:
    """Return the sentences that say which figures are counted, estimated and measured, and on what."""
    text = "Memory and arithmetic are counted, without computing. Errors are measured on a small step in float64."
    if counted := [row for row in rows if row["estimated_on"]]:
        text += f" Estimated times are for the {counted[-1]['estimated_on']} in {counted[-1]['precision']}."
    if any(row["series"] == "compile" for row in counted):
        text += " Those of torch.compile leave its fused kernels out, so they are too long."
    if timed := [row for row in rows if row["step_seconds"]]:
        last = timed[-1]
        size = f" with {' '.join(last['timed_with'])}" if last["timed_with"] else ""
        text += f" Times (median, range) are measured on {last['timed_on']} in {last['timed_precision']}{size}."
    return text


def provenance(about: Metrics) -> str:
    """Return a sentence with the device, the versions and the command that made the results."""
    versions = ", ".join(f"{name} {about['versions'][name]}" for name in ("onecard", "torch", "python"))
    return f"Made on {about['device']} with {versions}, by: {shlex.join(about['command'])}"


def fastest(rows: Sequence[Metrics], card: str, ours: bool) -> Metrics | None:
    """Return the exact row that fits `card` and has the lowest estimated time, among our plans or among the peers.

    The row `rewrites` is on neither side.
    """
    fitting = [row for row in rows if row["exact"] and card in (row["fits"] or ()) and row["series"] != "rewrites"]
    side = [row for row in fitting if (row["series"] == "onecard") == ours]
    return min(side, key=lambda row: row["estimated_step_seconds"], default=None)


def comparisons(rows: Sequence[Metrics]) -> list[str]:
    """Return a sentence for a 4 GB and an 8 GB card that compares our quickest plan with the quickest peer."""
    lines = []
    for card in ("4GB", "8GB") if any(row["series"] != "onecard" for row in rows) else ():
        ours, peer = fastest(rows, card, True), fastest(rows, card, False)
        if ours and peer:
            ratio = ours["estimated_step_seconds"] / peer["estimated_step_seconds"]
            lines.append(
                f"On {card}, {ours['name']} is estimated to take {ratio:.2f} times as long as the best exact peer "
                f"({peer['name']})."
            )
        elif ours:
            lines.append(f"On {card}, onecard fits and none of these exact peers does.")
    return lines


def _filled(columns: Columns) -> Columns:
    return {title: cells for title, cells in columns.items() if any(cells)}


def markdown(columns: Columns) -> str:
    """Return a Markdown table. Empty columns are left out."""
    shown = [[title, "", *(cell.replace("|", r"\|") for cell in cells)] for title, cells in _filled(columns).items()]
    padded = [
        [cell.ljust(max(map(len, each)), "-" if i == 1 else " ") for i, cell in enumerate(each)] for each in shown
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*padded, strict=True))


def latex(columns: Columns, caption: str) -> str:
    """Return a LaTeX table. Empty columns are left out, and special characters are escaped."""
    shown = _filled(columns)
    alignment = "".join({"Row": "l", "Flags": "p{12em}"}.get(title, "r") for title in shown)
    titles, *body = (
        " & ".join(cell.translate(_LATEX) for cell in line) + r" \\"
        for line in [list(shown), *zip(*shown.values(), strict=True)]
    )
    lines = [
        r"% Needs \usepackage{booktabs,graphicx}.",
        r"\begin{table*}",
        rf"\caption{{{caption.translate(_LATEX)}}}",
        rf"\resizebox{{\textwidth}}{{!}}{{\begin{{tabular}}{{{alignment}}}",
        *(r"\toprule", titles, r"\midrule", *body, r"\bottomrule"),
        r"\end{tabular}}",
        r"\end{table*}",
    ]
    return "\n".join(lines) + "\n"


def csv_of(rows: Sequence[Metrics]) -> str:
    """Return every metric of every row as CSV, without rounding."""
    cells = ([" ".join(x) if isinstance(x, list | dict) else x for x in row.values()] for row in rows)
    return csv_bytes([list(rows[0]), *cells]).decode(errors="surrogateescape")
