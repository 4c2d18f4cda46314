"""Finding images and their label files on disk."""

from dataclasses import replace
from typing import Any

from onecard.data.pairing import IMAGES, LABELS, name_of, paired
from onecard.data.segmentation.polygons import find_coco
from onecard.data.tree import IMAGE, Row, Tree

_IMAGES = replace(IMAGES, folders=(*IMAGES.folders, "701_stillsraw_full"))
_LABELS = replace(LABELS, folders=(*LABELS.folders, "labeledapproved_full"))


def find_cityscapes(tree: Tree, data: Any) -> list[Row]:
    """Return a row for each image. The test split's label files are not read: they only mark what is ignored."""
    labels = f"gtFine/(?P<split>train|val)(?:/[^/]+)?/(?P<frame>.+)_gtFine_label{{}}Ids{IMAGE}"
    rows = tree.joined(
        image=f"leftImg8bit/(?P<split>train|val|test)(?:/[^/]+)?/(?P<frame>.+?)(?:_leftImg8bit)?{IMAGE}",
        labels=(labels.format(""), labels.format("Train")),
    )
    return [row | {"split": row["split"].lower(), "group": name_of(row["image"])} for row in rows]


def find_own(tree: Tree, data: Any) -> list[Row]:
    """Return a row for each image with its mask or, if there are no masks, with its COCO or labelme file."""
    given = {"image": data.images, "labels": data.labels}

    def labelled(labels: Any) -> list[Row]:
        return paired(tree, {"image": _IMAGES, "labels": labels}, "labels", given)

    masks = labelled(_LABELS)
    if any("labels" in row for row in masks):
        return masks
    shapes = find_coco(tree) or labelled(replace(_LABELS, suffixes={".json"}))
    return shapes if any("labels" in row for row in shapes) else masks
