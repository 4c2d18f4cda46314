"""Finding the files that belong together in a user's own folders, by their names and those of their folders.

A folder's name gives its files a role, such as image or label. Two folders belong together if their paths are the same
but for that name, which covers `train/images`, `images/train`, `train_images` and any nesting below them.
Where that pairs nothing, the words in each file's whole path are tried.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from os.path import commonprefix
from typing import NamedTuple

from onecard.data.files import IMAGE_SUFFIXES
from onecard.data.splits import split_below, split_named
from onecard.data.table import leave_out, picture_of
from onecard.data.tree import Row, Tree, as_listed, folder_of, parts_of, suffix_of
from onecard.data.wording import paired_by_words


@dataclass(frozen=True)
class FileRole:
    """How the files of one column are known.

    Args:
        folders: In lower case, the preferred first. Each may be a path.
        endings: What a file's name may have beyond its image's, in lower case.
        words: Beside its folders' names, those that give a file this role anywhere in its path.
        leads: Whether such a file is a sample of its own where there are no images.
        is_shared: Whether `a_1` and `a_2` take the file called `a`, as composites do.
    """

    folders: tuple[str, ...]
    endings: tuple[str, ...] = ()
    suffixes: Collection[str] = IMAGE_SUFFIXES
    words: tuple[str, ...] = ()
    leads: bool = False
    is_shared: bool = False

    def bare(self, stem: str) -> str:
        """Return a file's stem without its ending."""
        lower = stem.lower()
        return stem[: -len(next(filter(lower.endswith, self.endings)))] if lower.endswith(self.endings) else stem


Roles = Mapping[str, FileRole]  # by column, the images' first


def names(text: str) -> tuple[str, ...]:
    """Return each word of `text` in the plural and the singular."""
    return tuple(name for word in text.split() for name in (f"{word}s", word))


IMAGES = FileRole((*names("image img jpegimage photo picture"), "img_dir", "rgb"))
LABELS = FileRole(
    (*names("label mask annotation annot segmentation"), "segmentationclass", "ann_dir", "gt", "ground_truth"),
    ("_l", *(mark + word for word in (*names("mask label"), "gt", "seg", "segmentation") for mark in "_-.")),
    words=(*names("seg ann anno lab truth"), "groundtruth"),
)


class Place(NamedTuple):
    """A folder's role, which the innermost role name in its path decides, and the rest of that path."""

    role: str | None
    rank: int  # among that role's names
    key: str  # its path without the roles' names
    below: str  # the folders inside the role's


def place_of(folder: str, roles: Roles) -> Place:
    """Return a folder's role, and the key that it shares with the folders that belong to it."""
    found, key, rest = Place(None, 2**16, "", ""), "", folder
    while rest:
        options = (
            (role, rank, match)
            for role, each in roles.items()
            for rank, name in enumerate(each.folders)
            if name in rest.lower() and (match := _role_folder(name).match(rest))
            if match.lastindex is None or split_named(match[match.lastindex].lower())
        )
        if option := next(options, None):
            role, rank, match = option
            part, rest = match[1] or match[2] or "", rest[match.end() :]
            found = Place(role, rank, "", rest)
        else:
            part, _, rest = rest.partition("/")
        key += part and f"{part.lower() if split_named(part.lower()) else part}/"
    return found._replace(key=key)


@lru_cache
def _role_folder(name: str) -> re.Pattern[str]:
    """Return the pattern for a role's name, alone or beside a word that may be a split's, as in `train_images`."""
    return re.compile(r"(?i)(?:{0}(?:[-_ ]?([a-z]+\d*))?|([a-z]+?\d*)[-_ ]?{0})/".format(re.escape(name)))


def name_of(file: str, role: FileRole = IMAGES) -> str:
    """Return what a file is held out by: its path, without the folders that only say `train` or name its role."""
    folder, stem, _ = parts_of(file)
    return plain_folder(folder, role.folders) + stem


@lru_cache
def plain_folder(folder: str, without: tuple[str, ...]) -> str:
    """Return a folder's path without the names in `without`, and without those that say `train`."""
    parts = folder.split("/")[:-1]
    return "".join(f"{part}/" for part in parts if part.lower() not in without and split_named(part) != "train")


def paired(
    tree: Tree, usual: Roles, truth: str, given: Mapping[str, str | None], are_videos: bool = False
) -> list[Row]:
    """Return a row for each image, in the order of their paths, with the files that belong to it.

    A row also has the `key` and `below` of its place.

    Args:
        truth: The role that most images must have.
        given: The folders that the user has named, by role. Those with the role's usual names are then ruled out.
        are_videos: Whether an image's own folder is a video, whose name is never a split's.
    """
    named = {role: replace(usual[role], folders=(as_listed(each).lower(),)) for role, each in given.items() if each}
    roles, first = {**usual, **named}, next(iter(usual))
    places = {folder: place_of(folder, roles) for folder in tree.folders}
    for folder in places:
        if named and not places[folder].role and place_of(folder, usual).role in named:
            tree.known.update(folder + name for name in tree.folders[folder])
    tree = tree.where(lambda file: file not in tree.known)
    rows = _by_folders(tree, roles, places)
    marks = {name: ((*role.folders, *role.words), role.suffixes) for name, role in roles.items()}
    if not any(truth in row or first not in row for row in rows) and (by_words := paired_by_words(tree, marks, truth)):
        rows = by_words
        places = {each: Place(first, 0, each, each) for each in places}

    folders = {folder_of(picture_of(row)) for row in rows}
    keys = {each: places[each].key.split("/")[: -2 if are_videos and places[each].below else -1] for each in folders}
    # A folder round the whole data set may be called anything.
    shared = len(commonprefix(list(keys.values())))  # noqa: RUF071 (of lists)
    inside = {split_named(name) for key in keys.values() for name in key[shared:]}
    start = shared * ("train" in inside and not inside.isdisjoint({"val", "test"}))
    for row in rows:
        key = keys[folder := folder_of(file := picture_of(row))]
        row |= {"split": split_below(key[start:]), "group": name_of(file, roles[first])}
        row |= {"key": "/".join([*key, ""]), "below": places[folder].below}
    order = {file: at for at, file in enumerate(tree)}
    return sorted(rows, key=lambda row: order[picture_of(row)])


def _by_folders(tree: Tree, roles: Roles, places: Mapping[str, Place]) -> list[Row]:
    """Return the rows of the folders that belong together.

    Images in a folder of no known name count only if they have a partner, or are for testing.
    """
    first, groups, rows = next(iter(roles)), dict[str, dict[str, str]](), []
    for folder, place in sorted(places.items(), key=lambda item: item[1].rank):
        if any(suffix_of(name) in roles[place.role or first].suffixes for name in tree.folders[folder]):
            groups.setdefault(place.key, {}).setdefault(place.role or first, folder)
    for key, folders in groups.items():
        named = {role: each for role, each in folders.items() if places[each].role}
        lead = next((role for role in roles if role in named and (role == first or roles[role].leads)), first)
        if lead in folders:
            is_sure = lead in named or split_below(key.split("/")) == "test"
            rows += [row for row in _joined(tree, roles, named, lead, folders[lead]) if is_sure or len(row) > 1]
    return rows


def _joined(tree: Tree, roles: Roles, folders: Mapping[str, str], lead: str, home: str) -> list[Row]:
    """Return a row for each file of the `lead` role in the folder `home`, with its partners from `folders`.

    A role without a folder may lie among the images, as NAME_mask.png. The first such role may also be NAME.png beside
    NAME.jpg.
    """

    def listed(role: str) -> dict[str, str]:
        files = (folders.get(role, home) + name for name in tree.folders[folders.get(role, home)])
        return {file: parts[1] for file in files if (parts := parts_of(file))[2] in roles[role].suffixes}

    images = listed(lead)
    files = {role: listed(role) for role in roles if role in folders and role != lead}
    stems = set(images.values())
    photos = {stem for file, stem in images.items() if re.search(r"(?i)\.jpe?g$", file)}
    for role in (role for role in roles if roles[role].endings):
        if role not in folders:
            files[role] = {
                file: stem
                for file, stem in listed(role).items()
                if stem != roles[role].bare(stem) in stems
                or (stem in photos and file.lower().endswith((".png", ".gif")))
                or (stem in stems and file not in images)
            }
            images = {file: stem for file, stem in images.items() if file not in files[role]}
        photos = set()
    rows = {stem: {lead: file} for file, stem in reversed(images.items())}
    for role, own in files.items():
        by_stem = {roles[role].bare(stem): file for file, stem in own.items() if stem not in rows}
        by_stem |= {stem: file for file, stem in reversed(own.items())}
        for stem, row in rows.items():
            rest, _, number = stem.rpartition("_")  # beside dog.jpg, dog_2.jpg is another photograph
            is_composite = roles[role].is_shared and stem not in by_stem and number.isdigit() and rest not in rows
            if partner := by_stem.get(rest if is_composite else stem):
                row[role] = partner
    return list(rows.values())


def leave_out_beside_train(tree: Tree, rows: list[Row]) -> None:
    """Leave out the folders beside one that is named for training, since they are often benchmarks."""
    keys = {row["key"] for row in rows if row["split"] == "train"}
    above = {
        key: key[: part.start()]
        for key in keys
        for part in [*re.finditer("[^/]+", key)][::-1]
        if split_named(part[0]) == "train"
    }
    beside = {key for key in keys - above.keys() if key.startswith(tuple(set(above.values())))}
    leave_out(
        [row for row in rows if row["key"] in beside],
        "a folder beside theirs is named for training. To use them, move them into it, or into val/ or test/",
    )
