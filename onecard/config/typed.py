"""Flat settings into a typed config, with errors that name the key and where it was set."""

import copy
import dataclasses
import difflib
import re
import typing
from collections.abc import Sequence
from functools import cache
from typing import Any, TypeVar

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from onecard.config.files import Settings, Typed, flatten, parsed
from onecard.config.migration import STORED_ONLY, new_name, refuse_stored_keys
from onecard.config.schema import Config
from onecard.messages import UserError
from onecard.step.settings import describe_type

C = TypeVar("C", bound=Config)


def key_types(schema: Any) -> dict[str, Any]:
    """Return the type of every key of `schema`."""
    hints = typing.get_type_hints(schema).items()
    return flatten({name: key_types(hint) if dataclasses.is_dataclass(hint) else hint for name, hint in hints})


def _tree_of(schema: type) -> Any:
    return copy.deepcopy(_defaults(schema))  # several times quicker than reading the schema again


@cache
def _defaults(schema: type) -> Any:
    return OmegaConf.structured(schema)


def settings_of(config: Config) -> Settings:
    """Return a config as flat settings."""
    return flatten(dataclasses.asdict(config))


def split_overrides(overrides: Sequence[str]) -> Settings:
    """Return the text of each `key=value` word by its key. The last one counts."""
    return dict(word.split("=", 1) for word in overrides if "=" in word)


def parse_overrides(schema: type[Config], overrides: Sequence[str]) -> Settings:
    """Read `key=value` words. A value is YAML, except that paths and names stay as typed (`out=007`)."""
    if wrong := [each for each in overrides if "=" not in each]:
        raise UserError(f"'{wrong[0]}' is not a setting. Write key=value without spaces, as in batch.size=12.")
    types, settings = key_types(schema), split_overrides(overrides)
    refuse_stored_keys(settings, "the command line")
    for key, text in settings.items():
        if types.get(key) in (str, str | None):
            settings[key] = None if text in ("", "null") else text
            continue
        try:
            settings[key] = parsed(f"value: {text}")["value"]
        except (yaml.YAMLError, OmegaConfBaseException) as error:
            raise UserError(
                f"Cannot read the value in '{key}={text}'. Write a list without spaces, as [1,2] or '[\"*.xml\"]'."
            ) from error
    return checked(schema, settings, "the command line")


def checked(schema: type[Config], settings: Settings, source: str) -> Settings:
    """Return `settings` with each value converted to its key's type. Interpolations wait for all layers."""
    types, tree = key_types(schema), _tree_of(schema)
    for key, given in settings.items():
        if key not in types:
            if given is None and any(known.startswith(f"{key}.") for known in types):
                continue  # a section whose lines are all commented out
            if new := new_name(key, types):
                raise UserError(f"{key} in {source} is now called {new}. Write that instead.")
            raise UserError(f"Unknown key {key} in {source}. {_suggestion(key, types)}")
        value = _as_meant(given, types[key]) if isinstance(given, Typed) else given
        try:
            if isinstance(value, list) and any(isinstance(item, list | dict) for item in value):
                raise ValueError("a list may hold plain values only")
            OmegaConf.update(tree, key, value, merge=False)
        except (OmegaConfBaseException, ValueError) as error:
            shown = value if isinstance(value, list) else given
            raise UserError(
                f"{key}={shown} in {source} is not valid: it must be {describe_type(types[key])}."
            ) from error
    converted = flatten(OmegaConf.to_container(tree))  # type: ignore[arg-type]
    return {key: converted[key] for key in settings if key in types}


def _as_meant(given: Typed, hint: Any) -> Any:
    kinds = (hint, *typing.get_args(hint))
    wants_text = (
        list[str] in kinds if isinstance(given.value, list) else str in kinds and type(given.value) not in kinds
    )
    if wants_text:
        return given.text
    wants_whole = float not in kinds and list[float] not in kinds
    if isinstance(given.value, list) and isinstance(given.text, list):
        return [_as_decimal(value, text, wants_whole) for value, text in zip(given.value, given.text, strict=True)]
    return _as_decimal(given.value, given.text, wants_whole)


def _as_decimal(value: Any, text: Any, wants_whole: bool) -> Any:
    """Return a number as it was meant. YAML takes 010 for 8, 1:30 for 90, and 1e4 for a float."""
    if type(value) not in (int, float) or not isinstance(text, str):
        return value
    if ":" in text:
        return text  # which is refused
    if re.fullmatch(r"[-+]?0\d+", text):
        return int(text)
    is_whole = isinstance(value, float) and value.is_integer() and re.search(r"[eE]|\.0$", text)  # not 10.000
    return int(value) if wants_whole and is_whole else value


def build(schema: type[C], settings: Settings) -> C:
    """Build a config from the schema's defaults with `settings` on top, and resolve each `${key}`."""
    tree = _tree_of(schema)
    try:
        for key, value in settings.items():
            OmegaConf.update(tree, key, value, merge=False)
        return typing.cast(C, OmegaConf.to_object(tree))
    except OmegaConfBaseException as error:
        reason = str(error).splitlines()[0]
        raise UserError(f"Give {error.full_key} a plain value, or write \\${{ for a literal ${{: {reason}") from error


def _suggestion(key: str, types: Settings) -> str:
    known = [name for name in types if name not in STORED_ONLY]
    if inside := [name for name in known if name.startswith(f"{key}.")]:
        return f"It is a section: set one of {', '.join(inside)}. In a file, a plain space follows each colon."
    leaf = key.rpartition(".")[2]
    same_leaf = [name for name in known if name.rpartition(".")[2] == leaf]
    close = difflib.get_close_matches(key, same_leaf or known, n=1, cutoff=0 if same_leaf else 0.6)
    return f"Did you mean {close[0]}?" if close else f"The keys are {', '.join(known)}."
