"""Unpacking archives into a folder. All checks come before the first write, and a file appears whole or not at all."""

import hashlib
import json
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from onecard.data.archives.reading import BLOCK, ArchiveFile, Member, stem_of
from onecard.data.files import read_json, written_atomically
from onecard.messages import UserError, gib, log, notice, some

RECORDS = ".onecard-archives"  # in the target: which archives are unpacked, and which were begun
_PARTIAL = ".onecard-partial"  # the file that is being written
_UNFINISHED = ".unfinished"
_DISK_BLOCK = 4096  # the least that a file or a folder takes
ShowProgress = Callable[[Iterable[Any], int, str], Iterable[Any]]  # (items, total or 0 if unknown, title) -> the items


class Content(NamedTuple):
    """A file's size and checksum, by which two files are compared."""

    size: int
    crc: int


@dataclass
class _Survey:
    archive: ArchiveFile
    files: dict[str, Content]  # by their paths below the target
    absent: set[str]


def unpack(archives: Sequence[ArchiveFile], root: Path, counted: ShowProgress) -> dict[str, int]:
    """Unpack what `root` lacks, and return the number of files written for each archive.

    Raises:
        UserError: An archive is damaged or unsafe, a different file is in the way, or the disk is too small.
    """
    if os.path.lexists(root) and not root.is_dir():
        raise UserError(f"data.root={root} is not a folder. Give the archives after the settings, without a key.")
    written = {str(each.path): 0 for each in archives}
    surveys = []
    for archive in archives:
        if _is_unpacked(archive, root):
            log.info(f"{archive.path} is already unpacked.")
        else:
            surveys.append(_survey(archive, root, counted))
    if not surveys:
        return written
    _require_agreement(surveys)
    _require_room(surveys, root)
    (root / RECORDS).mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(root / RECORDS / "lock", blocking=False):
            for survey in surveys:  # all first, so that a stop between two archives is known as one
                _write_record(_record_of(survey.archive, root, _UNFINISHED), {"archive": survey.archive.path.name})
            return written | {str(survey.archive.path): _write_files(survey, root, counted) for survey in surveys}
    except Timeout as error:
        raise UserError(f"Another `onecard prepare` is writing to {root}. Wait until it has finished.") from error


def unfinished(root: Path) -> list[str]:
    """Return a message for each archive that was begun in `root` and not finished."""
    return [
        f"{root} is incomplete: unpacking {read_json(path)['archive']} did not finish. Run `onecard prepare` with "
        f"that archive again; or, if you have unpacked it yourself, remove {path}."
        for path in sorted((root / RECORDS).glob(f"*{_UNFINISHED}"))
    ]


def _survey(archive: ArchiveFile, root: Path, counted: ShowProgress) -> _Survey:
    """List an archive, and compare it with what is in the target."""
    path, files = archive.path, dict[str, Content]()
    log.info(f"Checking {path}.")
    for member in counted(archive.members(), 0, "Checking"):
        if (name := archive.target(member.name)) is None:
            continue
        if {RECORDS, _PARTIAL}.intersection(name.lower().split("/")):
            continue  # someone has packed a folder that was prepared, with its records
        content = Content(member.size, _crc(member.blocks()) if member.crc is None else member.crc)
        if files.setdefault(name, content) != content:
            raise UserError(f"{path} holds two different files named {member.name}. Unpack it yourself, and keep one.")
    if not files:
        raise UserError(f"{path} holds no files of this data set. Download it again.")
    absent = {name for name in files if not os.path.lexists(root / name)}
    if differing := [str(root / name) for name in files if name not in absent and not _holds(root / name, files[name])]:
        raise _in_the_way(differing, path)
    for folder in _folders_of(absent) | {RECORDS}:
        if os.path.lexists(root / folder) and not (root / folder).is_dir():
            raise _in_the_way([str(root / folder)], path)
        _require_inside(root / folder, root)
    return _Survey(archive, files, absent)


def _require_agreement(surveys: Sequence[_Survey]) -> None:
    """Raise a UserError if two archives, or one, need one path for different things."""
    owners: dict[str, _Survey] = {}
    folders = _folders_of(name for survey in surveys for name in survey.files)
    for survey in surveys:
        path = survey.archive.path
        for name, content in survey.files.items():
            if (owner := owners.setdefault(name, survey)).files[name] != content:
                raise UserError(
                    f"{owner.archive.path} and {path} both hold {name}, with different contents. Give only "
                    "one of them, or prepare each into a data.root of its own."
                )
            if name in folders:
                raise UserError(f"{name} is a file in {path}, but is needed as a folder too. Unpack it yourself.")


def _require_room(surveys: Sequence[_Survey], root: Path) -> None:
    sizes = {name: survey.files[name].size for survey in surveys for name in survey.absent}
    needed = _DISK_BLOCK * (sum(-(-size // _DISK_BLOCK) for size in sizes.values()) + len(_folders_of(sizes)))
    real = root.resolve()
    free = shutil.disk_usage(next(each for each in (real, *real.parents) if each.exists())).free
    if needed > free:
        raise UserError(
            f"Unpacking needs {gib(needed)}, but the disk of {root} has {gib(free)} free, so nothing was unpacked. "
            "Free some space, or give a data.root on another disk."
        )


def _write_files(survey: _Survey, root: Path, counted: ShowProgress) -> int:
    archive, count = survey.archive, 0
    if survey.absent:
        size = sum(survey.files[name].size for name in survey.absent)
        log.info(f"Unpacking {len(survey.absent):,} file(s), {gib(size)}, from {archive.path} into {root}.")
        for member in counted(archive.members(), len(survey.files), "Unpacking"):
            if not (name := archive.target(member.name)) or name not in survey.absent:
                continue
            if not os.path.lexists(root / name):
                _write_file(member, root / name, root)
                count += 1
            elif not _holds(root / name, survey.files[name]):  # as on a disk that ignores letter case
                raise _in_the_way([str(root / name)], archive.path)
    names = sorted(survey.files)
    _write_record(_record_of(archive, root), {"files": names, "state": _state_of(archive, root, names)})
    _record_of(archive, root, _UNFINISHED).unlink(missing_ok=True)
    if inner := [str(root / name) for name in names if stem_of(PurePosixPath(name).name)]:
        notice(f"{archive.path} held archives: {some(inner)}. If the data are in them, prepare those next.")
    return count


def _write_file(member: Member, path: Path, root: Path) -> None:
    temporary = path.with_name(_PARTIAL)
    _require_inside(path.parent, root)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary.unlink(missing_ok=True)  # left by a kill
        with temporary.open("xb") as file:
            file.writelines(member.blocks())
            file.flush()
            os.fsync(file.fileno())  # or a power cut could leave an empty file under the final name
        temporary.replace(path)
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror}. What is unpacked so far is kept. Check the disk's space and the "
            "folder's permissions, and run the same command again."
        ) from error
    finally:
        with suppress(OSError):
            temporary.unlink(missing_ok=True)


def _is_unpacked(archive: ArchiveFile, root: Path) -> bool:
    """Return whether neither the archive nor its files have changed since it was unpacked. Reading it may take
    hours.
    """
    with suppress(UserError, OSError, KeyError, TypeError):  # without a sound record, the files are compared
        record = read_json(_record_of(archive, root))
        is_finished = not _record_of(archive, root, _UNFINISHED).exists()
        return is_finished and record["state"] == _state_of(archive, root, record["files"])
    return False


def _record_of(archive: ArchiveFile, root: Path, suffix: str = ".json") -> Path:
    return root / RECORDS / f"{archive.stem.lower()}{suffix}"


def _write_record(path: Path, record: dict[str, Any]) -> None:
    with written_atomically(path) as file:
        file.write(json.dumps(record).encode())


def _state_of(archive: ArchiveFile, root: Path, names: Iterable[str]) -> str:
    stats = (path.stat() for path in (*archive.parts, *(root / name for name in names)))
    return hashlib.sha256(str([(each.st_size, each.st_mtime_ns) for each in stats]).encode()).hexdigest()


def _holds(path: Path, content: Content) -> bool:
    if not path.is_file() or path.stat().st_size != content.size:
        return False
    with path.open("rb") as file:
        return _crc(iter(partial(file.read, BLOCK), b"")) == content.crc


def _crc(blocks: Iterable[bytes]) -> int:
    crc = 0
    for block in blocks:
        crc = zlib.crc32(block, crc)
    return crc


def _folders_of(names: Iterable[str]) -> set[str]:
    innermost = {name.rpartition("/")[0] for name in names}
    return {str(folder) for each in innermost for folder in PurePosixPath(each, "_").parents}


def _require_inside(folder: Path, root: Path) -> None:
    if not folder.resolve().is_relative_to(root.resolve()):
        raise UserError(
            f"{folder} leads by a link to {folder.resolve()}, outside data.root, where nothing is written. Remove "
            "the link, or leave that archive out."
        )


def _in_the_way(files: list[str], archive: Path) -> UserError:
    return UserError(
        f"{len(files):,} file(s) differ from those in {archive}, and are not overwritten: {some(files, 3)}. Move "
        "them away, leave that archive out, or give another data.root."
    )
