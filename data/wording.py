"""Pairing files by the words in their paths, such as `room1/left.png` with `room1/left_disp.png`."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache
from os.path import commonprefix

from onecard.data.splits import split_below, split_named
from onecard.data.tree import Row, parts_of
from onecard.messages import log

Marks = tuple[Sequence[str], Collection[str]]  # the names that give a file its role, and its possible suffixes
Words = tuple[str, ...]


def words_in(name: str) -> Words:
    """Return a name's words and numbers: camera, seg, 7 and b for `CameraSeg_007b`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return tuple(word.lstrip("0") or "0" for word in re.findall(r"\d+|[^\W\d_]+", spaced))


def paired_by_words(paths: Iterable[str], roles: Mapping[str, Marks], truth: str) -> list[Row]:
    """Return each file of the first role with its partners; or nothing, unless most truths then have an image.

    Files belong together if their paths have the same words, apart from those that name a role, and those that all
    files of one role have and another role lacks. Failing that, only their split and their own names are compared.
    A file that names no other role has the first.
    """
    first = next(iter(roles))
    suffixes = {suffix for _, own in roles.values() for suffix in own}
    names = {role: [set(words_in(name)) for name in own] for role, (own, _) in roles.items()}
    marks = {word for own in names.values() for name in own for word in name}
    of_folder = cache(words_in)
    parts = {path: own for path in paths if (own := parts_of(path))[2] in suffixes}
    words = {path: of_folder(folder) + words_in(stem) for path, (folder, stem, _) in parts.items()}
    # A folder such as segmentation_data/ round it all gives no role.
    everywhere = Counter(_shared(list(words.values())))
    files = {role: list[str]() for role in roles}

    @cache
    def roles_of(own: Words) -> list[str]:
        present = set(Counter(own) - everywhere)
        return [role for role in list(roles)[1:] if any(map(present.issuperset, names[role]))] or [first]

    for path in words:
        found = roles_of(tuple(filter(marks.__contains__, words[path])))
        if len(found) == 1 and parts[path][2] in roles[found[0]][1]:  # the right view's disparity has two
            files[found[0]].append(path)

    def own_words(path: str) -> Words:
        folder, stem, _ = parts[path]
        return split_below(folder.split("/")), *(word for word in words_in(stem) if not split_named(word))

    for words_of, named in ((words.__getitem__, marks), (cache(own_words), set(filter(str.isalpha, marks)))):
        keyed = _keyed(files, words_of, named)
        pairs = keyed[truth].keys() & keyed[first]
        is_unique = all(len(keyed[each]) == len(files[each]) for each in (first, truth))
        if 2 * len(pairs) > len(keyed[truth]) and is_unique:
            log.info(f"Files are paired by their words, as {keyed[first][min(pairs)]} with {keyed[truth][min(pairs)]}.")
            folders = {parts[keyed[first][key]][0] for key in pairs}
            return [
                {role: own[key] for role, own in keyed.items() if key in own}
                for key, path in keyed[first].items()
                if parts[path][0] in folders
            ]
    return []


def _keyed(
    files: Mapping[str, list[str]], words_of: Callable[[str], Words], marks: set[str]
) -> dict[str, dict[Words, str]]:
    """Return each role's files, by the words that tell samples apart."""
    lists = [list(map(words_of, own)) for own in files.values() if own]
    dropped = {word for own in lists for word in _shared(own) if not word.isdigit()}
    dropped = dropped - _shared([[word for each in own for word in each] for own in lists]) | marks
    keyed = {}
    for role, own in files.items():
        # An ending that all have may hold digits, as _leftImg8bit does.
        ending = commonprefix([words_of(path)[::-1] for path in own]) if len(own) > 1 else ()  # noqa: RUF071
        cut = max((at + 1 for at, word in enumerate(ending) if word in dropped), default=0)
        keyed[role] = {
            tuple(word for word in words_of(path)[: -cut or None] if word not in dropped): path for path in own
        }
    return keyed


def _shared(lists: Sequence[Sequence[str]]) -> set[str]:
    """Return the words that are in every list, if there are at least two lists."""
    return set(lists[0]).intersection(*lists) if len(lists) > 1 else set()
