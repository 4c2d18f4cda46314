"""Finding the files that belong together, by their names and those of their folders.

A folder's name gives its files a role, such as image or label. Two folders belong together if their paths are the same
but for that name, which covers `train/images`, `images/train`, `train_images` and any nesting below them.
Where that pairs nothing, the words in each file's whole path are tried.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from onecard.data.files import IMAGE_SUFFIXES, by_stem, walk
from onecard.data.splits import split_below, split_named
from onecard.data.wording import paired_by_words
from onecard.messages import UserError, some


@dataclass(frozen=True)
class FileRole:
    folders: tuple[str, ...]  # in lower case, the preferred first. Each may be a path.
    endings: tuple[str, ...] = ()  # that a file's name may have beyond its image's
    suffixes: Collection[str] = IMAGE_SUFFIXES
    words: tuple[str, ...] = ()  # beside its folders' names, those that give a file this role anywhere in its path

    def at(self, folder: str | None) -> "FileRole":
        """In the folder that the user names, if any."""
        return replace(self, folders=(Path(folder.replace("\\", "/")).as_posix().lower(),)) if folder else self


def names(text: str) -> tuple[str, ...]:
    """Each word, in the plural and the singular."""
    return tuple(name for word in text.split() for name in (f"{word}s", word))


IMAGES = FileRole((*names("image img jpegimage photo picture"), "img_dir", "rgb"))
LABELS = FileRole(
    (*names("label mask annotation annot segmentation"), "segmentationclass", "ann_dir", "gt", "ground_truth"),
    ("_L", *(mark + word for word in (*names("mask label"), "gt", "seg", "segmentation") for mark in "_-.")),
    words=(*names("seg ann anno lab truth"), "groundtruth"),
)


@dataclass
class Subset:
    """Folders that belong together."""

    base: Path  # which holds the folder of its first role
    below: tuple[str, ...]  # the folders from that one down to the files
    folders: dict[str, Path]  # by role, that one first
    files: dict[str, dict[str, Path]]  # by role, and by their image's name
    key: tuple[str, ...]  # the folders from the root, without the roles' names
    split: str = "train"

    @property
    def lead(self) -> dict[str, Path]:
        return self.files[next(iter(self.folders))]

    def require(self, role: str, what: str, stems: Iterable[str], owners: Mapping[str, Path]) -> None:
        if lonely := [str(owners[stem]) for stem in stems if stem not in self.files[role]]:
            folder = self.folders.get(role) or self.base.joinpath(role, *self.below)
            raise UserError(
                f"There is no {what} for {some(lonely, 2)}. Put one of the same name in {folder}, or move those away."
            )


def name_below(root: Path, path: Path, role: FileRole = IMAGES) -> str:
    """What a file is held out by: its path, without the folders that only say `train` or name its role."""
    return folders_below(root, path.parent, role.folders) + path.stem


@lru_cache
def folders_below(root: Path, folder: Path, without: tuple[str, ...]) -> str:
    parts = folder.relative_to(root).parts
    return "".join(f"{part}/" for part in parts if part.lower() not in without and split_named(part) != "train")


class _Folder(NamedTuple):
    role: str | None
    rank: int  # among that role's names
    key: tuple[str, ...]  # its path without the roles' names
    base: tuple[str, ...]
    below: tuple[str, ...]
    path: Path
    names: list[str]


def find_subsets(
    root: Path, roles: Mapping[str, FileRole], truth: str, leads: int = 1, are_videos: bool = False
) -> list[Subset]:
    """In the order of their paths. Each has files of one of the first `leads` roles. A video's name is no split's."""
    first, groups = next(iter(roles)), dict[tuple[str, ...], dict[str, _Folder]]()
    for parts, file_names in (tree := list(walk(root))):
        folder = _placed(root, parts, file_names, roles)
        if any(name.lower().endswith(tuple(roles[folder.role or first].suffixes)) for name in file_names):
            group = groups.setdefault(folder.key, {})
            group[folder.role or first] = min(group.get(folder.role or first, folder), folder, key=attrgetter("rank"))

    subsets = []
    for group in groups.values():
        named = [role for role in list(roles)[:leads] if role in group and group[role].role]
        if (named or first in group) and (subset := _joined(root, group, [*named, first][0], roles)):
            subsets.append(subset)
    if not any(each.files[truth].keys() & each.files[first] or first not in each.folders for each in subsets):
        subsets = _by_words(root, [Path(*parts, each) for parts, own in tree for each in own], roles, truth) or subsets
    for subset in subsets:
        subset.key = subset.key[:-1] if are_videos and subset.below else subset.key
    # A folder round the whole data set may be called anything.
    keys = [each.key for each in subsets]
    shared = next((at for at, level in enumerate(zip(*keys, strict=False)) if len(set(level)) > 1), 0)
    inside = {split_named(name) for key in keys for name in key[shared:]}
    is_wrapped = "train" in inside and not inside.isdisjoint({"val", "test"})
    for subset in subsets:
        subset.split = split_below(subset.key[shared * is_wrapped :])
    return _without_repeats(subsets)


def _by_words(root: Path, paths: list[Path], roles: Mapping[str, FileRole], truth: str) -> list[Subset]:
    """A subset for each folder of images that have any truth."""
    first, subsets = next(iter(roles)), dict[Path, Subset]()
    marks = {name: ((*role.folders, *role.words), role.suffixes) for name, role in roles.items()}
    for sample in paired_by_words(paths, marks, truth):
        folder = sample[first].parent
        if folder not in subsets:
            subsets[folder] = Subset(root, folder.parts, {}, {role: {} for role in roles}, folder.parts)
        for role, path in sample.items():
            subsets[folder].folders[role] = root / path.parent
            subsets[folder].files[role][sample[first].stem] = root / path
    return [each for each in subsets.values() if each.files[truth]]


def _placed(root: Path, parts: tuple[str, ...], file_names: list[str], roles: Mapping[str, FileRole]) -> _Folder:
    """The innermost name that gives a role counts."""
    found, key, at = _Folder(None, 2**16, (), parts, (), root.joinpath(*parts), file_names), list[str](), 0
    while at < len(parts):
        options = (
            (role, rank, end, rest)
            for role, each in roles.items()
            for rank, name in enumerate(each.folders)
            if (rest := _beside(name, "/".join(parts[at : (end := at + 1 + name.count("/"))]).lower())) is not None
        )
        role, rank, end, rest = next(options, (None, 0, at + 1, parts[at]))
        if role:
            found = found._replace(role=role, rank=rank, base=parts[:at], below=parts[end:])
        key += [rest.lower() if split_named(rest.lower()) else rest] * bool(rest)
        at = end
    return found._replace(key=tuple(key))


def _beside(word: str, name: str) -> str | None:
    """The split that a folder's name has beside `word`, as `train_images` has; or "" if it is just that."""
    if word not in name:
        return None
    rest = re.sub(rf"^{re.escape(word)}[-_ ]?|[-_ ]?{re.escape(word)}$", "", name, count=1)
    return rest if rest != name and (not rest or (split_named(rest) and re.fullmatch(r"[a-z]+\d*", rest))) else None


def _joined(root: Path, group: dict[str, _Folder], lead: str, roles: Mapping[str, FileRole]) -> Subset | None:
    """Images in a folder of no known name count only if most have a partner."""
    folders = {lead: group[lead]} | {role: each for role, each in group.items() if each.role}
    listed = {role: each.names for role, each in folders.items()}
    labels = next((role for role in roles if roles[role].endings), None)
    for role in (role for role in roles if role not in folders and roles[role].endings):
        listed[role] = _among_the_images(listed[lead], roles[role], same_stem=role == labels)
        listed[lead] = sorted(set(listed[lead]).difference(listed[role])) if listed[role] else listed[lead]
    if not (group[lead].role or any(listed[role] for role in listed if role != lead)):
        return None
    files = {
        role: by_stem(folders.get(role, group[lead]).path, listed.get(role, ()), roles[role].suffixes) for role in roles
    }
    images = files[lead]
    for role in (role for role in roles if not files[role].keys() <= images.keys()):
        exact = {stem: path for stem, path in files[role].items() if stem in images}
        files[role] = {
            _without(roles[role].endings, stem): path for stem, path in files[role].items() if stem not in images
        } | exact
    paired = set().union(*(files[role] for role in roles if role != lead))
    if not group[lead].role and 2 * len(paired & images.keys()) <= len(images):
        return None
    paths = {role: each.path for role, each in folders.items()}
    return Subset(root.joinpath(*group[lead].base), group[lead].below, paths, files, group[lead].key)


def _among_the_images(file_names: list[str], role: FileRole, same_stem: bool) -> list[str]:
    """Such as NAME_mask.png or, with `same_stem`, NAME.png beside NAME.jpg."""
    parts = [(stem, f".{suffix.lower()}") for stem, _, suffix in (name.rpartition(".") for name in file_names)]
    stems = {stem for stem, suffix in parts if suffix in IMAGE_SUFFIXES}
    photos = {stem for stem, suffix in parts if suffix in (".jpg", ".jpeg") and same_stem}
    return [
        name
        for name, (stem, suffix) in zip(file_names, parts, strict=True)
        if suffix in role.suffixes
        and ((stem != (own := _without(role.endings, stem)) and own in stems) or (suffix == ".png" and stem in photos))
    ]


def _without(endings: Sequence[str], stem: str) -> str:
    return next((stem[: -len(each)] for each in endings if stem.lower().endswith(each.lower())), stem)


def _without_repeats(subsets: list[Subset]) -> list[Subset]:
    """A folder that links lead to twice is read once, and not for training if it is also held out."""
    chosen: dict[Path, Subset] = {}
    for subset in sorted(subsets, key=lambda each: each.split == "train"):
        chosen.setdefault(next(iter(subset.folders.values())).resolve(), subset)
    kept = set(map(id, chosen.values()))
    return [each for each in subsets if id(each) in kept]
