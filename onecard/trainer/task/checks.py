"""Faults that no single file shows. Each check looks at a sample, and yields what should stop a run."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np

from onecard.data import images
from onecard.data.files import spread
from onecard.data.images import Array, Reading, read_rgb
from onecard.data.splits import sources_of
from onecard.messages import UserError, notice, some

Labelled = tuple[Path, Path | None]  # an image, and its labels
_SECONDS = 1.5  # for one pass over a sample
_THUMBNAIL = 32, 32
_ALIKE = 0.9  # the correlation of a video's consecutive frames. Copies have 0.98, and other scenes below 0.6.


def sample_of(files: Sequence[Path], most: int = 24) -> Iterator[Path]:
    """Yield `most` files from all over `files`, or as many as there is time for."""
    end = time.monotonic() + _SECONDS
    return (file for at, file in enumerate(spread(files, most)) if at < 4 or time.monotonic() < end)


def depth_faults(files: Sequence[Path], bits: int | None) -> Iterator[str]:
    """Yield a fault for bands that are not read, and for 16-bit images that use other bits than `bits`."""
    tops = {}
    for file in sample_of(files):
        if file.suffix.lower() in (".tif", ".tiff") and (fault := images.unread_bands(file)):
            yield fault
            return
        with suppress(UserError):  # here and below, a faulty file is reported when its sample is read
            if (values := images.read_deep(file)) is not None:
                tops[file] = int(np.quantile(values[::2, ::2], 0.999))  # without hot pixels
    if top := max(tops.values(), default=0):
        used, file = max(8, top.bit_length()), max(tops, key=tops.__getitem__)
        found, remedy = f"16-bit images such as {file} reach about {top:,}", f"Set data.bits={used}"
        if bits is None and used <= 16 - images.DARK_BITS:
            yield f"{found}, so they would be nearly black. {remedy}; or 16, if they are that dark."
        elif used > (bits or 16) or (bits is None and used < 15):
            notice(f"{found}, so they are {'clipped' if bits else 'dark'}. {remedy} to use their whole range.")


def orientation_faults(files: Sequence[Labelled], reading: Reading) -> Iterator[str]:
    """Yield a fault if images have an EXIF turn that their labels lack, and the labels fit the other way up."""
    labels, turned, fits = dict(files), [], np.zeros(2)
    for image in sample_of([image for image in labels if labels[image]], 500):
        with suppress(UserError):
            if images.is_ambiguous(image) and images.orientation_of(labels[image] or image) == 1:
                turned.append(image)
    for image in sample_of(turned, 8):
        with suppress(UserError):
            drawn = np.asarray(images.open_image(file := labels[image] or image).convert("F"))
            slopes = _slopes(_small(read_rgb(image, reading.bits).mean(2)))
            ways = (_small(each, exact=True) for each in (drawn, images.turned_like(image, drawn, file, "stored")))
            fits += [np.mean(slopes * (_slopes(each) > 0)) / max(slopes.mean(), 1e-9) for each in ways]
    taken = reading.label_orientation or "upright"
    other = "upright" if taken == "stored" else "stored"
    fault = f"Images have an EXIF orientation that their labels lack: {some(list(map(str, turned)), 2)}."
    if fits[int(other == "stored")] > 1.5 * fits[int(taken == "stored")]:
        yield f"{fault} The labels fit the {other} image, so set data.label_orientation={other}."
    elif turned and not reading.label_orientation:
        notice(f"{fault} The labels are taken to be upright. If they are not, set data.label_orientation=stored.")


def _small(values: Array, exact: bool = False) -> Array:
    return cv2.resize(
        values.astype(np.float32), (128, 128), interpolation=cv2.INTER_NEAREST_EXACT if exact else cv2.INTER_AREA
    )


def _slopes(values: Array) -> Array:
    return cv2.morphologyEx(values, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))


def report_copies(train: Sequence[Path], held: Sequence[Path], bits: int | None) -> None:
    """Give a notice if held-out images have copies in training: by name, or turned, mirrored or brightened."""
    held = sorted(set(held).difference(train))
    sources = sources_of({file.stem for file in (*train, *held)})
    # Splits often number their files alike, so a name counts only if it is a copy's whose original is not beside it.
    originals, named = {file.stem for file in train}, {sources[file.stem]: file for file in held}
    copies = [file for file in train if sources[file.stem] in named and sources[file.stem] not in originals]
    pairs = [(named[sources[file.stem]], file) for file in copies]
    ours = {file: each for file in sample_of(held) if (each := _thumbnail(file, bits)) is not None}
    turns = np.array(
        [[np.rot90(side, turn).ravel() for side in (each, each.T) for turn in range(4)] for each in ours.values()]
    )
    for file in sample_of(train, 500) if ours and not pairs else ():
        if (theirs := _thumbnail(file, bits)) is not None and (alike := (turns @ theirs.ravel()).max(1)).max() > _ALIKE:
            pairs.append((list(ours)[alike.argmax()], file))
    if pairs:
        notice(
            f"Held-out images have copies or near copies among the training images, such as {pairs[0][0]} and "
            f"{pairs[0][1]}, so scores will flatter. Put all copies of a photograph in one split."
        )


def _thumbnail(file: Path, bits: int | None) -> Array | None:
    """Its detail, at length 1."""
    with suppress(UserError):
        grey = cv2.resize(read_rgb(file, bits or 16), _THUMBNAIL, interpolation=cv2.INTER_AREA).mean(2)
        detail = grey - cv2.GaussianBlur(grey, (0, 0), 1.5)
        return detail / np.linalg.norm(detail) if detail.std() > 1 else None
    return None
