"""Small data sets in the benchmarks' layouts."""

from pathlib import Path

import numpy as np

from onecard.data.images import write_image
from tests.seeding import seed_of

SIZE = (24, 32)


def write_scene(image, labels, values, size=SIZE, dtype=np.uint8):
    """A noisy picture, and labels that hold `values` (numbers or colours) in upright stripes."""
    write_image(Path(image), np.random.default_rng(seed_of(image)).integers(0, 256, (*size, 3), np.uint8))
    stripes = np.array(values, dtype)[np.arange(size[1]) * len(values) // size[1]]
    write_image(Path(labels), np.stack([stripes] * size[0]))
    return Path(labels)


def write_cityscapes(root, counts, images="", labels="", kind="labelIds", values=(7, 26, 0, 33), size=SIZE):
    """Return the label files."""
    return [
        write_scene(
            Path(root, images, "leftImg8bit", split, "ulm", f"ulm_{split}{i}_000019_leftImg8bit.png"),
            Path(root, labels, "gtFine", split, "ulm", f"ulm_{split}{i}_000019_gtFine_{kind}.png"),
            values,
            size,
        )
        for split, count in counts.items()
        for i in range(count)
    ]


def write_folder(root, count, values=(0, 1, 2, 255), **options):
    return [
        write_scene(Path(root, "images", f"{i}.jpg"), Path(root, "labels", f"{i}.png"), values, **options)
        for i in range(count)
    ]
