"""Scene Flow, however its six archives were unpacked or renamed.

Every layout has image roots, named after a render pass, that hold `<scene>/{left,right}/NNNN.png`, and beside
each a disparity root with the same scenes. So the roots are found by name, and the scenes by shape.
"""

import re
from pathlib import Path

from onecard.data.archives.downloads import Download
from onecard.data.files import files_by_stem, find_folders, subfolder, subfolders
from onecard.data.stereo.pair import Pair
from onecard.messages import UserError

_IMAGE_ROOT = re.compile(r"(?P<prefix>.*?)(?:frames|rgb)_(?P<render>clean|final)pass(?:_webp)?", re.IGNORECASE)
_FLYING_THINGS = re.compile(r"(train|test)/[abc]/\d+")
_SITE = "lmb.informatik.uni-freiburg.de/resources/datasets/SceneFlowDatasets.en.html"
_A_SCENE = {"FlyingThings3D": "t*/a", "Monkaa": "*_x2", "Driving": "*mm_focallength"}  # by which each subset is known


def sceneflow_downloads(render_pass: str) -> tuple[Download, ...]:
    """Each subset gets a folder of its own, since all unpack into folders of the same names."""
    downloads = []
    for subset, scene in _A_SCENE.items():
        for ending, folder in (
            (f"frames_{render_pass}pass.tar", f"*{render_pass}pass*"),
            ("disparity.tar.bz2", "*disparity"),
        ):
            marks = f"{folder}/{scene}", f"{folder}/train/{scene}"
            downloads.append(Download(f"{subset.lower()}__{ending}", _SITE, marks, subset))
    return (*downloads, Download("Sampler.tar.gz", _SITE, ("rgb_*pass",), optional=True))


def image_roots(root: Path) -> dict[Path, str]:
    """Each image root below `root`, and its render pass."""

    def is_root(folder: Path) -> bool:
        return _IMAGE_ROOT.fullmatch(folder.name) is not None or "disparity" in folder.name.lower()

    roots = {}
    for folder in find_folders(root, is_root, depth=3):  # matching disparity roots keeps the search out of them
        if match := _IMAGE_ROOT.fullmatch(folder.name):
            inner = [child for child in subfolders(folder) if _IMAGE_ROOT.fullmatch(child.name)]
            roots[inner[0] if inner else folder] = match["render"].lower()
    return roots


def find_sceneflow(root: Path, render_pass: str) -> list[Pair]:
    """Every pair of one render pass, in an order that does not depend on the layout."""
    roots = image_roots(root)
    if roots and render_pass not in roots.values():
        other = next(iter(roots.values()))
        raise UserError(f"{root} has Scene Flow's {other} pass only. Set data.render_pass={other} to use it.")
    pairs: dict[str, Pair] = {}
    for images in (folder for folder, render in roots.items() if render == render_pass):
        truth_roots = _disparity_roots(images)
        for scene in find_folders(images, lambda folder: subfolder(folder, "left", "right") is not None, depth=4):
            for pair in _scene_pairs(images, scene, truth_roots):
                pairs.setdefault(pair.name, pair)
    return [pairs[name] for name in sorted(pairs)]


def is_test(pair: Pair) -> bool:
    return pair.name.startswith("test/")


def _disparity_roots(images: Path) -> list[Path]:
    found = []
    for folder in (images, images.parent):  # the parent, where each archive has a folder of its own
        if match := _IMAGE_ROOT.fullmatch(folder.name):
            prefix = match["prefix"]
            if beside := subfolder(folder.parent, f"{prefix}disparity", f"{prefix}frames_disparity", "disparity"):
                found.append(subfolder(beside, "disparity") or beside)
    if not found:
        raise UserError(
            f"{images} has no disparity folder beside it. Unpack that subset's <subset>__disparity.tar.bz2 "
            f"in {images.parent}, or move the subset away."
        )
    return found


def _scene_pairs(images: Path, scene: Path, truth_roots: list[Path]) -> list[Pair]:
    relative = scene.relative_to(images)
    truths: dict[str, Path] = {}
    for truth_root in truth_roots:
        # The sampler pack has no `left` folder for its disparities.
        truths |= files_by_stem(subfolder(truth_root / relative, "left") or truth_root / relative, {".pfm"})
    name = relative.as_posix().lower() if relative.parts else images.parent.name.lower()
    if not _FLYING_THINGS.fullmatch(name):
        name = name.removeprefix("train/")  # where GwcNet's layout puts Monkaa and Driving

    rights = files_by_stem(subfolder(scene, "right"))
    pairs = []
    for frame, left in files_by_stem(subfolder(scene, "left")).items():
        if frame not in rights:
            raise UserError(f"{left} has no right view in {scene / 'right'}. Unpack the image archive again.")
        if frame not in truths:
            missing = truth_roots[0] / relative / "left" / f"{frame}.pfm"
            raise UserError(f"{left} has no disparity: {missing} is missing. Unpack that subset's disparity archive.")
        pairs.append(Pair(f"{name}/{frame}", left, rights[frame], truths[frame]))
    return pairs
