"""Reading weight files, ours and other people's, without running anything that they name."""

import json
import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from onecard.config.files import Settings, flatten
from onecard.data.files import write_file
from onecard.data.pickles import load_inertly
from onecard.messages import UserError, notice, some, user_path

CHECKPOINT_FORMAT = 1  # of exports too
_STATE_KEYS = "state_dict", "model", "model_state_dict", "model_state", "net", "network", "weights", "module"
_EXPORT_KEY = "onecard"  # in a safetensors file's metadata

StateDict = dict[str, Tensor]


class DamagedFile(UserError):
    """A file that was cut short or changed, or never held tensors."""


@dataclass(frozen=True)
class Weights:
    """What a weight file holds."""

    path: Path
    tensors: StateDict  # without the prefixes of DataParallel and torch.compile
    settings: Settings | None  # the config that trained them, if the file is one of ours
    held_out: list[str] | None = None  # the names that its run validated on, where that was a draw
    optimizers: list[dict[str, Any]] | None = None
    buffers: StateDict = field(default_factory=dict)  # the non-persistent ones that training changed


def read_weights(name: str, find_in: Callable[[Path], Path | None] = lambda folder: None) -> Weights:
    """Read a checkpoint or an export of ours, a run's folder (its best.pt), or a network in any usual wrapper."""
    path = user_path(name)
    if path.is_dir():
        found = next((path / file for file in ("best.pt", "last.pt") if (path / file).is_file()), None) or find_in(path)
        if not found:
            raise UserError(f"weights={name} is a folder without best.pt or last.pt. Give the file, not unpacked.")
        path = found
    content = load_file(path)
    if is_checkpoint(content, path):
        if "skips" in content and content["skips"] == content["step"]:
            notice(f"Every step of {path} was skipped, so it holds the weights that its run started with.")
        return Weights(
            path,
            content.get("ema") or content["model"],
            flatten(content["config"]),
            content.get("held_out"),
            content.get("optimizers"),
            content.get("buffers", {}),
        )
    if state := _state_in(content):
        return Weights(path, {bare_key(str(key)): value for key, value in state.items()}, None)
    raise UserError(
        f"{path} holds no state dict, or several. Give a checkpoint of onecard's, or the authors' file as downloaded."
    )


def _state_in(content: Any, depth: int = 3) -> dict[Any, Tensor] | None:
    """Return the tensors under a usual key, or those of the dict itself, or those of its only part that has any."""
    if not (depth and isinstance(content, Mapping)):
        return None
    own = {key: each for key, each in content.items() if isinstance(each, Tensor) and key != "n_averaged"}  # SWA's
    parts = {key: state for key, each in content.items() if (state := _state_in(each, depth - 1))}
    usual = next(filter(None, map(parts.get, _STATE_KEYS)), None)
    return usual or (own if 2 * len(own) > len(content) else parts.popitem()[1] if len(parts) == 1 else None)


def bare_key(key: str) -> str:
    """Return a key without what DataParallel and torch.compile put in it."""
    return key.replace("_orig_mod.", "").removeprefix("module.")


def is_checkpoint(content: Any, path: Path) -> bool:
    """Return whether a file's content is one of our checkpoints or exports. Raise if it is too new or damaged."""
    if not (isinstance(content, dict) and {"format", "config", "model"} <= content.keys()) or content["format"] == "pt":
        return False
    if content["format"] > CHECKPOINT_FORMAT:
        raise UserError(f"{path} has checkpoint format {content['format']}, from a newer onecard. Upgrade onecard.")
    if path.suffix.lower() != ".safetensors" and zipfile.is_zipfile(path):
        _require_checksums(path)
    return True


def _require_checksums(path: Path) -> None:
    """Raise if a zip member's checksum is wrong. torch does not check them, so a weight could change silently."""
    with suppress(zipfile.BadZipFile, ValueError, NotImplementedError), zipfile.ZipFile(path) as archive:
        if archive.testzip() is None:
            return
    raise DamagedFile(f"{path} is damaged: a checksum is wrong. Use an earlier checkpoint, or copy it again.")


def write_export(path: Path, state: Mapping[str, Any], buffers: Mapping[str, Tensor], config: dict[str, Any]) -> None:
    """Write a state dict, the non-persistent buffers that go with it, and their config."""
    extra = {key: value for key, value in state.items() if not isinstance(value, Tensor)}  # from `get_extra_state`
    try:
        about = json.dumps({"format": CHECKPOINT_FORMAT, "config": config, "buffers": list(buffers), "model": extra})
    except TypeError as error:
        raise UserError(f"An export cannot hold {some(list(extra))} ({error}). Share the run's best.pt.") from error
    # Copies, since safetensors refuses tensors that share memory, as tied weights do.
    packed = {
        key: tensor.clone(memory_format=torch.contiguous_format)
        for key, tensor in {**state, **buffers}.items()
        if key not in extra
    }
    write_file(path, safetensors.torch.save(packed, {"format": "pt", _EXPORT_KEY: about}))


def _load_safetensors(path: Path) -> Any:
    """Return a file's tensors or, for one of our exports, a dict like a checkpoint's."""
    with safetensors.safe_open(path, "pt") as file:
        about = (file.metadata() or {}).get(_EXPORT_KEY)
    tensors = safetensors.torch.load_file(path)
    if not about:
        return tensors
    content = json.loads(about)
    buffers = {name: tensors.pop(name) for name in content.get("buffers", ())}
    return content | {"model": tensors | content.get("model", {}), "buffers": buffers}


def load_file(path: Path) -> Any:
    """Return the tensors and plain values in a weight file, on the CPU. Pickled objects are read as data."""
    if not path.is_file():
        raise UserError(f"There is no file {path}. Check the path in weights=.")
    try:
        if path.suffix.lower() == ".safetensors":
            return _load_safetensors(path)
        with suppress(Exception):  # it refuses objects, Python 2's strings and the oldest format, each in its own way
            return torch.load(path, map_location="cpu", weights_only=True)
        return load_inertly(path)
    except Exception as error:  # a damaged file can make the reader fail in any way
        raise DamagedFile(f"{path} is damaged or is not a PyTorch file ({error}). Fetch or copy it again.") from error
