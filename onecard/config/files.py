"""Finding and reading config files. Settings are kept flat, as `{"batch.size": 12}`."""

import difflib
from collections import Counter
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from onecard import configs
from onecard._torch import tree_map_only
from onecard.data.files import read_text
from onecard.messages import UserError, user_path

Settings = dict[str, Any]

_LARGEST_FILE = 2**20
CONFIG_NAME, RESOLVED_CONFIG_NAME = "config.yaml", "config.resolved.yaml"  # in a run's folder
_RUN_FILES = ("environment.jsonl", "metrics.jsonl", "last.pt", "previous.pt", "best.pt")


class Typed(NamedTuple):
    """What YAML makes of a value, and the text that was typed. The key's type decides: `out: 007` is a name."""

    value: Any
    text: Any

    def __str__(self) -> str:
        return str(self.text)


def plain(value: Any) -> Any:
    """Return a value from `read_settings` as YAML reads it, without the text that was typed."""
    return value.value if isinstance(value, Typed) else value


@lru_cache(256)  # a command reads each of its files several times, and parsing is slow
def parsed(text: str) -> Any:
    """Parse YAML. Each value that is not text becomes a `Typed`, which remembers how it was written."""

    def paired(value: Any, own: Any) -> Any:
        if isinstance(value, dict):
            return {key: paired(each, own.get(key, each)) for key, each in value.items()}
        return value if isinstance(value, str | None) else Typed(value, own)

    return paired(OmegaConf.to_container(OmegaConf.create(text)), yaml.load(text, yaml.BaseLoader) or {})


def literally(value: Any) -> Any:
    """Escape `${` in a value that has been resolved already, so that it is not taken for an interpolation."""
    return tree_map_only(str, lambda text: text.replace("${", "\\${"), value)


def presets() -> dict[str, Path]:
    """Return the built-in config files by name."""
    return {path.stem: path for path in sorted(Path(configs.__file__).resolve().parent.glob("*.yaml"))}


def is_preset(path: Path) -> bool:
    """Return whether `path` is one of the built-in config files."""
    return path.resolve() in presets().values()


def stored_config(folder: Path) -> Path | None:
    """Return the config that a run wrote into `folder`, or None if that is not a run's folder."""
    is_a_run = any((folder / name).is_file() for name in ("environment.jsonl", "metrics.jsonl", "last.pt"))
    paths = (folder / RESOLVED_CONFIG_NAME, folder / CONFIG_NAME)
    return next((path for path in paths if is_a_run and path.is_file()), None)


def find_config(name: str, beside: Path = Path()) -> Path:
    """Return the file for `name`: a path relative to `beside`, a run's folder or a preset. `.yaml` is optional."""
    path = beside / user_path(name)
    for candidate in (path, Path(f"{path}.yaml"), stored_config(path) or path / CONFIG_NAME):
        if candidate.is_file():
            return candidate
    known = presets()
    stem = path.name.removesuffix(".yaml")
    if stem in known and Path(name).parent in (Path(), Path("configs")):
        return known[stem]
    close = difflib.get_close_matches(stem, known, n=1)
    guess = f" Did you mean {close[0]}?" if close else ""
    raise UserError(f"{name} is neither a config file nor a preset.{guess} The presets are {', '.join(known)}.")


def run_folder_of(name: str, beside: Path = Path()) -> Path | None:
    """Return the run's folder, whole or in part, through which `find_config` finds `name`; None for a plain file."""
    named, found = beside / user_path(name), find_config(name, beside)
    if (
        named.is_dir()
        and not is_preset(found)
        and any(path.suffix in (".pt", ".safetensors", ".jsonl") for path in named.iterdir())
    ):
        return named
    is_stored = found.name in (CONFIG_NAME, RESOLVED_CONFIG_NAME)
    return found.parent if is_stored and any((found.parent / file).exists() for file in _RUN_FILES) else None


def read_settings(path: Path) -> Settings:
    """Read a YAML file as flat settings. They are not checked against a schema yet."""
    if path.suffix.lower() in (".pt", ".pth", ".safetensors"):
        raise UserError(f"{path} is not a config. Give it as weights=; if it is onecard's, leave the config out.")
    if path.stat().st_size > _LARGEST_FILE:
        raise UserError(f"{path} is larger than 1 MiB, so it is not a config. Weights go in weights=FILE.")
    try:
        tree = parsed(read_text(path))
    except (yaml.YAMLError, OmegaConfBaseException, AssertionError, RecursionError) as error:
        raise UserError(
            f"{path} is not valid YAML, which takes plain spaces and no tabs. Mend it here:\n{error}"
        ) from error
    if not isinstance(tree, dict):
        raise UserError(f"{path} must hold `key: value` lines. Start from a copy of a preset.")
    counts = Counter(key for section, value in tree.items() for key in flatten({section: value}))
    if twice := [key for key, count in counts.items() if count > 1]:
        raise UserError(f"{path} sets {twice[0]} twice, once with a dot and once in its section. Remove one.")
    return flatten(tree)


def flatten(tree: Mapping[Any, Any], prefix: str = "") -> Settings:
    """Turn nested mappings into one with dotted keys."""
    flat: Settings = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat
