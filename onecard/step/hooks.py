"""The hooks of a wrapped model. They find the outermost call of any of its modules, and hand that to `guest.py`."""

import sys
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from types import FrameType
from typing import Any

import torch
from torch import nn

from onecard._torch import (
    DATA_PARALLEL_MARK,
    FSDP_MARK,
    HOOK_STORES,
    MODULE_CALL_VARIABLE,
    is_exporting,
    never_compiled,
    no_function_modes,
)
from onecard.capture.recorder import Session
from onecard.messages import UserError
from onecard.step.blocks import enter_module, leave_module
from onecard.step.guest import NOT_SHARDED, Guest
from onecard.step.pickling import KEY, Hook, forget_hooks, hide_hooks

_thread = threading.local()
_stores_of = attrgetter(*HOOK_STORES)
NOT_DATA_PARALLEL = (
    "wrap does not work with nn.DataParallel on several cards. Show the process one card (CUDA_VISIBLE_DEVICES=0), "
    "where wrap(model, replicas=N) gives BatchNorm the statistics of N, or use torchrun and DistributedDataParallel."
)


@dataclass
class _OutermostCall:
    guest: Guest
    frame: FrameType  # runs until the module's last hook has returned, also after an error
    modules: list[nn.Module]  # that are running
    contexts: ExitStack = field(default_factory=ExitStack)
    unwatched: dict[nn.Module, Any] = field(default_factory=dict)  # the modules that run without function modes
    session: Session | None = None
    end: Callable[[Any], None] | None = None


def add_hooks(guest: Guest, modules: Mapping[str, nn.Module], blocks: Sequence[str] = ()) -> None:
    """Hook every module, so that any method of the model is recorded, and its class and `forward` stay.

    Args:
        modules: By name. The model itself has the empty name.
        blocks: The names of those that are to be recomputed.
    """
    guest.count_weights(modules[""])
    for name, module in modules.items():
        if not isinstance(module, torch.jit.ScriptModule):
            enter = Hook(_enter if name else _enter_model, guest, name, name in blocks)
            stores = _stores_of(module)
            for store, hook in zip(stores, (enter, True, Hook(_leave), True), strict=True):
                store[KEY] = hook
                hide_hooks(store)
            stores[0].move_to_end(KEY, last=False)


def remove_hooks(module: nn.Module) -> None:
    """Take our hooks and attributes off one module."""
    forget_hooks(module)
    for store in _stores_of(module):
        store.pop(KEY, None)
        forget_hooks(store)


def _enter_model(*args: Any) -> None:
    """`torch.compile` does look at this one, and so gives our reason if it may not break its graph."""
    if not is_exporting():
        _outside_the_graph(_enter, *args)


@never_compiled
def _enter(guest: Guest, name: str, is_block: bool, module: nn.Module, args: Any, kwargs: Any) -> None:
    call: _OutermostCall | None = None if is_exporting() else getattr(_thread, "call", None)
    if torch.compiler.is_compiling():  # inlined with the module. Within a call, the step should stay one graph.
        if call is None and torch.compiler.is_dynamo_compiling():
            _enter_model(guest, name, is_block, module, args, kwargs)
        return
    if DATA_PARALLEL_MARK in vars(module):
        raise UserError(NOT_DATA_PARALLEL)
    if FSDP_MARK in vars(module):  # whose weights look ordinary while it runs
        raise UserError(NOT_SHARDED)
    if call and _has_ended(call.frame):
        call.contexts.close()  # Ctrl-C ends a call without running its hooks
        call = _thread.call = None
    if call:
        call.modules.append(module)
    else:
        frames = (each for each, _ in traceback.walk_stack(sys._getframe()))
        frame = next(each for each in frames if MODULE_CALL_VARIABLE in each.f_code.co_freevars or each.f_back is None)
        call = _thread.call = _OutermostCall(guest, frame.f_back or frame, [module])
        call.session, call.end = guest.open(module, (args, kwargs), call.contexts, is_the_model=not name)
    enter_module(call.session, name, is_block)
    if call.session and _skips_padding(module, args, kwargs):
        call.unwatched[module] = hidden = no_function_modes()
        hidden.__enter__()


def _has_ended(frame: FrameType) -> bool:
    try:
        frame.clear()  # which a running frame refuses. That is quicker than to look for it on the stack.
    except RuntimeError:
        return False
    return True


def _skips_padding(module: nn.Module, args: Any, kwargs: Any) -> bool:
    """Whether PyTorch may give zeros at the padded places. It takes that path only if no function mode is on."""
    if not isinstance(module, nn.TransformerEncoder) or module.training:
        return False
    return kwargs.get("src_key_padding_mask", args[2] if len(args) > 2 else None) is not None


@never_compiled
def _leave(module: nn.Module, args: Any, result: Any) -> None:
    call: _OutermostCall | None = None if torch.compiler.is_compiling() else getattr(_thread, "call", None)
    if call and call.modules[-1] is module:
        call.modules.pop()
        leave_module(call.session)
        if hidden := call.unwatched.pop(module, None):
            hidden.__exit__(None, None, None)
        if not call.modules:
            _thread.call = None
            call.contexts.close()
            if call.end:
                call.end(result)


@partial(torch.compiler.disable, reason="onecard.wrap needs a graph break here. Leave out fullgraph=True.")
def _outside_the_graph(function: Callable[..., None], *args: Any) -> None:
    function(*args)
