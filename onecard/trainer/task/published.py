"""A paper's figures, and whether a score of ours was taken on the same data by the same protocol."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from onecard.config.files import Settings

# A score under any other value of these is not the benchmark's. A family may lack some of the keys.
_AS_DISTRIBUTED = dict.fromkeys(
    f"data.{key}" for key in ("resize", "bits", "label_orientation", "disparity_scale", "images", "labels", "table")
)


@dataclass(frozen=True)
class Figures:
    """One row of a published table.

    Args:
        method: Whose network and training they are for.
        metrics: By our names.
        second_hand: Whether `source` repeats them from elsewhere, and we have not seen the original.
        when: The settings of the network that the row belongs to, where a benchmark has rows for several.
    """

    method: str
    metrics: Mapping[str, float]
    source: str
    second_hand: bool = False
    note: str = ""
    when: Settings = field(default_factory=dict)

    def as_json(self) -> dict[str, Any]:
        """Return the row as `eval --json` prints it."""
        return {key: value for key, value in vars(self).items() if key != "when"}


@dataclass(frozen=True)
class Benchmark:
    """The split and the protocol of some published figures.

    Args:
        facts: What `Task.split_facts` gives for the whole split.
        protocol: The settings under which our score is taken as theirs was.
        figures: The paper's row first.
        is_held_out: Whether the authors took the split from the benchmark's training data.
    """

    split: str
    facts: Mapping[str, object]
    protocol: Settings
    figures: Sequence[Figures]
    is_held_out: bool = False

    def differences(self, settings: Settings, facts: Mapping[str, object]) -> Iterator[str]:
        """Yield, in words, each way in which `settings` and a split's `facts` differ from the paper's."""
        for key, wanted in (_AS_DISTRIBUTED | self.protocol).items():
            if settings.get(key, wanted) != wanted:
                yield f"{key}={_typed(settings[key])} (published: {_typed(wanted)})"
        for name, wanted in self.facts.items():
            if facts[name] != wanted:
                yield f"{name}: {_counted(facts[name])} (published: {_counted(wanted)})"

    def figures_for(self, settings: Settings) -> list[Figures]:
        """Return the rows that belong to the network that `settings` describe."""
        return [row for row in self.figures if all(settings[key] == value for key, value in row.when.items())]


def _typed(value: object) -> str:
    """Return a value as it is typed on the command line."""
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value).replace(", ", ",")


def _counted(value: object) -> str:
    return f"{value:,}" if isinstance(value, int) else str(value)
