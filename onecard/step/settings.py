"""What the user has asked for: the `memory` keys of a config, which are also the keywords of `wrap`.

>>> MemoryConfig.from_keywords({"card": "4GB", "chunk": 16}, "wrap").search_options().chunk
16
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, get_args, get_origin, get_type_hints

import yaml

from onecard.messages import UserError, notice_once, require
from onecard.planner.search import Options


@dataclass
class MemoryConfig:
    """How a step is made to fit. docs/configuration.md describes each key."""

    card: str = "auto"
    host: str = "auto"
    precision: Literal["auto", "fp32", "bf16", "fp16", "fp64"] = "auto"
    step: Literal["auto", "eager", "scheduled"] = "auto"
    chunk: int | None = None
    tile: Literal["auto", "none"] | int = "auto"
    recompute: Literal["auto", "none", "all"] | list[str] = "auto"
    recompute_ops: Literal["auto", "none"] | int = "auto"
    offload: Literal["auto", "none", "all"] = "auto"
    rewrites: bool = True
    channels_last: Literal["auto"] | bool = "auto"
    compile: Literal["auto"] | bool = "auto"
    cudnn_benchmark: bool = False
    self_check: bool = True

    @classmethod
    def from_keywords(cls, given: Mapping[str, Any], caller: str) -> "MemoryConfig":
        """Build checked settings from Python values, or from text as it is typed on the command line."""
        hints, values = get_type_hints(cls), dict[str, Any]()
        for key, value in given.items():
            if key not in hints:
                raise UserError(f"{caller} has no setting {key}. The memory settings are {', '.join(hints)}.")
            if hints[key] is str:
                value = str(value)
            elif isinstance(value, str):
                value = _read(value)
            elif value in (0, 1) and _is_a(True, hints[key]):
                value = bool(value)
            values[key] = list(value) if isinstance(value, tuple) else value
            require(_is_a(values[key], hints[key]), f"memory.{key}", value, describe_type(hints[key]))
        (memory := cls(**values)).check()
        return memory

    def check(self) -> None:
        """Raise a UserError for values of the right type that make no sense."""
        require(self.chunk is None or self.chunk > 0, "memory.chunk", self.chunk, "1 or more, or null")
        require(isinstance(self.tile, str) or self.tile > 0, "memory.tile", self.tile, "auto, none, or 1 or more")
        ops = self.recompute_ops
        require(isinstance(ops, str) or ops >= 0, "memory.recompute_ops", ops, "auto, none, or 0 or more")

    @property
    def needs_schedule(self) -> bool:
        """Whether a key is set that only the planner can follow."""
        counts = self.chunk, self.tile, self.recompute_ops
        return self.step == "scheduled" or self.offload == "all" or any(isinstance(each, int) for each in counts)

    @property
    def allows_eager(self) -> bool:
        """Whether a call may run under ordinary autograd, where that fits."""
        return not self.needs_schedule and (self.step == "eager" or not self._asks_for_recording)

    @property
    def _asks_for_recording(self) -> bool:
        """Blocks are recomputed by replaying what was recorded, since their Python must not run a second time."""
        return self.recompute not in ("auto", "none") or self.compile is True

    def search_options(self, spans_replicas: bool = False) -> Options:
        """Return what the planner may choose. `recompute` alone asks for that and for no other saving.

        Args:
            spans_replicas: Whether BatchNorm must see several replicas, which only the scheduled step can do.
        """
        if self.step == "eager" and (spans_replicas or self.needs_schedule):
            raise UserError(
                "batch.norm=global, memory.chunk, memory.tile, memory.recompute_ops and memory.offload=all need the "
                "scheduled step. Leave memory.step at auto."
            )
        if self.step == "eager" and self._asks_for_recording:
            notice_once(
                "memory.step=eager is ordinary autograd, so no block is recomputed and nothing is fused. Leave it at "
                "auto for memory.recompute and memory.compile to take effect."
            )
        if self.recompute != "auto" and not (spans_replicas or self.needs_schedule):
            return Options(may_cut=False, recompute_ops="none", offload="none")
        return Options(self.chunk, tile=self.tile, recompute_ops=self.recompute_ops, offload=self.offload)


def _read(text: str) -> Any:
    """Read YAML, but keep a list's items as text and take numbers as decimal. What cannot be read stays text."""
    with suppress(yaml.YAMLError, ValueError, OverflowError):
        if isinstance(value := yaml.safe_load(text), list):
            return yaml.load(text, yaml.BaseLoader)
        if value is None or isinstance(value, bool):
            return value
        if float(text).is_integer():
            return int(float(text))
    return text


def _is_a(value: Any, hint: Any) -> bool:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Literal:
        return value in arguments
    if origin is list:
        return isinstance(value, list) and all(_is_a(each, *arguments) for each in value)
    return any(_is_a(value, each) for each in arguments) or type(value) is hint


def describe_type(hint: Any) -> str:
    """Return the values that a type allows, in words that follow "it must be"."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Literal:
        return "one of " + ", ".join(map(str, arguments))
    if origin is list:
        return f"a list such as [a,b], each {describe_type(arguments[0])}"
    if arguments:
        return ", or ".join(describe_type(argument) for argument in arguments)
    words = {int: "a whole number", float: "a number", bool: "true or false", str: "text", type(None): "null"}
    return words[hint]
