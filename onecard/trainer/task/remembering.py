"""What is worked out from each file of a data set is kept on disk, so that a second start reads only what changed."""

import hashlib
import marshal
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from onecard.device.cache import Entry
from onecard.messages import log

T = TypeVar("T")
_MANY = 2000  # files, from which the wait is announced


def remembered(compute: Callable[[Path], T], root: Path, files: Iterable[Path]) -> dict[Path, T]:
    """Return `compute(file)` for each file that exists. It must give plain values that depend on the file alone."""
    entry, stamps = Entry("data", (compute.__name__, str(root.resolve()))), _stamps(files)
    known: dict[str, Any] = marshal.loads(entry.read() or marshal.dumps({}))
    stale = [file for file, stamp in stamps.items() if known.get(str(file), [None])[0] != stamp]
    if len(stale) > _MANY:
        log.info(f"Reading {len(stale):,} files in {root}. A later start reads only those that have changed.")
    try:
        for file in stale:
            known[str(file)] = stamps[file], compute(file)
    finally:
        if stale:
            entry.write(marshal.dumps(known))
    return {file: known[str(file)][1] for file in stamps}


def twins_among(root: Path, names: Iterable[str]) -> dict[str, str]:
    """Return, for each file below `root` that is identical to another, the first of them."""
    paths = {root / name: name for name in names}
    sizes = {file: size for file, (size, *_) in _stamps(paths).items()}
    shared = Counter(sizes.values())  # a file of a size of its own need not be read
    digests = remembered(_digest, root, (file for file, size in sizes.items() if shared[size] > 1))
    counts, firsts = Counter(digests.values()), dict[bytes, str]()
    return {paths[file]: firsts.setdefault(each, paths[file]) for file, each in digests.items() if counts[each] > 1}


def _digest(file: Path) -> bytes:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").digest()


def _stamps(files: Iterable[Path]) -> dict[Path, tuple[int, int, int]]:
    """Return each existing file's size and times, which show whether it has changed."""
    stamps = {}
    for file in files:
        with suppress(OSError):  # it is reported when its sample is read
            stamps[file] = (stat := file.stat()).st_size, stat.st_mtime_ns, stat.st_ctime_ns
    return stamps
