"""Which split a folder's name stands for, and a validation split for data that comes without one."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import TypeVar

from onecard.messages import notice
from onecard.seeds import Seeds

T = TypeVar("T")

USUAL_FRACTION = 0.1
_WORDS = {
    "train": "train|training|trainval",
    "val": "val|minival|valid|validate|validating|validation|eval|evaluate|evaluation|dev|holdout|heldout",
    "test": "test[a-c]?|testing",
}
_AFTERWARDS = "(set|data|dataset|split|image|img)?s?"
_SEEDS = Seeds(0).at("split")  # not the run's, so that runs with different seeds share one validation set


def split_named(folder: str) -> str | None:
    """`val2017`, `Test_Set`, `val_from_train` and `DUTS-TE` name splits. `train_and_test` and `contest` do not."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", folder).lower()
    spaced = re.sub(r"[-_ ](from|of)[-_ ]train.*", "", re.sub(r"(h[oe]ld)[-_ ]out", r"\1out", spaced))
    words = re.findall(r"[^\W\d_]+", spaced) + ["test"] * bool(re.search(r"[-_]TE\d*$", folder))
    named = {split for split, own in _WORDS.items() for word in words if re.fullmatch(f"({own}){_AFTERWARDS}", word)}
    if "train" in named:
        return None if len(named) > 1 else "train"
    return min(named, default=None)  # test before val


def split_below(folders: Iterable[str]) -> str:
    """Of the files at the end of a path. No name that follows can bring them back into training."""
    return min({"test", "val"}.intersection(map(split_named, folders)), default="train")


@dataclass
class HoldOut:
    """Whether a sample is held out follows from its name, so that no other file can change it.

    Args:
        by_position: The draw of the runs that have `data.split_by=position`.
        names: Those that are held out. A run keeps them, and gives them back.
    """

    fraction: float | None = None
    by_position: bool = False
    names: list[str] | None = None

    def applies(self, train: Collection[T], val: Collection[T]) -> bool:
        """A data set's own split stands, unless a fraction is given."""
        return bool(train) and (self.fraction is not None or not val)

    def split(self, items: Sequence[T], name: Callable[[T], str], least: int = 1) -> tuple[list[T], list[T]]:
        """Into (train, val), each in the given order and with at least `least` names."""
        names = list(map(name, items))
        if self.fraction == 0 or len(items) < 2:
            notice("Nothing is held out, so validation uses the training data: it shows fitting, not generalisation.")
            return list(items), list(items)
        fraction = self.fraction or USUAL_FRACTION
        if self.by_position or len(set(names)) < 2 * least:
            count = min(max(least, round(fraction * len(items))), len(items) - least)
            held = set(_SEEDS.rng().permutation(len(items))[:count].tolist())
            names = names if len(set(names)) == len(names) else [f"{each}#{at}" for at, each in enumerate(names)]
            return self.keep(items, names, [names[at] for at in held])
        # Folders round all of the data do not count, so that a root one level higher gives the same split.
        wrapper = commonprefix([each.rstrip("/") for each in names]).rfind("/") + 1  # noqa: RUF071 (cut at a slash)
        draws = {each: _SEEDS.at(each[wrapper:]).value / 2**63 for each in names}
        count = min(max(least, sum(draw < fraction for draw in draws.values())), len(draws) - least)
        return self.keep(items, names, sorted(draws, key=draws.__getitem__)[:count])

    def keep(self, items: Sequence[T], names: Sequence[str], held: Iterable[str]) -> tuple[list[T], list[T]]:
        """Hold out `held`, unless the run has its own list."""
        chosen = set(self.names or ()).intersection(names) or _under_another_root(self.names or (), names) or set(held)
        self.names = sorted(chosen.union(self.names or ()))
        pairs = list(zip(items, names, strict=True))
        return [item for item, name in pairs if name not in chosen], [item for item, name in pairs if name in chosen]


def _under_another_root(kept: Iterable[str], names: Iterable[str]) -> set[str]:
    """The `names` that differ from one of `kept` only by the folders in front."""

    def tails(name: str) -> list[str]:
        return [name.split("/", at)[-1] for at in range(name.count("/") + 1)]

    whole = set(kept)
    ends = {tail for each in whole for tail in tails(each)}
    return {name for name in names if name in ends or not whole.isdisjoint(tails(name))} if whole else set()
