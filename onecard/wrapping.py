"""`wrap` and `unwrap`: the savings for any network, in the caller's own loop."""

from dataclasses import fields
from typing import Any, TypeVar

import torch
from torch import nn

from onecard.capture.specs import CPU
from onecard.config.migration import RENAMED_KEYS
from onecard.config.schema import Config, MemoryConfig, require
from onecard.config.typed import build, checked
from onecard.engine.rewriting import set_rewrites
from onecard.engine.savings import may_run_eagerly, options_for
from onecard.messages import UserError
from onecard.planner.budgets import card_budget, host_budget
from onecard.planner.cards import GIB, parse_gigabytes
from onecard.planner.search import Options
from onecard.runtime.blocks import named_blocks
from onecard.runtime.layout import lay_out
from onecard.runtime.wrapped import NOT_DATA_PARALLEL, Hook, Settings, Wrapped

M = TypeVar("M", bound=nn.Module)
_HOOK_STORES = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_always_called",
)


def wrap(model: M, *, replicas: int = 1, reserve: str | float | None = None, calls: int = 1, **memory: Any) -> M:
    """Make `model` compute what it does now, within a memory budget. It is changed in place, and returned.

    It keeps its class, attributes, parameters and state dict. Its Python runs once for each call, as before, and
    `print(model)` shows the plan. Precision follows the caller's autocast.

    Args:
        replicas: Give BatchNorm the statistics of so many GPUs under DataParallel.
        reserve: The room to leave on the card for the optimiser and other code, such as `"1GB"`. By default, enough for
            Adam and for accumulating gradients.
        calls: How many calls come before one backward. It is learnt in the first step, which may be too late.
        memory: The `memory` keys, such as `card="8GB"`, `host="12GB"`, `chunk=16` and `compile=True`.

    Raises:
        UserError: A setting is not valid. A call raises it too, if nothing fits.
    """
    if not isinstance(model, nn.Module):
        raise UserError(f"wrap takes a torch.nn.Module, and was given a {type(model).__name__}.")
    if isinstance(model, nn.DataParallel):
        raise UserError(NOT_DATA_PARALLEL)
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise UserError("Wrap the model first, and then hand it to DistributedDataParallel.")
    if "precision" in memory:
        raise UserError("wrap takes its precision from the caller. Use torch.autocast, and leave precision= out.")
    for name, value in (("replicas", replicas), ("calls", calls)):
        require(isinstance(value, int) and value > 0, name, value, "a whole number, 1 or more")
    listed = {f"memory.{key}": value for key, value in memory.items()}
    typed = {key.partition(".")[2] for key in listed if key not in RENAMED_KEYS}  # `checked` names their new keys
    if unknown := sorted(typed - {each.name for each in fields(MemoryConfig)}):
        names = ", ".join(each.name for each in fields(MemoryConfig) if each.name != "precision")
        raise UserError(f"wrap has no setting {unknown[0]}. It takes replicas, reserve, calls, {names}.")
    listed = {key: list(value) if isinstance(value, tuple) else value for key, value in listed.items()}
    config = build(Config, checked(Config, listed, "the call of wrap")).memory
    config.check()
    card_budget(config.card, CPU), host_budget(config.host)  # so that a mistake in them shows now
    room = None if reserve is None else int(parse_gigabytes(str(reserve), "reserve", "None") * GIB)
    return attach(model, settings_for(config, replicas=replicas, reserve=room, calls=calls), config)


def settings_for(memory: MemoryConfig, **others: Any) -> Settings:
    check = _checked if memory.self_check else None
    compile = None if memory.compile == "auto" else memory.compile
    return Settings(options_for(memory), memory.card, memory.host, may_run_eagerly(memory), compile, check, **others)


def _checked(options: Options, device: torch.device) -> Options:
    from onecard.compare.self_check import checked_options  # which is slow to import, and only needed on a card

    return checked_options(options, device)


def apply_settings(model: nn.Module, memory: MemoryConfig) -> list[str]:
    """Make the changes to a model that the settings ask for, and return the blocks that they name."""
    if memory.channels_last is True:  # otherwise the layout is the caller's
        lay_out(model, channels_last=True)
    if memory.cudnn_benchmark:
        torch.backends.cudnn.benchmark = True
    set_rewrites(model, memory.rewrites)
    return named_blocks(model, memory.recompute)


def attach(model: M, settings: Settings, memory: MemoryConfig) -> M:
    wrapped = Wrapped(settings)
    wrapped.attach(model, dict(model.named_modules()), apply_settings(unwrap(model), memory))
    vars(model)["extra_repr"] = Hook(_with_the_plan, model, wrapped)
    return model


def _with_the_plan(model: nn.Module, wrapped: Wrapped) -> str:
    return "\n".join(filter(None, [type(model).extra_repr(model), wrapped.text]))


def unwrap(model: M) -> M:
    """Undo `wrap`, in place. A model that is not wrapped is returned as it is."""
    for module in model.modules():
        for key, hook in [*module._forward_pre_hooks.items(), *module._forward_hooks.items()]:
            for store in _HOOK_STORES if isinstance(hook, Hook) else ():
                getattr(module, store).pop(key, None)
        if isinstance(vars(module).get("extra_repr"), Hook):
            del vars(module)["extra_repr"]
            set_rewrites(module, False)
    return model
