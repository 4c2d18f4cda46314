"""Segmenting a whole image, from one view of it or from several scaled and mirrored ones."""

from itertools import product

import torch
from torch import Tensor, nn

from onecard.data.images import Array, Size, normalise, resize_image, resized_size
from onecard.models import bilinear
from onecard.models.gscnn.canny import canny_map
from onecard.tasks.gscnn.config import GatedSCNNConfig
from onecard.trainer.task import Inputs, Sample


def _views(config: GatedSCNNConfig) -> list[tuple[float, bool]]:
    """Return each view's scale, and whether it is mirrored."""
    return list(product(config.eval.scales, (False, True) if config.eval.flip else (False,)))


def whole_image(rgb: Array, config: GatedSCNNConfig) -> Sample:
    """Return each view of an 8-bit picture, with its Canny map."""
    sample: Sample = {"photo": rgb}
    for index, (scale, mirrored) in enumerate(_views(config)):
        size = resized_size(resized_size(rgb.shape[:2], config.data.resize), scale)
        image = torch.from_numpy(normalise(resize_image(rgb, size)))
        image = image.flip(-1) if mirrored else image
        sample |= {f"image{index}": image, f"canny{index}": canny_map(image, config.model.canny)}
    return sample


def segment(model: nn.Module, inputs: Inputs, config: GatedSCNNConfig) -> tuple[Tensor, Tensor]:
    """Return the labels and the edge probability of one picture, both [1, H, W] at its own size.

    The views' class probabilities are averaged at the size that `data.resize` gives.
    """
    photo_size = inputs["photo"][0].shape[:2]
    size, views = resized_size(photo_size, config.data.resize), _views(config)

    def look(index: int, mirrored: bool) -> Tensor:
        logits, edges = model(inputs[f"image{index}"], inputs[f"canny{index}"])
        maps = torch.cat([_resized(logits, size).softmax(1), _resized(edges, size)], 1)
        return maps.flip(-1) if mirrored else maps

    total = look(0, views[0][1])
    for index, (_, mirrored) in enumerate(views[1:], start=1):
        total += look(index, mirrored)
    return _most_likely(total[:, :-1], photo_size), _resized(total[:, -1:], photo_size)[:, 0] / len(views)


def first_maps(outputs: tuple[Tensor, Tensor]) -> tuple[Array, Array]:
    """Return the labels and edges that `segment` gave, as [H, W] arrays."""
    labels, edges = outputs
    return labels[0].numpy(), edges[0].numpy()


def _most_likely(scores: Tensor, size: Size) -> Tensor:
    """Return each pixel's most likely class, at `size`.

    Scores are resized a class at a time, so that a photo that was scaled down to fit does not fill the card here.
    """
    if scores.shape[-2:] == size:
        return scores.argmax(1).to(torch.int16)
    best = _resized(scores[:, :1], size)
    labels = torch.zeros_like(best, dtype=torch.int16)
    for index in range(1, scores.shape[1]):
        score = _resized(scores[:, index : index + 1], size)
        labels, best = labels.masked_fill(score > best, index), torch.maximum(score, best)
    return labels[:, 0]


def _resized(x: Tensor, size: Size) -> Tensor:
    return x if x.shape[-2:] == size else bilinear(x, size, align_corners=False)
