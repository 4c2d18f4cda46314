"""What the label files of a user's own data set mean: their classes, and each class's number, colour or name."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

from scipy import ndimage

from onecard.data.files import spread
from onecard.data.labels import read_numbers, require_hard_edges, require_one_palette, values_in
from onecard.data.lists import texts_in
from onecard.data.segmentation.class_list import ClassList, read_class_list, told_apart
from onecard.data.segmentation.classes import IGNORE, metric_name
from onecard.data.segmentation.polygons import shapes_in
from onecard.data.segmentation.scene import Coding
from onecard.data.splits import split_named
from onecard.data.tree import Tree, stem_of
from onecard.messages import UserError, notice, some

_FEW = 32  # classes
_NO_CLASS = re.compile(r"(?i)back_?ground|\bbg\b|void|ignore|un(label|known|defined|class|annot)|no[ _-]?data|\bnone\b")
_BACKGROUND = re.compile("(?i)_?back_?ground_?")
_LABELME_VOID = "__ignore__"


def labels_in(file: Path) -> list[Any]:
    """Return a label file's numbers, or its shapes' names. One in colour has none."""
    with suppress(UserError):  # it is reported when its sample is read, along with any others
        if file.suffix.lower() == ".json":
            return list({shape.get("label") for _, shapes in shapes_in(file).values() for shape in shapes})
        if (numbers := read_numbers(file)) is not None:
            require_hard_edges(file, numbers)
            return values_in(numbers)
    return []


@dataclass
class OwnLabels:
    """A data set's label files, and the list of classes that lies with them.

    Args:
        survey: Gives `labels_in` for each of many files. It is slow the first time, so it is used only where needed.
        usual_names: A pattern for the files that are class lists for certain. Any other is judged by its content.
        questions: Whether all files are judged by their content, and whether labels that seem wrong are refused.
        interprets: Whether a list may start from 1, and 255 may be a class.
    """

    tree: Tree
    files: list[Path]
    ignore_label: int | None
    survey: Callable[[Sequence[Path]], Mapping[Path, list[Any]]]
    usual_names: str = r"_?(label_)?(classes|(class|label)[-_]?(names|map|dict|list|colou?rs))\.(txt|csv|tsv|names)"
    questions: bool = True
    interprets: bool = True

    @cached_property
    def held(self) -> Mapping[Path, list[Any]]:
        """The numbers, or the shapes' names, in each label file."""
        return self.survey(self.files)

    @cached_property
    def values(self) -> set[Any]:
        """The numbers, or the shapes' names, in all label files together."""
        return set().union(*self.held.values()) - {_LABELME_VOID, None}

    @property
    def are_shapes(self) -> bool:
        """Whether the labels are polygons."""
        return bool(self.files) and self.files[0].suffix.lower() == ".json"

    @cached_property
    def class_list(self) -> ClassList | None:
        """The list that names the classes. All such files must agree."""
        root = self.tree.root
        named = sorted(dict(self.tree.find(self.usual_names)), key=lambda file: file.count("/"))
        lists = {file: read_class_list(root / file) for file in named[: None if self.questions else 1]}
        for file in texts_in(self.tree) if self.questions and not lists else ():
            with suppress(UserError):
                if not split_named(stem_of(file)) and self._fits(listed := read_class_list(root / file)):
                    notice(f"{listed.path} is taken for the list of classes: {some(listed.names)}.")
                    lists[file] = listed
        self.tree.known.update(lists)
        for one, other in pairwise(lists.values()):
            if one[:-1] != other[:-1]:
                raise UserError(
                    f"{one.path} and {other.path} list different classes, so a number may not mean the same in every "
                    "label file. Export all labels with one list, or name the wrong one in data.ignore."
                )
        return next(iter(lists.values()), None)

    def _fits(self, listed: ClassList) -> bool:
        """Return whether a file that may be a class list agrees with the labels."""
        if any(name.endswith(".") for name in listed.names):  # sentences
            return False
        if self.are_shapes:
            return self.values <= set(listed.names)
        return len(listed.names) + (listed.numbers[:1] == [1]) == self._count if self.values else bool(listed.colours)

    @property
    def _count(self) -> int:
        return 2 if self._is_white_an_object else max({1, *self.values - {self.ignore_label}}) + 1

    @cached_property
    def _is_white_an_object(self) -> bool:
        """Whether 255 is the object, even if other masks use 1 for that. Beside 1 in one mask, it is void."""
        is_mixed = self.questions and not any({1, 255} <= set(each) for each in self.held.values())
        return 255 in self.values and self.values <= {0, 255, *[1] * is_mixed}

    def classes(self) -> list[str] | int:
        """Return the classes' names, or else one more than the largest label."""
        if self.are_shapes:  # what no shape covers is the background
            names = self.class_list.names if self.class_list else sorted(map(str, self.values))
            if len({name.strip().lower() for name in names}) < len(names) and self.questions:
                raise UserError(f"Some of the classes {names} in {self.tree.root} differ only in spelling. Use one.")
            return list(dict.fromkeys([next(filter(_BACKGROUND.fullmatch, names), "background"), *names]))
        if self.class_list:
            return self._numbered(self.class_list, None if self.interprets else False).names
        count = self._count
        top = next((file for file in self.held if count - 1 in self.held[file]), None)
        if (_FEW < count <= 2**8 or count > 2**12) and len(self.values) < count / 4:
            raise UserError(
                f"{top} holds {count - 1}, but all labels have only {len(self.values)} values, so they look like greys "
                f"for the eye. List each as NAME R G B in {self.tree.root}/classes.txt, or set model.classes={count}."
            )
        kinds = Counter(frozenset(each) - {0} for each in self.held.values())
        if self.questions and count == 2 and kinds[frozenset([255])] > kinds[frozenset([1, 255])] > 0:
            raise UserError(
                f"Some masks in {self.tree.root} have 255 as their object, and others have it beside 1, like void. "
                "Save all objects as 1; or, if 255 is void in all, set model.classes=2."
            )
        if self.questions and self._count_objects():
            raise UserError(
                f"{top} and the other masks number their objects 1, 2, 3 and so on, so they look like instances. Save "
                f"every object of a class with that class's number; or, if they are classes, set model.classes={count}."
            )
        return count

    def _count_objects(self) -> bool:
        """Return whether the masks number instances instead of classes.

        Each mask then has all numbers up to its own largest, which varies, and each number is one region.
        """
        own = {file: set(each) - {0, self.ignore_label} for file, each in self.held.items()}
        if len(set(map(len, own.values())) - {0}) < 3 or any(
            max(each, default=0) != len(each) for each in own.values()
        ):
            return False
        maps = ((read_numbers(file), own[file]) for file in spread(list(filter(own.get, own)), 16))
        regions = [ndimage.label(numbers == each)[1] for numbers, present in maps for each in spread(list(present), 8)]
        return regions.count(1) >= 0.8 * len(regions)  # an object that is partly hidden has several

    def _numbered(self, listed: ClassList, shift: bool | None) -> ClassList:
        """Return the list with a number for each class.

        A list that starts from 1 gets a class for 0 too, so that predictions have the numbers of the labels.
        `shift` says whether one without numbers does so; with None, its first name and the labels decide.
        """
        (names, colours, numbers, path), ignore_label = listed, self.ignore_label
        if numbers and numbers[-1] == ignore_label != 0 and _NO_CLASS.search(names[-1]):
            names, colours, numbers = names[:-1], colours[:-1], numbers[:-1]
        held = self.values if ignore_label == 0 or numbers[:1] == [1] else set()
        if ignore_label == 0 and not numbers and held:
            first = int(len(names) in held or not _NO_CLASS.search(names[0]) if shift is None else shift)
            numbers = list(range(first, first + len(names)))
            if first or not _NO_CLASS.search(names[0]):
                notice(f"0 is ignored, and {names[0]} is taken for label {first}. If not, number the lines of {path}.")
        if numbers[:1] == [1] and held:
            if ignore_label != 0 and 0 in held and max(held - {ignore_label}) == len(names) - 1 == numbers[-1] - 1:
                raise UserError(
                    f"{path} is numbered from 1 to {len(names)}, but the labels run from 0 to {len(names) - 1}. Give "
                    "each line its label's number, with a line for 0."
                )
            names = told_apart([*names, "unlabelled" if ignore_label == 0 else "background"])
            names = [names[-1], *names[:-1]]
            colours = colours and [-1, *colours]
            numbers = [0, *numbers]
        if numbers and numbers[-1] >= len(numbers):
            notice(f"The numbers in {path} have gaps, so predictions number its classes 0, 1, 2 and so on instead.")
        return ClassList(names, colours, numbers or list(range(len(names))), path)

    def coding(self, names: Sequence[str]) -> Coding:
        """Return how to decode the label files for a network whose classes are `names`."""
        if self.are_shapes:
            own: Any = self.classes()
            shapes = {own[at]: index for index, at in enumerate(_order_of(names, own, self.files[0]))}
            return Coding({0: shapes[own[0]]}, "", shapes=shapes | {_LABELME_VOID: IGNORE})
        values = dict(enumerate(range(len(names))))
        colours = dict[int, int]()
        ignored = self.ignore_label
        remedy = f"Classes are 0 to {len(names) - 1}: check model.classes, or name it as data.ignore_label."
        if listed := self.class_list:
            listed = self._numbered(listed, shift=len(listed.names) == len(names) - 1)
            order = _order_of(names, listed.names, listed.path)
            values, colours = (
                {own[at]: index for index, at in enumerate(order) if own} for own in (listed.numbers, listed.colours)
            )
            ignored = None if ignored == 255 in values and self.interprets else ignored
            remedy = f"Add it to {listed.path}, number its lines as the labels are, or name it as data.ignore_label."
            if colours and 0 not in colours:
                notice(f"{listed.path} gives black to no class, so black pixels in colour labels are ignored.")
        if not colours and self.interprets:
            require_one_palette(spread(self.files))
            if values.keys() == {0, 1} and self._is_white_an_object:
                return Coding(values | {255: values[1]}, remedy)
        if ignored == 255 in values:
            notice("Class 255 is never trained or scored. If it is a class, set data.ignore_label=null.")
        unscored = values.get(ignored) if self.interprets and ignored is not None else None
        return Coding(values if ignored is None else values | {ignored: IGNORE}, remedy, colours, unscored=unscored)


def _order_of(names: Sequence[str], listed: list[str], path: Path) -> Sequence[int]:
    """Return the position in the list of each of the network's classes."""
    if len(listed) != len(names):
        raise UserError(
            f"{path} lists {len(listed)} classes, but the network has {len(names)} (model.classes). "
            "Leave model.classes out, and train or fine-tune on this data first."
        )
    ours, theirs = ({metric_name(each): at for at, each in enumerate(both)} for both in (names, listed))
    if ours.keys() == theirs.keys():
        if ours != theirs:
            notice(f"{path} has the network's classes in another order, so labels are matched to them by name.")
        return [theirs[name] for name in ours]
    if list(ours) != list(map(str, range(len(ours)))):
        if any(ours.get(name, at) != at for name, at in theirs.items()):
            raise UserError(f"{path} has {some(listed)}, but the network has {some(list(names))}. Use one list.")
        notice(f"{path} names its classes otherwise than the network does, so they are matched by position.")
    return range(len(names))
