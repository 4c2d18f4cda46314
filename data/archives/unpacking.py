"""Unpacking archives into a folder. Each is read once, into a hidden folder, and its files are then moved into place.

So an archive that is refused leaves nothing behind, and a file appears whole or not at all.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from onecard.data.archives.reading import ArchiveFile, Member, archive_stem
from onecard.data.files import read_json, write_file, written_atomically
from onecard.messages import UserError, gib, log, notice, some

RECORDS = ".onecard-archives"  # in the target: which archives are unpacked, and which were begun
_UNFINISHED = ".unfinished"
_DISK_BLOCK = 4096  # the least that a file takes
_MOST_RATIO, _ANY_RATIO = 200, 2**26  # of unpacked to packed size; up to so many bytes, any will do
_BZIP2_RATE, _DISK_RATE = 10e6, 100e6  # bytes of an archive in a second
ShowProgress = Callable[[Iterable[Any], int, str], Iterable[Any]]  # (items, total or 0 if unknown, title) -> the items


def unpack(archives: Sequence[ArchiveFile], root: Path, counted: ShowProgress) -> dict[str, int]:
    """Unpack what `root` lacks, and return the number of files written for each archive.

    Raises:
        UserError: An archive is damaged or unsafe, a different file is in the way, or the disk is too small.
    """
    if os.path.lexists(root) and not root.is_dir():
        raise UserError(f"data.root={root} is not a folder. Give the archives after the settings, without a key.")
    written = {str(each.path): 0 for each in archives}
    waiting = [each for each in archives if not _is_unpacked(each, root)]
    log.info(f"{len(archives) - len(waiting)} of {len(archives)} archive(s) are already unpacked.")
    # Without decompressing it, all that is known of a compressed tar is that it needs at least its own size.
    sizes = (
        (size for _, _, size in _members(each, root)) if each.kind in ("zip", "tar") else [each.size]
        for each in waiting
    )
    _require_room(sum(map(sum, sizes)), root)
    seconds = sum(each.size / (_BZIP2_RATE if "bz" in each.kind else _DISK_RATE) for each in waiting)
    log.info(f"Unpacking the others into {root} takes roughly {seconds / 60:,.0f} minute(s).")
    is_new = not root.exists()
    marks = [_record_of(each, root, _UNFINISHED) for each in waiting]
    _require_inside(root / RECORDS, root)
    try:
        with FileLock(root / RECORDS / "lock", blocking=False):
            for archive, mark in zip(waiting, marks, strict=True):  # all first, so that a stop between two is known
                write_file(mark, json.dumps({"archive": archive.path.name}).encode())
            return written | {str(each.path): _unpack(each, root, counted) for each in waiting}
    except Timeout as error:
        raise UserError(f"Another `onecard prepare` is writing to {root}. Wait until it has finished.") from error
    except UserError:
        for mark in marks:
            mark.unlink(missing_ok=True)
        if is_new and len(list(root.iterdir())) == 1:
            shutil.rmtree(root)
        raise


def unfinished(root: Path) -> list[str]:
    """Return a message for each archive that was begun in `root` and not finished."""
    return [
        f"{root} is incomplete: unpacking {read_json(path)['archive']} did not finish. Run `onecard prepare` with "
        f"that archive again; or, if you have unpacked it yourself, remove {path}."
        for path in sorted((root / RECORDS).glob(f"*{_UNFINISHED}"))
    ]


def _members(archive: ArchiveFile, root: Path) -> Iterator[tuple[str, Member, int]]:
    """Yield each file that is unpacked, with its path below `root` and the room that it needs there."""
    total, most = 0, max(_ANY_RATIO, _MOST_RATIO * archive.size)
    for member in archive.members():
        if (total := total + member.size) > most:
            raise UserError(
                f"{archive.path} unpacks to more than {_MOST_RATIO} times its size, which is the limit. If you trust "
                "it, unpack it into data.root yourself."
            )
        # Someone may have packed a folder that was prepared, with its records.
        if (name := archive.target(member.name)) and RECORDS not in name.lower().split("/"):
            yield name, member, 0 if os.path.lexists(root / name) else member.size + _DISK_BLOCK


def _unpack(archive: ArchiveFile, root: Path, counted: ShowProgress) -> int:
    stage, names, new = root / RECORDS / "stage", [], []
    shutil.rmtree(stage, ignore_errors=True)  # left by a kill
    try:
        for name, member, size in counted(_members(archive, root), 0, archive.path.name):
            names.append(name)
            _require_inside((root / name).parent, root)
            if not size or (stage / name).exists():  # there, on a disk that ignores letter case, under another name
                _require_same(stage / name if size else root / name, member, archive)
                continue
            _require_room(size, root)
            (stage / name).parent.mkdir(parents=True, exist_ok=True)
            with written_atomically(stage / name) as file:
                file.writelines(member.blocks())
            new.append(name)
        if not names:
            raise UserError(f"{archive.path} holds no files of this data set. Download it again.")
        for name in new:
            os.renames(stage / name, root / name)
    except OSError as error:
        raise UserError(
            f"Cannot unpack {archive.path}: {error}. Check the disk's space, the folder's permissions, and that no "
            "file has the name of one of its folders."
        ) from error
    finally:
        shutil.rmtree(stage, ignore_errors=True)
    write_file(
        _record_of(archive, root), json.dumps({"files": names, "state": _state_of(archive, root, names)}).encode()
    )
    _record_of(archive, root, _UNFINISHED).unlink(missing_ok=True)
    if inner := [str(root / name) for name in names if archive_stem(name)]:
        notice(f"{archive.path} held archives: {some(inner)}. If the data are in them, prepare those next.")
    return len(new)


def _require_room(needed: int, root: Path) -> None:
    real = root.resolve()
    free = shutil.disk_usage(next(each for each in (real, *real.parents) if each.exists())).free
    if needed > free:
        raise UserError(
            f"Unpacking needs at least {gib(needed)} more, but the disk of {root} has {gib(free)} free, so nothing was "
            "unpacked from this archive. Free some space, or give a data.root on another disk."
        )


def _require_same(path: Path, member: Member, archive: ArchiveFile) -> None:
    with path.open("rb") as file:
        if any(file.read(len(block)) != block for block in member.blocks()) or file.read(1):
            raise UserError(
                f"A file differs from that in {archive.path}, and is not overwritten: {path}. Move it away, leave that "
                "archive out, or give another data.root."
            )


def _is_unpacked(archive: ArchiveFile, root: Path) -> bool:
    """Return whether neither the archive nor its files have changed since it was unpacked, which may take hours."""
    with suppress(UserError, OSError, KeyError, TypeError):  # without a sound record, the files are compared
        record = read_json(_record_of(archive, root))
        is_finished = not _record_of(archive, root, _UNFINISHED).exists()
        return is_finished and record["state"] == _state_of(archive, root, record["files"])
    return False


def _record_of(archive: ArchiveFile, root: Path, suffix: str = ".json") -> Path:
    return root / RECORDS / f"{archive.stem.lower()}{suffix}"


def _state_of(archive: ArchiveFile, root: Path, names: Iterable[str]) -> str:
    stats = (path.stat() for path in (*archive.parts, *(root / name for name in names)))
    return hashlib.sha256(str([(each.st_size, each.st_mtime_ns) for each in stats]).encode()).hexdigest()


def _require_inside(folder: Path, root: Path) -> None:
    if not folder.resolve().is_relative_to(root.resolve()):
        raise UserError(
            f"{folder} leads by a link to {folder.resolve()}, outside data.root, where nothing is written. Remove "
            "the link, or leave that archive out."
        )
