"""Accounting for the images below a data set's folder that no split uses."""

import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from onecard.data.files import IMAGE_SUFFIXES, walk
from onecard.messages import notice

_UNREAD = {".gif", ".heic", ".heif", ".avif", ".jxl", ".jp2", ".exr", ".dng", ".cr2", ".nef", ".arw", ".psd", ".tga"}
_MOST_NOTICES = 8


def report_unused(root: Path, used: Iterable[object], data_name: str) -> None:
    """One notice for each reason and each folder two levels down."""
    known, unused = set(map(str, used)), defaultdict[tuple[str, tuple[str, ...]], list[str]](list)
    for parts, names in walk(root):
        prefix = str(root.joinpath(*parts, "_"))[:-1]
        left = [name for name in names if prefix + name not in known]
        for name in left:
            if (suffix := os.path.splitext(name)[1].lower()) in _UNREAD:  # noqa: PTH122 (a Path would be slow)
                unused[f"{suffix} files are not read, so save them as PNG", parts[:2]].append(prefix + name)
            elif suffix in IMAGE_SUFFIXES or suffix == ".pfm":
                elsewhere = f"data.name={data_name} does not read that folder, or not with these settings"
                reason = "they have no partner, or no place in this layout" if len(left) < len(names) else elsewhere
                unused[reason, parts[:2]].append(prefix + name)
    groups = sorted(unused.items(), key=lambda item: -len(item[1]))
    for (reason, _), files in groups[:_MOST_NOTICES]:
        notice(f"{len(files):,} image(s), such as {files[0]}, are in no split: {reason}.")
    if rest := [file for _, files in groups[_MOST_NOTICES:] for file in files]:
        notice(f"For those reasons, {len(rest):,} more in other folders are in no split, such as {rest[0]}.")
