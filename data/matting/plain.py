"""Layouts in which files are matched by name: a user's own folders, stored composites, and alphamatting.com."""

from pathlib import Path

from onecard.data.files import files_by_stem, find_folders, subfolder, subfolders
from onecard.data.matting.scene import Files
from onecard.messages import UserError, some

IMAGES = ("image", "images", "merged", "original")
FOREGROUNDS = ("fg", "foreground", "foregrounds")
BACKGROUNDS = ("bg", "background", "backgrounds")
MATTES = ("alpha_copy", "alpha", "alphas", "matte", "mattes", "gt", "mask", "masks")
TRIMAPS = ("trimap", "trimaps")
MOST_BACKGROUNDS = 100  # for each foreground in an epoch, as in Composition-1k
MOST_SCORED_BACKGROUNDS = 20

_PARTS = {
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing", "test_set"),
}


def find_plain(root: Path) -> dict[str, list[Files]]:
    """The samples below `root`, as `train`, and as `val` and `test` where folders are named so."""
    parts: dict[str, list[Files]] = {}
    for folder in find_folders(root, lambda folder: subfolder(folder, *IMAGES, *FOREGROUNDS) is not None, depth=3):
        names = {name.lower() for name in folder.relative_to(root).parts}
        part = next((part for part, aliases in _PARTS.items() if names.intersection(aliases)), "train")
        if subfolder(folder, *IMAGES):
            found = stored_images(folder)
        else:
            found = _foregrounds(folder, root, MOST_BACKGROUNDS if part == "train" else MOST_SCORED_BACKGROUNDS)
        if found:
            parts.setdefault(part, []).extend(found)
    return parts


def stored_images(folder: Path) -> list[Files]:
    """A matte has its image's name, or that name without a composite's `_<number>`."""
    images, mattes, foregrounds, backgrounds, trimaps = (
        files_by_stem(subfolder(folder, *names)) for names in (IMAGES, MATTES, FOREGROUNDS, BACKGROUNDS, TRIMAPS)
    )
    owners = {stem: stem if stem in mattes else _without_number(stem) for stem in images}
    _require_partners([images[stem] for stem in images if owners[stem] not in mattes], "matte", folder / "alpha")
    if trimaps:
        _require_partners([images[stem] for stem in images if stem not in trimaps], "trimap", folder / "trimap")
    return [
        Files(mattes[owner], images[stem], foregrounds.get(owner), backgrounds.get(stem), trimaps.get(stem))
        for stem, owner in owners.items()
    ]


def _without_number(stem: str) -> str:
    rest, _, number = stem.rpartition("_")
    return rest if number.isdigit() else stem


def _foregrounds(folder: Path, root: Path, most: int) -> list[Files]:
    foregrounds, trimaps = (files_by_stem(subfolder(folder, *names)) for names in (FOREGROUNDS, TRIMAPS))
    mattes = files_by_stem(subfolder(folder, *MATTES)) or foregrounds
    _require_partners([path for stem, path in foregrounds.items() if stem not in mattes], "matte", folder / "alpha")
    backgrounds = list(files_by_stem(subfolder(folder, *BACKGROUNDS) or subfolder(root, *BACKGROUNDS)).values())
    if foregrounds and not backgrounds:
        raise UserError(f"The foregrounds in {folder} need backgrounds. Put any photographs in {root / 'bg'}.")
    each = min(most, len(backgrounds))
    return [
        Files(mattes[stem], None, path, backgrounds[(each * i + j) % len(backgrounds)], trimaps.get(stem))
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
        missing = [path for stem, path in photos.items() if stem not in truths]
        _require_partners(missing, "matte", root / f"gt_training_{size}")
        sets = [files_by_stem(folder) for folder in subfolders(trimaps)] if trimaps else []
        return [
            Files(truths[stem], path, trimap=each.get(stem)) for stem, path in photos.items() for each in sets or [{}]
        ]
    return []


def _named(root: Path, name: str) -> Path | None:
    found = next(find_folders(root, lambda folder: folder.name.lower() == name, depth=2), None)
    return found and (subfolder(found, name) or found)  # unpacking often repeats the archive's name


def _require_partners(lonely: list[Path], kind: str, folder: Path) -> None:
    if lonely:
        names = some([str(path) for path in lonely], 2)
        raise UserError(f"There is no {kind} for {names}. Put one of the same name in {folder}, or move those away.")
