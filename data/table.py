"""The table of samples, which is all that training sees of a data set, and its CSV file.

    split,group,image,labels
    train,'yard7,images/yard7.jpg,masks/yard7.png

A group is held out whole: it is a video, a person, or all pictures of one patient.
"""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from unicodedata import normalize

from onecard.data.charts import csv_bytes
from onecard.data.files import read_rows
from onecard.data.splits import split_named
from onecard.data.tree import Row, Tree, parts_of
from onecard.messages import UserError, notice, some

UNUSED = "unused"  # the split of what is neither trained on nor scored
_TEXT = "'"  # in front of a name, or a spreadsheet would make 7 of 007 and a date of 1-2


@dataclass
class Table:
    """A data set's samples.

    Args:
        files: The columns that name files, below `root`.
        names: The other columns that are kept, beside `split`.
    """

    root: Path
    files: Sequence[str]
    names: Sequence[str]
    rows: list[Row]

    def of(self, *splits: str) -> list[Row]:
        """Return the rows of these splits, in order."""
        return [row for row in self.rows if row["split"] in splits]

    def paths(self, row: Row) -> list[Path | None]:
        """Return a row's file in each column."""
        return [self.root / row[column] if column in row else None for column in self.files]

    def used(self) -> set[str]:
        """Return every file that a row names."""
        return {row[column] for row in self.rows for column in self.files if column in row}

    def as_csv(self) -> bytes:
        """Return the file. It starts with a byte-order mark, without which Excel garbles all accents."""
        lines = [["\ufeffsplit", *self.names, *self.files]]
        for row in self.rows:
            files = (row.get(column, "") for column in self.files)
            lines.append(
                [row["split"], *(_TEXT + row[each] if each in row else "" for each in self.names)]
                + [each if not each or each[0].isalnum() or each[0] == "/" else f"./{each}" for each in files]
            )
        return csv_bytes(lines, "surrogatepass")

    def read(self, path: Path, text: str, tree: Tree, splits: Collection[str]) -> None:
        """Take the rows from a CSV file's text. By default a row is for training, and is a group of its own."""
        columns, lines = ["split", *self.names, *self.files], read_rows(path, text)
        usage = f"Its columns are {', '.join(columns)}, and `onecard data` writes an example."
        start = next((at for at, line in enumerate(lines) if set(map(str.lower, line)) & set(self.files)), None)
        if start is None:
            raise UserError(f"{path} has no header with a column of files. {usage}")
        header = [cell.lower() for cell in lines[start]]
        # Any other column is for remarks, unless it may be a misspelt one. Files that it names are reported later.
        lacks_one = not {"split", *self.names} <= set(header)
        if odd := [each for each in header if each and (header.count(each) > 1 if each in columns else lacks_one)]:
            raise UserError(f"{path} has the unknown or repeated column {some(odd)}. {usage}")
        on_disk = {normalize("NFC", file): file for file in tree if not file.isascii()}  # macOS writes accents apart
        absolute = f"{self.root.absolute().as_posix()}/"
        for line in lines[start + 1 :]:
            cells = zip(header, line, strict=False)
            row = {column: cell.removeprefix(_TEXT) for column, cell in cells if cell and column in columns}
            split = row.get("split", "train").lower()
            row["split"] = split_named(split) or split
            if row["split"] not in (*splits, UNUSED) or not picture_of(row) or any(line[len(header) :]):
                raise UserError(
                    f"{path} has the row '{','.join(line)[:200]}'. Give it one of the splits {', '.join(splits)} and "
                    f"{UNUSED}, a file as {self.files[0]}, and no more cells than the header has."
                )
            for column in row.keys() & self.files:
                file = row[column].replace("\\", "/").removeprefix("./").removeprefix(absolute)
                row[column] = on_disk.get(normalize("NFC", file), file)
            self.rows.append({"group": "".join(parts_of(picture_of(row))[:2])} | row)

    def missing(self, tree: Tree) -> set[str]:
        """Return the files that rows name and that are not there."""
        return {file for file in self.used().difference(tree) if not os.path.exists(self.root / file)}  # noqa: PTH110

    def twins_of_later_splits(self, contents: Mapping[str, str]) -> list[Row]:
        """Return the rows whose picture is also in a later split, by `contents`: validation's come after training's."""
        later, twins = set[str](), []
        for splits in (("test", "query", "gallery"), ("val",), ("train",)):
            own = [(row, {contents.get(file, file) for file in pictures_of(row)}) for row in self.of(*splits)]
            twins += [row for row, content in own if content & later]
            later.update(*(content for _, content in own))
        return twins


def picture_of(row: Row) -> str:
    """Return the file that a sample goes by: its image, its left view or its foreground."""
    return row.get("image") or row.get("left") or row.get("fg", "")


def pictures_of(row: Row) -> list[str]:
    """Return that file, and the foreground of a composite too."""
    return [picture_of(row), row.get("fg", picture_of(row))]


def move(rows: Iterable[Row], split: str) -> None:
    """Put rows into a split."""
    for row in rows:
        row["split"] = split


def leave_out(rows: Sequence[Row], why: str) -> None:
    """Take rows out of their splits, and tell the user."""
    if rows:
        notice(f"{len(rows):,} sample(s), such as {picture_of(rows[0])}, are {UNUSED}, since {why}.")
    move(rows, UNUSED)
