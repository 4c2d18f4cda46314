"""A user's list of classes: names, each optionally with its number and its colour."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from onecard.data.files import read_rows
from onecard.data.segmentation.classes import MOST_CLASSES, metric_name
from onecard.data.wording import words_in
from onecard.messages import UserError, notice

_CHANNELS = {"r": 1, "red": 1, "g": 2, "green": 2, "b": 3, "blue": 3, "rgb": 1, "hex": 1, "color": 1, "colour": 1}
_NAMING = {"name", "names", "class", "classes", "label", "labels", "category"}
_HEADINGS = {*_CHANNELS, *_NAMING, "id", "index", "idx", "number", "no", "pixel", "value", "code"}
_GAP = r"[\s,:;=]+"
_WHOLE = re.compile(r"(?<![^\s,])(\d+\.0+|\d(\.\d+)?[eE]\+\d\d)(?![^\s,])")  # 7.0 and 1.28E+02, from a spreadsheet
_COLOUR = rf"[(\[]?(\d+){_GAP}(\d+){_GAP}(\d+)[)\]]?"
_COLOUR_LAST = re.compile(rf"(?<=[\s,:;=]){_COLOUR}:*$")
_COLOUR_FIRST = re.compile(rf"(?<!\w){_COLOUR}(?={_GAP}[^\W\d])")


class ClassList(NamedTuple):
    names: list[str]
    colours: list[int]  # 0xRRGGBB of each, or none
    numbers: list[int]  # likewise, in rising order
    path: Path


def read_class_list(path: Path) -> ClassList:
    """Read a list of classes, and sort them by their numbers if they have any."""
    lines = [", ".join(filter(None, row)) for row in _below_the_header(path, read_rows(path)) if row != ["__ignore__"]]
    if len(lines) > MOST_CLASSES:
        raise UserError(f"{path} has {len(lines):,} lines, and the limit is {MOST_CLASSES:,} classes. Check it.")
    parts = [_without_colour(path, _WHOLE.sub(lambda found: f"{float(found[0]):g}", line)) for line in lines]
    names, numbers = _without_numbers(path, [name for name, _ in parts])
    colours = [colour for _, colour in parts if colour is not None]
    if len(names) < 2 or (len(set(map(metric_name, names))) < len(names) and not (colours or numbers)):
        raise UserError(f"{path} must name two or more different classes, one on each line.")
    if colours and len(set(colours)) < len(names):
        odd = next((f" '{name}' has no R G B." for name, colour in parts if colour is None), "")
        raise UserError(f"{path} must give each class a colour of its own, or give no colours.{odd}")
    if numbers and (len(set(numbers)) < len(names) or max(numbers) >= 2**16):
        raise UserError(f"{path} must give each class a number of its own from 0 to 65535, or give no numbers.")
    order = sorted(range(len(names)), key=lambda at: numbers[at] if numbers else at)
    return ClassList(
        told_apart([names[at] for at in order]), [colours[at] for at in order if colours], sorted(numbers), path
    )


def told_apart(names: list[str]) -> list[str]:
    """Return the names, with repeats numbered: `background` after `Background` becomes `background 2`."""
    uses, apart = Counter[str](), []
    for name in names:
        uses[key := metric_name(name)] += 1
        apart.append(name if uses[key] == 1 else f"{name} {uses[key]}")
    return apart


def _below_the_header(path: Path, rows: list[list[str]]) -> list[list[str]]:
    """Return the rows below a header, if there is one.

    Only the columns that it calls a name, a number or a colour are kept. The colour comes last, as R, G, B.
    """
    if len(named := [row for row in rows if row[0] == "names" and len(row) > 1]) > 1:  # as in YOLO's data.yaml
        rows = named
    if len(rows) > 1 and len({row[0] for row in rows}) == 1 < min(map(len, rows)):  # the key that JSON has them under
        return _below_the_header(path, [row[1:] for row in rows])
    for at, row in enumerate(rows[:8]):
        titles = [set(words_in(cell)) for cell in row]
        known = [place for place, words in enumerate(titles) if words and words <= _HEADINGS]
        words = set().union(*titles)
        if known and words & _NAMING and not any(map(str.isdigit, words)) and (at == 0 or len(words) > 1):
            if len(row) == 1:
                notice(f"'{row[0]}' in {path} is taken for a heading. If it is a class, number the lines.")
                return rows[at + 1 :]
            known.sort(key=lambda place: max(_CHANNELS.get(word, 0) for word in titles[place]))
            return [[each[place] for place in known if place < len(each)] for each in rows[at + 1 :]]
    return rows


def _without_colour(path: Path, line: str) -> tuple[str, int | None]:
    """Return a line without its colour, and that colour as 0xRRGGBB if it has one."""
    if match := re.search(r"#([\da-fA-F]{6})\b", line):
        colour = int(match[1], 16)
    elif match := _COLOUR_LAST.search(line) or _COLOUR_FIRST.search(line):
        if max(channels := list(map(int, match.groups()))) > 255:
            raise UserError(f"'{line}' in {path} has a colour above 255. Write NAME R G B, each from 0 to 255.")
        colour = int.from_bytes(channels)
    else:
        return line, None
    return (line[: match.start()] + line[match.end() :]).strip(" \t,:;="), colour


def _without_numbers(path: Path, lines: list[str]) -> tuple[list[str], list[int]]:
    """Split the lines into names and numbers, if every line begins with a number or every line ends with one.

    In `zone 1` and `zone 2`, the number is part of the name.
    """
    for form in (rf"(?P<number>\d+)[.)]?{_GAP}(?P<name>.+)", rf"(?P<name>.*?[^\d\s,:;=]){_GAP}(?P<number>\d+)"):
        found = [match for line in lines if (match := re.fullmatch(form, line))]
        names = [each["name"] for each in found]
        if len(names if form.startswith("(?P<number>") else set(names)) == len(lines):
            return names, [int(each["number"]) for each in found]
        if form.startswith("(?P<number>") and 2 * len(found) > len(lines):
            raise UserError(f"'{min({*lines} - {each[0] for each in found})}' in {path} has no number. Give it one.")
    return lines, []
