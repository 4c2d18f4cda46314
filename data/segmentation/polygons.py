"""Labels that annotation tools export as shapes: COCO's one file for many images, and labelme's file for each."""

import base64
import io
import math
from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from itertools import chain
from os.path import commonprefix
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np
from PIL import Image, ImageDraw
from pycocotools import mask as coco

from onecard.data.files import holding, read_json
from onecard.data.images import MOST_PIXELS, Array, Size
from onecard.data.lists import texts_in
from onecard.data.pairing import name_of
from onecard.data.splits import split_below
from onecard.data.tree import Row, Tree
from onecard.messages import UserError

Shape = dict[str, Any]  # as its tool wrote it, with the name of its class as `label`
_LINE_WIDTH, _POINT_RADIUS = 10, 5  # as labelme draws them


@lru_cache(maxsize=4)
def _images_in(path: Path, changed: int) -> dict[str, tuple[Size, list[Shape]]]:
    """Return each image's size and shapes, by its path as the file gives it. labelme's one image has an empty path.

    `changed`, the file's time, is only a part of the cache's key.
    """
    content, shapes = read_json(path), defaultdict(list)
    if "shapes" in content:
        return {"": ((content["imageHeight"], content["imageWidth"]), content["shapes"])}
    classes = {each["id"]: each["name"] for each in content["categories"]}
    for each in sorted(content["annotations"], key=lambda each: -(each.get("area") or 0)):  # small ones stay visible
        shapes[str(each["image_id"])].append(
            {"label": classes[each["category_id"]], "outline": each.get("segmentation")}
        )
    for key in ("id", "file_name"):  # or an image would get another's shapes
        if len({_spelt(str(each[key])) for each in content["images"]}) < len(content["images"]):
            raise ValueError(f"several images have one {key}")
    return {
        _spelt(each["file_name"]): ((each["height"], each["width"]), shapes[str(each["id"])])
        for each in content["images"]
    }


def _spelt(path: str) -> str:
    """Return one spelling for all that Windows and macOS take for the same path."""
    return normalize("NFC", path).replace("\\", "/").lower()


def shapes_in(path: Path) -> dict[str, tuple[Size, list[Shape]]]:
    """Return each image's size and shapes."""
    with holding(path, "COCO's or labelme's polygons", "Export it again."):
        return _images_in(path, path.stat().st_mtime_ns)


def find_coco(tree: Tree) -> list[Row]:
    """Return a row for each image that a COCO file with outlines names. Either path may give the split.

    Of several files of its name, it means the one on its path, in its split, or nearest to itself.
    """
    by_name = defaultdict(list)
    rows = dict[str, Row]()
    drawn = dict[str, object]()
    clashes = dict[str, str]()
    for file in tree:
        by_name[_spelt(file).rpartition("/")[2]].append(file)
    for file in (each for each in texts_in(tree) if each.lower().endswith(".json")):
        split = split_below(file.split("/"))
        try:
            images = shapes_in(tree.root / file)
        except UserError as error:  # any other JSON is reported as unused
            if isinstance(error.__cause__, ValueError):
                tree.doubt(file, f"JSON that cannot be used ({error.__cause__})")
            continue
        if any(shape.get("outline") for _, shapes in images.values() for shape in shapes):
            for name in images:
                ranked = (
                    (
                        _spelt(each).endswith(name),
                        split_below(each.split("/")[:-1]) == split,
                        commonprefix([each, file]),  # noqa: RUF071
                        each,
                    )
                    for each in by_name[name.rpartition("/")[2]]
                )
                image = max(ranked, default=[name])[-1]  # one that is missing is reported when it is read
                own = {"split": split_below([split, *image.split("/")[:-1]]), "group": name_of(image), "key": ""}
                row = rows.setdefault(image, own | {"image": image, "labels": file})
                row["split"] = split_below([row["split"], own["split"]])
                if drawn.setdefault(image, images[name]) != images[name]:
                    clashes.setdefault(file, f"{file} and {row['labels']} give {image} different shapes.")
    tree.problems.extend(f"In {tree.root}, {each} Merge them, or name one in data.ignore." for each in clashes.values())
    return sorted(rows.values(), key=lambda row: row["image"])


def painted(path: Path, image: Path, numbers: Mapping[str, int], background: int) -> Array:
    """Return an image's shapes as a label map, [H, W]. `numbers` gives each class's label."""
    images = shapes_in(path)
    tails = (_spelt(str(image)).split("/", at)[-1] for at in range(len(image.parts)))
    elsewhere = (each for each in images if each.rpartition("/")[2] in (_spelt(image.name), ""))
    with holding(path, f"polygons for {image}", f"Each needs an outline, and one of the classes {', '.join(numbers)}."):
        size, shapes = images[next(filter(images.__contains__, chain(tails, elsewhere)), image.name)]
        if math.prod(size) > MOST_PIXELS:
            raise ValueError(f"more than {MOST_PIXELS:,} pixels")
        labels = np.full(size, background, np.int16)
        for shape in shapes:
            mask = _coco_mask(shape["outline"], size) if "outline" in shape else _labelme_mask(shape, size)
            labels[mask] = numbers[shape["label"]]
        return labels


def _coco_mask(outline: Any, size: Size) -> Array:
    if not outline:
        raise ValueError("an object has only a box")
    if isinstance(outline, list) and 0 < max(chain(*outline)) <= 1:
        raise ValueError("its points lie between 0 and 1, and must be in pixels")
    if isinstance(outline, list):  # with a point repeated, since pycocotools would take two points for a box
        outline = coco.merge(coco.frPyObjects([each + each[-2:] for each in outline], *size))
    elif isinstance(outline["counts"], list):
        outline = coco.frPyObjects(outline, *size)
    return coco.decode(outline) > 0


def _labelme_mask(shape: Shape, size: Size) -> Array:
    canvas, points = Image.new("1", size[::-1]), list(map(tuple, shape["points"]))
    draw = ImageDraw.Draw(canvas)
    kind = shape.get("shape_type") or "polygon"
    if kind == "mask":  # a patch of pixels, from one of its assistants
        patch = (
            Image.open(io.BytesIO(base64.b64decode(shape["mask"]))).convert("L").point(lambda grey: 255 * (grey > 0))
        )
        draw.bitmap(points[0], patch, 1)
    elif kind == "rectangle":
        draw.rectangle([*np.min(points, 0), *np.max(points, 0)], 1)
    elif kind in ("circle", "point"):
        draw.circle(points[0], math.dist(*points) if kind == "circle" else _POINT_RADIUS, 1)
    elif kind in ("line", "linestrip"):
        draw.line(points, 1, _LINE_WIDTH)
    else:
        draw.polygon(points, 1, 1)
    return np.asarray(canvas)
