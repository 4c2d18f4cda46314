"""`onecard predict` for matting: which images and trimaps the arguments mean, and what is written for each."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from onecard.data.files import describe
from onecard.data.images import Array, ImageFile, open_image
from onecard.data.matting.plain import ROLES
from onecard.data.matting.scene import composite
from onecard.data.matting.trimaps import read_trimap, trimap_from_mask
from onecard.data.pictures import captioned, grid
from onecard.data.results import Results, distinct
from onecard.messages import UserError, log, some
from onecard.trainer.task.prediction import files_by_stem, subfolder

_USAGE = "Give IMAGE TRIMAP (two files or two folders, as often as you like), or one folder with image/ and trimap/."
_SQUARE = 16  # pixels of the chequerboard behind a cut-out


def predict_mattes(
    solve: Callable[[Path, Path], tuple[Array, Array, Array]], files: Sequence[Path], out: Path, from_masks: bool
) -> list[Path]:
    pairs = _pairs_in(files)
    with Results(out) as results:
        for pair, name in zip(pairs, distinct([image.stem for image, _ in pairs]), strict=True):
            rgb, trimap, alpha = solve(*pair)
            made = {"alpha": alpha, "cutout": np.dstack([rgb, alpha]), "preview": grid(panels(rgb, trimap, alpha), 2)}
            for kind, picture in (made | ({"trimap": trimap} if from_masks else {})).items():
                results.write(f"{name}_{kind}.png", picture, of=name)
            log.info(f"{pair[0]} -> {out / name}_alpha.png")
    return results.written


def panels(rgb: Array, trimap: Array, alpha: Array) -> list[Array]:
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


def read_guide(path: ImageFile, mask_band: int | None) -> Array:
    if mask_band:
        return trimap_from_mask(path, mask_band)
    # In a data set these would be labels without a foreground. On its own such a file is far more often a mask.
    if (image := open_image(path)).mode == "L" and image.getextrema() == (0, 1):
        raise UserError(f"{path} holds only 0 and 1, like a mask. Make a trimap of it with predict.mask_band=10.")
    return read_trimap(path)


def _pairs_in(files: Sequence[Path]) -> list[tuple[Path, Path]]:
    if len(files) == 1 and files[0].is_dir():
        images = subfolder(files[0], *ROLES["image"].folders)
        guides = subfolder(files[0], *ROLES["trimap"].folders, "mask", "masks")
        if images is None or guides is None:
            raise UserError(f"{files[0]} lacks image/ or trimap/: it holds {describe(files[0])}. {_USAGE}")
        files = [images, guides]
    if len(files) % 2:
        raise UserError(f"Matting needs a trimap or a mask for each image, and {files[-1]} has none. {_USAGE}")
    return [pair for image, guide in zip(files[::2], files[1::2], strict=True) for pair in _matched(image, guide)]


def _matched(image: Path, guide: Path) -> list[tuple[Path, Path]]:
    if not image.is_dir() and not guide.is_dir():
        return [(image, guide)]
    if not (image.is_dir() and guide.is_dir()):
        raise UserError(f"{image} and {guide} must be two files or two folders. {_USAGE}")
    images, guides = files_by_stem(image), files_by_stem(guide)
    if not images:
        raise UserError(f"There is no image in {image}, which holds {describe(image)}. {_USAGE}")
    if missing := [path.name for stem, path in images.items() if stem not in guides]:
        raise UserError(f"{guide} has no trimap for {some(missing)}. Give each the name of its image.")
    return [(path, guides[stem]) for stem, path in images.items()]
