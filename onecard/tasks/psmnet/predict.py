"""`onecard predict` for stereo: which pairs the arguments mean, and where each result goes."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from torch import nn

from onecard.data.files import describe
from onecard.data.images import Array, ImageFile, read_rgb, require_same_size
from onecard.data.pictures import heat_map
from onecard.data.results import Results, distinct
from onecard.data.stereo.layouts import KITTI_2012, KITTI_2015, find_kitti, find_own, find_scenes
from onecard.data.stereo.pair import PNG_STEPS, Pair
from onecard.data.table import UNUSED
from onecard.data.tree import Tree
from onecard.messages import UserError, log, notice, some
from onecard.tasks.psmnet.config import PSMNetConfig, StereoData
from onecard.tasks.psmnet.samples import restore, whole_views
from onecard.trainer.task import Infer, Task, group_images

_USAGE = "Give LEFT RIGHT (two images or two folders, as often as you like), or one data set's folder."
# The folder of a KITTI left view -> where that benchmark's submission holds the result.
_SUBMISSION_FOLDERS = {"image_2": "disp_0/", "colored_0": ""}


class StereoPredictions(Task[PSMNetConfig]):
    """The methods of `PSMNetTask` that predict."""

    images_in_a_prediction = 2

    def predict_one(self, model: nn.Module, infer: Infer, left: ImageFile, right: ImageFile) -> Array:
        """Return the left view's disparity in pixels, [H, W]."""
        require_same_size(views := {each: read_rgb(each, self.reading.bits) for each in (left, right)})
        inputs = self.collate([whole_views(views[left], views[right], self.config.data.resize)])
        return restore(inputs, infer(inputs))

    def predict(self, model: nn.Module, infer: Infer, files: Sequence[Path], out: Path) -> list[Path]:
        pairs, form, submission = _pairs_in(files), self.config.predict.format, {}
        with Results(out) as results:
            for pair, name in zip(pairs, distinct([pair.name for pair in pairs]), strict=True):
                disparity = self.predict_one(model, infer, pair.left, pair.right)
                kitti_folder = _SUBMISSION_FOLDERS.get(pair.left.parent.name)
                # Middlebury and ETH3D take PFM, and a PNG ends at 256 px.
                needs_pfm = pair.left.stem == "im0" or disparity.max() >= 2**16 / PNG_STEPS
                if kitti_folder is not None and form != "pfm":
                    file = f"{kitti_folder}{name}.png"
                    result = submission[file] = results.write(file, _as_png(name, disparity), of=name)
                elif form == "pfm" or (form == "auto" and needs_pfm):
                    result = results.write(f"{name}_disparity.pfm", disparity, of=name)
                else:
                    result = results.write(f"{name}_disparity.png", _as_png(name, disparity), of=name)
                preview = heat_map(disparity, top=max(1.0, float(np.percentile(disparity, 99))))
                results.write(f"{name}_preview.png", preview, of=name)
                log.info(f"{pair.left}: {disparity.min():.1f} to {disparity.max():.1f} px -> {result}")
            results.submit(submission)
        return results.written


def _as_png(name: str, disparity: Array) -> Array:
    """Return a disparity in KITTI's format. 0 would mean missing, so the least value is 1."""
    steps = np.floor(disparity * PNG_STEPS)
    if steps.max() >= 2**16:
        notice(f"{name} is clipped: a 16-bit PNG ends at 256 px. predict.format=pfm keeps every value.")
    return steps.clip(1, 2**16 - 1).astype(np.uint16)


def _pairs_in(files: Sequence[Path]) -> list[Pair]:
    """Return the pairs that the command's files and folders mean."""
    if len(files) == 1 and files[0].is_dir():
        pairs = _data_set(files[0])
    else:
        named = set(files)
        pairs = [
            Pair(left.resolve().parent.name if left.stem == "im0" and left in named else left.stem, left, right)
            for left, right in dict.fromkeys(group_images(files, 2, _USAGE))
            # KITTI's _11 frames are for optical flow.
            if left in named or not (left.parent.name in _SUBMISSION_FOLDERS and left.stem.endswith("_11"))
        ]
    if not pairs:
        raise UserError(f"There is no stereo pair in {files[0]}, which holds {describe(files[0])}. {_USAGE}")
    return pairs


def _data_set(root: Path) -> list[Pair]:
    """Return the pairs in a data set's folder. Of KITTI, those are the testing pairs if they are there."""
    tree = Tree.of(root)
    kitti = [row for folders in (KITTI_2015, KITTI_2012) for row in find_kitti(folders, tree)]
    rows = ([row for row in kitti if row["split"] == "test"] or kitti) + find_scenes(tree)
    rows = [row for row in rows or find_own(tree, StereoData()) if row["split"] != UNUSED]
    if alone := [row["left"] for row in rows if "right" not in row]:
        raise UserError(f"{root} lacks the right view of {some(alone)}. The two views of a pair share one name.")
    return [Pair(row.get("result", row["group"]), root / row["left"], root / row["right"]) for row in rows]
