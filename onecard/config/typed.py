"""Flat settings into a typed config, with errors that name the key and where it was set."""

import dataclasses
import difflib
import typing
from collections.abc import Sequence
from functools import cache
from typing import Any, TypeVar

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from onecard.config.files import Settings, Typed, flatten, parsed
from onecard.config.schema import ALIASES, Config
from onecard.messages import UserError

C = TypeVar("C", bound=Config)


def key_types(schema: type) -> dict[str, Any]:
    return _key_types(schema, "")


@cache
def _key_types(schema: type, prefix: str) -> dict[str, Any]:
    types: dict[str, Any] = {}
    for name, hint in typing.get_type_hints(schema).items():
        is_section = isinstance(hint, type) and dataclasses.is_dataclass(hint)
        types |= _key_types(hint, f"{prefix}{name}.") if is_section else {prefix + name: hint}
    return types


def settings_of(config: Config) -> Settings:
    return flatten(dataclasses.asdict(config))


def renamed(schema: type[Config], settings: Settings) -> Settings:
    """With each alias as the key that it stands for."""
    types = key_types(schema)
    return {key if key in types or ALIASES.get(key) not in types else ALIASES[key]: settings[key] for key in settings}


def earlier_defaults(schema: type[Config]) -> Settings:
    """What a stored config that lacks one of these keys was run with."""
    earlier = {"data.split_by": "position", "model.normalisation": "imagenet"}
    return {key: value for key, value in earlier.items() if key in key_types(schema)}


def upgraded(schema: type[Config], stored: Settings) -> Settings:
    """A config that was stored with weights or a run."""
    return earlier_defaults(schema) | renamed(schema, stored)


def parse_overrides(schema: type[Config], overrides: Sequence[str]) -> Settings:
    """Read `key=value` words. A value is YAML, except that paths and names stay as typed (`out=007`)."""
    if wrong := [each for each in overrides if "=" not in each]:
        raise UserError(f"'{wrong[0]}' is not a setting. Write key=value without spaces, as in batch.size=12.")
    types, settings = key_types(schema), renamed(schema, dict(each.split("=", 1) for each in overrides))
    for key, text in settings.items():
        if types.get(key) in (str, str | None):
            settings[key] = None if text in ("", "null") else text
            continue
        try:
            settings[key] = parsed(f"value: {text}")["value"]
        except (yaml.YAMLError, OmegaConfBaseException) as error:
            raise UserError(f"Cannot read the value in '{key}={text}'. Write a list without spaces: [1,2].") from error
    return checked(schema, settings, "the command line")


def checked(schema: type[Config], settings: Settings, source: str) -> Settings:
    """Return `settings` with each value converted to its key's type. Interpolations wait for all layers."""
    types, tree, settings = key_types(schema), OmegaConf.structured(schema), renamed(schema, settings)
    for key, given in settings.items():
        if key not in types:
            if given is None and any(known.startswith(f"{key}.") for known in types):
                continue  # a section whose lines are all commented out
            raise UserError(f"Unknown key {key} in {source}. {_suggestion(key, list(types))}")
        value = _as_meant(given, types[key]) if isinstance(given, Typed) else given
        try:
            if isinstance(value, list) and any(isinstance(item, list | dict) for item in value):
                raise ValueError("a list may hold plain values only")
            OmegaConf.update(tree, key, value, merge=False)
        except (OmegaConfBaseException, ValueError) as error:
            raise UserError(f"{key}={value} in {source} is not valid: it must be {_describe(types[key])}.") from error
    converted = flatten(OmegaConf.to_container(tree))  # type: ignore[arg-type]
    return {key: converted[key] for key in settings if key in types}


def _as_meant(given: Typed, hint: Any) -> Any:
    kinds = (hint, *typing.get_args(hint))
    wants_text = (
        list[str] in kinds if isinstance(given.value, list) else str in kinds and type(given.value) not in kinds
    )
    return given.text if wants_text else given.value


def build(schema: type[C], settings: Settings) -> C:
    """The schema's defaults with `settings` on top, and `${key}` resolved."""
    tree = OmegaConf.structured(schema)
    try:
        for key, value in renamed(schema, settings).items():
            OmegaConf.update(tree, key, value, merge=False)
        return typing.cast(C, OmegaConf.to_object(tree))
    except OmegaConfBaseException as error:
        reason = str(error).splitlines()[0]
        raise UserError(f"Give {error.full_key} a plain value, or write \\${{ for a literal ${{: {reason}") from error


def _suggestion(key: str, known: list[str]) -> str:
    if inside := [name for name in known if name.startswith(f"{key}.")]:
        return f"It is a section: set one of {', '.join(inside)}."
    leaf = key.rpartition(".")[2]
    same_leaf = [name for name in known if name.rpartition(".")[2] == leaf]
    close = difflib.get_close_matches(key, same_leaf or known, n=1, cutoff=0 if same_leaf else 0.6)
    return f"Did you mean {close[0]}?" if close else f"The keys are {', '.join(known)}."


def _describe(hint: Any) -> str:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Literal:
        return "one of " + ", ".join(map(str, arguments))
    if origin is list:
        return f"a list such as [a,b], each {_describe(arguments[0])}"
    if arguments:
        return ", or ".join(_describe(argument) for argument in arguments)
    words = {int: "a whole number", float: "a number", bool: "true or false", str: "text", type(None): "null"}
    return words[hint]
