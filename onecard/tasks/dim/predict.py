"""`onecard predict` for matting: which images and trimaps the arguments mean, and what is written for each."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from torch import nn

from onecard.data.files import describe
from onecard.data.images import Array, ImageFile, open_image, read_rgb
from onecard.data.matting.plain import ROLES
from onecard.data.matting.scene import composite
from onecard.data.matting.trimaps import read_trimap, trimap_from_mask
from onecard.data.pictures import captioned, grid
from onecard.data.results import Results, distinct
from onecard.messages import UserError, log
from onecard.tasks.dim.config import DIMConfig
from onecard.tasks.dim.samples import final_matte, whole_image
from onecard.trainer.task import Infer, Task, group_images, subfolder

_USAGE = "Give IMAGE TRIMAP (two files or two folders, as often as you like), or one folder with image/ and trimap/."
_SQUARE = 16  # pixels of the chequerboard behind a cut-out


class MattingPredictions(Task[DIMConfig]):
    """The methods of `DIMTask` that predict."""

    images_in_a_prediction = 2

    def predict_one(self, model: nn.Module, infer: Infer, image: ImageFile, trimap: ImageFile) -> Array:
        """Return the 8-bit matte, [H, W]."""
        return self._solve(infer, image, trimap)[2]

    def predict(self, model: nn.Module, infer: Infer, files: Sequence[Path], out: Path) -> list[Path]:
        pairs = _pairs_in(files)
        with Results(out) as results:
            for pair, name in zip(pairs, distinct([image.stem for image, _ in pairs]), strict=True):
                rgb, trimap, alpha = self._solve(infer, *pair)
                made = {
                    "alpha": alpha,
                    "cutout": np.dstack([rgb, alpha]),
                    "preview": grid(panels(rgb, trimap, alpha), 2),
                }
                if self.config.predict.mask_band:
                    made["trimap"] = trimap
                for kind, picture in made.items():
                    results.write(f"{name}_{kind}.png", picture, of=name)
                log.info(f"{pair[0]} -> {out / name}_alpha.png")
        return results.written

    def _solve(self, infer: Infer, image: ImageFile, guide: ImageFile) -> tuple[Array, Array, Array]:
        """Return the image, its trimap and its matte. `guide` is a trimap, or a mask to make one of."""
        rgb, band = read_rgb(image, self.reading.bits), self.config.predict.mask_band
        trimap = trimap_from_mask(guide, band) if band else _read_trimap(guide)
        trimap = self.reading.aligned(image, rgb, guide, trimap)
        outputs = infer(self.collate([whole_image(rgb, trimap, self.config.data.resize)]))
        return rgb, trimap, final_matte(outputs, trimap)


def panels(rgb: Array, trimap: Array, alpha: Array) -> list[Array]:
    """Return captioned pictures of the image, its trimap, its matte and the cut-out."""
    rows, columns = np.indices(alpha.shape) // _SQUARE
    board = np.where((rows + columns) % 2, 200, 255).astype(np.uint8)
    return [
        captioned(rgb, "image"),
        captioned(as_rgb(trimap), "trimap"),
        captioned(as_rgb(alpha), "prediction"),
        captioned(composite(rgb, as_rgb(board), alpha), "cut-out"),
    ]


def as_rgb(grey: Array) -> Array:
    return np.dstack([grey] * 3)


def _read_trimap(path: ImageFile) -> Array:
    """Read a trimap, and refuse a file that looks like a mask."""
    # In a data set these would be labels without a foreground. On its own such a file is far more often a mask.
    if (image := open_image(path)).mode == "L" and image.getextrema() == (0, 1):
        raise UserError(f"{path} holds only 0 and 1, like a mask. Make a trimap of it with predict.mask_band=10.")
    return read_trimap(path)


def _pairs_in(files: Sequence[Path]) -> list[tuple[Path, ...]]:
    """Return the images and trimaps that the command's files and folders mean."""
    if len(files) == 1 and files[0].is_dir():
        images = subfolder(files[0], *ROLES["image"].folders)
        guides = subfolder(files[0], *ROLES["trimap"].folders, "mask", "masks")
        if images is None or guides is None:
            raise UserError(f"{files[0]} lacks image/ or trimap/: it holds {describe(files[0])}. {_USAGE}")
        files = [images, guides]
    return group_images(files, 2, _USAGE)
