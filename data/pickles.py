"""Reading `torch.save` files that pickle whole objects, without importing or calling anything that they name.

It takes two passes. Unpickling gives every name, `OrderedDict` and torch's own included, a stand-in that only records
what the file does to it. The records are then read as data: tensors become tensors, a network its state dict, and
any other object the dict of its attributes, or None if it has none.
"""

import io
import pickle
import struct
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, ClassVar

import torch
from torch import Tensor

_MAGIC = 0x1950A86A20F9469CFC6C
_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


def load_inertly(path: Path) -> Any:
    """Return the tensors and plain values in a file of any of torch's three formats, on the CPU.

    A damaged file can make it raise any error.
    """
    with path.open("rb") as file:
        start = file.read(512)
        file.seek(0)
        if start.startswith(b"PK\x03\x04"):
            return _read_zip(file)
        return _read_tar(file) if start[257:262] == b"ustar" else _read_stream(file)


class _StandIn:
    """Takes whatever pickle's opcodes can do to an object. Each name in a file gets a subclass."""

    name: ClassVar[str] = ""  # without its module, which has changed between versions of torch and of Python
    arguments: tuple[Any, ...]
    state: Any
    entries: dict[Any, Any]
    elements: list[Any]

    def __new__(cls, *arguments: Any, **keywords: Any) -> "_StandIn":
        self = super().__new__(cls)
        self.arguments, self.state, self.entries, self.elements = arguments, None, {}, []
        return self

    def __call__(self, *arguments: Any) -> "_StandIn":
        return _StandIn(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, value: Any) -> None:
        self.elements.append(value)

    add = append


class _StorageReference(_StandIn):
    """A persistent id: a reference to data that lie outside the pickle."""


class _Unpickler(pickle._Unpickler):
    """Unpickles to stand-ins. It is Python's version, since one wrong byte can make the C version fill gigabytes."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")  # which takes any bytes that Python 2 kept in a str
        self.storage_types: dict[str, type[_StandIn]] = {}  # by key, of the storages that it has met

    def find_class(self, module: str, name: str) -> type[_StandIn]:
        return type("StandIn", (_StandIn,), {"name": name})

    def persistent_load(self, reference: Any) -> Any:
        # A network's class comes with its source text, in a tuple that ends (class, file, text).
        if isinstance(reference, tuple):
            if reference[0] != "storage":
                return reference[-3]
            self.storage_types[reference[2]] = reference[1]
        return _StorageReference(reference)


class _Reader:
    """Turns stand-ins into data. `fetch` gives the tensor that a persistent id refers to."""

    def __init__(self, fetch: Callable[[Any], Tensor]) -> None:
        self.fetch = fetch
        self.seen: dict[int, tuple[Any, Any]] = {}  # with each record, so that its id is not used again

    def read(self, record: Any) -> Any:
        if isinstance(record, type):
            return None
        if not isinstance(record, _StandIn | dict | list | tuple | set | frozenset):
            return record
        if id(record) not in self.seen:
            self.seen[id(record)] = record, None  # which is what a cycle finds
            self.seen[id(record)] = record, self._convert(record)
        return self.seen[id(record)][1]

    def _convert(self, record: Any) -> Any:
        if isinstance(record, dict):
            # An old optimiser's state is keyed by parameters, which are left out along with it.
            return {key: self.read(value) for key, value in record.items() if isinstance(key, str | int)}
        if not isinstance(record, _StandIn):
            return tuple(map(self.read, record)) if isinstance(record, tuple) else list(map(self.read, record))
        if isinstance(record, _StorageReference):
            return self.fetch(record.arguments[0])
        if record.name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            storage, offset, size, stride = self.read(record.arguments[:4])
            return storage.as_strided(size, stride, storage.storage_offset() + offset)
        if record.name in ("_rebuild_parameter", "_rebuild_parameter_with_state", "Parameter", "Variable"):
            return self.read((record.arguments or record.state)[0])
        if record.name == "OrderedDict" and record.arguments:  # Python 2 lists its items here
            return self.read(dict(record.arguments[0]))
        if record.name in ("set", "frozenset"):
            return self.read(record.arguments[0])
        if record.entries or record.name in ("OrderedDict", "defaultdict"):
            return self.read(record.entries)
        if not isinstance(record.state, dict):
            return self.read(record.elements) or None
        attributes = self.read(record.state)
        return dict(_state_dict(attributes)) if {"_parameters", "_modules"} <= attributes.keys() else attributes


def _state_dict(module: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """Yield a module's state dict from its attributes, among which its children are already state dicts."""
    own = module["_parameters"] | module.get("_buffers", {})
    transient = module.get("_non_persistent_buffers_set") or ()
    yield from ((key, value) for key, value in own.items() if value is not None and key not in transient)
    for name, child in module["_modules"].items():
        yield from ((f"{name}.{key}", value) for key, value in (child or {}).items())


def _values(raw: bytes, storage_type: type[_StandIn]) -> Tensor:
    dtype = _DTYPES[storage_type.name]
    return torch.frombuffer(bytearray(raw), dtype=dtype) if raw else torch.empty(0, dtype=dtype)


def _integers(file: IO[bytes], count: int) -> tuple[int, ...]:
    return struct.unpack(f"<{count}q", file.read(8 * count))


def _next_storage(file: IO[bytes], storage_type: type[_StandIn]) -> Tensor:
    """Read a storage: the number of its elements, and then the elements."""
    size = _integers(file, 1)[0] * _DTYPES[storage_type.name].itemsize
    if len(raw := file.read(size)) != size:
        raise EOFError("it ends too soon")
    return _values(raw, storage_type)


def _read_zip(file: IO[bytes]) -> Any:
    """Read the format of torch 1.6 and later: `data.pkl`, and a member for each storage."""
    with zipfile.ZipFile(file) as archive:
        folder = archive.namelist()[0].partition("/")[0]
        unpickler = _Unpickler(io.BytesIO(archive.read(f"{folder}/data.pkl")))
        content = unpickler.load()
        storages = {
            key: _values(archive.read(f"{folder}/data/{key}"), kind) for key, kind in unpickler.storage_types.items()
        }
    return _Reader(lambda reference: storages[reference[2]]).read(content)


def _read_stream(file: IO[bytes]) -> Any:
    """Read the format before 1.6: a magic number, a version, a platform, the content, storage keys, and data."""
    if _Unpickler(file).load() != _MAGIC:
        raise ValueError("it does not start as torch.save's files do")
    for _ in ("version", "platform"):
        _Unpickler(file).load()
    unpickler = _Unpickler(file)
    content = unpickler.load()
    storages = {key: _next_storage(file, unpickler.storage_types[key]) for key in _Unpickler(file).load()}

    def fetch(reference: Any) -> Tensor:
        storage, view = storages[reference[2]], reference[5]
        return storage if view is None else storage.narrow(0, *view[1:])

    return _Reader(fetch).read(content)


def _read_tar(file: IO[bytes]) -> Any:
    """Read torch's first format, in which torchvision's early ImageNet weights come. Nothing is unpacked to disk."""
    with tarfile.open(fileobj=file, mode="r:") as archive:

        def member(name: str) -> IO[bytes]:
            if (found := archive.extractfile(name)) is None:
                raise ValueError(f"its {name} is not a file")
            return io.BytesIO(found.read())

        part, stored = member("storages"), {}
        for _ in range(_Unpickler(part).load()):
            key, _device, storage_type = _Unpickler(part).load()
            stored[key] = _next_storage(part, storage_type)
        for key, whole, offset, count in _Unpickler(part).load():
            stored[key] = stored[whole].narrow(0, offset, count)

        part = member("tensors")
        for _ in range(_Unpickler(part).load()):
            key, storage, _tensor_type = _Unpickler(part).load()
            (axes,) = struct.unpack("<i4x", part.read(8))
            size, stride, (offset,) = _integers(part, axes), _integers(part, axes), _integers(part, 1)
            stored[key] = stored[storage].as_strided(size, stride, stored[storage].storage_offset() + offset)
        return _Reader(lambda reference: stored[int(reference)]).read(_Unpickler(member("pickle")).load())
