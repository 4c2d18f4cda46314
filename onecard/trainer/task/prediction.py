"""Which files make up each prediction, for a task of one's own whose network may take several images."""

from collections.abc import Sequence
from pathlib import Path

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


def _paired_by_name(folders: Sequence[Path], usage: str) -> list[tuple[Path, ...]]:
    columns: list[dict[str, Path]] = []
    for folder in folders:
        columns.append({})
        for image in images_in([folder], usage):
            other = columns[-1].setdefault(image.relative_to(folder).with_suffix("").as_posix(), image)
            if other != image:
                raise UserError(f"{other} and {image.name} differ only in their extension. Remove one of them.")
    names = set[str]().union(*columns)
    for folder, column in zip(folders, columns, strict=True):
        if missing := sorted(names - column.keys()):
            raise UserError(f"{folder} has no image called {some(missing)}. Folders are paired by their files' names.")
    return [tuple(column[name] for column in columns) for name in columns[0]]
