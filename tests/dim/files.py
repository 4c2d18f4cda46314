"""Small data sets in the real layouts."""

from pathlib import Path

import numpy as np

from onecard.data.images import write_image
from onecard.data.matting.trimaps import make_trimap
from tests.seeding import seed_of

SIZE = (40, 48)
STEMS = ["zebra (1)", "a_cat"]  # not in sorted order, as in the real lists


def photo(seed, size=SIZE):
    return np.random.default_rng(seed).integers(256, size=(*size, 3), dtype=np.uint8)


def disc(size=SIZE):
    """A matte: opaque in the middle, with a soft edge."""
    rows, columns = np.indices(size)
    radius = np.hypot(rows - size[0] / 2, columns - size[1] / 2)
    return np.rint(255 * (0.5 + (min(size) / 4 - radius) / 6).clip(0, 1)).astype(np.uint8)


def trimap(size=SIZE):
    return make_trimap(disc(size), 5, 5)


def save(path, array):
    write_image(Path(path), array)
    return Path(path)


def write_list(path, names, ending="\n"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(ending.join(names).encode())


def write_folder(root, count, size=SIZE, trimaps=False):
    for index in range(count):
        save(f"{root}/image/{index}.jpg", photo(seed_of(f"{root}/{index}"), size))
        save(f"{root}/alpha/{index}.png", disc(size))
        if trimaps:
            save(f"{root}/trimap/{index}.png", trimap(size))


def write_adobe(root):
    """Two foregrounds with five backgrounds each for training, and with two each for testing."""
    train, test = f"{root}/Combined_Dataset/Training_set", f"{root}/Combined_Dataset/Test_set"
    for index, (stem, folder) in enumerate(zip(STEMS, ("Adobe-licensed images", "Other"), strict=True)):
        save(f"{train}/{folder}/fg/{stem}.jpg", photo(index))
        save(f"{train}/{folder}/alpha/{stem}.jpg", disc())
        save(f"{test}/Adobe-licensed images/fg/{stem}.png", photo(index))
        save(f"{test}/Adobe-licensed images/alpha/{stem}.png", np.dstack([disc()] * 3))
        for number in range(2):
            save(f"{test}/Adobe-licensed images/trimaps/{stem}_{number}.png", trimap())
    coco, voc = [f"COCO_train2014_{9 - i:012}.jpg" for i in range(10)], [f"2008_{9 - i:06}.jpg" for i in range(4)]
    for folder, names in (("train2014", coco), ("VOCdevkit/VOC2012/JPEGImages", voc)):
        for index, name in enumerate(names):
            save(f"{root}/{folder}/{name}", photo(10 + index, (30, 50)))
    write_list(f"{train}/training_fg_names.txt", [f"{stem}.jpg" for stem in STEMS])
    write_list(f"{train}/training_bg_names.txt", coco)
    write_list(f"{test}/test_fg_names.txt", [f"{stem}.png" for stem in STEMS])
    write_list(f"{test}/test_bg_names.txt", voc)
    return Path(train), Path(test)
