"""Which split a folder's name stands for, and a validation split for data that comes without one."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import TypeVar

from onecard.data.seeds import Seeds
from onecard.messages import notice

T = TypeVar("T")

USUAL_FRACTION = 0.1
_WORDS = {
    "train": "train|training|trainval",
    "val": "val|minival|valid|validate|validating|validation|eval|evaluate|evaluation|dev|holdout|heldout",
    "test": "test[a-c]?|testing",
}
_AFTERWARDS = "(set|data|dataset|split|image|img)?s?"
# What exports, augmentation scripts and file managers add to the name of a copy.
_CHANGE = (
    r"aug(?:mented|mentation)?|copy|orig(?:inal)?|[hv]?flip(?:ped)?(?:[-_]?(?:[hv]|lr|ud))?|mirror(?:ed)?|rot(?:ated?)?|"
    r"blur(?:red)?|nois[ey]|bright(?:ness)?|contrast|zoom(?:ed)?|shift(?:ed)?|(?:im)?perfect"
)
_COPY = re.compile(
    rf"(?:_[a-z]{{3,4}})?\.rf\.\w+$|\.[a-z]{{3,4}}_[\da-f-]{{36}}$|(?:[-_. ]+(?:{_CHANGE})(?:[-_ (]*[\d.]+\)?)?)+$"
    rf"|(?<=\d)[-_](?:tile|patch|crop)[-_\d]+$|(?:^|(?<=/))(?:copy of |(?:aug\d*|augmented|flipped|rotated)[-_/])",
    re.IGNORECASE,
)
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


def sources_of(names: Collection[str]) -> dict[str, str]:
    """The photograph that each was made from: `a_jpg.rf.9f3c` and `a_flip` are of `a`, as is `a_sepia` beside `a`."""
    plain = {name: _COPY.sub("", name.rstrip("/")) + "/" * name.endswith("/") for name in names}
    known = set(plain.values())

    def shortest(name: str) -> str:
        starts = (name[: mark.start()] for mark in re.finditer(r"[-_. ]+[^\W\d_](?=[^/]*$)", name))
        return next((start for start in starts if start in known), name)

    sources = {name: shortest(each) for name, each in plain.items()}
    copies = Counter(sources.values())  # very many of one name are a series, such as scan_rot_001
    return {name: source if copies[source] <= 64 else name for name, source in sources.items()}


@dataclass
class HoldOut:
    """Whether a sample is held out follows from its name, so that no other file can change it.

    Args:
        by: `data.split_by`. With `name` or `position`, files are found and split as the runs that have it began.
        names: Those that are held out. A run keeps them, and gives them back.
    """

    fraction: float | None = None
    by: str = "source"
    names: list[str] | None = None

    @property
    def by_position(self) -> bool:
        return self.by == "position"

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
        sources = sources_of([each[wrapper:] for each in names]) if self.by == "source" else {}
        sources = sources if len(set(sources.values())) >= 2 * least else {}
        keys = {each: sources.get(each[wrapper:], each[wrapper:]) for each in names}
        draws = {key: _SEEDS.at(key).value / 2**63 for key in keys.values()}
        count = min(max(least, sum(draw < fraction for draw in draws.values())), len(draws) - least)
        # Copies that are added during a run join what it has held out.
        own = {keys[each] for each in self.names or () if each in keys}
        drawn = own or set(sorted(draws, key=draws.__getitem__)[:count])
        chosen = [each for each in names if keys[each] in drawn]
        self.names = [*(self.names or ()), *chosen] if own else self.names
        return self.keep(items, names, chosen)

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
