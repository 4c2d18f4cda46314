"""How earlier releases found and split files. A stored run goes on as it began; no new run uses any of this.

A run's `data.split_by` says which release that was: `position` for the first, and `name` for the second.
"""

from collections.abc import Collection

from onecard.data.files import read_text
from onecard.data.pairing import Subset
from onecard.data.split_lists import key_of, lists_in
from onecard.data.splits import split_below, split_named

LATER_SUFFIXES = frozenset({".jfif", ".jpe"})  # which the first release did not read
EARLIER_CLASS_LISTS = r"(classes|class_names|labelmap)\.txt"  # all that either release read


def as_released(subsets: list[Subset], held: Collection[str], depth: int = 0) -> list[Subset]:
    """What a run with `data.split_by=position` began with, and so must go on with.

    Only the folders named in `held` are held out, and images more than `depth` folders down are not read.
    """
    kept = [
        each
        for each in subsets
        if sum(name.lower() not in {*held, "train", "training"} for name in each.below) <= depth
    ]
    for subset in kept:
        role, folder = next(iter(subset.folders.items()))
        subset.split = split_below(
            name for name in folder.parts[-4:] if name.lower() in held and subset.split != "train"
        )
        subset.files[role] = {
            stem: path for stem, path in subset.files[role].items() if path.suffix.lower() not in LATER_SUFFIXES
        }
    return kept


def listed_by_name(subsets: list[Subset]) -> dict[tuple[int, str], str | None]:
    """What runs with `data.split_by=name` began with: a line's first word, or all of it."""
    named = {
        (base, key_of(entry)): split_named(file.stem)
        for base in {each.base for each in subsets}
        for file in lists_in(base, {".txt"})
        if split_named(file.stem) in ("val", "test")
        for line in read_text(file).splitlines()
        for entry in (line.strip(), *line.split()[:1])
    }
    return {
        (place, stem): named[key]
        for place, subset in enumerate(subsets if named else ())
        for stem in subset.lead
        for folder in ("", *(each.name for each in subset.folders.values()))
        if (key := (subset.base, (folder, stem))) in named
    }
