"""`onecard predict` for segmentation: which images the arguments mean, and what is written for each."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from torch import nn

from onecard.data.images import Array, ImageFile, read_rgb
from onecard.data.results import Results, distinct, images_in
from onecard.data.segmentation.classes import Classes
from onecard.messages import log
from onecard.tasks.gscnn.config import GatedSCNNConfig
from onecard.tasks.gscnn.views import first_maps, whole_image
from onecard.trainer.task import Infer, Task

_CITYSCAPES_LABELS = re.compile(r"_gt(Fine|Coarse)_")


def overlay(photo: Array, labels: Array, classes: Classes) -> Array:
    return photo // 2 + classes.paint(labels) // 2


def edge_picture(edges: Array) -> Array:
    return np.rint(255 * edges.clip(0, 1)).astype(np.uint8)


class SegmentationPredictions(Task[GatedSCNNConfig]):
    """The methods of `GatedSCNNTask` that predict."""

    classes: Classes
    images_in_a_prediction = 1

    def predict_one(self, model: nn.Module, infer: Infer, image: ImageFile) -> Array:
        """Return each pixel's class, [H, W]."""
        return self._segment(infer, read_rgb(image, self.reading.bits))[0]

    def predict(self, model: nn.Module, infer: Infer, files: Sequence[Path], out: Path) -> list[Path]:
        images = [path for path in images_in(files) if path in files or not _CITYSCAPES_LABELS.search(path.stem)]
        classes, submission = self.classes, {}
        with Results(out) as results:
            for file, name in zip(images, distinct([each.stem for each in images]), strict=True):
                photo = read_rgb(file, self.reading.bits)
                labels, edges = self._segment(infer, photo)
                results.write(
                    f"{name}_labels.png", labels.astype(np.uint8 if len(classes) <= 256 else np.uint16), of=name
                )
                results.write(f"{name}_overlay.png", overlay(photo, labels, classes), of=name)
                results.write(f"{name}_edges.png", edge_picture(edges), of=name)
                if classes.raw_ids:
                    # In a folder of their own: the benchmark wants exactly one file that starts with a frame's name.
                    raw = np.array(classes.raw_ids, np.uint8)[labels]
                    submission[f"{name}.png"] = results.write(f"submission/{name}.png", raw)
                log.info(f"{file}: {_largest_classes(labels, classes)} -> {out / name}_*.png")
            results.submit(submission)
        return results.written

    def _segment(self, infer: Infer, photo: Array) -> tuple[Array, Array]:
        """Return a photo's labels and edges."""
        return first_maps(infer(self.collate([whole_image(photo, self.config)])))


def _largest_classes(labels: Array, classes: Classes) -> str:
    shares = np.bincount(labels.ravel()) / labels.size
    return ", ".join(f"{classes.names[i]} {shares[i]:.0%}" for i in np.argsort(-shares)[:3] if shares[i])
