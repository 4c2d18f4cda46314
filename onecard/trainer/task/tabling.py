"""From a task's `data` keys to its table of samples, with every file below `data.root` accounted for.

The rows are those that the run has kept, or those of `data.table`, or those that the layout gives. Identical files
are then kept on one side, and validation is drawn if the data has none.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from os.path import relpath
from pathlib import Path
from typing import Any, ClassVar

from onecard.config.schema import Kind, kinds_of
from onecard.config.typed import settings_of
from onecard.data.archives.reading import archive_at, archive_stem
from onecard.data.archives.unpacking import RECORDS
from onecard.data.catalogue import DataSet
from onecard.data.files import IMAGE_SUFFIXES, describe, read_text
from onecard.data.inventory import HARMLESS, describe_strays
from onecard.data.lists import split_by_lists
from onecard.data.migration import as_released, release_of
from onecard.data.results import results_below
from onecard.data.splits import HoldOut
from onecard.data.table import UNUSED, Table, leave_out, move, picture_of, pictures_of
from onecard.data.tree import Row, Tree, common_folder, suffix_of
from onecard.messages import UserError, log, notice, notice_once, require, some, user_path
from onecard.trainer.task.hooks import DataHooks
from onecard.trainer.task.published import Benchmark
from onecard.trainer.task.remembering import twins_among


class TableHooks(DataHooks):
    """For a task that knows data sets by name, and reads each into a table."""

    data_sets: ClassVar[Mapping[str, DataSet]] = {}  # by data.name
    # By data.name, the published figures; or why none of them can be held against a score that is taken here.
    benchmarks: ClassVar[Mapping[str, Benchmark | str]] = {}
    split_names: ClassVar[tuple[str, ...]] = ("train", "val", "test")  # that `eval` takes
    table_splits: ClassVar[tuple[str, ...]] = ("train", "val", "test")
    file_columns: ClassVar[tuple[str, ...]] = ("image", "labels")
    name_columns: ClassVar[tuple[str, ...]] = ("group",)
    truth_column: ClassVar[str] = "labels"
    test_can_validate: ClassVar[bool] = False  # so that nothing is drawn from data that has a test split
    fewest_groups: ClassVar[int] = 1  # on each side of a draw
    kept_table: tuple[Path, str] | None = None  # the file and the text of a run that resumes
    trained_table: tuple[Path, str] | None = None  # likewise of the run whose weights are scored

    @classmethod
    def data_set_of(cls, config: Any) -> DataSet:
        """Return what is known of the data set that `data.name` names. Its files need not be there yet."""
        if not cls.data_sets:
            return DataSet()
        data = config.data
        require(data.name in cls.data_sets, "data.name", data.name, f"one of {', '.join(cls.data_sets)}")
        require(data.split in cls.split_names, "data.split", data.split, f"one of {', '.join(cls.split_names)}")
        return cls.data_sets[data.name]

    @cached_property
    def layout(self) -> DataSet:
        """The data set, as the release that began the run read it."""
        return as_released(self.data_set_of(self.config), self.config.data)

    @cached_property
    def hold_out(self) -> HoldOut:
        """What draws a validation split. A run keeps the names that it has held out."""
        return release_of(self.config.data).hold_out(self.config.data.val_fraction)

    def lacks(self, row: Row) -> list[str]:
        """Return the columns without which a row cannot be trained on."""
        return [] if self.truth_column in row else [self.truth_column]

    @cached_property
    def tree(self) -> Tree:
        """The files below `data.root`, without those of `data.ignore`, and without the runs if they lie there."""
        data = self.config.data
        return Tree.of(data.folder, [*data.ignore, *self._inside("runs")])

    @cached_property
    def found(self) -> Table:
        """The table before anything is drawn from it."""
        data, tree = self.config.data, self.tree
        if table := self._kept:
            return table
        if data.table:
            table = self._stated(path := user_path(data.table), read_text(path))
            if missing := sorted(table.missing(tree)):
                raise UserError(
                    f"{path} names {len(missing):,} file(s) that are not there: {some(missing, 2)}. Its paths start at "
                    f"data.root, which is {tree.root}."
                )
            if both := sorted({row["group"] for row in table.of("train")} & {row["group"] for row in table.of("val")}):
                notice(f"{path} has {some(both, 2)} in both train and val. If those are the same, scores will flatter.")
        else:
            assert self.layout.find
            table = Table(tree.root, self.file_columns, self.name_columns, self.layout.find(tree, data))
            for step in self.layout.steps if table.rows else ():
                step(tree, table.rows)
        # A test split may be without truth, but not in part.
        is_scored = not all(map(self.lacks, table.of("test")))
        if lacking := [row for row in table.of("train", "val", *["test"] * is_scored) if self.lacks(row)]:
            pictures = some([str(tree.root / picture_of(row)) for row in lacking], 2)
            tree.problems.append(
                f"There is no {self.lacks(lacking[0])[0]} file for {pictures}. Add it, name the labels' folder as "
                "data.labels=FOLDER, or leave those pictures out with data.ignore=[PATTERN]."
            )
            move(lacking, UNUSED)
        if not table.of(*self.table_splits):
            raise self._not_found()
        return table

    @cached_property
    def twins(self) -> dict[str, str]:
        """For each picture that is identical to another, the first of them."""
        pictures = dict.fromkeys(file for row in self.found.of(*self.table_splits) for file in pictures_of(row))
        twins = twins_among(self.tree.root, pictures)
        if len(twins) == len(pictures) and len(set(twins.values())) == 1:
            notice(f"All pictures in {self.tree.root} are one and the same file, so no score on them means anything.")
            return {}
        return twins

    @cached_property
    def table(self) -> Table:
        """Every sample, with its split."""
        if not self._kept:
            self.keep_twins_apart(self.found)
            self.draw_validation(self.found)
            self.keep_twins_apart(self.found)
        if self.trained_table:
            self._split_as_trained(self._stated(*self.trained_table))
        return self.found

    def _split_as_trained(self, then: Table) -> None:
        """Give the samples that a run trained or validated on those splits, whatever has been listed since."""
        splits = {tuple(map(row.get, self.file_columns)): row["split"] for row in then.of("train", "val")}
        for row in self.found.rows:
            if (split := splits.get(tuple(map(row.get, self.file_columns)), row["split"])) != row["split"]:
                notice_once(f"The split has changed since training. Samples in {then.root} keep the one that they had.")
                row["split"] = split

    def rows_of(self, split: str) -> list[Row]:
        """Return a split's rows. Where nothing is held out, validation takes those of training."""
        stand_ins = ("test",) * self.test_can_validate + ("train",) if split == "val" else ()
        sides = (
            [row for row in self.table.of(each) if each == split or not self.lacks(row)] for each in (split, *stand_ins)
        )
        return next(filter(None, sides), [])

    def keep_twins_apart(self, table: Table) -> None:
        """Take each picture out of training that is also held out, and out of validation if it is tested on."""
        if (twins := table.twins_of_later_splits(self.twins)) and not release_of(self.config.data).is_strict:
            notice(f"Held-out pictures have identical copies, such as {picture_of(twins[0])}, so scores will flatter.")
        elif twins:
            had_any = bool(table.of("train"))
            leave_out(twins, "identical copies of them are held out")
            if had_any and not table.of("train"):
                self.tree.problems.append(
                    f"All training pictures in {table.root} are copies of held-out ones. Add others."
                )

    def draw_validation(self, table: Table) -> None:
        """Move some of training's groups to validation, unless the data has its own and no fraction is given."""
        data, hold_out, groups = self.config.data, self.hold_out, defaultdict[str, list[Row]](list)
        for row in table.of("train"):
            groups[row.get("name", row["group"])].append(row)
        has_own = any(not self.lacks(row) for row in table.of("val", *("test", "query") * self.test_can_validate))
        if data.table and table.of("val"):
            if data.val_fraction is not None:
                notice(f"{data.table} has a val split, which stands. For data.val_fraction to draw one, take it out.")
        elif hold_out.fraction is None and self.layout.held and (theirs := self.layout.held(list(groups))):
            held = hold_out.keep(groups, (name for name in groups if theirs.get(name) == "val"))
            for name, rows in groups.items():
                move(rows, "val" if name in held else UNUSED if theirs.get(name) == UNUSED else "train")
        elif groups and (hold_out.fraction or not has_own or (hold_out.fraction == 0 and not self.test_can_validate)):
            if hold_out.fraction is None and data.name in self.benchmarks:
                notice(f"{table.root} lacks the val split, so scores are not comparable with published ones.")
            move(table.of("val"), UNUSED)
            twins = self.twins if release_of(data).is_strict else {}
            contents = {
                name: frozenset(twins.get(file, file) for file in map(picture_of, groups[name])) if twins else name
                for name in self.in_drawing_order(list(groups))
            }
            move((row for name in hold_out.choose(contents, self.fewest_groups) for row in groups[name]), "val")

    def in_drawing_order(self, groups: list[str]) -> list[str]:
        """Return the groups that validation may be drawn from."""
        return groups

    def strays(self) -> list[str]:
        """Return the files below `data.root` that are in no row, and that are not known to be harmless."""
        tree, used, kinds = self.tree, self.table.used(), kinds_of(type(self.config))
        is_harmless = re.compile(f"{HARMLESS}|{self.layout.extras or '$^'}", re.IGNORECASE).search
        left = [file for file in tree if file not in used and file not in tree.known and not is_harmless(file)]
        named = (value for key, value in settings_of(self.config).items() if kinds[key] is Kind.PATH or key == "out")
        own = tuple(f"{each}/" for value in named if isinstance(value, str) for each in self._inside(value))
        results = results_below(tree.root) if left else set()
        return [
            file
            for file in left
            if not (f"{file}/".startswith(own) or tree.root / file in results or self._is_unpacked(file))
        ]

    def file_problems(self) -> list[str]:
        """Return what is wrong with the table, and one message for all the files that are not accounted for."""
        strays, used = self.strays(), self.table.used()
        if strays and self._kept:
            notice(
                f"{len(strays):,} file(s), such as {strays[0]}, are not in the run's table, and stay out of the run."
            )
            return []
        # A benchmark may share its root with others, and no file beside its folder can be meant for it.
        home = common_folder(used) * (self.config.data.name != "folder")
        if beside := [file for file in strays if not file.startswith(home)]:
            notice(
                f"Only {self.tree.root / home} is read, and not {len(beside):,} file(s) beside it: {some(beside, 2)}."
            )
        inside = [file for file in strays if file.startswith(home)]
        return self.tree.problems + ([describe_strays(self.tree, inside, used)] if inside else [])

    @cached_property
    def _kept(self) -> Table | None:
        """The run's own table, without the samples whose files have gone. None if most have, as under another root."""
        if not self.kept_table:
            return None
        missing = (table := self._stated(*self.kept_table)).missing(self.tree)
        rows = [row for row in table.rows if missing.isdisjoint(row.values())]
        if 2 * len(rows) < len(table.rows):
            return None
        if missing:
            notice(f"{len(missing):,} file(s) of the run's table have gone, such as {min(missing)}.")
        log.info(f"The samples are those of the run's own {self.kept_table[0]}.")
        table.rows = rows
        return table

    def _stated(self, path: Path, text: str) -> Table:
        """Return the table in a CSV file's text."""
        table = Table(self.tree.root, self.file_columns, self.name_columns, [])
        table.read(path, text, self.tree, self.table_splits)
        # The table overrules any list, so the lists are only made known, on rows that they cannot change.
        split_by_lists(self.tree, [row | {"split": UNUSED} for row in table.rows])
        return table

    def _is_unpacked(self, file: str) -> bool:
        """Return whether a file is an archive whose content seems to lie beside it."""
        stem, tree = archive_stem(name := file.rpartition("/")[2]), self.tree
        return stem is not None and bool(
            any(each.is_named(name) for each in self.layout.downloads)
            or (tree.root / RECORDS / f"{stem}.json").exists()
            or (tree.first(f"{re.escape(stem)}(/.*)?/.*") and self._has_a_member_of(tree.root / file))
        )

    def _has_a_member_of(self, path: Path) -> bool:
        """Return whether an archive's first image is on disk. One that cannot be read here is taken at its name."""
        with suppress(UserError):
            for member in archive.members() if (archive := archive_at(path)) else ():
                if suffix_of(member.name) in IMAGE_SUFFIXES:
                    return bool(self.tree.first(re.escape(member.name.rpartition("/")[2])))
        return True

    def _inside(self, path: str) -> list[str]:
        """Return a path as it is called below `data.root`, if it lies there."""
        with suppress(ValueError):  # another drive
            below = Path(relpath(user_path(path).resolve(), self.config.data.folder.resolve())).as_posix()
            return [below] * (not below.startswith("."))
        return []

    def _not_found(self) -> UserError:
        """Return the error for a root without samples. It names any other data set that is there."""
        tree, data = self.tree, self.config.data

        def is_there(name: str, other: DataSet) -> bool:
            with suppress(UserError):
                rows = other.find(Tree(tree.root, tree.folders), type(data)(name=name)) if other.find else []
                return name != data.name and not all(map(self.lacks, rows))
            return False

        others = " or ".join(f"data.name={name}" for name, each in self.data_sets.items() if is_there(name, each))
        files = [file for file in tree if file not in tree.known and not re.search(HARMLESS, file, re.IGNORECASE)]
        why = " ".join(tree.problems) or (
            describe_strays(tree, files, ()).partition("\n")[0] if files and not others else ""
        )
        return UserError(
            f"{tree.root} holds no {data.name} data. {why}\n  Expected: {self.layout.layout}\n"
            f"  Found: {describe(tree.root)}\n"
            + (f"It does hold other data: set {others}." if others else self.layout.help)
            + " Any other layout can be stated as data.table=FILE.csv, with the columns "
            + ", ".join(("split", *self.name_columns, *self.file_columns))
        )
