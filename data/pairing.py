"""Finding the files that belong together, by their names and those of their folders.

A folder's name gives its files a role, such as image or label. Two folders belong together if their paths are the same
but for that name, which covers `train/images`, `images/train`, `train_images` and any nesting below them.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from onecard.data.files import IMAGE_SUFFIXES, by_stem, walk
from onecard.data.splits import split_below, split_named
from onecard.messages import UserError, some


@dataclass(frozen=True)
class Role:
    folders: tuple[str, ...]  # in lower case, the preferred first. Each may be a path.
    endings: tuple[str, ...] = ()  # that a file's name may have beyond its image's
    suffixes: Collection[str] = IMAGE_SUFFIXES

    def at(self, folder: str | None) -> "Role":
        """In the folder that the user names, if any."""
        return replace(self, folders=(Path(folder.replace("\\", "/")).as_posix().lower(),)) if folder else self


def names(text: str) -> tuple[str, ...]:
    """Each word, in the plural and the singular."""
    return tuple(name for word in text.split() for name in (f"{word}s", word))


IMAGES = Role((*names("image img jpegimage photo picture"), "img_dir", "rgb"))
LABELS = Role(
    (*names("label mask annotation annot segmentation"), "segmentationclass", "ann_dir", "gt", "ground_truth"),
    ("_L", *(mark + word for word in (*names("mask label"), "gt", "seg", "segmentation") for mark in "_-.")),
)


@dataclass
class Subset:
    """Folders that belong together."""

    base: Path  # which holds the folder of its first role
    below: tuple[str, ...]  # the folders from that one down to the files
    is_loose: bool  # whether no folder's name says that its images are images
    split: str = "train"
    folders: dict[str, Path] = field(default_factory=dict)  # by role
    files: dict[str, dict[str, Path]] = field(default_factory=dict)  # by role, and by their image's name

    def name_of(self, stem: str) -> str:
        """Which stays the same when the data set moves or grows."""
        return "/".join((*self.below, stem))

    def require(self, role: str, what: str, stems: Iterable[str], owners: Mapping[str, Path]) -> None:
        if lonely := [str(owners[stem]) for stem in stems if stem not in self.files[role]]:
            folder = self.folders.get(role) or self.base.joinpath(role, *self.below)
            raise UserError(
                f"There is no {what} for {some(lonely, 2)}. Put one of the same name in {folder}, or move those away."
            )


def find_subsets(
    root: Path, roles: Mapping[str, Role], leads: int = 1, leaf_names_a_split: bool = True
) -> list[Subset]:
    """In the order of their paths. A subset has files of one of the first `leads` roles."""
    first, found = next(iter(roles)), dict[tuple[str, ...], dict[str, tuple[int, Subset]]]()
    for parts, file_names in walk(root):
        role, rank, key, depth = _place_of(parts, roles)
        folder = root.joinpath(*parts)
        if files := by_stem(folder, file_names, roles[role or first].suffixes):
            own = Subset(root.joinpath(*parts[: depth[0]]), parts[depth[1] :], role is None)
            own.folders, own.files = {role or first: folder}, {role or first: files}
            known = found.setdefault(key, {}).setdefault(role or first, (rank, own))
            found[key][role or first] = min(known, (rank, own), key=lambda each: each[0])

    subsets = {}
    for key, by_role in found.items():
        if lead := next(
            (role for role in list(roles)[:leads] if role in by_role and not by_role[role][1].is_loose), None
        ) or (first in by_role and first):
            subset = _joined({role: each for role, (_, each) in by_role.items()}, lead, roles)
            paired = set().union(*(files for role, files in subset.files.items() if role != lead))
            if not subset.is_loose or 2 * len(paired & subset.files[lead].keys()) > len(subset.files[lead]):
                subsets[key[: -1 if subset.below and not leaf_names_a_split else None], key] = subset
    # A folder round the whole data set may be called anything.
    keys = [key for key, _ in subsets]
    shared = next((at for at, level in enumerate(zip(*keys, strict=False)) if len(set(level)) > 1), 0)
    is_wrapped = any(split_named(name) == "train" for key in keys for name in key[shared:])
    for (key, _), subset in subsets.items():
        subset.split = split_below(key[shared * is_wrapped :])
    return _without_repeats(list(subsets.values()))


def _place_of(
    parts: Sequence[str], roles: Mapping[str, Role]
) -> tuple[str | None, int, tuple[str, ...], tuple[int, int]]:
    """A folder's role and its rank for that, its path without the roles' names, and where the last of those lies."""
    lower, at = [part.lower() for part in parts], 0
    role, rank, key, depth = None, 2**16, list[str](), (len(parts), len(parts))
    while at < len(parts):
        options = (
            (name, order, length, rest)
            for name, each in roles.items()
            for order, folder in enumerate(each.folders)
            if (rest := _beside(folder, "/".join(lower[at : at + (length := folder.count("/") + 1)]))) is not None
        )
        name, order, length, rest = next(options, (None, 0, 1, lower[at]))
        if name:
            role, rank, depth = name, order, (at, at + length)
        key += [(split_named(parts[at]) and not split_named(rest) and parts[at]) or rest] * bool(rest)
        at += length
    return role, rank, tuple(key), depth


def _beside(word: str, name: str) -> str | None:
    """The split that a folder's name has beside `word`, as `train_images` has; or "" if it is just that."""
    if word not in name:
        return None
    rest = re.sub(rf"^{re.escape(word)}[-_ ]?|[-_ ]?{re.escape(word)}$", "", name, count=1)
    return rest if rest != name and (not rest or (split_named(rest) and re.fullmatch(r"[a-z]+\d*", rest))) else None


def _joined(parts: dict[str, Subset], lead: str, roles: Mapping[str, Role]) -> Subset:
    subset, images = parts[lead], parts[lead].files[lead]
    for role in roles.keys() - {lead}:
        endings = tuple(each.lower() for each in roles[role].endings)
        if role in parts and not parts[role].is_loose:
            subset.folders[role], files = parts[role].folders[role], parts[role].files[role]
        else:  # they may lie beside their images
            files = {stem: path for stem, path in images.items() if endings and stem.lower().endswith(endings)}
            files = {stem: images.pop(stem) for stem in files if _without(endings, stem) in images}
        if not files.keys() <= images.keys():
            files = {stem if stem in images else _without(endings, stem): path for stem, path in files.items()} | {
                stem: path for stem, path in files.items() if stem in images
            }
        subset.files[role] = files
    return subset


def _without(endings: Sequence[str], stem: str) -> str:
    return next((stem[: -len(each)] for each in endings if stem.lower().endswith(each)), stem)


def _without_repeats(subsets: list[Subset]) -> list[Subset]:
    """A folder that links lead to twice is read once, and not for training if it is also held out."""
    chosen: dict[Path, Subset] = {}
    for subset in sorted(subsets, key=lambda each: each.split == "train"):
        chosen.setdefault(next(iter(subset.folders.values())).resolve(), subset)
    kept = set(map(id, chosen.values()))
    return [each for each in subsets if id(each) in kept]
