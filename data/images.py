"""Reading, writing and normalising images. Arrays are [H, W] or [H, W, C]."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from onecard.messages import UserError

Array = NDArray[Any]

IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except FileNotFoundError as error:
        raise UserError(f"There is no file {path}. Check the path.") from error
    except Image.DecompressionBombError as error:
        raise UserError(f"{path} is too large to read ({error}). Scale it down.") from error
    except (OSError, SyntaxError, ValueError) as error:
        raise UserError(f"{path} is damaged or is not an image ({error}). Replace or remove it.") from error


def open_image(path: Path) -> Image.Image:
    """The decoded image in its own mode, turned upright as its EXIF data ask."""
    with _opened(path) as image:
        image.load()
        return ImageOps.exif_transpose(image)


def image_size(path: Path) -> tuple[int, int]:
    """The upright (height, width), from the header alone."""
    with _opened(path) as image:
        # Asking a PNG for EXIF data that its header lacks would decode the whole file.
        turned = "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (image.width, image.height) if turned else (image.height, image.width)


def is_16_bit(image: Image.Image) -> bool:
    return image.mode.startswith("I")


def read_rgb(path: Path) -> Array:
    """Any grey, palette, RGB(A), CMYK or 16-bit image as 8-bit RGB, [H, W, 3]."""
    image = open_image(path)
    if image.mode == "F":
        raise UserError(f"{path} holds floating-point values, whose range is unknown. Save it with 8 or 16 bits.")
    if is_16_bit(image):  # Pillow would clip these at 255 instead of scaling them
        image = Image.fromarray(np.rint(np.asarray(image) / 257).clip(0, 255).astype(np.uint8))
    if image.mode == "P":
        image = image.convert("RGBA")  # the one conversion that takes every kind of palette transparency
    return np.array(image.convert("RGB"))


def require_same_size(arrays: dict[Path, Array]) -> None:
    (first_path, first), *others = arrays.items()
    for path, array in others:
        if array.shape[:2] != first.shape[:2]:
            raise UserError(
                f"{path} is {array.shape[1]}x{array.shape[0]} but {first_path} is {first.shape[1]}x{first.shape[0]}. "
                "They belong together and must have one size."
            )


def write_image(path: Path, array: Array) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(array).save(path)


def normalise(rgb: Array) -> Array:
    """8-bit [H, W, 3] -> float32 [3, H, W], with ImageNet's mean and deviation."""
    return np.ascontiguousarray(((rgb / np.float32(255) - IMAGENET_MEAN) / IMAGENET_STD).transpose(2, 0, 1))


def denormalise(image: Array) -> Array:
    """The inverse of `normalise`."""
    return np.rint((image.transpose(1, 2, 0) * IMAGENET_STD + IMAGENET_MEAN) * 255).clip(0, 255).astype(np.uint8)


def resized_size(size: tuple[int, int], resize: float | list[int] | None) -> tuple[int, int]:
    """What `data.resize`, a factor or a [height, width], makes of an image's (height, width)."""
    if resize is None:
        return size
    if isinstance(resize, list):
        return resize[0], resize[1]
    return max(1, round(size[0] * resize)), max(1, round(size[1] * resize))
