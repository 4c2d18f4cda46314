"""KITTI, Middlebury, ETH3D, a plain folder and the built-in sample. Each finder returns [] if its layout is absent."""

import re
from collections.abc import Iterator
from importlib import resources
from pathlib import Path

from onecard.data.files import IMAGE_SUFFIXES, files_by_stem, find_folders, read_text, subfolder, the_only
from onecard.data.held_out import kept_apart
from onecard.data.pairing import FileRole, find_subsets, folders_below, names
from onecard.data.stereo.pair import Pair
from onecard.messages import UserError, notice, some

# The folders of the left view, the right view, the truth, and the truth at non-occluded pixels.
KITTI_FOLDERS = {
    "kitti2015": ("image_2", "image_3", "disp_occ_0", "disp_noc_0"),
    "kitti2012": ("colored_0", "colored_1", "disp_occ", "disp_noc"),
}
_LEFT = FileRole(("left", "left_images", "images_left"), words=("l",))
_RIGHT = FileRole(("right", "right_images", "images_right"), words=("r",))
_DISPARITY = FileRole(
    ("disparity", "disparities", *names("disp")), (), IMAGE_SUFFIXES | {".pfm", ".npy", ".npz"}, ("gt",)
)
Splits = dict[str, list[Pair]]


def matched_views(left: Path, right: Path) -> Iterator[tuple[str, Path, Path]]:
    """(name, left file, right file) for the images of two folders that share their names."""
    lefts, rights = files_by_stem(left), files_by_stem(right)
    for files, others, folder in ((lefts, rights, right), (rights, lefts, left)):
        if alone := [path.name for name, path in files.items() if name not in others]:
            raise UserError(f"{folder} lacks the other view of {some(alone)}. The two views of a pair share one name.")
    return ((name, path, rights[name]) for name, path in lefts.items())


def find_kitti(root: Path, name: str, testing: bool = False) -> list[Pair]:
    """The pairs of `training/`, or those of `testing/`, which have no truth."""
    left_name, right_name, truth_name, noc_name = KITTI_FOLDERS[name]
    found = find_folders(root, lambda folder: subfolder(folder, left_name) is not None, depth=3)
    folders = [folder for folder in found if (folder.resolve().name.lower() == "testing") == testing]
    if not (folder := the_only(folders)):
        return []
    truths, nocs, objects = (files_by_stem(subfolder(folder, each)) for each in (truth_name, noc_name, "obj_map"))
    left, right = (subfolder(folder, each) or folder / each for each in (left_name, right_name))
    return [
        Pair(frame, left_file, right_file, truths.get(frame), nocs.get(frame), objects=objects.get(frame))
        for frame, left_file, right_file in matched_views(left, right)
        if frame.endswith("_10")  # the _11 frames are there for optical flow, and have no truth
    ]


def find_scenes(root: Path) -> list[Pair]:
    """Middlebury and ETH3D: a folder for each scene, with the truth inside it or in a parallel tree."""

    def is_scene(folder: Path) -> bool:
        return bool({"im0", "disp0GT"} & files_by_stem(folder, {".png", ".pfm"}).keys())

    files: dict[tuple[str, str], dict[str, Path]] = {}
    for folder in find_folders(root, is_scene, depth=4):
        group = folder.resolve().parent.name.removesuffix("_gt")
        files.setdefault((group, folder.resolve().name), {}).update(files_by_stem(folder, {".png", ".pfm", ".txt"}))

    scenes: dict[str, Pair] = {}
    # A scene may be present at several resolutions. The smallest that has truth is used.
    for (group, name), scene in sorted(files.items(), key=lambda item: ("disp0GT" not in item[1], _rank(item[0][0]))):
        if "im0" not in scene:
            continue
        if "im1" not in scene:
            raise UserError(f"{scene['im0']} has no im1.png beside it. Unpack the scene again.")
        if name in scenes:
            notice(f"Scenes in {group} that are also in a smaller resolution are left out; set data.root to choose.")
            continue
        scenes[name] = Pair(
            name,
            scene["im0"],
            scene["im1"],
            scene.get("disp0GT") or scene.get("disp0"),
            noc_mask=scene.get("mask0nocc"),
            ndisp=_read_ndisp(scene["calib"]) if "calib" in scene else None,
        )
    return [scenes[name] for name in sorted(scenes)]


def _rank(group: str) -> int:
    return "QHF".find(group[-1:])


def _read_ndisp(calib: Path) -> int | None:
    match = re.search(r"^\s*ndisp\s*=(.*)$", read_text(calib), re.MULTILINE)
    if match and not match[1].strip().isdecimal():
        raise UserError(f"ndisp={match[1].strip()} in {calib} is not a whole number. Correct that line.")
    return int(match[1]) if match else None


def find_plain(
    root: Path, left: str | None = None, right: str | None = None, truth: str | None = None, *, split_by: str = "name"
) -> Splits:
    """Folders of left views, right views and disparities, by their usual names or the given ones."""
    roles = {"left": _LEFT.at(left), "right": _RIGHT.at(right), "disparity": _DISPARITY.at(truth)}
    splits: Splits = {}
    for subset in kept_apart(root, find_subsets(root, roles, "disparity"), split_by, ("val", "test")):
        lefts, rights, truths = (subset.files[role] for role in roles)
        if subset.below and not rights:
            continue
        subset.require("right", "right view", lefts, lefts)
        subset.require("left", "left view", rights, rights)
        prefix = "".join(f"{part}/" for part in (*subset.base.relative_to(root).parts, *subset.below))
        own = folders_below(root, subset.folders["left"], roles["left"].folders)
        splits.setdefault(subset.split, []).extend(
            Pair(prefix + stem, path, rights[stem], truths.get(stem), own_name=own + stem)
            for stem, path in lefts.items()
        )
    return splits


def sample_pair() -> Pair:
    """Middlebury 2014's motorcycle at a quarter of its size, which scikit-image ships."""
    folder = Path(str(resources.files("skimage"))) / "data"
    left, right = folder / "motorcycle_left.png", folder / "motorcycle_right.png"
    return Pair("motorcycle", left, right, folder / "motorcycle_disp.npz")
