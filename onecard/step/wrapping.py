"""`wrap`, `unwrap`, `report` and `explain`: the savings for any network, in the caller's own loop."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from onecard.capture.specs import CPU
from onecard.device.budgets import card_budget, host_budget
from onecard.device.cards import GIB, parse_gigabytes
from onecard.messages import UserError, require
from onecard.runtime.loans import release_guard
from onecard.step.blocks import named_blocks
from onecard.step.guest import Guest
from onecard.step.hooks import NOT_DATA_PARALLEL, add_hooks, remove_hooks
from onecard.step.layout import lay_out
from onecard.step.listing import listing_of
from onecard.step.pickling import Hook, hide_hooks
from onecard.step.reports import Report
from onecard.step.settings import MemoryConfig
from onecard.step.unused import expect_a_call, stop_expecting

M = TypeVar("M", bound=nn.Module)


def wrap(
    model: M,
    *,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    replicas: int = 1,
    reserve: str | float | None = None,
    calls: int = 1,
    **memory: Any,
) -> M:
    """Make `model` compute what it does now, within a memory budget. It is changed in place, and returned.

    It keeps its class, attributes, parameters and state dict. Its Python runs once for each call, as before, and
    `print(model)` shows the plan. Precision follows the caller's autocast.

    Args:
        optimizer: The optimiser that trains it, or several. Their state is counted as it is, and waits in RAM where
            the card has no room for it. You step them as before.
        replicas: Give BatchNorm the statistics of so many GPUs under DataParallel.
        reserve: The room to leave on the card for the optimiser and other code, such as `"1GB"`. By default, and
            without `optimizer`, enough for Adam and for accumulating gradients.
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
    optimizers: Any = [] if optimizer is None else optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    for each in optimizers:
        require(isinstance(each, Optimizer), "optimizer", type(each).__name__, "a torch optimiser, or a list of them")
    config = MemoryConfig.from_keywords(memory, "wrap")
    card_budget(config.card, CPU), host_budget(config.host), config.search_options()  # so that a mistake shows now
    room = None if reserve is None else int(parse_gigabytes(str(reserve), "reserve", "None") * GIB)
    (guest := Guest(config, replicas, room, calls)).take(optimizers)
    expect_a_call(type(model).__name__)
    return attach(model, guest)


def unwrap(model: M) -> M:
    """Undo `wrap`, in place. A model that is not wrapped is returned as it is."""
    _detach(model)
    release_guard()
    stop_expecting()
    return model


def _detach(model: nn.Module) -> None:
    for guest in _guests_of(model):
        for state in list(guest.optimizers):
            state.release(guest)
        guest.undo.close()
    for module in model.modules():
        remove_hooks(module)


def _guests_of(model: nn.Module) -> list[Guest]:
    hooks = (vars(each).get("extra_repr") for each in model.modules())  # it may be inside DDP or `torch.compile`
    return [hook.args[1] for hook in hooks if isinstance(hook, Hook)]


def report(model: nn.Module) -> Report:
    """Return, for each kind of call of a wrapped model, how it ran, its counted and measured memory, and its plans.

    Raises:
        UserError: The model is not wrapped.
    """
    if not (guests := _guests_of(model)):
        raise UserError("report needs a wrapped model. Call onecard.wrap on it first.")
    return Report(each for guest in guests for each in guest.reports.values())


def explain(model: nn.Module, quiet: bool = False) -> str:
    """Print what a wrapped model has recorded, and what each stage of planning has made of it. Return that text too.

    It shows the latest call that needed a new plan, with its backward pass if that has run. A graph that an earlier
    call had planned already is not shown again.

    Args:
        quiet: Only return the text.

    Raises:
        UserError: The model is not wrapped, or none of its calls has been recorded yet.
    """
    if not (traces := [trace for guest in _guests_of(model) for trace in guest.traces]):
        raise UserError(
            "explain shows a recorded call, and this model has had none. Wrap it with onecard.wrap, without "
            "step='eager' or recompute='none', and call it once."
        )
    text = listing_of(traces)
    if not quiet:
        print(text)
    return text


def attach(model: M, guest: Guest) -> M:
    """Hook a model's modules for `guest`, and have `print(model)` show its plan."""
    _detach(model)
    if guest.memory.cudnn_benchmark and not torch.backends.cudnn.benchmark:
        guest.undo.callback(setattr, torch.backends.cudnn, "benchmark", False)
    add_hooks(guest, dict(model.named_modules()), apply_settings(model, guest.memory))
    vars(model)["extra_repr"] = Hook(_with_the_plan, model, guest)
    hide_hooks(model)
    return model


def apply_settings(model: nn.Module, memory: MemoryConfig) -> list[str]:
    """Make the changes to a model that the settings ask for, and return the blocks that they name."""
    if memory.channels_last is True:  # otherwise the layout is the caller's
        lay_out(model, channels_last=True)
    if memory.cudnn_benchmark:
        torch.backends.cudnn.benchmark = True
    return named_blocks(model, memory.recompute)


def _with_the_plan(model: nn.Module, guest: Guest) -> str:
    return "\n".join(filter(None, [type(model).extra_repr(model), *reversed(guest.texts)]))
