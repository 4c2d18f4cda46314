"""Held-out files that lie among the training files: those that a val.txt names, and links to held-out ones."""

from collections.abc import Collection
from dataclasses import replace
from functools import cache
from pathlib import Path, PurePosixPath

from onecard.data.files import IMAGE_SUFFIXES, files_by_stem, read_text, subfolder
from onecard.data.pairing import Subset
from onecard.data.splits import split_named


def kept_apart(subsets: list[Subset]) -> list[Subset]:
    """Folders for validation or test give the splits. Where there are none, lists may."""
    if held := [each for each in subsets if each.split != "train"]:
        files: dict[str, list[Path]] = {}
        for stem, path in (item for each in held for item in _lead(each).items()):
            files.setdefault(stem, []).append(path)
        return [_without(each, _linked(each, files)) if each.split == "train" else each for each in subsets]
    lists, parts = cache(_lists_in), []
    for subset in subsets:
        folders, stems = {"", *(each.name for each in subset.folders.values())}, _lead(subset).keys()
        named = lists(subset.base)
        splits = {stem: named[key] for stem in stems if named for each in folders if (key := (each, stem)) in named}
        for split in sorted({splits.get(stem, "train") for stem in stems}) if splits else ["train"]:
            others = {stem for stem in stems if splits.get(stem, "train") != split} if splits else ()
            parts.append(replace(_without(subset, others), split=split))
    return parts


def _lead(subset: Subset) -> dict[str, Path]:
    return subset.files[next(iter(subset.folders))]


def _without(subset: Subset, stems: Collection[str]) -> Subset:
    if not stems:
        return subset
    files = {role: {stem: each[stem] for stem in each if stem not in stems} for role, each in subset.files.items()}
    return replace(subset, files=files)


def _linked(subset: Subset, held: dict[str, list[Path]]) -> set[str]:
    own = _lead(subset)
    return {
        stem
        for stem in own.keys() & held.keys()
        if own[stem].is_symlink() or any(map(Path.is_symlink, held[stem]))
        if own[stem].resolve() in map(Path.resolve, held[stem])
    }


def _lists_in(base: Path) -> dict[tuple[str, str], str]:
    """The split of each listed file, by its folder's name, if the line gives one, and its stem."""
    found = {}
    for folder in (base, subfolder(base, "splits", "split", "ImageSets", "lists", "list")):
        for name, file in files_by_stem(folder, {".txt"}).items():
            if (split := split_named(name)) in ("val", "test"):
                for line in filter(None, read_text(file).replace("\\", "/").splitlines()):
                    for path in map(PurePosixPath, {line.strip(), *line.split()[:1]}):  # a label's path may follow
                        stem = path.stem if path.suffix.lower() in IMAGE_SUFFIXES else path.name
                        found[path.parent.name, stem] = str(split)
    return found
