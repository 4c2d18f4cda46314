"""Which files make up each prediction. A network may take several images, which folders hold under one name."""

from collections.abc import Sequence
from pathlib import Path

from onecard.data.files import IMAGE_SUFFIXES, describe, walk
from onecard.data.results import images_in
from onecard.messages import UserError, notice, some


def group_images(paths: Sequence[Path], count: int, usage: str, is_nested: bool = False) -> list[tuple[Path, ...]]:
    """Return the images of each prediction: `count` consecutive files, or those of one name in `count` folders.

    Each image in the first folder needs its partners. Any other file in a later folder is left out, with a notice.

    Args:
        usage: How the command is to be given, for error messages.
        is_nested: Whether the images in a folder's own folders count too.
    """
    if len(paths) % count:
        raise UserError(f"predict was given {len(paths)} path(s), so {paths[-1]} lacks a partner. {usage}")
    groups: list[tuple[Path, ...]] = []
    for given in zip(*(paths[start::count] for start in range(count)), strict=True):
        if not any(map(Path.is_dir, given)):
            groups.append(given)
            continue
        if not all(map(Path.is_dir, given)):
            raise UserError(f"{some(list(map(str, given)))} are files and folders mixed. {usage}")
        columns = [files_by_stem(folder, images_in([folder], usage) if is_nested else ()) for folder in given]
        if not (names := columns[0].keys()):
            raise UserError(f"There is no image in {given[0]}, which holds {describe(given[0])}. {usage}")
        for folder, column in zip(given, columns, strict=True):
            if alone := [str(path) for name, path in columns[0].items() if name not in column]:
                raise UserError(f"{folder} has no partner for {some(alone)}. Give each the name of its image.")
            if spare := sorted(column.keys() - names):
                notice(f"{given[0]} has no image called {some(spare)}, so those in {folder} are left out.")
        groups += [tuple(column[name] for column in columns) for name in names]
    return groups


def subfolder(folder: Path, *names: str) -> Path | None:
    """Return the first of `names` that is a folder in `folder`, in any letter case."""
    present = {each.name.lower(): each for each in folder.glob("*/")}
    return next(filter(None, map(present.get, names)), None)


def files_by_stem(folder: Path, images: Sequence[Path] = ()) -> dict[str, Path]:
    """Return images by their paths below `folder`, without the suffix. By default they are those directly in it."""
    found: dict[str, Path] = {}
    for path in images or (folder / name for name in next(walk(folder))[1]):
        stem = path.relative_to(folder).with_suffix("").as_posix()
        if path.suffix.lower() in IMAGE_SUFFIXES and found.setdefault(stem, path) != path:
            raise UserError(f"{found[stem]} and {path.name} differ only in their extension. Remove one of them.")
    return found
