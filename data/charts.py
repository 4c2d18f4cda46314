"""Charts and tables as the contents of files. A user's text in them is never taken for a formula."""

import csv
import io
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def csv_bytes(rows: Iterable[Sequence[object]], errors: str = "surrogateescape") -> bytes:
    """Return rows as a CSV file. Text that a spreadsheet would take for a formula gets a leading quote."""

    def cell(value: object) -> object:
        is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if is_formula else value

    csv.writer(text := io.StringIO()).writerows(map(cell, row) for row in rows)
    return text.getvalue().encode(errors=errors)


@contextmanager
def chart(width: float, height: float) -> Iterator[tuple["Figure", io.BytesIO]]:
    """Yield a figure of so many inches, and a buffer that holds it as a PNG file afterwards."""
    import matplotlib  # slow to import
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # it is drawn as a box
        figure, png = Figure((width, height), dpi=110, layout="constrained"), io.BytesIO()
        yield figure, png
        figure.savefig(png, format="png")


def label(text: str, longest: int = 28) -> str:
    """Return `text` short enough for a chart, and without the bytes of a file's name that are no letters."""
    text = text.encode(errors="replace").decode()
    return text if len(text) <= longest else f"{text[: longest - 1]}…"
