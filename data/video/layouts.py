"""Finding videos: a row for each frame, whose group is its video's name."""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

from onecard.data.lists import split_by_lists
from onecard.data.pairing import IMAGES, LABELS, FileRole, names, paired, plain_folder
from onecard.data.splits import split_named
from onecard.data.table import UNUSED, move
from onecard.data.tree import Row, Tree, folder_of
from onecard.data.video.video import RESOLUTIONS, videos_in
from onecard.messages import notice, some

_ROLES = {
    "image": FileRole(("jpegimages", *names("frame"), *IMAGES.folders)),
    "labels": replace(LABELS, folders=("annotations", *names("mask"), *LABELS.folders)),
}


def find_videos(tree: Tree, data: Any) -> list[Row]:
    """Return a row for each frame. Of DAVIS's resolutions the smallest is used, and of its years' lists the later."""
    rows = paired(tree, _ROLES, "labels", {"image": data.images, "labels": data.labels}, are_videos=True)
    top = tree.root.resolve().name
    for folder, own in _videos(rows).items():
        below, split = own[0]["below"], own[0]["split"]
        frames = folder.removesuffix(below)
        base = folder_of(frames[:-1])
        part = f"{top}/{base}".split("/")[-2]
        size = next((each for each in RESOLUTIONS if f"{frames}{each}/" in tree.folders), "")
        if not below.startswith(size):
            split = UNUSED
        elif data.name == "youtubevos" and part.lower().startswith("valid"):
            split = "test"  # its truth is withheld
        elif not base and split == "train":
            split = split_named(top) or split
        meta = {"meta": f"{base}meta.json"} if "meta.json" in tree.folders[base] else {}
        for row in own:
            row |= {"split": split, "group": f"{part}/{below}".split("/")[-2]} | meta
    years = (tree.find(rf"ImageSets/{year}/(train|val|test-dev)\.txt") for year in ("2017", "2016", *RESOLUTIONS))
    split_by_lists(tree, rows, next(filter(None, map(dict, years)), ()))
    return rows


def _videos(rows: list[Row]) -> dict[str, list[Row]]:
    """Return the rows that are in use, by their frames' folder."""
    videos = defaultdict(list)
    for row in rows:
        if row["split"] != UNUSED:
            videos[folder_of(row["image"])].append(row)
    return videos


def first_of_each_name(tree: Tree, rows: list[Row]) -> None:
    """Keep the first video of each name in a split, as of train/ and train_480p/. Sort the rows by video."""
    firsts: dict[tuple[str, str], str] = {}
    for folder, own in _videos(rows).items():
        if firsts.setdefault((own[0]["split"], own[0]["group"]), folder) != folder:
            move(own, UNUSED)
    rows.sort(key=lambda row: row["group"])


def name_apart(tree: Tree, rows: list[Row]) -> None:
    """Prefix videos of the same name with their folders, and sort the rows. Each is held out by its whole path."""
    videos = _videos(rows)
    uses = Counter(own[0]["group"] for own in videos.values())
    for folder, own in videos.items():
        place = "-".join(folder.split("/")[:-2]) + "@" if uses[own[0]["group"]] > 1 else ""
        for row in own:
            row |= {"group": place + row["group"], "name": plain_folder(folder, _ROLES["image"].folders)}
    rows.sort(key=lambda row: row["group"])


def move_unscored_to_test(tree: Tree, rows: list[Row]) -> None:
    """Move validation videos that have only their first masks to the test split, where they can be predicted."""
    held = videos_in(tree.root, (row for row in rows if row["split"] == "val"))
    if bare := {each.name for each in held if len(each.frames) > 2 and not each.can_be_scored()}:
        notice(
            f"{some(sorted(bare))}: with only the first masks, a video cannot be scored, so it is in the test split."
        )
        move((row for row in rows if row["group"] in bare and row["split"] == "val"), "test")
