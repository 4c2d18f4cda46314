"""Small stereo data sets in the benchmarks' layouts."""

from pathlib import Path

import numpy as np

from onecard.data.images import write_image
from tests.seeding import seed_of


def write_pair(left, right, truth=None, size=(6, 12), disparity=3):
    """A texture seen with one disparity everywhere."""
    height, width = size
    texture = np.random.default_rng(seed_of(left)).integers(0, 256, (height, width + disparity, 3), np.uint8)
    write_image(Path(left), texture[:, :width])
    write_image(Path(right), texture[:, disparity:])
    if str(truth).endswith(".pfm"):
        write_image(Path(truth), np.full(size, disparity, np.float32))
    elif truth:
        write_image(Path(truth), np.full(size, 256 * disparity, np.uint16))


def write_folder(root, count, **options):
    for index in range(count):
        write_pair(f"{root}/left/{index}.png", f"{root}/right/{index}.png", f"{root}/disparity/{index}.pfm", **options)


def write_kitti(root, year, count, **options):
    left, right, truth = (
        ("image_2", "image_3", "disp_occ_0") if year == 2015 else ("colored_0", "colored_1", "disp_occ")
    )
    for index in range(count):
        name = f"{index:06}_10.png"
        write_pair(
            f"{root}/training/{left}/{name}",
            f"{root}/training/{right}/{name}",
            f"{root}/training/{truth}/{name}",
            **options,
        )
    for part, name in (("training", "000000_11.png"), ("testing", "000000_10.png"), ("testing", "000000_11.png")):
        write_pair(f"{root}/{part}/{left}/{name}", f"{root}/{part}/{right}/{name}", **options)
