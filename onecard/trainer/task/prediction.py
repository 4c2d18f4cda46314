"""Which files make up each prediction. A network may take several images, which folders hold under one name."""

from collections.abc import Sequence
from pathlib import Path

from onecard.data.files import IMAGE_SUFFIXES, walk
from onecard.data.results import images_in
from onecard.messages import UserError, some


def group_images(paths: Sequence[Path], count: int) -> list[tuple[Path, ...]]:
    """Return the images of each prediction: `count` consecutive files, or those of one name in `count` folders."""
    if count == 1:
        return [(image,) for image in images_in(paths)]
    usage = f"This network takes {count} images. Give {count} files at a time, or a folder for each of its inputs."
    if len(paths) % count:
        raise UserError(f"predict was given {len(paths)} path(s). {usage}")
    groups = []
    for start in range(0, len(paths), count):
        given = tuple(paths[start : start + count])
        if all(path.is_dir() for path in given):
            groups += _paired_by_name(given, usage)
        elif any(path.is_dir() for path in given):
            raise UserError(f"{some([str(path) for path in given])} are files and folders mixed. {usage}")
        else:
            groups.append(given)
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


def _paired_by_name(folders: Sequence[Path], usage: str) -> list[tuple[Path, ...]]:
    columns = [files_by_stem(folder, images_in([folder], usage)) for folder in folders]
    names = set[str]().union(*columns)
    for folder, column in zip(folders, columns, strict=True):
        if missing := sorted(names - column.keys()):
            raise UserError(f"{folder} has no image called {some(missing)}. Folders are paired by their files' names.")
    return [tuple(column[name] for column in columns) for name in columns[0]]
