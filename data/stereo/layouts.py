"""Finding stereo pairs: in Scene Flow, KITTI, Middlebury and ETH3D, and in a user's own folders."""

from importlib import resources
from pathlib import Path
from typing import Any

from onecard.data.files import IMAGE_SUFFIXES
from onecard.data.pairing import FileRole, names, paired
from onecard.data.stereo.pair import Pair
from onecard.data.table import UNUSED
from onecard.data.tree import IMAGE, Row, Tree, stem_of
from onecard.messages import UserError

# The folders of the left view, the right view, the truth, the truth at non-occluded pixels, and the objects.
KITTI_2015 = "image_2", "image_3", "disp_occ_0", "disp_noc_0", "obj_map"
KITTI_2012 = "colored_0", "colored_1", "disp_occ", "disp_noc"
_ROLES = {
    "left": FileRole(("left", "left_images", "images_left"), words=("l",)),
    "right": FileRole(("right", "right_images", "images_right"), words=("r",)),
    "disparity": FileRole(
        ("disparity", "disparities", *names("disp")), (), IMAGE_SUFFIXES | {".pfm", ".npy", ".npz"}, ("gt",)
    ),
}


def find_sceneflow(tree: Tree, data: Any) -> list[Row]:
    """Return every pair of one render pass, in an order that does not depend on how the archives were unpacked."""
    # GwcNet's layout has Monkaa and Driving under train/. The sampler pack has no scenes, and no `left` for its truth.
    scene = r"(?:train/(?![abc]/))?(?P<scene>.+)"
    frame = r"(?P<frame>.+)"
    images = f"(?:frames|rgb)_{data.render_pass}pass"
    views = {
        view: (
            f".*{images}(?:_webp)?/{scene}/{view}/{frame}{IMAGE}",
            f"(?P<scene>[^/]+)/{images}/{view}/{frame}{IMAGE}",
        )
        for view in ("left", "right")
    }
    truth = rf".*disparity/{scene}/left/{frame}\.pfm", rf"(?P<scene>[^/]+)/disparity(?:/left)?/{frame}\.pfm"
    rows = tree.joined(**views, disparity=truth)
    for _, other in tree.find(r".*_(?P<render>clean|final)pass.*/.*") if not rows else ():
        raise UserError(
            f"{tree.root} has Scene Flow's other pass only. Set data.render_pass={other['render'].lower()}."
        )
    for row in rows:
        row["group"] = f"{row['scene'].lower()}/{row['frame']}"
        row["split"] = "val" if row["group"].startswith("test/") else "train"
    return sorted(rows, key=lambda row: row["group"])


def find_kitti(folders: tuple[str, ...], tree: Tree, data: Any = None) -> list[Row]:
    """Return a row for each _10 frame. The _11 frames are for optical flow. Neither they nor `testing/` have truth."""
    patterns = (rf"(?P<part>[^/]*)/{folder}/(?P<group>.+_10){IMAGE}" for folder in folders)
    rows = tree.joined(**dict(zip((*_ROLES, "noc_disparity", "objects"), patterns, strict=False)))
    return [row | {"split": "test" if row["part"].lower() == "testing" else "train"} for row in rows]


def find_scenes(tree: Tree, data: Any = None) -> list[Row]:
    """Return the scenes of Middlebury or ETH3D. Each is a folder, with the truth inside it or in a parallel tree.

    Of a scene's several resolutions, the smallest that has truth is used.
    """
    scene = "(?:(?P<part>[^/]*?)(?:_gt)?/)?(?P<group>[^/]+)"
    rows = tree.joined(
        left=f"{scene}/im0.png",
        right=f"{scene}/im1.png",
        disparity=(f"{scene}/disp0GT.(?:pfm|png)", f"{scene}/disp0.(?:pfm|png)"),
        noc_mask=f"{scene}/mask0nocc.png",
        calibration=f"{scene}/calib.txt",
    )
    rows.sort(key=lambda row: (row["group"], "disparity" not in row, "QHF".find(row["part"][-1:])))
    for row, before in zip(rows, [{}, *rows], strict=False):
        is_test = "test" in row["part"] and "disparity" not in row
        row["split"] = UNUSED if row["group"] == before.get("group") else "test" if is_test else "train"
    return rows


def find_own(tree: Tree, data: Any) -> list[Row]:
    """Return the pairs in folders of left views, right views and disparities, by the usual names or the given ones."""
    rows = paired(
        tree, _ROLES, "disparity", {"left": data.images, "right": data.right_images, "disparity": data.labels}
    )
    return [row | {"result": row["key"] + stem_of(row["left"])} for row in rows]


def sample_pair() -> Pair:
    """Return Middlebury 2014's motorcycle at a quarter of its size, which scikit-image ships."""
    folder = Path(str(resources.files("skimage"))) / "data"
    left, right = folder / "motorcycle_left.png", folder / "motorcycle_right.png"
    return Pair("motorcycle", left, right, folder / "motorcycle_disp.npz")
