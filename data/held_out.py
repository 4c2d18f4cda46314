"""Keeping training apart from what is held out: by folders, by lists, and where links lead from one to the other."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from onecard.data.migration import as_released, listed_by_name
from onecard.data.pairing import Subset
from onecard.data.split_lists import listed_splits, lists_in
from onecard.data.splits import sources_of, split_named
from onecard.messages import notice, some

Item = tuple[int, str]  # a subset's place, and a stem in it


def kept_apart(root: Path, subsets: list[Subset], split_by: str, held: Collection[str]) -> list[Subset]:
    """Folders for validation or test give those splits, or else lists may. `held` is for `as_released`."""
    if split_by == "position":
        return as_released(subsets, held)
    subsets = without_those_beside_train(subsets) if split_by == "source" else subsets
    files: dict[str, list[Path]] = {}
    for stem, path in (item for each in subsets if each.split != "train" for item in each.lead.items()):
        files.setdefault(stem, []).append(path)
    subsets = [_without(each, _linked(each, files)) if each.split == "train" else each for each in subsets]
    listed, parts = _listed(root, subsets) if split_by == "source" else listed_by_name([] if files else subsets), []
    for place, subset in enumerate(subsets):
        splits = {stem: listed.get((place, stem), subset.split) for stem in subset.lead}
        for split in sorted(set(filter(None, splits.values()))):
            parts.append(replace(_without(subset, {stem for stem in splits if splits[stem] != split}), split=split))
    return parts


def without_those_beside_train(subsets: list[Subset]) -> list[Subset]:
    """Where a folder is named for training, those beside it are often benchmarks."""
    named = [(each, [split_named(name) == "train" for name in each.key]) for each in subsets]
    above = {each.key[: marks.index(True)] for each, marks in named if each.split == "train" and any(marks)}
    beside = {
        id(each): str(next(iter(each.folders.values())))
        for each, marks in named
        if each.split == "train" and not any(marks) and any(each.key[:at] in above for at in range(len(marks) + 1))
    }
    if beside:
        notice(
            f"Not trained on, since a folder beside them is named for training: {some([*beside.values()])}. To use "
            "them, move them into that folder, or into val/ or test/."
        )
    return [each for each in subsets if id(each) not in beside]


def _listed(root: Path, subsets: list[Subset]) -> dict[Item, str | None]:
    """None is for what is in no split: copies of held-out files, and what a list for training leaves out."""
    found, below, given = dict[Item, str | None](), dict[Path, set[int]](), {each.split for each in subsets} - {"train"}
    for place, subset in enumerate(subsets):
        for depth in range(4) if subset.split == "train" and "val" not in given else ():
            below.setdefault(root.joinpath(*subset.base.relative_to(root).parts[:depth]), set()).add(place)
    for base, places in below.items():
        if not (files := [file for file in lists_in(base) if split_named(file.stem) not in given]):
            continue
        items = {
            (place, stem): [("", stem), *(("", name) for name in subsets[place].key[-1:])]
            + [(each[stem].parent.name, each[stem].stem) for each in subsets[place].files.values() if stem in each]
            for place in places
            for stem in subsets[place].lead
        }
        splits = listed_splits(files, items)
        sources = sources_of({stem for _, stem in items})
        held = {(place, sources[stem]) for (place, stem), split in splits.items() if split != "train"}
        is_whole = "train" in splits.values()
        if left := [each for each in items if each not in splits and (is_whole or (each[0], sources[each[1]]) in held)]:
            why = "no list names them" if is_whole else "they are copies of held-out ones"
            notice(f"{len(left):,} sample(s) in {base}, such as {min(left)[1]}, are not trained on, since {why}.")
        found |= dict.fromkeys(left)
        found |= splits
    return found


def _without(subset: Subset, stems: Collection[str]) -> Subset:
    if not stems:
        return subset
    files = {role: {stem: each[stem] for stem in each if stem not in stems} for role, each in subset.files.items()}
    return replace(subset, files=files)


def _linked(subset: Subset, held: dict[str, list[Path]]) -> set[str]:
    own = subset.lead
    return {
        stem
        for stem in own.keys() & held.keys()
        if own[stem].is_symlink() or any(map(Path.is_symlink, held[stem]))
        if own[stem].resolve() in map(Path.resolve, held[stem])
    }
