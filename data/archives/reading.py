"""Reading the files of an archive, which may come in several parts. Nothing here writes."""

import io
import lzma
import re
import shutil
import stat
import subprocess
import tarfile
import zipfile
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, Self

from onecard.data.splits import split_named
from onecard.messages import UserError

BLOCK = 2**20
# A browser adds a number in brackets to a second download.
_NAME = re.compile(
    r"(?P<whole>(?P<stem>.+?)(?: ?\(\d+\))?\.(?P<kind>zip|7z|rar|tgz|tbz2?|txz|tar(?: ?\(\d+\))?(?:\.(?:gz|bz2|xz))?))"
    r"(?:\.(?:part[-_.]?)?(?P<part>\d{1,3}|a[a-z]))?",
    re.IGNORECASE,
)
_NOTE = re.compile(r"(readme|licen[cs]e)(\.\w+)?", re.IGNORECASE)
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, OSError, UnicodeDecodeError)


@dataclass(frozen=True)
class Member:
    """A file in an archive. `blocks` can be called until the next member is asked for."""

    name: str  # a relative path with forward slashes, which never leads upwards
    size: int
    blocks: Callable[[], Iterator[bytes]]


@dataclass(frozen=True)
class ArchiveFile:
    """An archive on the disk, in one or several parts, and where its files belong."""

    path: Path  # without a part's number
    stem: str
    kind: str
    parts: tuple[Path, ...]
    into: str | None = None  # the folder below `data.root` that it is unpacked into, if it is a known download
    only: str = ""  # its one folder that is unpacked, if not all are

    @property
    def size(self) -> int:
        """Its bytes on the disk."""
        return sum(part.stat().st_size for part in self.parts)

    def target(self, member: str) -> str | None:
        """Return a member's path below `data.root`, or None if it is not unpacked."""
        parts = member.split("/")
        if self.only:
            if self.only not in parts[:-1]:
                return None
            parts = parts[parts.index(self.only) :]
        if len(parts) == 1 and _NOTE.fullmatch(member):  # each archive of a data set may bring its own
            parts = [f"{self.stem}-{member}"]
        # train.zip and val.zip may both have images/ at their top, and then only their names tell them apart.
        is_a_split = self.into is None and split_named(self.stem) and not any(map(split_named, parts[:-1]))
        into = self.stem if is_a_split else self.into or ""
        return PurePosixPath(into, *parts[parts[0].lower() == into.lower() :]).as_posix()  # it may have that folder

    def members(self) -> Iterator[Member]:
        """Yield the files in the order in which they are stored, or raise a UserError that names the archive."""
        read = {"zip": self._zip_members, "7z": self._converted_members, "rar": self._converted_members}
        with self._reporting_damage():
            for member in read.get(self.kind, self._tar_members)():
                if "__MACOSX" not in member.name.split("/"):
                    yield member

    def _zip_members(self) -> Iterator[Member]:
        if self.path.with_suffix(".z01").exists():
            raise UserError(f"{self.path} is a split zip. Join it first, with: zip -s 0 NAME.zip --out FOLDER/NAME.zip")
        with io.BufferedReader(_Joined(self.parts)) as file, zipfile.ZipFile(file) as archive:
            for info in archive.infolist():
                if stat.S_ISLNK(info.external_attr >> 16):
                    raise self._not_a_file(info.filename)
                if info.flag_bits & 1 or info.compress_type not in (0, 8, 12, 14):  # stored, deflate, bzip2, LZMA
                    raise UserError(
                        f"{self.path} has a password, or a compression that Python cannot read. Unpack it into "
                        "data.root with another program, such as 7-Zip."
                    )
                if not info.filename.endswith(("/", "\\")):
                    blocks = partial(self._blocks, archive.open, info)
                    name = info.filename
                    with suppress(UnicodeError):  # macOS writes UTF-8 without the flag that says so
                        name = name if info.flag_bits & 0x800 else name.encode("cp437").decode()
                    yield Member(self._safe(name), info.file_size, blocks)

    def _tar_members(self) -> Iterator[Member]:
        with io.BufferedReader(_Joined(self.parts), BLOCK) as file:
            yield from self._members_of_tar(file, "r:*")

    def _converted_members(self) -> Iterator[Member]:
        """Yield the files of a 7z or RAR archive, which Python cannot read.

        bsdtar turns it into a tar stream, which is checked like any other.
        """
        if len(self.parts) > 1 or not (program := shutil.which("bsdtar")):
            raise UserError(
                f"{self.path} can be read only in one piece, and only with the program bsdtar (libarchive-tools in "
                "apt, libarchive in conda). Install that, or unpack the archive into data.root with 7-Zip."
            )
        command = [program, "-cf", "-", "--format=pax", f"@{self.parts[0].resolve()}"]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
            yield from self._members_of_tar(process.stdout, "r|")
        if process.returncode:
            raise EOFError("bsdtar could not read it")

    def _members_of_tar(self, file: Any, mode: Any) -> Iterator[Member]:
        with tarfile.open(fileobj=file, mode=mode, tarinfo=_StrictHeader) as archive:
            for info in archive:
                if info.isfile():
                    blocks = partial(self._blocks, archive.extractfile, info)
                    yield Member(self._safe(info.name), info.size, blocks)
                elif not info.isdir():
                    raise self._not_a_file(info.name)
            # Reading to the end verifies the compression's checksum, and finds a hole in an unfinished download.
            while rest := archive.fileobj.read(BLOCK):
                if rest.strip(b"\0"):
                    raise tarfile.ReadError("there are data after its end")

    def _blocks(self, open_member: Callable[[Any], Any], info: object) -> Iterator[bytes]:
        with self._reporting_damage(), open_member(info) as file:
            while block := file.read(BLOCK):
                yield block

    def _safe(self, name: str) -> str:
        path = PureWindowsPath(name)  # which takes both kinds of slash
        if not path.parts or any(part == ".." or PureWindowsPath(part).anchor for part in path.parts):
            raise UserError(
                f"{self.path} holds {name!r}, which would be written outside data.root. Download it again from the "
                "data set's own site."
            )
        return path.as_posix()

    def _not_a_file(self, name: str) -> UserError:
        return UserError(
            f"{self.path} holds {name!r}, a link or a device, and only plain files are unpacked. If you trust the "
            "archive, unpack it into data.root yourself."
        )

    @contextmanager
    def _reporting_damage(self) -> Iterator[None]:
        try:
            yield
        except _DAMAGE as error:
            if isinstance(error, OSError) and error.filename:  # it could not be opened at all
                raise
            parts = f" Check that none of its parts is missing after {self.parts[-1].name}." * (len(self.parts) > 1)
            raise UserError(
                f"{self.path} is damaged, incomplete or not an archive ({str(error).splitlines()[0].rstrip(':')}). "
                f"Download it again.{parts} A checkpoint named .tar is no archive: give it as weights=."
            ) from error


def archive_at(path: Path) -> ArchiveFile | None:
    """Return the archive that a file is, or is a part of. None if its name is not an archive's."""
    if not (found := _NAME.fullmatch(path.name)):
        return None
    parts = _parts_of(path.parent, found["whole"]) if found["part"] else (path,)
    return ArchiveFile(path.with_name(found["whole"]), found["stem"], found["kind"].lower(), parts)


def archive_stem(name: str) -> str | None:
    """Return an archive's name without its endings, in lower case. None for any other file."""
    return found["stem"].lower() if (found := _NAME.fullmatch(name)) else None


def _parts_of(folder: Path, whole: str) -> tuple[Path, ...]:
    """Return an archive's parts in order. They are numbered from 0 or 1, as by 7-Zip, or from `aa`, as by `split`."""
    numbered = []
    for path in folder.iterdir():
        if (found := _NAME.fullmatch(path.name)) and found["whole"] == whole and (part := found["part"]):
            numbered.append((int(part) if part.isdecimal() else ord(part[1].lower()) - ord("a"), path))
    numbers, parts = zip(*sorted(numbered), strict=True)
    if numbers != tuple(range(min(numbers[0], 1), numbers[-1] + 1)):
        names = ", ".join(part.name for part in parts)
        raise UserError(f"A part of {folder / whole} is missing: there are only {names}. Download the others.")
    return parts


class _StrictHeader(tarfile.TarInfo):
    """A tar header that raises an error if it is missing or damaged.

    `tarfile` would take that for the end of the archive, which would hide the later files.
    """

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                raise
            raise tarfile.ReadError(str(error)) from error


class _Joined(io.RawIOBase):
    """Several files read as one, so that joining them takes no room on the disk."""

    def __init__(self, parts: tuple[Path, ...]) -> None:
        self.parts, self.position = parts, 0
        self.starts = [0, *accumulate(part.stat().st_size for part in parts)]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := offset + (0, self.position, self.starts[-1])[whence]) < 0:
            raise OSError("it is too short")
        self.position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self.position >= self.starts[-1]:
            return 0
        index = bisect_right(self.starts, self.position) - 1
        with self.parts[index].open("rb", buffering=0) as file:
            file.seek(self.position - self.starts[index])
            count = file.readinto(buffer) or 0
        self.position += count
        return count
