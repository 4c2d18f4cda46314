"""`onecard predict` for segmentation: which images the arguments mean, and what is written for each."""

import re
import zipfile
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from onecard.data.files import describe, files_below
from onecard.data.images import Array, read_rgb, write_image
from onecard.data.segmentation.classes import Classes
from onecard.messages import UserError, log

# Cityscapes' label files, and what an earlier `predict` wrote.
_NOT_PHOTOS = re.compile(r"_gt(Fine|Coarse)_|_(labels|overlay|edges)$")


def overlay(photo: Array, labels: Array, classes: Classes) -> Array:
    return photo // 2 + classes.paint(labels) // 2


def edge_picture(edges: Array) -> Array:
    return np.rint(255 * edges.clip(0, 1)).astype(np.uint8)


def predict_images(
    segment: Callable[[Array], tuple[Array, Array]], classes: Classes, files: Sequence[Path], out: Path
) -> list[Path]:
    written: list[Path] = []
    submission = []
    for name, file in _named_images(files, out).items():
        photo = read_rgb(file)
        labels, edges = segment(photo)
        results = {
            out / f"{name}_labels.png": labels.astype(np.uint8 if len(classes) <= 256 else np.uint16),
            out / f"{name}_overlay.png": overlay(photo, labels, classes),
            out / f"{name}_edges.png": edge_picture(edges),
        }
        if classes.raw_ids:
            # In a folder of their own, because the benchmark wants exactly one file that starts with a frame's name.
            submission.append(out / "submission" / f"{name}.png")
            results[submission[-1]] = np.array(classes.raw_ids, np.uint8)[labels]
        for path, result in results.items():
            write_image(path, result)
        written += results
        log.info(f"{file}: {_largest_classes(labels, classes)} -> {out / name}_*.png")
    if submission:
        written.append(out / "submission.zip")
        with zipfile.ZipFile(written[-1], "w") as archive:
            for path in submission:
                archive.write(path, path.name)
    return written


def _largest_classes(labels: Array, classes: Classes) -> str:
    shares = np.bincount(labels.ravel()) / labels.size
    return ", ".join(f"{classes.names[i]} {shares[i]:.0%}" for i in np.argsort(-shares)[:3] if shares[i])


def _named_images(files: Sequence[Path], out: Path) -> dict[str, Path]:
    """Each image once, by a name that no other has."""
    images: dict[Path, None] = {}
    for file in files:
        below = files_below(file, {(out / "submission").resolve()})
        found = [path for path in below if not _NOT_PHOTOS.search(path.stem)] if file.is_dir() else [file]
        if not found:
            raise UserError(f"There is no image in {file}, which holds {describe(file)}. Give images or their folder.")
        images |= dict.fromkeys(found)
    uses = Counter(image.stem.lower() for image in images)
    return {
        image.stem if uses[image.stem.lower()] == 1 else f"{image.stem}({number})": image
        for number, image in enumerate(images, start=1)
    }
