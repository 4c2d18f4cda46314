"""Faults that no single file shows. Each check looks at a fixed number of files, and yields what should stop a run."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np

from onecard.config.schema import DataConfig
from onecard.data import images
from onecard.data.files import spread
from onecard.data.images import Array, Reading
from onecard.data.splits import sources_of
from onecard.data.table import Table
from onecard.data.tree import Row
from onecard.messages import UserError, notice, some
from onecard.trainer.task.remembering import remembered

Labelled = tuple[Path, Path | None]  # an image, and its labels
_THUMBNAIL, _RIM = 32, 6  # its side, and what is then cut from each edge
_ALIKE = 0.8  # the correlation of thumbnails. Copies and a video's next frames have 0.95, and other scenes below 0.5.


def page_faults(table: Table) -> Iterator[str]:
    """Yield a fault if any file has pages or bands that would not be read."""
    files = (table.root / file for file in sorted(table.used()) if file.lower().endswith((".tif", ".tiff", ".gif")))
    yield from list(filter(None, remembered(images.unread_bands, table.root, files).values()))[:1]


def depth_faults(files: Sequence[Path], bits: int | None) -> Iterator[str]:
    """Yield a fault for 16-bit images that use other bits than `bits`."""
    tops = {}
    for file in spread(files):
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
    labels = {image: file for image, file in dict(files).items() if file}
    turned, fits = [], np.zeros(2)  # how well the labels fit the upright image, and the stored one
    for image in spread(list(labels), 500):
        with suppress(UserError):
            if images.is_ambiguous(image) and images.orientation_of(labels[image]) == 1:
                turned.append(image)
    for image in spread(turned, 8):
        with suppress(UserError):
            drawn = np.asarray(images.open_image(file := labels[image]).convert("F"))
            slopes = _slopes(_small(reading.rgb(image).mean(2)))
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
    """Resize to 128 x 128, with `exact` by nearest neighbour."""
    return cv2.resize(
        values.astype(np.float32), (128, 128), interpolation=cv2.INTER_NEAREST_EXACT if exact else cv2.INTER_AREA
    )


def _slopes(values: Array) -> Array:
    """Return the range of the values in each pixel's 3 x 3 neighbourhood."""
    return cv2.morphologyEx(values, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))


def report_padding(files: Sequence[Path], data: DataConfig) -> None:
    """Give advice if most of a training crop is padding."""
    with suppress(UserError):
        sizes = [images.resized_size(images.image_size(file), data.resize) for file in spread(files, 8)] or [
            data.crop_size
        ]
        height, width = np.minimum(np.median(sizes, 0), data.crop).astype(int).tolist()
        if (filled := height * width / np.prod(data.crop)) < 0.5:
            notice(
                f"The pictures fill only {filled:.0%} of a crop, and the rest is padding, which costs time and shifts "
                f"BatchNorm's statistics. Bring data.crop towards [{height},{width}], or enlarge them with data.resize."
            )


def report_one_mask(rows: Sequence[Row], column: str, root: Path) -> None:
    """Give a notice if unrelated pictures have all but the same labels, as they have the same field of view."""
    files, maps = spread(list({row["group"]: row[column] for row in rows if column in row}.values()), 12), []
    for file in files:
        with suppress(UserError):
            maps.append(_small(np.asarray(images.open_image(root / file).convert("F")), exact=True))
    # Masks that are nearly empty agree too, so only what is not their commonest value is compared.
    own = np.array(maps) != np.median(maps) if len(maps) > 3 else np.zeros(0, bool)
    if own.any() and (np.array(maps) == np.median(maps, 0))[own | own.any(0)].mean() > 0.9:
        notice(
            f"The labels of different pictures are all but the same, as are {root / files[0]} and {root / files[-1]}. "
            "If they mark a field of view or a frame, name the folder of the real ones as data.labels=FOLDER."
        )


def report_copies(root: Path, train: Sequence[Path], held: Sequence[Path]) -> None:
    """Give a notice if held-out images have near copies in training: by name, or turned, mirrored or brightened."""
    held = sorted(set(held).difference(train))
    stems = {file: file.stem for file in (*train, *held)}
    sources = sources_of(set(stems.values()))
    # Splits often number their files alike, so a name counts only if it is a copy's whose original is not beside it.
    named = {sources[stems[file]]: file for file in held}
    named = {source: named[source] for source in named.keys() - map(stems.get, train)}
    pairs = [(named[source], file) for file in train if (source := sources[stems[file]]) in named]
    if held and not pairs:
        ours, theirs = _thumbnails(root, spread(held)), _thumbnails(root, spread(train, 200))
        for file, each in ours.items():
            turns = np.array([np.rot90(side, turn) for side in (each, each.T) for turn in range(4)])
            pairs += [(file, other) for other in theirs if np.tensordot(turns, theirs[other]).max() > _ALIKE]
    if pairs:
        notice(
            f"Held-out images have copies or near copies among the training images, such as {pairs[0][0]} and "
            f"{pairs[0][1]}, so scores will flatter. Put all copies of a photograph in one split."
        )


def _thumbnails(root: Path, files: Sequence[Path]) -> dict[Path, Array]:
    """Return the thumbnail of each file that has one."""
    return {file: np.array(each, np.float32) for file, each in remembered(_thumbnail, root, files).items() if each}


def _thumbnail(file: Path) -> list[list[float]] | None:
    """Return the detail in an image's middle, scaled to a norm of 1. None if the image is flat or cannot be read.

    The rim is cut off because a frame that all images share, as those of retinas do, would make them all alike.
    """
    with suppress(UserError):
        grey = cv2.resize(Reading(16).rgb(file), (_THUMBNAIL, _THUMBNAIL), interpolation=cv2.INTER_AREA).mean(2)
        detail = (grey - cv2.GaussianBlur(grey, (0, 0), 1.5))[_RIM:-_RIM, _RIM:-_RIM]
        if detail.std() > 0.5:
            squashed = np.tanh(detail / max(np.median(np.abs(detail)), 0.5))
            return (squashed / np.linalg.norm(squashed)).tolist()
    return None
