"""What folders of identities get wrong if they are taken at their word: masks, junk, distractors and cameras."""

import re
from collections import Counter, defaultdict
from itertools import filterfalse

from onecard.data.files import spread
from onecard.data.labels import is_a_mask
from onecard.data.reid.layouts import A_CAMERA, market_name
from onecard.data.reid.people import JUNK
from onecard.data.table import UNUSED, leave_out
from onecard.data.tree import Row, Tree, folder_of, parts_of, stem_of
from onecard.data.wording import words_in
from onecard.messages import some

_JUNK = re.compile(r"0*-0*1|junk", re.IGNORECASE)
_NOBODY = re.compile(r"distractors?|unknown", re.IGNORECASE)
_MOST_KINDS = 32
_FEW = 12  # places or days. Below more folders than that, many inner ones are tracklets.
_REMEDY = "Give each person a folder, or state each image's person as its group in data.table=FILE.csv."


def leave_out_nobody(tree: Tree, rows: list[Row]) -> None:
    """Mark junk, and keep distractors in the gallery only.

    Where identity -1 is junk, as in Market-1501 and MARS, identity 0 is many different people.
    """
    identities = {row["group"] for row in rows}
    junk = set(filter(_JUNK.fullmatch, identities))
    nobody = {each for each in identities if _NOBODY.fullmatch(each) or (junk and not each.strip("0"))}
    for row in rows:
        if row["group"] in junk:
            row["group"] = JUNK
        elif row["group"] in nobody:
            row["split"] = "gallery" if row["split"] in ("test", "gallery") else UNUSED


def leave_out_masks(tree: Tree, rows: list[Row]) -> None:
    """Leave out the files that look like masks.

    Files are of one kind if their inner folder, last word and format agree. A few of each kind are opened.
    """
    kinds = defaultdict(list)
    for row in rows:
        if row["split"] != UNUSED:
            folder, stem, suffix = parts_of(row["image"])
            inner, words = folder[:-1].rpartition("/")[2], list(filter(str.isalpha, words_in(stem)))
            kinds[inner * (inner != row["group"]), *words[-1:], suffix].append(row)
    largest = sorted(kinds.values(), key=len, reverse=True)[:_MOST_KINDS]
    # One identity's own pictures may well be plain.
    shared = (own for own in largest if len({(row["group"], folder_of(row["image"])) for row in own}) > 1)
    masks = [own for own in shared if all(is_a_mask(tree.root / row["image"]) for row in spread(own, 4))]
    if masks and not all(is_a_mask(tree.root / own[0]["image"]) for own in largest):
        leave_out([row for own in masks for row in own], "they look like masks")


def question_identities(tree: Tree, rows: list[Row]) -> None:
    """Report a problem if the folders that are taken for people seem to be cameras, splits or days."""
    rows = [row for row in rows if row["split"] in ("train", "val") and f"/{row['group']}/" in f"/{row['image']}"]
    people = sorted({row["group"] for row in rows})
    inner = sorted({row.get("camera", "") for row in rows})
    named = Counter((row["group"], _person_in(stem_of(row["image"]))) for row in rows)
    within = Counter(group for (group, person), count in named.items() if person and count > 1)
    if 2 * len(cameras := list(filter(A_CAMERA.fullmatch, people))) > len(people):
        tree.problems.append(f"In {tree.root}, {some(cameras)} look like cameras, and are no people. {_REMEDY}")
    elif crowded := [group for group, count in within.items() if count > 2]:
        tree.problems.append(
            f"In {tree.root}, {crowded[0]} is taken for one person, but its files are named as those of "
            f"{within[crowded[0]]:,}. If it is a split, call it train, query or gallery. {_REMEDY}"
        )
    elif len(people) < _FEW and max(len(people), 2) < len(inner := list(filterfalse(A_CAMERA.fullmatch, inner))):
        tree.problems.append(
            f"In {tree.root}, {some(people, 2)} would be people, and the more numerous {some(inner, 2)} cameras. "
            + _REMEDY
        )


def _person_in(stem: str) -> str | None:
    found = re.match(r"(?i)(person|subject|p?id)[-_]?\d+", stem)
    return found[0] if found else market_name(stem).get("group")
