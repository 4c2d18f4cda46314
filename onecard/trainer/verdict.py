"""Putting a paper's figures beside the user's scores, or saying in one line why that would mislead."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any

from onecard.config.typed import settings_of
from onecard.data.archives.unpacking import unfinished
from onecard.messages import UserError, log
from onecard.trainer.checkpoint import read_facts
from onecard.trainer.logbook import read_log
from onecard.trainer.task import Benchmark, Figures, Samples, Task

# A subclass that replaces one of these may no longer score as the paper does.
_SCORING_METHODS = ("eval_set", "collate", "infer", "outputs", "score", "summarise")


@dataclass(frozen=True)
class Verdict:
    """Either the published rows that a score may be held against, or the reason why there are none."""

    rows: tuple[Figures, ...] = ()
    reason: str = ""  # empty for a task that has no paper

    def as_json(self) -> dict[str, Any] | None:
        """Return the `published` entry of `eval --json`."""
        rows = [row.as_json() for row in self.rows]
        return rows[0] | {"others": rows[1:]} if rows else None

    def describe(self, metrics: Mapping[str, float], notes: Mapping[str, str] = MappingProxyType({})) -> str:
        """Return a table of `metrics`, with a column for each published row, and the notes on some of them."""
        width = max([24, *(len(name) + 2 for name in metrics)])
        titles = "".join(f"{f'published [{number}]':>16}" for number, _ in enumerate(self.rows, 1))
        lines = [f"  {'':<{width}}{'yours':>10}{titles}"] if self.rows else []
        for name, value in metrics.items():
            theirs = "".join(f"{row.metrics.get(name, ''):>16}" for row in self.rows)
            lines.append(f"  {name:<{width}}{value:>10.4f}{theirs}  {notes.get(name, '')}".rstrip())
        for number, row in enumerate(self.rows, 1):
            kind = "Second-hand source" if row.second_hand else "Source"
            lines.append(f"[{number}] {row.method}. {kind}: {row.source}. {row.note}".rstrip())
        if self.reason:
            lines.append(f"No published figure is shown: {self.reason}.")
        return "\n".join(lines)


def verdict_on(task: Task[Any], split: str, samples: Samples) -> Verdict:
    """Find the published figures that a split's scores can be held against, or why there are none."""
    if not type(task).benchmarks:
        return Verdict()
    data, settings = task.config.data, settings_of(task.config)
    benchmark = task.benchmarks.get(data.name)
    if benchmark is None:
        what = {"sample": "the built-in sample", "folder": "a folder of your own"}.get(data.name, data.name)
        return Verdict(reason=f"these scores are for {what}, and the paper's are for {', '.join(task.benchmarks)}")
    if isinstance(benchmark, str):
        return Verdict(reason=benchmark)
    if task.split_behind(split) != benchmark.split:
        words = " ".join(f"{key}={value}" for key, value in benchmark.facts.items() if key in settings)
        command = f"`onecard eval` with data.split={benchmark.split} {words}".strip()
        return Verdict(reason=f"this is the {split} split. For the paper's, run {command}")
    if differences := list(_differences(task, benchmark, samples)):
        return Verdict(reason=f"the data or the protocol differ from the paper's, in {'; '.join(differences)}")
    return Verdict(tuple(benchmark.figures_for(settings)))


def _differences(task: Task[Any], benchmark: Benchmark, samples: Samples) -> Iterator[str]:
    data = task.config.data
    if changed := task.overridden(*_SCORING_METHODS, *task.data_methods):
        yield f"{type(task).__name__}'s own {', '.join(changed)}"
        return  # its samples may be of any kind
    if data.val_limit and data.val_limit < len(samples):
        yield f"data.val_limit={data.val_limit}"
    is_drawn = task.hold_out.names and not benchmark.is_held_out
    if benchmark.split == "val" and (data.val_fraction is not None or is_drawn):
        yield "a split that is taken from the training data (data.val_fraction)"
    if unfinished(data.folder):
        yield "an archive that is only partly unpacked"
    try:
        facts = task.split_facts(benchmark.split, samples)
    except UserError:  # in a file that data.val_limit has kept from being scored
        yield "files that cannot be read (`onecard data` lists them)"
    else:
        yield from benchmark.differences(settings_of(task.config), facts)


def report_run(task: Task[Any], val_set: Samples, weights: Path) -> None:
    """Print the validation scores of the weights that a finished run recommends."""
    facts = read_facts(weights)
    if metrics := read_log(weights.parent)["val"].get(facts.get("step", -1)):
        verdict = verdict_on(task, "val", val_set)
        if verdict.rows and facts.get("val_samples") != len(val_set):
            verdict = Verdict(reason="the validation split has changed since this score. Run `onecard eval`")
        scores = verdict.describe(metrics, task.metric_notes)
        log.info(f"Validation of {weights.name}, from step {facts['step']:,}:\n{scores}")
