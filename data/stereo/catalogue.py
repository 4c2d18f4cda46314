"""The stereo data sets by name: what each looks like on disk, how it is split, and how it is scored."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onecard.data.archives.downloads import Download
from onecard.data.catalogue import DataSet, not_found
from onecard.data.files import describe
from onecard.data.splits import HoldOut
from onecard.data.stereo import metrics
from onecard.data.stereo.layouts import Splits, find_kitti, find_plain, find_scenes, sample_pair
from onecard.data.stereo.sceneflow import find_sceneflow, is_test, sceneflow_downloads
from onecard.messages import UserError, notice, some

KITTI_TRAINING_PAIRS = 160  # the authors train on this many and validate on the rest


@dataclass(frozen=True)
class StereoSet(DataSet):
    score: metrics.Protocol = metrics.general
    best: str = "epe"
    beyond_range: bool = False  # whether truth above the network's range counts in the loss


_PLAIN = "left/NAME.png, right/NAME.png and disparity/NAME.pfm (or .npy, or a 16-bit .png)"
_SCENE = "<scene>/{im0.png, im1.png, disp0GT.pfm or disp0.pfm, mask0nocc.png, calib.txt}"
_KITTI = "www.cvlibs.net/datasets/kitti (after registering)"
_MIDDLEBURY, _ETH3D = "vision.middlebury.edu/stereo/submit3", "www.eth3d.net/datasets"

DATA_SETS = {
    "sceneflow": StereoSet(
        "frames_cleanpass/<scene>/{left,right}/NNNN.png beside disparity/<scene>/left/NNNN.pfm",
        "Download <subset>__frames_cleanpass.tar and <subset>__disparity.tar.bz2 for FlyingThings3D, Monkaa and "
        "Driving (one subset is enough) from the Scene Flow page at lmb.informatik.uni-freiburg.de.",
        metrics.sceneflow,
        largest=(540, 960),
        published=(35_454, 4370),
        downloads=sceneflow_downloads("clean"),
    ),
    "kitti2015": StereoSet(
        "training/{image_2, image_3, disp_occ_0}/NNNNNN_10.png",
        "Download data_scene_flow.zip from KITTI's stereo 2015 page at cvlibs.net.",
        metrics.kitti2015,
        best="d1_all",
        published=(160, 40),
        downloads=(Download("data_scene_flow.zip", _KITTI, ("disp_occ_0",)),),
        largest=(376, 1242),
        beyond_range=True,
    ),
    "kitti2012": StereoSet(
        "training/{colored_0, colored_1, disp_occ}/NNNNNN_10.png",
        "Download data_stereo_flow.zip from KITTI's stereo 2012 page at cvlibs.net.",
        metrics.kitti2012,
        best="out_3_all",
        published=(160, 34),
        downloads=(Download("data_stereo_flow.zip", _KITTI, ("disp_occ",)),),
        largest=(376, 1242),
        beyond_range=True,
    ),
    "middlebury": StereoSet(
        f"MiddEval3/trainingQ/{_SCENE}",
        "Download the images and the left view's truth of MiddEval3 from vision.middlebury.edu/stereo.",
        metrics.middlebury,
        downloads=(
            Download("MiddEval3-data-Q.zip", _MIDDLEBURY, ("im0.png",), also=("middeval3-data-[hf]",)),
            Download("MiddEval3-GT0-Q.zip", _MIDDLEBURY, ("disp0gt.pfm",), also=("middeval3-gt0-[hf]",)),
        ),
    ),
    "eth3d": StereoSet(
        f"two_view_training/{_SCENE}, or the truth in two_view_training_gt/<scene>/",
        "Download the low-res two-view training data and its truth from eth3d.net.",
        metrics.middlebury,
        downloads=(
            Download("two_view_training.7z", _ETH3D, ("im0.png",), "two_view_training"),
            Download("two_view_training_gt.7z", _ETH3D, ("disp0gt.pfm",), "two_view_training_gt"),
        ),
    ),
    "folder": StereoSet(_PLAIN),
    "sample": StereoSet(largest=(500, 741)),
}


def find_splits(name: str, root: Path, hold_out: HoldOut, render_pass: str = "clean", *folders: str | None) -> Splits:
    """`train` and `val`, which have truth, and `test` if there is one."""
    splits: Splits = {"train": [], "val": []} | _as_they_lie(name, root, render_pass, folders, hold_out.by)
    if not any(splits.values()):
        error = not_found(
            name,
            root,
            DATA_SETS,
            lambda other: other not in ("sample", "eth3d") and any(_as_they_lie(other, root).values()),
        )
        if "flyingthings3d_subset" in f"{root.name} {describe(root)}".lower():
            error = UserError(f"{error}\nFlyingThings3D_subset is a different data set.")
        if name == "sceneflow" and find_kitti(root, "kitti2015"):
            error = UserError(f"{error}\n(KITTI 2015's archive is called data_scene_flow.zip, but is not Scene Flow.)")
        raise error
    train = splits["train"]
    if missing := [str(pair.left) for pair in train + splits["val"] if pair.disparity is None]:
        raise UserError(
            f"There is no true disparity for {some(missing, 2)}. Add it or move those pairs away; "
            f"data.name={name} expects {DATA_SETS[name].layout}."
        )
    names = [pair.name for pair in train]
    if name.startswith("kitti") and hold_out.fraction is None and len(train) > KITTI_TRAINING_PAIRS:
        later = (
            names[KITTI_TRAINING_PAIRS:]
            if hold_out.by_position
            else [each for each in names if each >= f"{KITTI_TRAINING_PAIRS:06}"]
        )
        splits["train"], splits["val"] = hold_out.keep(train, names, later)
    elif hold_out.applies(train, splits["val"]) and name != "sample":
        if name == "sceneflow" and hold_out.fraction is None:
            notice(f"{root} lacks FlyingThings3D's TEST scenes, so scores are not comparable with published ones.")
        splits["train"], splits["val"] = hold_out.split(train, lambda pair: pair.own_name or pair.name)
    return splits


def _as_they_lie(
    name: str, root: Path, render_pass: str = "clean", folders: Sequence[Any] = (), split_by: str = "name"
) -> Splits:
    if name == "sample":
        return {"train": [sample_pair()], "val": [sample_pair()]}
    if name == "sceneflow":
        pairs = find_sceneflow(root, render_pass)
        return {"train": [pair for pair in pairs if not is_test(pair)], "val": list(filter(is_test, pairs))}
    if name == "folder":
        return find_plain(root, *folders, split_by=split_by)
    if name.startswith("kitti"):
        return {"train": find_kitti(root, name)}
    pairs = find_scenes(root)
    # The benchmarks' test scenes lie beside the training ones, without truth.
    return {"train": [pair for pair in pairs if pair.disparity or "test" not in pair.left.parent.parent.name] or pairs}
