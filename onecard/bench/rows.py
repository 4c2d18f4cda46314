"""The benchmark's rows: the plain step, its peers, our plans and the user's own tricks."""

from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial

from onecard.bench.peers import Accumulation, Checkpoint, Compile, GradCache, Rewrites
from onecard.bench.trick import Around, Trick
from onecard.capture.specs import CPU
from onecard.device.budgets import card_budget
from onecard.messages import UserError
from onecard.trainer.task.importing import imported


@dataclass(frozen=True)
class BenchRow:
    """One row of the benchmark: a trick, or our plan for a card."""

    name: str
    series: str  # the rows of one are settings of the same method
    source: Callable[[], Trick] | str = Trick  # or the user's `module:name`
    card: str | None = None  # to plan for, which makes the row one of ours
    half: bool = True  # every peer is given half precision, as our rows are

    def trick(self) -> Trick:
        """Return a new instance of the row's trick. A user's trick is imported first."""
        if not isinstance(self.source, str):
            return self.source()
        found = imported(self.source, "--trick")
        if not callable(found):
            raise UserError(f"--trick {self.source} is neither a subclass of onecard.Trick nor a function. Name one.")
        return found() if isinstance(found, type) and issubclass(found, Trick) else Around(found)


PLAIN, AMP = BenchRow("plain", "plain", half=False), BenchRow("amp", "amp")
ROWS = (
    PLAIN,
    AMP,
    BenchRow("rewrites", "rewrites", Rewrites),
    BenchRow("accumulation", "accumulation", partial(Accumulation, 2)),
    BenchRow("gradcache", "gradcache", partial(GradCache, 4)),
    BenchRow("checkpoint", "checkpoint", partial(Checkpoint, holds_buffers=False)),
    *(BenchRow(f"checkpoint-{share}", "checkpoint", partial(Checkpoint, share / 100)) for share in (25, 50, 75, 100)),
    BenchRow("selective", "selective", partial(Checkpoint, selective=True)),
    BenchRow("save_on_cpu", "offloading", partial(Checkpoint, share=0, offload=True)),
    BenchRow("checkpoint+offload", "offloading", partial(Checkpoint, offload=True)),
    BenchRow("compile-100", "compile", partial(Compile, 1.0)),
    BenchRow("compile-75", "compile", partial(Compile, 0.75)),
    BenchRow("compile", "compile", partial(Compile, 0.5)),
    BenchRow("compile-25", "compile", partial(Compile, 0.25)),
    *(BenchRow(f"onecard-{card}", "onecard", card=card) for card in ("12GB", "8GB", "6GB", "4GB", "2GB", "min")),
)


def rows_for(only: str | None, tricks: list[str]) -> list[BenchRow]:
    """Return the rows to run, followed by the user's own `tricks`.

    Args:
        only: Names or shell-style patterns, with commas between them. A name such as onecard-3GB adds a plan for
            that size. None means all rows.
    """
    own = [BenchRow(trick, trick, trick) for trick in dict.fromkeys(tricks)]
    for row in own:
        row.trick()  # so that a mistake shows before the other rows have run
    if only is None:
        return [*ROWS, *own]
    rows = []
    for name in (name for each in only.split(",") if (name := each.strip()) not in tricks):
        found = [row for row in ROWS if fnmatchcase(row.name, name)]
        if not found and name.startswith("onecard-"):
            card_budget(card := name.removeprefix("onecard-"), CPU)  # which refuses an unknown one
            found = [BenchRow(name, "onecard", card=card)]
        if not found:
            raise UserError(f"--only has no row {name}. The rows are {', '.join(row.name for row in ROWS)}.")
        rows += found
    return list(dict.fromkeys([*(row for row in ROWS if row in rows), *rows, *own]))  # in the order of ROWS
