"""The stereo data sets by name: what each looks like on disk, how it is split, and how it is scored."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from onecard.data.files import describe
from onecard.data.splits import hold_out
from onecard.data.stereo import metrics
from onecard.data.stereo.layouts import find_kitti, find_plain, find_scenes, sample_pair
from onecard.data.stereo.pair import Pair
from onecard.data.stereo.sceneflow import find_sceneflow, image_roots, is_test
from onecard.messages import UserError, notice, some

KITTI_TRAINING_PAIRS = 160  # the authors train on this many and validate on the rest


@dataclass(frozen=True)
class StereoSet:
    layout: str
    source: str
    score: metrics.Protocol
    best: str = "epe"
    largest: tuple[int, int] | None = None  # (height, width), where all copies of the data agree
    beyond_range: bool = False  # whether truth above the network's range counts in the loss


_PLAIN = "left/NAME.png, right/NAME.png and disparity/NAME.pfm (or .npy, or a 16-bit .png)"
_SCENE = "<scene>/{im0.png, im1.png, disp0GT.pfm, mask0nocc.png, calib.txt}"

DATA_SETS = {
    "sceneflow": StereoSet(
        "frames_cleanpass/<scene>/{left,right}/NNNN.png beside disparity/<scene>/left/NNNN.pfm",
        "Download <subset>__frames_cleanpass.tar and <subset>__disparity.tar.bz2 for FlyingThings3D, Monkaa and "
        "Driving (one subset is enough) from the Scene Flow page at lmb.informatik.uni-freiburg.de.",
        metrics.sceneflow,
        largest=(540, 960),
    ),
    "kitti2015": StereoSet(
        "training/{image_2, image_3, disp_occ_0}/NNNNNN_10.png",
        "Download data_scene_flow.zip from KITTI's stereo 2015 page at cvlibs.net.",
        metrics.kitti2015,
        best="d1_all",
        largest=(376, 1242),
        beyond_range=True,
    ),
    "kitti2012": StereoSet(
        "training/{colored_0, colored_1, disp_occ}/NNNNNN_10.png",
        "Download data_stereo_flow.zip from KITTI's stereo 2012 page at cvlibs.net.",
        metrics.kitti2012,
        best="out_3_all",
        largest=(376, 1242),
        beyond_range=True,
    ),
    "middlebury": StereoSet(
        f"MiddEval3/trainingQ/{_SCENE}",
        "Download the images and the left view's truth of MiddEval3 from vision.middlebury.edu/stereo.",
        metrics.middlebury,
    ),
    "eth3d": StereoSet(
        f"two_view_training/{_SCENE}, or the truth in two_view_training_gt/<scene>/",
        "Download the low-res two-view training data and its truth from eth3d.net.",
        metrics.middlebury,
    ),
    "folder": StereoSet(_PLAIN, f"Arrange your pairs as {_PLAIN}.", metrics.general),
    "sample": StereoSet("nothing", "It comes with scikit-image.", metrics.general, largest=(500, 741)),
}


def find_splits(name: str, root: Path, val_fraction: float | None, render_pass: str) -> dict[str, list[Pair]]:
    """The pairs that have truth, as `train` and `val`. A data set's own split stands unless a fraction is given."""
    if name == "sample":
        return {"train": [sample_pair()], "val": [sample_pair()]}
    train, val = _own_split(name, root, render_pass)
    if not train and not val:
        raise UserError(_not_found(name, root))
    train, val = _with_truth(train, name), _with_truth(val, name)
    if name.startswith("kitti") and val_fraction is None:
        train, val = train[:KITTI_TRAINING_PAIRS], train[KITTI_TRAINING_PAIRS:]
    if train and (val_fraction is not None or not val):
        if name == "sceneflow" and val_fraction is None:
            notice(f"{root} lacks FlyingThings3D's TEST scenes, so scores are not comparable with published ones.")
        train, val = hold_out(train, val_fraction)
    return {"train": train, "val": val}


def _own_split(name: str, root: Path, render_pass: str) -> tuple[list[Pair], list[Pair]]:
    if name == "sceneflow":
        pairs = find_sceneflow(root, render_pass)
        return [pair for pair in pairs if not is_test(pair)], [pair for pair in pairs if is_test(pair)]
    if name == "folder":
        sets = find_plain(root)
        val = sets.pop("val", []) if len(sets) > 1 else []
        if len(sets) > 1:
            sets.pop("test", None)  # never trained on unless it is all that there is
        return [pair for pairs in sets.values() for pair in pairs], val
    if name.startswith("kitti"):
        return find_kitti(root, name), []
    pairs = find_scenes(root)
    # The benchmarks' test scenes lie beside the training ones, without truth.
    return [pair for pair in pairs if pair.disparity or "test" not in pair.left.parent.parent.name] or pairs, []


def _with_truth(pairs: list[Pair], name: str) -> list[Pair]:
    if missing := [str(pair.left) for pair in pairs if pair.disparity is None]:
        raise UserError(
            f"There is no true disparity for {some(missing, 2)}. Add it or move those pairs away; "
            f"data.name={name} expects {DATA_SETS[name].layout}."
        )
    return pairs


def layouts_in(root: Path) -> list[str]:
    """The names of the layouts that are present below `root`."""
    if image_roots(root):
        return ["sceneflow"]
    finders: dict[str, Callable[[], object]] = {
        "kitti2015": lambda: find_kitti(root, "kitti2015") or find_kitti(root, "kitti2015", testing=True),
        "kitti2012": lambda: find_kitti(root, "kitti2012") or find_kitti(root, "kitti2012", testing=True),
        "middlebury": lambda: find_scenes(root),
        "folder": lambda: find_plain(root),
    }
    return [name for name, find in finders.items() if find()]


def _not_found(name: str, root: Path) -> str:
    lines = [f"{root} holds no {name} data.", f"  Expected: {DATA_SETS[name].layout}", f"  Found: {describe(root)}"]
    if "flyingthings3d_subset" in f"{root.name} {describe(root)}".lower():
        lines.append("FlyingThings3D_subset is a different data set.")
    if others := [other for other in layouts_in(root) if other != name]:
        lines.append(f"It does hold other stereo data: set {' or '.join(f'data.name={other}' for other in others)}.")
        if name == "sceneflow" and "kitti2015" in others:
            lines.append("(KITTI 2015's archive is called data_scene_flow.zip, but it is not Scene Flow.)")
    else:
        lines.append(DATA_SETS[name].source)
    return "\n".join(lines)
