"""Reading, writing and normalising images. Arrays are [H, W] or [H, W, C]."""

import io
import struct
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from onecard.data.files import written_atomically
from onecard.messages import UserError, notice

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

_T = Image.Transpose
_TURNS = dict(
    enumerate(
        (
            _T.FLIP_LEFT_RIGHT,
            _T.ROTATE_180,
            _T.FLIP_TOP_BOTTOM,
            _T.TRANSPOSE,
            _T.ROTATE_270,
            _T.TRANSVERSE,
            _T.ROTATE_90,
        ),
        2,
    )
)
# For the turns that swap the sides, the axes to flip after transposing an array.
_SWAPPING: dict[Image.Transpose | None, tuple[int, ...]] = {
    _T.TRANSPOSE: (),
    _T.ROTATE_270: (1,),
    _T.TRANSVERSE: (0, 1),
    _T.ROTATE_90: (0,),
}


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
        turn = _turn_of(image, path)
        return image if turn is None else image.transpose(turn)


def image_size(path: ImageFile) -> tuple[int, int]:
    """The upright (height, width), from the header alone."""
    with opened(path) as image:
        return image.size if _turn_of(image, path) in _SWAPPING else image.size[::-1]


def _turn_of(image: Image.Image, path: ImageFile) -> Image.Transpose | None:
    """Not `ImageOps.exif_transpose`, which writes all tags anew and fails on any that is mistyped."""
    # Asking a PNG for EXIF data that its header lacks would decode the whole file. Pillow turns a TIFF itself.
    if "exif" not in image.info or image.format == "TIFF":
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            return _TURNS.get(int(image.getexif().get(ExifTags.Base.Orientation, 1)))
    except (TypeError, ValueError, SyntaxError, struct.error):
        notice(f"{path} has an EXIF orientation that cannot be read, so it is taken to be upright.")
        return None


def turned_like(image: ImageFile, labels: Array) -> Array:
    """`labels`, turned upright with `image` if their size shows that they were drawn on its pixels as stored."""
    with opened(image) as file:
        turn, stored = _turn_of(file, image), (file.height, file.width)
    if turn not in _SWAPPING or labels.shape[:2] != stored or stored[0] == stored[1]:
        return labels
    return np.ascontiguousarray(np.flip(labels.swapaxes(0, 1), _SWAPPING[turn]))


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
        np.save(buffer, np.asarray(picture))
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
