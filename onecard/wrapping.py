"""`wrap` and `unwrap`: the savings for any network, in the caller's own loop."""

from dataclasses import fields
from typing import Any, TypeVar

from torch import nn

from onecard.config.migration import RENAMED_KEYS
from onecard.config.schema import Config, MemoryConfig, require
from onecard.config.typed import build, checked
from onecard.memory.budgets import card_budget, host_budget
from onecard.memory.call import Settings
from onecard.memory.cards import GIB, parse_gigabytes
from onecard.memory.fakes import CPU
from onecard.memory.rewriting import set_rewrites
from onecard.memory.wrapped import Wrapped
from onecard.messages import UserError

M = TypeVar("M", bound=nn.Module)


def wrap(model: M, *, replicas: int = 1, reserve: str | float | None = None, calls: int = 1, **memory: Any) -> M:
    """Make `model` compute what it does now, within a memory budget. It is changed in place, and returned.

    It keeps its class, attributes, parameters and state dict. Each new shape of batch is planned at its first call,
    and `print(model.forward)` shows the latest plan. Precision follows the caller's autocast.

    Args:
        replicas: Give BatchNorm the statistics of so many GPUs under DataParallel.
        reserve: The room to leave on the card for the optimiser and the loss, such as `"1GB"`. By default, enough for
            Adam and for a loss with a few temporaries of the outputs' size.
        calls: How many calls come before one backward. It is learnt in the first step, which may be too late.
        memory: The `memory` keys, such as `card="8GB"`, `host="12GB"`, `chunk=16` and `offload="none"`.

    Raises:
        UserError: A setting is not valid. A call raises it too, if nothing fits or the result could not be exact.
    """
    if not isinstance(model, nn.Module):
        raise UserError(f"wrap takes a torch.nn.Module, and was given a {type(model).__name__}.")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        raise UserError(f"Wrap the model first, and then hand it to {type(model).__name__}.")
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
    vars(model)["forward"] = Wrapped(unwrap(model), Settings(config, replicas, room, calls))
    return model


def unwrap(model: M) -> M:
    """Undo `wrap`, in place. A model that is not wrapped is returned as it is."""
    if isinstance(wrapped := vars(model).get("forward"), Wrapped):
        del vars(model)["forward"]
        if wrapped.earlier:
            vars(model)["forward"] = wrapped.earlier
        set_rewrites(model, False)
    return model
