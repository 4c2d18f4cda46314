"""`onecard.Predictor`: trained weights on images in Python."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from onecard.data.images import Array, Given
from onecard.messages import UserError, user_path
from onecard.trainer.device import open_device
from onecard.trainer.evaluation import evaluator_for
from onecard.trainer.setup import prepare


class Predictor:
    """Does what `onecard predict` does, within the same memory budget, and returns an array.

    Args:
        weights: A run's folder, a checkpoint, an export, or the authors' file.
        config: A preset or a YAML file. By default, the one that `weights` carries.
        overrides: `key=value` settings, as on the command line.
    """

    def __init__(
        self,
        weights: str | os.PathLike[str],
        config: str | os.PathLike[str] | None = None,
        *,
        overrides: Sequence[str] = (),
    ) -> None:
        name = None if config is None else os.fspath(config)
        setup = prepare(name, [*overrides, f"weights={os.fspath(weights)}"], "predict")
        device = open_device(setup.config.device, cudnn_benchmark=setup.config.memory.cudnn_benchmark)
        self._evaluator = evaluator_for(setup, device)

    def __call__(self, *images: Any) -> Array:
        """Return the prediction for one sample's images.

        Each is a path, a PIL image, or an array of [H, W] or [H, W, 3] in RGB order. A video is a list of them.
        """
        own = self._evaluator
        given = [_as_file(each, f"Argument {place}") for place, each in enumerate(images, 1)]
        wanted = own.task.images_per_prediction(own.model)
        if not given or wanted not in (None, len(given)):
            raise UserError(f"This network takes {wanted or 'some'} image(s), not {len(given)}.")
        return own.task.predict_one(own.model, own.infer, *given)


def _as_file(image: Any, name: str) -> Any:
    """Return an argument in a form that the image readers take. `name` stands for it in error messages."""
    if isinstance(image, str | os.PathLike):
        return user_path(os.fspath(image))
    if isinstance(image, list | tuple):
        return [_as_file(each, f"{name}[{index}]") for index, each in enumerate(image)]
    if isinstance(image, Image.Image):
        return Given(name, image)
    array = np.asarray(image.cpu() if isinstance(image, torch.Tensor) else image)
    array = array[..., 0] if array.ndim == 3 and array.shape[2] == 1 else array
    is_whole = array.dtype.kind in "iub" and array.size and 0 <= array.min() <= array.max() < 256
    if array.dtype == np.uint16 and array.ndim == 2:
        return Given(name, Image.fromarray(array))
    if not (is_whole and (array.ndim == 2 or array.shape[2:] in ((3,), (4,)))):
        raise UserError(
            f"{name} is {array.dtype} of shape {list(array.shape)}. Give a path, a PIL image, or an array of [H, W] or "
            "[H, W, 3] with whole numbers from 0 to 255."
        )
    return Given(name, Image.fromarray(array if array.dtype == bool else array.astype(np.uint8)))
