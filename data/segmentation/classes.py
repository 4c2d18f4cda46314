"""Sets of classes: their names, their colours, and how the benchmarks number and group them."""

import colorsys
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onecard.data.images import Array

IGNORE = -1
MOST_CLASSES = 2**15 - 1


@dataclass(frozen=True)
class Classes:
    names: tuple[str, ...]
    colours: tuple[int, ...]  # 0xRRGGBB
    categories: tuple[str, ...] = ()  # of each class, where the benchmark groups them
    raw_ids: tuple[int, ...] = ()  # of each class in the benchmark's files and submissions, where they differ

    def __len__(self) -> int:
        return len(self.names)

    def paint(self, labels: Array) -> Array:
        """Return a label map as an RGB picture, black where it is ignored."""
        colours = np.array([*self.colours, 0])  # IGNORE indexes the last
        return (colours[:, None] >> np.array([16, 8, 0]) & 255).astype(np.uint8)[labels]


CITYSCAPES = Classes(
    *zip(
        ("road", 0x804080, "flat", 7),
        ("sidewalk", 0xF423E8, "flat", 8),
        ("building", 0x464646, "construction", 11),
        ("wall", 0x66669C, "construction", 12),
        ("fence", 0xBE9999, "construction", 13),
        ("pole", 0x999999, "object", 17),
        ("traffic light", 0xFAAA1E, "object", 19),
        ("traffic sign", 0xDCDC00, "object", 20),
        ("vegetation", 0x6B8E23, "nature", 21),
        ("terrain", 0x98FB98, "nature", 22),
        ("sky", 0x4682B4, "sky", 23),
        ("person", 0xDC143C, "human", 24),
        ("rider", 0xFF0000, "human", 25),
        ("car", 0x00008E, "vehicle", 26),
        ("truck", 0x000046, "vehicle", 27),
        ("bus", 0x003C64, "vehicle", 28),
        ("train", 0x005064, "vehicle", 31),
        ("motorcycle", 0x0000E6, "vehicle", 32),
        ("bicycle", 0x770B20, "vehicle", 33),
        strict=True,
    )
)

# The 11 usual classes, each with the colours of the original classes that it gathers. Void is black.
CAMVID_GROUPS = {
    "sky": (0x808080,),
    "building": (0x800000, 0x008040, 0x40C000, 0x400040, 0xC00080),  # with bridge, wall, tunnel, archway
    "pole": (0xC0C080, 0x000040),  # with traffic cone
    "road": (0x804080, 0x8000C0, 0xC00040),  # with both kinds of lane marking
    "pavement": (0x0000C0, 0x40C080, 0x8080C0),  # with parking block, road shoulder
    "tree": (0x808000, 0xC0C000),  # with other vegetation
    "sign": (0xC08080, 0x808040, 0x004040),  # with text, traffic light
    "fence": (0x404080,),
    "car": (0x400080, 0x4080C0, 0xC080C0, 0xC04080, 0x804040),  # with SUV, truck or bus, train, other moving
    "pedestrian": (0x404000, 0xC08040, 0x4000C0, 0x408040),  # with child, cart, animal
    "bicyclist": (0x0080C0, 0xC000C0),  # with motorcycle
}
CAMVID = Classes(tuple(CAMVID_GROUPS), tuple(colours[0] for colours in CAMVID_GROUPS.values()))


def classes_of(described: int | Sequence[str]) -> Classes:
    """Return the classes for a count or for names. A benchmark's own names bring its colours and ids."""
    names = tuple(map(str, range(described) if isinstance(described, int) else described))
    for known in (CITYSCAPES, CAMVID):
        if names == known.names:
            return known
    # Steps of the golden ratio keep neighbouring classes far apart in hue.
    shades = (colorsys.hsv_to_rgb(i * 0.618034 % 1, 0.85, (1.0, 0.75, 0.5)[i % 3]) for i in range(len(names)))
    return Classes(names, tuple(int.from_bytes(round(255 * value) for value in shade) for shade in shades))


def metric_name(name: str) -> str:
    """Return a class's name as metrics spell it, such as `traffic_light`."""
    return re.sub(r"\W+", "_", name.lower())
