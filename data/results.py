"""Naming and writing what `onecard predict` makes."""

import hashlib
import io
import json
import zipfile
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from PIL import Image

from onecard.data.files import describe, read_json, write_file
from onecard.data.images import Array, encoded
from onecard.data.tree import IMAGE, Tree
from onecard.messages import UserError, notice

MANIFEST = ".onecard-results.json"


def distinct(names: Sequence[str]) -> list[str]:
    """Return the names, with a number before any two that would be one file on a disk that ignores letter case."""
    while len(uses := Counter(map(str.lower, names))) < len(names):
        names = [name if uses[name.lower()] == 1 else f"{number}_{name}" for number, name in enumerate(names, 1)]
    return list(names)


def images_in(files: Sequence[Path], usage: str = "Give images or their folder.") -> list[Path]:
    """Return the given files and the images below the given folders, each once. Earlier results are left out."""
    images: dict[Path, Path] = {}
    for file in files:
        found = [file]
        if file.is_dir():
            ours = results_below(file)
            found = [path for name, _ in Tree.of(file).find(f".*{IMAGE}") if (path := file / name) not in ours]
        if not found:
            raise UserError(f"There is no image in {file}, which holds {describe(file)}. {usage}")
        images |= {path.resolve(): path for path in found}
    return list(images.values())


def results_below(folder: Path) -> set[Path]:
    """Return the files that earlier commands wrote below a folder."""
    return {path.parent / name for path in folder.rglob(MANIFEST) for name in _manifest(path.parent)}


class Results:
    """Writes the files of one command. It replaces only what onecard wrote earlier and nobody has changed since.

    Each file belongs to something, such as an input's name, which `write` takes as `of`. On leaving the context,
    earlier files that belong to the same things are removed. By default a file belongs to `command`, so that two
    commands can share a folder.
    """

    def __init__(self, folder: Path, command: str = "") -> None:
        self.folder, self.command, self.written = folder, command, list[Path]()
        self._earlier, self._own = _manifest(folder), dict[str, list[str]]()

    def write(self, name: str, content: bytes | Array | Image.Image, of: str = "") -> Path:
        """Write bytes or an image as the file `name`, and return its path."""
        path = self.folder / name
        data = content if isinstance(content, bytes) else encoded(content, path.suffix)
        if path.exists() and _digest(path.read_bytes()) not in (_digest(data), *self._earlier.get(name, ())[:1]):
            raise UserError(f"A result would overwrite {path}, which onecard did not write. Choose another out=.")
        write_file(path, data, durable=False)
        self._own[name] = [_digest(data), of or self.command]
        self.written.append(path)
        return path

    def submit(self, members: Mapping[str, Path]) -> None:
        """Write submission.zip for a benchmark's server. `members` gives the file for each name in it."""
        if members:
            with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
                for name, path in members.items():
                    archive.write(path, name)
            self.write("submission.zip", buffer.getvalue())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        replaced = set() if failure else {self.command, *(of for _, of in self._own.values())}
        others = {}
        for name, (digest, of) in self._earlier.items():
            if name not in self._own and (path := self.folder / name).is_file():
                if of in replaced and _digest(path.read_bytes()) == digest:
                    path.unlink()
                else:
                    others[name] = [digest, of]
        if others and not failure:
            notice(
                f"{self.folder} also holds {len(others):,} earlier result(s) for other inputs, such as {min(others)}."
            )
        if self._own:
            write_file(self.folder / MANIFEST, json.dumps(others | self._own).encode())


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _manifest(folder: Path) -> dict[str, list[str]]:
    listed = read_json(folder / MANIFEST) if (folder / MANIFEST).is_file() else {}
    return {name: entry for name, entry in listed.items() if ".." not in Path(name).parts and not Path(name).anchor}
