"""Reading, writing and normalising images. Arrays are [H, W] or [H, W, C]."""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from onecard.data.files import IMAGE_SUFFIXES, write_file
from onecard.messages import UserError, notice_once

Array = NDArray[Any]
Size = tuple[int, int]  # (height, width)
Resize = float | list[int] | None  # a value of data.resize


@dataclass(frozen=True, eq=False)
class Given:
    """An image that is in memory already."""

    name: str
    image: Image.Image

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Reading:
    """How to read a data set's files. Each field is a `data` key, and None if that is not set."""

    bits: int | None = None
    label_orientation: str | None = None
    disparity_scale: float | None = None

    def rgb(self, path: "ImageFile") -> Array:
        """Read a data set's image. One dark frame among many does not stop a run: the set is judged as a whole."""
        return read_rgb(path, self.bits, is_strict=False)

    def aligned(self, image: "ImageFile", pixels: Array, file: "ImageFile", labels: Array) -> Array:
        """Return `labels` the same way up as their image's `pixels`. Raise a UserError if their sizes then differ.

        Args:
            image: The file that `pixels` were read from.
            file: The file that `labels` were read from.
        """
        labels = turned_like(image, labels, file, self.label_orientation)
        require_same_size({image: pixels, file: labels})
        return labels


ImageFile = Path | Given

IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)
MOST_PIXELS = 160_000_000
# Pillow warns from half of that, though cameras go beyond it.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
_SWAPPING = 5, 6, 7, 8  # the EXIF orientations that exchange height and width
_PNG_TAIL = 2**17  # bytes. EXIF tags take at most half of that.
DARK_BITS = 4  # with so many of its bits unused, an image is nearly black


@contextmanager
def opened(path: ImageFile) -> Iterator[Image.Image]:
    """Open an image without decoding it. Reading errors in the block become a UserError that names the file."""
    try:
        with nullcontext(path.image) if isinstance(path, Given) else Image.open(path) as image:
            if image.height * image.width > MOST_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except FileNotFoundError as error:
        raise UserError(f"There is no file {path}. Check the path.") from error
    except Image.DecompressionBombError as error:
        raise UserError(f"{path} has more pixels than the limit of {MOST_PIXELS:,}. Scale it down.") from error
    except (OSError, SyntaxError, ValueError) as error:
        damaged = f"{path} is damaged or is not an image ({error}). Replace or remove it."
        raise UserError(unread_bands(path) or damaged) from error


def unread_bands(path: ImageFile) -> str | None:
    """Return a message for an animated GIF, or a TIFF whose bands or pages Pillow would misread. Otherwise None."""
    with suppress(Exception), Image.open(str(path)) as image:
        if image.format == "GIF" and getattr(image, "is_animated", False):
            return f"{path} has several pages, of which only the first would be read. Save each as a file."
    with suppress(Exception), tifffile.TiffFile(str(path)) as file:  # any other file fails in its own way
        page, series = file.pages.first, file.series[0]
        pages = sum(each.shape == page.shape for each in file.pages)  # a smaller one is a preview
        bands, depth = pages * page.samplesperpixel, page.bitspersample
        is_usual = page.photometric != tifffile.PHOTOMETRIC.MINISBLACK and depth <= 16 and bands <= 4 and pages == 1
        if bands > 1 and (not is_usual or (page.planarconfig == tifffile.PLANARCONFIG.SEPARATE and depth > 8)):
            return (
                f"{path} is a TIFF of {bands} bands of {series.dtype}, on {pages} page(s), which is not read. Save one "
                "band as grey, or three as interleaved RGB, in 8 or 16 bits."
            )
    return None


def open_image(path: ImageFile) -> Image.Image:
    """Return the decoded image in its own mode, turned upright by its EXIF orientation."""
    with opened(path) as image:
        image.load()  # which turns a TIFF, and removes its tag
        if image.format == "GIF" and not np.ptp(np.asarray(image.convert("RGB")), axis=2).any():
            return image.convert("LA" if image.has_transparency_data else "L")  # its writer has renumbered the greys
        return _turned(image, _orientation(image))


def image_size(path: ImageFile) -> Size:
    """Return the upright (height, width), without decoding the image if that can be helped."""
    with opened(path) as image:
        return image.size if _orientation(image) in _SWAPPING and image.format != "TIFF" else image.size[::-1]


def orientation_of(path: ImageFile) -> int:
    """Return the EXIF orientation: 1 for upright, and 2 to 8 for a turn or a mirror image."""
    if isinstance(path, Path) and path.suffix.lower() not in IMAGE_SUFFIXES:
        return 1
    with opened(path) as image:
        return _orientation(image)


def _orientation(image: Image.Image) -> int:
    if image.format == "PNG" and "exif" not in image.info and (file := getattr(image, "fp", None)):
        file.seek(max(0, file.seek(0, io.SEEK_END) - _PNG_TAIL))  # its tags may also follow its pixels
        if b"eXIf" in file.read():
            image.load()
    if "exif" in image.info or image.format == "TIFF":  # asking any other PNG would decode it for nothing
        with warnings.catch_warnings(action="ignore"), suppress(Exception):  # as viewers do, with a tag that is broken
            return tag if 1 < (tag := int(image.getexif()[ExifTags.Base.Orientation])) <= 8 else 1
    return 1


def _turned(image: Image.Image, orientation: int) -> Image.Image:
    if orientation == 1:
        return image
    bare = image.copy()
    bare.info.pop("exif", None)  # Pillow would write all tags anew, and fail on any that is mistyped
    bare.getexif()[ExifTags.Base.Orientation] = orientation
    return ImageOps.exif_transpose(bare)


def turned_like(image: ImageFile, labels: Array, file: ImageFile, label_orientation: str | None = None) -> Array:
    """Return `labels`, read from `file`, turned upright with `image` if they were drawn on its pixels as stored.

    After a quarter turn, their size shows whether they were. For a square image or any other turn, `label_orientation`
    decides.
    """
    if (orientation := orientation_of(image)) == 1 or orientation_of(file) != 1:
        return labels
    is_stored = label_orientation == "stored" if is_ambiguous(image) else labels.shape[:2] == image_size(image)[::-1]
    return np.asarray(_turned(Image.fromarray(labels), orientation)).astype(labels.dtype) if is_stored else labels


def is_ambiguous(image: ImageFile) -> bool:
    """Return whether an image has an EXIF turn that does not change its size."""
    return (turn := orientation_of(image)) != 1 and (turn not in _SWAPPING or len(set(image_size(image))) == 1)


def is_16_bit(image: Image.Image) -> bool:
    return image.mode.startswith("I")


def read_deep(path: ImageFile) -> Array | None:
    """Return the upright values of a 16-bit image, [H, W] or [H, W, 3]. None for any other image."""
    with opened(path) as image:
        if is_16_bit(image):
            return np.asarray(open_image(path))
        if isinstance(path, Given) or ";16" not in str(getattr(image, "tile", "")):
            return None
    # Of colours, Pillow keeps only the high byte.
    values = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR)
    return values[..., ::-1] if values is not None and values.dtype == np.uint16 else None


def read_rgb(path: ImageFile, bits: int | None = None, is_strict: bool = True) -> Array:
    """Read a grey, palette, RGB(A), CMYK or 16-bit image as 8-bit RGB, [H, W, 3].

    Of 16 bits, the low `bits` are used. With `is_strict`, a file is refused if it would come out black, or if some of
    its pages would be dropped.
    """
    image = open_image(path)
    if is_strict and (fault := unread_bands(path)):
        raise UserError(fault)
    if image.mode == "F":
        raise UserError(f"{path} holds floating-point values, whose range is unknown. Save it with 8 or 16 bits.")
    if (is_16_bit(image) or (bits or 16) < 16) and (deep := read_deep(path)) is not None:
        image = Image.fromarray(np.rint(deep / ((2 ** (bits or 16) - 1) / 255)).clip(0, 255).astype(np.uint8))
    if image.mode == "P":
        image = image.convert("RGBA")  # the one conversion that takes every kind of palette transparency
    rgb = np.array(image.convert("RGB"))
    if bits is None and rgb.max() <= 256 >> DARK_BITS and (deep := read_deep(path)) is not None and deep.any():
        if is_strict:
            used = max(8, int(deep.max()).bit_length())
            raise UserError(
                f"{path} has 16 bits but reaches only {deep.max():,}, so it would be black. Set data.bits={used}."
            )
        notice_once(f"A 16-bit image below {Path(str(path)).absolute().parent.parent} is nearly black. Set data.bits.")
    return rgb


def require_same_size(arrays: Mapping[Any, Array]) -> None:
    """Raise a UserError unless all arrays have the same height and width. The keys are their files."""
    (first_path, first), *others = arrays.items()
    for path, array in others:
        if array.shape[:2] != first.shape[:2]:
            raise UserError(
                f"{path} is {array.shape[1]}x{array.shape[0]} but {first_path} is {first.shape[1]}x{first.shape[0]}. "
                "They belong together and must have one size."
                + " Is one turned by an EXIF tag?"
                * (array.shape[:2] == first.shape[1::-1])
            )


def encoded(picture: Array | Image.Image, suffix: str) -> bytes:
    """Return the bytes of an image file or a .npy file, in the format that `suffix` names."""
    buffer = io.BytesIO()
    if suffix == ".npy":
        np.save(buffer, np.asarray(picture))
    else:
        image = picture if isinstance(picture, Image.Image) else Image.fromarray(picture)
        image.save(buffer, Image.registered_extensions()[suffix.lower()])
    return buffer.getvalue()


def write_image(path: Path, picture: Array | Image.Image) -> None:
    write_file(path, encoded(picture, path.suffix), durable=False)


def jitter_colours(rgb: Array, strength: float, rng: np.random.Generator, hue: bool = True) -> Array:
    """Apply torchvision's ColorJitter, with random numbers from `rng` instead of torch's generator."""
    from torchvision.transforms import functional as F  # slow to import

    changes = (F.adjust_brightness, F.adjust_contrast, F.adjust_saturation, F.adjust_hue)
    image = Image.fromarray(rgb)
    for index in rng.permutation(3 + hue) if strength else ():
        image = changes[index](image, (index < 3) + rng.uniform(-strength, strength))
    return np.array(image)


def normalise(rgb: Array) -> Array:
    """Convert 8-bit [H, W, 3] to float32 [3, H, W], with ImageNet's mean and standard deviation."""
    return np.ascontiguousarray(((rgb / np.float32(255) - IMAGENET_MEAN) / IMAGENET_STD).transpose(2, 0, 1))


def denormalise(image: Array) -> Array:
    """Convert the result of `normalise` back to 8-bit [H, W, 3]."""
    return np.rint((image.transpose(1, 2, 0) * IMAGENET_STD + IMAGENET_MEAN) * 255).clip(0, 255).astype(np.uint8)


def resize(image: Array, size: Size, how: Image.Resampling = Image.Resampling.BILINEAR) -> Array:
    """Resize to (height, width) with one of Pillow's filters, which unlike OpenCV's average when they shrink."""
    return np.array(Image.fromarray(image).resize(size[::-1], how))


resize_image = partial(resize, how=Image.Resampling.BICUBIC)
resize_ids = partial(resize, how=Image.Resampling.NEAREST)


def random_window(size: Sequence[int], crop: Sequence[int], rng: np.random.Generator) -> tuple[slice, slice]:
    """Return the rows and columns of a uniformly placed crop. A side that is shorter than the crop's is taken whole."""
    top, left = (int(rng.integers(max(0, side - length) + 1)) for side, length in zip(size, crop, strict=True))
    return slice(top, top + crop[0]), slice(left, left + crop[1])


def resized_size(size: Size, setting: Resize) -> Size:
    """Return an image's (height, width) after `data.resize`, which is a factor or a [height, width]."""
    if setting is None:
        return size
    if isinstance(setting, list):
        return setting[0], setting[1]
    return max(1, round(size[0] * setting)), max(1, round(size[1] * setting))
