"""Layouts in which files are matched by name: a user's own folders, stored composites, and alphamatting.com."""

from collections.abc import Iterator
from itertools import cycle, islice
from typing import Any

from onecard.data import pairing
from onecard.data.pairing import FileRole, name_of, names, paired, place_of
from onecard.data.table import picture_of
from onecard.data.tree import IMAGE, Row, Tree, stem_of
from onecard.messages import UserError, notice, some

ROLES = {
    "image": FileRole((*pairing.IMAGES.folders, "merged", "original", "original_image", "blurred_image")),
    "fg": FileRole(("fg", *names("foreground"), "fgr"), leads=True, is_shared=True),
    "alpha": FileRole(
        ("alpha_copy", *names("alpha matte"), "gt", *pairing.LABELS.folders, "pha"),
        ("_alpha", "_matte", *pairing.LABELS.endings),
        words=("matting", *pairing.LABELS.words),
        is_shared=True,
    ),
    "bg": FileRole(("bg", *names("background"), "bgr")),
    "trimap": FileRole(names("trimap"), ("_trimap",)),
}
MOST_BACKGROUNDS = 100  # for each foreground in an epoch, as in Composition-1k
MOST_SCORED_BACKGROUNDS = 20


def find_own(tree: Tree, data: Any = None) -> list[Row]:
    """Return a row for each image with its matte, or for each foreground on many of the nearest backgrounds."""
    found = paired(tree, ROLES, "alpha", {"image": data.images, "alpha": data.labels} if data else {})
    places = ((place_of(folder, ROLES), folder) for folder in tree.folders)
    images = tree.images()
    photos = {
        place.key: [folder + each for each in images[folder]]
        for place, folder in places
        if place.role == "bg" and images[folder]
    }
    rows, turns, shared = [], dict[str, Iterator[str]](), []
    for row in found:
        row["group"] = name_of(row.get("alpha") or picture_of(row), ROLES["alpha"])
        if "image" in row:
            rows.append(row)
            owner = stem_of(row["image"]).rpartition("_")[0]
            if "fg" not in row and "merged" not in row["image"] and owner == stem_of(row["group"] + "."):
                shared.append(row["image"])
        elif not (backgrounds := photos.get(max(filter(row["key"].startswith, photos), default=""))):
            raise UserError(
                f"Foregrounds such as {row['fg']} need backgrounds. Put any photographs in {tree.root / 'bg'}."
            )
        else:
            most = MOST_BACKGROUNDS if row["split"] == "train" else MOST_SCORED_BACKGROUNDS
            turn = turns.setdefault(row["key"], cycle(backgrounds))  # it goes on where the last foreground stopped
            rows += [row | {"bg": each} for each in islice(turn, min(most, len(backgrounds)))]
    if shared:
        notice(
            f"{len(shared):,} image(s) are taken for composites, which share the matte of their name "
            f"without its number: {some(shared, 2)}."
        )
    return rows


def find_alphamatting(tree: Tree, data: Any) -> list[Row]:
    """Return a row for each image and each set of trimaps. High resolution is used only if there is no other."""
    size = "lowres" if tree.first("input_training_lowres/.*") else "highres"
    name = f"(?P<group>.+){IMAGE}"
    sets = sorted({each["set"] for _, each in tree.find(f"trimap_training_{size}/(?P<set>trimap.)/.*")})
    rows = [
        row | {"split": "train", "group": name_of(row.get("alpha", ""), ROLES["alpha"])}
        for each in sets or ["none"]
        for row in tree.joined(
            image=f"input_training_{size}/{name}",
            alpha=f"gt_training_{size}/{name}",
            trimap=f"trimap_training_{size}/{each}/{name}",
        )
    ]
    return sorted(rows, key=lambda row: row["image"])
