"""The stereo data sets by name: what each looks like on disk, how it is split, and how it is scored."""

from dataclasses import dataclass
from functools import partial

from onecard.data.archives.downloads import Download
from onecard.data.catalogue import OWN_SPLITS, DataSet
from onecard.data.stereo import layouts, metrics

KITTI_TRAINING_PAIRS = 160  # the authors train on this many and validate on the rest
# The pairs of KITTI 2015 that the author names as his validation, in the issues of JiaRenChang/PSMNet.
AUTHORS_PAIRS = [
    f"{number:0>6}_10"
    for number in "1 3 6 20 26 35 38 41 43 44 49 60 67 70 81 84 89 97 109 119 122 123 129 130 132 134 141 144 152 158 159 165 171 174 179 182 184 186 187 196".split()  # noqa: E501, SIM905
]


@dataclass(frozen=True)
class StereoSet(DataSet):
    score: metrics.Scorer = metrics.general
    best: str = "epe"
    beyond_range: bool = False  # whether truth above the network's range counts in the loss


def authors_pairs(names: list[str]) -> dict[str, str]:
    """Return the pairs that KITTI 2015 validates on, each with the split `val`."""
    return dict.fromkeys(AUTHORS_PAIRS if len(names) > KITTI_TRAINING_PAIRS else (), "val")


def last_pairs(names: list[str]) -> dict[str, str]:
    """Return the pairs that KITTI 2012 validates on, each with the split `val`."""
    return {name: "val" for name in names if len(names) > KITTI_TRAINING_PAIRS and name >= f"{KITTI_TRAINING_PAIRS:06}"}


def sceneflow_downloads(render_pass: str) -> tuple[Download, ...]:
    """Return Scene Flow's archives. Each subset gets its own folder, since all use the same names inside."""
    downloads = [
        Download(f"{subset.lower()}__{ending}", _FREIBURG, f"{folder}/(train/)?{scene}/.*/.*", subset)
        for subset, scene in (("FlyingThings3D", "t\\w+/a"), ("Monkaa", "\\w+_x2"), ("Driving", "..mm_focallength"))
        for ending, folder in (
            (f"frames_{render_pass}pass.tar", f".*{render_pass}pass.*"),
            ("disparity.tar.bz2", ".*disparity"),
        )
    ]
    return *downloads, Download("Sampler.tar.gz", _FREIBURG)


_SCENE = "<scene>/{im0.png, im1.png, disp0GT.pfm or disp0.pfm, mask0nocc.png, calib.txt}"
_FREIBURG = "lmb.informatik.uni-freiburg.de/resources/datasets/SceneFlowDatasets.en.html"
_KITTI = "www.cvlibs.net/datasets/kitti (after registering)"
_MIDDLEBURY, _ETH3D = "vision.middlebury.edu/stereo/submit3", "www.eth3d.net/datasets"
_KITTI_EXTRAS = r"_(?!10)\d\d\.png$|(^|/)((viz_)?flow_\w+|disp_\w+_1|disp_refl\w+|image_[01]|calib\w*|devkit\w*)/"
_SCENE_EXTRAS = r"(^|/)((im1[EL]|disp[01][\w-]*|mask1\w+|cameras|images|time\w+)\.\w+$|(ambient|code|alg-\w+)/|run\w+$)"

_kitti = partial(StereoSet, extras=_KITTI_EXTRAS, largest=(376, 1242), beyond_range=True)
_scenes = partial(StereoSet, score=metrics.middlebury, find=layouts.find_scenes, extras=_SCENE_EXTRAS)

DATA_SETS = {
    "sceneflow": StereoSet(
        "frames_cleanpass/<scene>/{left,right}/NNNN.png beside disparity/<scene>/left/NNNN.pfm",
        note="One subset is enough. FlyingThings3D_subset and KITTI's data_scene_flow.zip are other data sets.",
        score=metrics.sceneflow,
        find=layouts.find_sceneflow,
        extras=r"pass\w*/(.+/)?(left|right)/\d+\.\w+$|\.pfm$|camera_data\.txt$|(motion_boundaries|Sampler)/",
        largest=(540, 960),
        published=(35_454, 4370),
        downloads=sceneflow_downloads("clean"),
    ),
    "kitti2015": _kitti(
        "training/{image_2, image_3, disp_occ_0}/NNNNNN_10.png",
        score=metrics.kitti2015,
        best="d1_all",
        find=partial(layouts.find_kitti, layouts.KITTI_2015),
        held=authors_pairs,
        published=(160, 40),
        downloads=(Download("data_scene_flow.zip", _KITTI, "disp_occ_0/.*"),),
    ),
    "kitti2012": _kitti(
        "training/{colored_0, colored_1, disp_occ}/NNNNNN_10.png",
        score=metrics.kitti2012,
        best="out_3_all",
        find=partial(layouts.find_kitti, layouts.KITTI_2012),
        held=last_pairs,
        published=(160, 34),
        downloads=(Download("data_stereo_flow.zip", _KITTI, "disp_occ/.*"),),
    ),
    "middlebury": _scenes(
        f"MiddEval3/trainingQ/{_SCENE}",
        downloads=(
            Download("MiddEval3-data-Q.zip", _MIDDLEBURY, "im0.png", also="middeval3-data-[hf]"),
            Download("MiddEval3-GT0-Q.zip", _MIDDLEBURY, "disp0gt.pfm", also="middeval3-gt0-[hf]"),
        ),
    ),
    "eth3d": _scenes(
        f"two_view_training/{_SCENE}, or the truth in two_view_training_gt/<scene>/",
        downloads=(
            Download("two_view_training.7z", _ETH3D, "im0.png", "two_view_training"),
            Download("two_view_training_gt.7z", _ETH3D, "disp0gt.pfm", "two_view_training_gt"),
        ),
    ),
    "folder": StereoSet(
        "left/NAME.png, right/NAME.png and disparity/NAME.pfm (or .npy, or a 16-bit .png)",
        find=layouts.find_own,
        steps=OWN_SPLITS,
        extras=r"right[-_/]disp|disp\w*[-_/](right|r\.)",  # the right view's disparity
    ),
    "sample": StereoSet(largest=(500, 741)),
}
