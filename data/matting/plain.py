"""Layouts in which files are matched by name: a user's own folders, stored composites, and alphamatting.com."""

from pathlib import Path

from onecard.data import pairing
from onecard.data.files import files_by_stem, find_folders, subfolder, subfolders
from onecard.data.held_out import kept_apart
from onecard.data.matting.scene import Files
from onecard.data.pairing import FileRole, Subset, find_subsets, names
from onecard.messages import UserError, notice, some

ROLES = {
    "image": FileRole((*pairing.IMAGES.folders, "merged", "original", "original_image", "blurred_image")),
    "fg": FileRole(("fg", *names("foreground"))),
    "alpha": FileRole(
        ("alpha_copy", *names("alpha matte"), "gt", *pairing.LABELS.folders),
        ("_alpha", "_matte", *pairing.LABELS.endings),
        words=("matting", "pha", *pairing.LABELS.words),
    ),
    "bg": FileRole(("bg", *names("background"))),
    "trimap": FileRole(names("trimap"), ("_trimap",)),
}
MOST_BACKGROUNDS = 100  # for each foreground in an epoch, as in Composition-1k
MOST_SCORED_BACKGROUNDS = 20


def find_plain(
    root: Path, images: str | None = None, mattes: str | None = None, *, split_by: str = "name"
) -> dict[str, list[Files]]:
    """By split."""
    splits: dict[str, list[Files]] = {}
    roles = ROLES | {"image": ROLES["image"].at(images), "alpha": ROLES["alpha"].at(mattes)}
    subsets = find_subsets(root, roles, "alpha", leads=2)
    for subset in kept_apart(root, subsets, split_by, ("val", "valid", "validation", "test", "testing", "test_set")):
        if found := _stored_images(subset) if subset.files["image"] else _foregrounds(subset, root):
            splits.setdefault(subset.split, []).extend(found)
    return splits


def _stored_images(subset: Subset) -> list[Files]:
    """A matte has its image's name. Composites share the one that has their name without its `_<number>`."""
    images, foregrounds, mattes, backgrounds, trimaps = (subset.files[role] for role in ROLES)
    owners = {stem: stem if stem in mattes else _composite_of(stem, images) for stem in images}
    if subset.below and not any(owner in mattes for owner in owners.values()):
        return []
    subset.require("alpha", "matte", [stem for stem in images if owners[stem] not in mattes], images)
    subset.require("trimap", "trimap", images if trimaps else (), images)
    shared = [images[stem].name for stem, owner in owners.items() if stem != owner and owner not in foregrounds]
    if shared and subset.folders["image"].name.lower() != "merged":
        notice(
            f"{len(shared):,} image(s) are taken for composites, which share the matte of their name "
            f"without its number: {some(shared, 2)}."
        )
    return [
        Files(mattes[owner], images[stem], foregrounds.get(owner), backgrounds.get(stem), trimaps.get(stem))
        for stem, owner in owners.items()
    ]


def _composite_of(stem: str, images: dict[str, Path]) -> str:
    """Beside dog.jpg, dog_2.jpg is another photograph."""
    rest, _, number = stem.rpartition("_")
    return rest if number.isdigit() and rest not in images else stem


def _foregrounds(subset: Subset, root: Path) -> list[Files]:
    foregrounds, mattes, trimaps = (subset.files[role] for role in ("fg", "alpha", "trimap"))
    subset.require("alpha", "matte", foregrounds if mattes else (), foregrounds)
    shared = (files_by_stem(subfolder(each, *ROLES["bg"].folders)) for each in (subset.base, root))
    backgrounds = list((subset.files["bg"] or next(filter(None, shared), {})).values())
    if not backgrounds:
        raise UserError(f"The foregrounds in {subset.base} need backgrounds. Put any photographs in {root / 'bg'}.")
    each = min(MOST_BACKGROUNDS if subset.split == "train" else MOST_SCORED_BACKGROUNDS, len(backgrounds))
    return [
        Files(mattes.get(stem, path), None, path, backgrounds[(each * i + j) % len(backgrounds)], trimaps.get(stem))
        for i, (stem, path) in enumerate(foregrounds.items())
        for j in range(each)
    ]


def find_alphamatting(root: Path) -> list[Files]:
    """Each image with truth, once for each set of trimaps. Low resolution, unless only the other is there."""
    for size in ("lowres", "highres"):
        images, mattes, trimaps = (_named(root, f"{kind}_training_{size}") for kind in ("input", "gt", "trimap"))
        if images is None:
            continue
        photos, truths = files_by_stem(images), files_by_stem(mattes)
        if missing := [str(path) for stem, path in photos.items() if stem not in truths]:
            raise UserError(f"There is no matte for {some(missing, 2)}. Unpack gt_training_{size} in {root}.")
        sets = [files_by_stem(folder) for folder in subfolders(trimaps)] if trimaps else []
        return [
            Files(truths[stem], path, trimap=each.get(stem)) for stem, path in photos.items() for each in sets or [{}]
        ]
    return []


def _named(root: Path, name: str) -> Path | None:
    found = next(find_folders(root, lambda folder: folder.name.lower() == name, depth=2), None)
    return found and (subfolder(found, name) or found)  # unpacking often repeats the archive's name
