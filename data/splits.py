"""Which split a folder's name stands for, and a validation split for data that comes without one."""

import re
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache

from onecard.data.seeds import Seeds
from onecard.data.tree import common_folder
from onecard.messages import notice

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


@lru_cache(1024)
def split_named(folder: str) -> str | None:
    """Return the split that a folder's name stands for, or None.

    `val2017`, `Test_Set`, `val_from_train` and `DUTS-TE` name splits. `train_and_test` and `contest` do not.
    """
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", folder).lower()
    spaced = re.sub(r"[-_ ](from|of)[-_ ]train.*", "", re.sub(r"(h[oe]ld)[-_ ]out", r"\1out", spaced))
    words = re.findall(r"[^\W\d_]+", spaced) + ["test"] * bool(re.search(r"[-_]TE\d*$", folder))
    named = {split for split, own in _WORDS.items() for word in words if re.fullmatch(f"({own}){_AFTERWARDS}", word)}
    if "train" in named:
        return None if len(named) > 1 else "train"
    return min(named, default=None)  # test before val


def split_below(folders: Iterable[str]) -> str:
    """Return the split of the files below these nested folders. `test` overrules `val`, and both overrule `train`."""
    return min({"test", "val"}.intersection(map(split_named, folders)), default="train")


def sources_of(names: Collection[str]) -> dict[str, str]:
    """Return the name of the photograph that each name is a copy of.

    `a_jpg.rf.9f3c` and `a_flip` are copies of `a`. So is `a_sepia`, if `a` is among the names.
    """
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
    """Whether a group of samples is held out follows from its name, so that no other file can change it.

    Args:
        names: Those that are held out. A run keeps them, and gives them back.
    """

    fraction: float | None = None
    names: list[str] | None = None
    sources = staticmethod(sources_of)

    def choose(self, groups: Mapping[str, Hashable], least: int = 1) -> set[str]:
        """Return the groups to validate on, with at least `least` on each side, or none.

        Args:
            groups: Each name with its content. Copies stay on one side, whether their name or their content shows it.
        """
        if self.fraction == 0 or len(groups) < 2 * least:
            notice("Nothing is held out, so validation uses the training data: it shows fitting, not generalisation.")
            return set()
        return self.keep(groups, self._draw(groups, self.fraction or USUAL_FRACTION, least))

    def _draw(self, groups: Mapping[str, Hashable], fraction: float, least: int) -> Iterable[str]:
        """Return the groups whose names hash to less than `fraction`, with at least `least` on each side."""
        # Folders round all of the data do not count, so that a root one level higher gives the same split.
        wrapper = len(common_folder(each.rstrip("/") for each in groups))
        keys = {each: each[wrapper:] for each in groups}
        firsts = dict[Hashable, str]()
        sources = self.sources(keys.values())
        by_name = {each: sources[key] for each, key in keys.items()}
        by_content = {each: firsts.setdefault(groups[each], key) for each, key in by_name.items()}
        keys = next(each for each in (by_content, by_name, keys) if len(set(each.values())) >= 2 * least)
        draws = {key: _SEEDS.at(key).value / 2**63 for key in keys.values()}
        count = min(max(least, sum(draw < fraction for draw in draws.values())), len(draws) - least)
        drawn = set(sorted(draws, key=draws.__getitem__)[:count])
        return (each for each in groups if keys[each] in drawn)

    def keep(self, groups: Collection[str], held: Iterable[str]) -> set[str]:
        """Hold out `held`, unless the run has its own list."""
        chosen = set(self.names or ()).intersection(groups) or set(held)
        self.names = sorted(chosen.union(self.names or ()))
        return chosen


class ByPosition(HoldOut):
    """Holds out an exact share of a list that never changes."""

    def _draw(self, groups: Mapping[str, Hashable], fraction: float, least: int) -> Iterable[str]:
        names = list(groups)
        count = min(max(least, round(fraction * len(names))), len(names) - least)
        return [names[at] for at in _SEEDS.rng().permutation(len(names))[:count]]
