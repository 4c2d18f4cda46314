"""Pairing files by the words in their paths, such as `room1/left.png` with `room1/left_disp.png`."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from os.path import commonprefix
from pathlib import Path

from onecard.messages import log

Marks = tuple[Sequence[str], Collection[str]]  # the names that give a file its role, and its possible suffixes


def words_in(name: str) -> tuple[str, ...]:
    """`CameraSeg_007b` has camera, seg, 7 and b."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return tuple(word.lstrip("0") or "0" for word in re.findall(r"\d+|[^\W\d_]+", spaced))


def paired_by_words(paths: Sequence[Path], roles: Mapping[str, Marks], truth: str) -> list[dict[str, Path]]:
    """Each file of the first role with its partners, by role; or nothing, unless most truths then have an image.

    Files belong together if their paths have the same words, apart from those that name a role, and those that all
    files of one role have and another role lacks. A file that names no other role has the first.
    """
    first, suffixes = next(iter(roles)), {suffix for _, own in roles.values() for suffix in own}
    names = {role: [set(words_in(name)) for name in own] for role, (own, _) in roles.items()}
    words = {path: words_in(str(path.with_suffix(""))) for path in paths if path.suffix.lower() in suffixes}
    # A folder such as segmentation_data/ round it all gives no role.
    everywhere, files = Counter(_shared(list(words.values()))), {role: list[Path]() for role in roles}
    for path in words:
        present = set(Counter(words[path]) - everywhere)
        found = [role for role in list(roles)[1:] if any(map(present.issuperset, names[role]))] or [first]
        if len(found) == 1 and path.suffix.lower() in roles[found[0]][1]:  # the right view's disparity has two
            files[found[0]].append(path)

    lists = [[words[path] for path in own] for own in files.values() if own]
    dropped = {word for own in lists for word in _shared(own) if not word.isdigit()}
    dropped -= _shared([[word for each in own for word in each] for own in lists])
    dropped |= {word for own in names.values() for name in own for word in name}
    keyed = {}
    for role, own in files.items():
        # An ending that all have may hold digits, as _leftImg8bit does.
        ending = commonprefix([words[path][::-1] for path in own]) if len(own) > 1 else ()  # noqa: RUF071
        cut = max((at + 1 for at, word in enumerate(ending) if word in dropped), default=0)
        keyed[role] = {tuple(word for word in words[path][: -cut or None] if word not in dropped): path for path in own}
    pairs = keyed[truth].keys() & keyed[first].keys()
    if 2 * len(pairs) <= len(keyed[truth]) or any(len(keyed[role]) < len(files[role]) for role in (first, truth)):
        return []
    log.info(f"Files are paired by their words, as {keyed[first][min(pairs)]} with {keyed[truth][min(pairs)]}.")
    return [{role: own[key] for role, own in keyed.items() if key in own} for key in keyed[first]]


def _shared(lists: Sequence[Sequence[str]]) -> set[str]:
    return set(lists[0]).intersection(*lists) if len(lists) > 1 else set()
