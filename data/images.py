"""Reading, writing and normalising images. Arrays are [H, W] or [H, W, C]."""

import io
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from onecard.data.files import written_atomically
from onecard.messages import UserError

Array = NDArray[Any]


@dataclass(frozen=True, eq=False)
class Given:
    """An image that is in memory already."""

    name: str
    image: Image.Image

    def __str__(self) -> str:
        return self.name


ImageFile = Path | Given

IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)
MOST_PIXELS = 160_000_000
# Pillow warns from half of that, though cameras go beyond it.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)

# How the EXIF orientations that swap the sides make an array upright, after it has been transposed.
_FLIPS_AFTER_TRANSPOSING = {5: (), 6: (1,), 7: (0, 1), 8: (0,)}


@contextmanager
def opened(path: ImageFile, content: BinaryIO | None = None) -> Iterator[Image.Image]:
    try:
        with nullcontext(path.image) if isinstance(path, Given) else Image.open(content or path) as image:
            if image.height * image.width > MOST_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except FileNotFoundError as error:
        raise UserError(f"There is no file {path}. Check the path.") from error
    except Image.DecompressionBombError as error:
        raise UserError(f"{path} has more pixels than the limit of {MOST_PIXELS:,}. Scale it down.") from error
    except (OSError, SyntaxError, ValueError) as error:
        raise UserError(f"{path} is damaged or is not an image ({error}). Replace or remove it.") from error


def open_image(path: ImageFile) -> Image.Image:
    """The decoded image in its own mode, turned upright as its EXIF data ask."""
    with opened(path) as image:
        image.load()
        return ImageOps.exif_transpose(image)


def image_size(path: ImageFile) -> tuple[int, int]:
    """The upright (height, width), from the header alone."""
    with opened(path) as image:
        return (image.width, image.height) if _quarter_turn(image) else (image.height, image.width)


def _quarter_turn(image: Image.Image) -> int | None:
    """The EXIF orientation, if it swaps the sides."""
    # Asking a PNG for EXIF data that its header lacks would decode the whole file.
    orientation = image.getexif().get(ExifTags.Base.Orientation) if "exif" in image.info else None
    return orientation if orientation in _FLIPS_AFTER_TRANSPOSING else None


def turned_like(image: ImageFile, labels: Array) -> Array:
    """`labels`, turned upright with `image` if their size shows that they were drawn on its pixels as stored."""
    with opened(image) as file:
        turn, stored = _quarter_turn(file), (file.height, file.width)
    if turn is None or labels.shape[:2] != stored or stored[0] == stored[1]:
        return labels
    return np.ascontiguousarray(np.flip(labels.swapaxes(0, 1), _FLIPS_AFTER_TRANSPOSING[turn]))


def is_16_bit(image: Image.Image) -> bool:
    return image.mode.startswith("I")


def read_rgb(path: ImageFile) -> Array:
    """Any grey, palette, RGB(A), CMYK or 16-bit image as 8-bit RGB, [H, W, 3]."""
    image = open_image(path)
    if image.mode == "F":
        raise UserError(f"{path} holds floating-point values, whose range is unknown. Save it with 8 or 16 bits.")
    if is_16_bit(image):  # Pillow would clip these at 255 instead of scaling them
        image = Image.fromarray(np.rint(np.asarray(image) / 257).clip(0, 255).astype(np.uint8))
    if image.mode == "P":
        image = image.convert("RGBA")  # the one conversion that takes every kind of palette transparency
    return np.array(image.convert("RGB"))


def read_numbers(path: ImageFile, remedy: str = "Save the numbers.") -> Array:
    """The values in a grey, 16-bit or palette image, or in an RGB one whose channels agree."""
    image = open_image(path)
    stored = np.asarray(image)
    if stored.ndim == 3:
        if stored.shape[2] > 2 and (stored[..., 1:3] != stored[..., :1]).any():
            raise UserError(f"{path} is a colour picture, not a map of numbers. {remedy}")
        stored = stored[..., 0]
    if image.mode == "F" or stored.min() < 0 or stored.max() >= 2**16:
        raise UserError(f"{path} does not hold whole numbers from 0 to 65535. Save it as an 8-bit or 16-bit PNG.")
    return stored.astype(np.uint16)


def require_same_size(arrays: Mapping[Any, Array]) -> None:
    (first_path, first), *others = arrays.items()
    for path, array in others:
        if array.shape[:2] != first.shape[:2]:
            raise UserError(
                f"{path} is {array.shape[1]}x{array.shape[0]} but {first_path} is {first.shape[1]}x{first.shape[0]}. "
                "They belong together and must have one size."
                + " An EXIF tag may be turning one of them."
                * (array.shape[:2] == first.shape[1::-1])
            )


def encoded(picture: Array | Image.Image, suffix: str) -> bytes:
    buffer = io.BytesIO()
    if suffix == ".npy":
        np.save(buffer, picture)
    else:
        image = picture if isinstance(picture, Image.Image) else Image.fromarray(picture)
        image.save(buffer, Image.registered_extensions()[suffix.lower()])
    return buffer.getvalue()


def write_image(path: Path, picture: Array | Image.Image) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with written_atomically(path, durable=False) as file:
        file.write(encoded(picture, path.suffix))


def jitter_colours(rgb: Array, strength: float, rng: np.random.Generator, hue: bool = True) -> Array:
    """torchvision's ColorJitter, drawn from `rng` instead of torch's own generator."""
    from torchvision.transforms import functional as F  # slow to import

    changes, image = (F.adjust_brightness, F.adjust_contrast, F.adjust_saturation, F.adjust_hue), Image.fromarray(rgb)
    for index in rng.permutation(3 + hue) if strength else ():
        image = changes[index](image, (index < 3) + rng.uniform(-strength, strength))
    return np.array(image)


def normalise(rgb: Array) -> Array:
    """8-bit [H, W, 3] -> float32 [3, H, W], with ImageNet's mean and deviation."""
    return np.ascontiguousarray(((rgb / np.float32(255) - IMAGENET_MEAN) / IMAGENET_STD).transpose(2, 0, 1))


def denormalise(image: Array) -> Array:
    """The inverse of `normalise`."""
    return np.rint((image.transpose(1, 2, 0) * IMAGENET_STD + IMAGENET_MEAN) * 255).clip(0, 255).astype(np.uint8)


def resize(rgb: Array, size: tuple[int, int]) -> Array:
    """To (height, width) by Pillow's bilinear filter, which unlike OpenCV's averages when it shrinks."""
    return np.array(Image.fromarray(rgb).resize((size[1], size[0]), Image.Resampling.BILINEAR))


def resized_size(size: tuple[int, int], setting: float | list[int] | None) -> tuple[int, int]:
    """What `data.resize`, a factor or a [height, width], makes of an image's (height, width)."""
    if setting is None:
        return size
    if isinstance(setting, list):
        return setting[0], setting[1]
    return max(1, round(size[0] * setting)), max(1, round(size[1] * setting))
