"""The optimisers' state: counting it, and keeping it in RAM where the card has no room for it.

    state = state_of(optimizer)
    state.offload(device)
    optimizer.step()  # as before, while the state passes through the card in pieces

An elementwise optimiser updates each parameter by itself, so it makes no difference how they are grouped. Its `step`
calls the closure and then loops over `param_groups` once. We hand it a closure that puts a generator of small groups
there. So `step` and its hooks run once, and a scheduler or a loss scaler sees nothing new.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from onecard._torch import OPTIMIZER_HOOK_STORES, FakeTensorMode, disable_dynamo, never_compiled, tree_leaves
from onecard.capture.specs import CPU, map_tensors
from onecard.messages import notice
from onecard.planner.allocator import MIB, allocated
from onecard.planner.counter import CountedRun, Counter
from onecard.runtime.offloading import OffloadBufferPool, Offloader, Transfer
from onecard.runtime.state import device_state

# The elementwise optimisers, and how many tensors like a parameter each keeps. Each of the options adds one.
_COPIES = {
    getattr(torch.optim, name): copies
    for copies, names in enumerate(["SGD", "Adagrad ASGD RMSprop", "Adadelta Adam Adamax AdamW NAdam RAdam Rprop"])
    for name in names.split()
}
_OPTIONS = "momentum", "amsgrad", "centered"
_PIECE = 32 * MIB  # of parameters
Groups = list[dict[str, Any]]
_states = weakref.WeakKeyDictionary[Optimizer, "OptimizerState"]()


def state_of(optimizer: Optimizer) -> "OptimizerState":
    """Return an optimiser's `OptimizerState`. It has only one, even if it trains several wrapped models."""
    return _states.get(optimizer) or _states.setdefault(optimizer, OptimizerState(optimizer))


def device_for_new_state(optimizer: Optimizer, parameter: Tensor) -> torch.device:
    """Return where a hook should make a parameter's state. If we manage that, the step sends it where the rest is."""
    return CPU if optimizer in _states else parameter.device


class OptimizerState:
    """Counts one optimiser's state. If the optimiser is elementwise, it can also move that state to RAM.

    Attributes:
        users: The guests that were given the optimiser.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = weakref.ref(optimizer)  # one that the loop has dropped must free its memory
        self.users = weakref.WeakSet[Any]()
        self._copies = _COPIES.get(type(optimizer), 0)
        self._offloader: Offloader | None = None  # with a pool of its own, since these places are never free
        self._overlap, self._hooks = True, []
        if type(optimizer) in _COPIES and not optimizer.defaults.get("differentiable"):
            self._hooks = [
                optimizer.register_step_pre_hook(self._before_step),
                optimizer.register_state_dict_post_hook(self._with_copies, prepend=True),
                optimizer.register_load_state_dict_pre_hook(_loaded_into_ram),
            ]

    @property
    def optimizer(self) -> Any:
        """The optimiser, or an empty one if it has been collected while this was being counted."""
        return self._optimizer() or SimpleNamespace(param_groups=[], state={})

    def on_card(self, device: torch.device) -> int:
        """Return the bytes that the state takes of a card. An unknown optimiser's count once they exist."""
        if not self._hooks:
            return _bytes_on(device, state_tensors(self.optimizer))
        is_away = self._offloader and self._offloader.device == device
        return 0 if is_away else self._size(self.optimizer.param_groups, device)

    def gradients(self, device: torch.device) -> int:
        """Return the bytes of the gradients that its parameters have on a card now."""
        return _bytes_on(device, (each.grad for each in _parameters(self.optimizer.param_groups)))

    def movable(self, device: torch.device) -> int:
        """Return the bytes that `offload` would free, with those of the state that the next step will make."""
        return self.on_card(device) if self._hooks and not self._offloader else 0

    def in_flight(self, device: torch.device) -> int:
        """Return the most that is on the card once it is offloaded: a piece arrives, one is updated, one leaves."""
        pieces = _pieces(self.optimizer.param_groups, lambda each: each.requires_grad)
        return sum(sorted(self._size([piece], device) for piece in pieces)[-3:])

    @property
    def in_ram(self) -> int:
        """The bytes of pinned RAM that it takes."""
        return self._offloader.pool.size if self._offloader else 0

    def _size(self, groups: Groups, device: torch.device) -> int:
        """Count the state of the parameters in these groups that learn, or that have done so."""
        return sum(
            (self._copies + sum(bool(group.get(name)) for name in _OPTIONS))
            * _bytes_on(
                device, (each for each in group["params"] if each.requires_grad or each in self.optimizer.state)
            )
            for group in groups
        )

    def offload(self, device: torch.device, overlap: bool = True) -> None:
        """Keep the state of the parameters on `device` in RAM from now on, if the optimiser allows that."""
        if self.movable(device):
            self._offloader = offloader = Offloader(device)
            self._overlap = overlap
            self._reserve(offloader.pool)
            for state, name in self._entries(self.optimizer.param_groups, device):
                state[name] = offloader.offload(state[name], overlap=False).finish()
            offloader.drain()

    def _reserve(self, pool: OffloadBufferPool) -> None:
        """Pin just the RAM that the state needs. The pool for activations was sized without that, and starts anew."""
        if (more := self._size(self.optimizer.param_groups, pool.device) - pool.size) > 0:
            device_state(pool.device).offloader.pool.release()
            pool.limit = 0
            pool.reserve(pool.free + more)

    def release(self, user: object) -> None:
        """Take our hooks off the optimiser and put its state back on the card, unless another user is left."""
        self.users.discard(user)
        if self.users or not self._hooks:
            return
        del _states[self.optimizer]
        while self._hooks:
            self._hooks.pop().remove()
        try:
            self._send(lambda each: each.device, copy=bool(self._offloader))
        except torch.OutOfMemoryError:
            self._send(lambda each: CPU, copy=True)
            notice("The card has no room for the optimiser's state, so it stays in RAM. Wrap again to train on.")

    def _entries(self, groups: Groups, device: torch.device) -> list[tuple[dict[str, Any], str]]:
        """Return each tensor of these groups' state that may move, as the dict that holds it and its name there."""
        states = (self.optimizer.state.get(each, {}) for each in _parameters(groups) if each.device == device)
        return [(state, name) for state in states for name, value in state.items() if _may_move(value)]

    @disable_dynamo
    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = args[1] if args[1:] else kwargs.get("closure")

        @torch.compiler.disable
        def closure() -> Any:
            loss = given() if given else None
            optimizer.param_groups = self._in_pieces(optimizer.param_groups)  # type: ignore[assignment]
            return loss

        return args[:1], kwargs | {"closure": closure}

    @never_compiled
    def _in_pieces(self, groups: Groups) -> Iterator[dict[str, Any]]:
        """Yield small groups, each while its state is on the card. That also keeps a step's temporaries small."""
        self.optimizer.param_groups = groups
        pieces = _pieces(groups, lambda each: each.grad is not None)
        offloader = self._offloader
        self._send(lambda each: None if offloader and each.device == offloader.device else each.device)
        if not offloader:
            yield from pieces
            return
        self._reserve(offloader.pool)  # for parameters that have begun to learn
        leaving: list[Transfer] = []

        def fetch(groups: Groups) -> list[Transfer]:
            return [
                offloader.fetch(state[name], self._overlap) for state, name in self._entries(groups, offloader.device)
            ]

        try:
            arriving = fetch(pieces[:1])
            for index, piece in enumerate(pieces):
                for state, name in self._entries([piece], offloader.device):
                    state[name] = arriving.pop(0).finish()
                arriving = fetch(pieces[index + 1 : index + 2])
                yield piece
                while leaving:
                    leaving.pop().finish()
                for state, name in self._entries([piece], offloader.device):  # with what a first step has made
                    leaving.append(offloader.offload(state[name], self._overlap))
                    state[name] = leaving[-1].copy
        finally:
            offloader.drain()  # the caller may read the state on the host

    def _send(self, device_for: Callable[[Tensor], torch.device | None], copy: bool = False) -> None:
        """Move each parameter's state to the device that is given for it. None leaves it where it is."""
        for parameter, state in self.optimizer.state.items():
            if device := device_for(parameter):
                state.update({name: each.to(device, copy=copy) for name, each in state.items() if _may_move(each)})

    def _with_copies(self, _: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        """Copy the state out of the pool. `.cpu()` would not, and `torch.save` would write the whole pool."""
        return saved | {"state": map_tensors(torch.clone, saved["state"])} if self._offloader else saved


class _StaysInRam(Tensor):
    """`load_state_dict` sends each tensor to its parameter's device by `to`. This one only takes the dtype."""

    def to(self, *_: Any, dtype: torch.dtype | None = None, **__: Any) -> Tensor:
        return self.as_subclass(Tensor).to(CPU, dtype)


def _loaded_into_ram(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """Leave a loaded state in RAM until the next step. Before a plan is made, nobody knows whether it has room."""
    marked = map_tensors(lambda x: x.as_subclass(_StaysInRam) if _may_move(x) else x, saved["state"])
    return saved | {"state": marked}


def _pieces(groups: Groups, is_wanted: Callable[[Tensor], bool]) -> Groups:
    """Cut parameter groups into small ones with the same settings. A parameter that is listed twice stays in one."""
    pieces = []
    for group in groups:
        parts, places, size = defaultdict(list), dict[Tensor, int](), 0
        for parameter in filter(is_wanted, group["params"]):
            size += parameter.nbytes
            parts[places.setdefault(parameter, size // _PIECE)].append(parameter)
        pieces += [group | {"params": part} for part in parts.values()]
    return pieces


def _parameters(groups: Groups) -> Iterable[Tensor]:
    return dict.fromkeys(each for group in groups for each in group["params"])


def _bytes_on(device: torch.device, tensors: Iterable[Any]) -> int:
    """Count ordinary tensors only. A placeholder, a lazy parameter or None has no memory yet."""
    plain = (each for each in tensors if type(each) in (Tensor, nn.Parameter) and each.layout is torch.strided)
    return sum(allocated(each.nbytes) for each in plain if each.device == device)


def _may_move(value: Any) -> bool:
    """Step counters stay where the optimiser put them."""
    return torch.is_tensor(value) and value.layout is torch.strided and value.ndim > 0 and value.numel() > 0


def state_tensors(optimizer: Optimizer) -> list[Tensor]:
    """Return an optimiser's state without the step counters."""
    return list(filter(_may_move, tree_leaves(list(optimizer.state.values()))))


def pack(tensors: Sequence[Tensor], device: torch.device) -> None:
    """Take tensors off the card and put them back, so that they lie side by side."""
    for place in CPU, device:
        for tensor in tensors:
            tensor.data = tensor.data.to(place)


def count_optimizers(optimizers: Sequence[Optimizer]) -> tuple[int, CountedRun]:
    """Step copies of the optimisers on fake tensors.

    Returns:
        The bytes of their state, and the count of a step with that state and the gradients.
    """
    with FakeTensorMode(allow_non_fake_inputs=True):
        twins = list(map(_twin_of, optimizers))
        with Counter() as counter:
            for _ in range(2):  # the first step makes the state
                counter.restart()
                for twin in twins:
                    for parameter in _parameters(twin.param_groups):
                        parameter.grad = torch.empty_like(parameter) if parameter.requires_grad else None
                    twin.step()
                    twin.zero_grad()
    return sum(allocated(each.nbytes) for twin in twins for each in state_tensors(twin)), counter.count()


def _twin_of(optimizer: Optimizer) -> Optimizer:
    def fake(real: torch.Tensor) -> nn.Parameter:
        return nn.Parameter(torch.empty_strided(real.shape, real.stride(), dtype=real.dtype), real.requires_grad)

    groups = [group | {"params": list(map(fake, group["params"]))} for group in optimizer.param_groups]
    twin = object.__new__(type(optimizer))
    twin.__setstate__(vars(optimizer) | {"state": defaultdict(dict), "param_groups": groups})
    vars(twin).pop("step", None)  # a scheduler's wrapper, which would step the original
    vars(twin).update({store: {} for store in OPTIMIZER_HOOK_STORES})
    return twin


def weight_bytes(model: nn.Module) -> int:
    """Return what the allocator gives a model's parameters and buffers."""
    return sum(allocated(tensor.nbytes) for tensor in [*model.parameters(), *model.buffers()])
