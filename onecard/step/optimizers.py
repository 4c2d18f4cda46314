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
from typing import Any, cast

import torch
from torch import Tensor, nn, optim
from torch.optim import Optimizer

from onecard._torch import OPTIMIZER_HOOK_STORES, FakeTensorMode, disable_dynamo, never_compiled, tree_leaves
from onecard.capture.specs import CPU, map_tensors
from onecard.messages import notice
from onecard.planner.allocator import MIB, allocated
from onecard.planner.counter import Count, Counter
from onecard.runtime.offloading import Offloader, Transfer

# The elementwise optimisers, and how many tensors like a parameter each keeps. Each of the options adds one.
_ELEMENTWISE: dict[type, int] = {
    **dict.fromkeys([optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam, optim.Adadelta, optim.Rprop], 2),
    **dict.fromkeys([optim.Adagrad, optim.ASGD, optim.RMSprop], 1),
    optim.SGD: 0,
}
_OPTIONS = "momentum", "amsgrad", "centered"
_PIECE = 32 * MIB  # of parameters
_states = weakref.WeakKeyDictionary[Optimizer, "OptimizerState"]()


def state_of(optimizer: Optimizer) -> "OptimizerState":
    """Return an optimiser's `OptimizerState`. It has only one, even if it trains several wrapped models."""
    return _states.get(optimizer) or _states.setdefault(optimizer, OptimizerState(optimizer))


class OptimizerState:
    """Counts one optimiser's state. If the optimiser is elementwise, it can also move that state to RAM.

    Attributes:
        users: The guests that were given the optimiser.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer: Any = weakref.ref(optimizer)  # one that the loop has dropped must free its memory
        self.users = weakref.WeakSet[Any]()
        self._copies = None if optimizer.defaults.get("differentiable") else _ELEMENTWISE.get(type(optimizer))
        self._offloader: Offloader | None = None  # with a pool of its own, since these places are never free
        self._hooks = []
        if self._copies is not None:
            self._hooks = [
                optimizer.register_step_pre_hook(self._before_step),
                optimizer.register_state_dict_post_hook(self._with_copies),
                optimizer.register_load_state_dict_pre_hook(_loaded_into_ram),
            ]

    @property
    def optimizer(self) -> Optimizer:
        """The optimiser, or an empty one if it has been collected while this was being counted."""
        return self._optimizer() or cast(Optimizer, SimpleNamespace(param_groups=[], state={}))

    def parameters(self, device: torch.device) -> Iterator[tuple[dict[str, Any], Tensor]]:
        """Yield the parameters on a device, each with its group."""
        groups = self.optimizer.param_groups
        return ((group, each) for group in groups for each in group["params"] if each.device == device)

    def gradients(self, device: torch.device) -> int:
        """Return the bytes of the gradients that its parameters on a device have now."""
        gradients = (each.grad for _, each in self.parameters(device))
        return sum(
            allocated(each.nbytes) for each in gradients if type(each) is Tensor and each.layout is torch.strided
        )

    def on_card(self, device: torch.device) -> int:
        """Return the bytes that the state takes of a card. An unknown optimiser's count once they exist."""
        if self._copies is not None:
            return self.movable(device)
        return sum(allocated(each.nbytes) for each in state_tensors(self.optimizer) if each.device == device)

    def movable(self, device: torch.device) -> int:
        """Return the bytes that `offload` would free, with those of the state that the next step will make."""
        if self._copies is None or (self._offloader and self._offloader.device == device):
            return 0
        return sum(self._bytes_for(*each) for each in self.parameters(device))

    @property
    def in_ram(self) -> int:
        """The bytes of pinned RAM that it takes, or will take after the next step."""
        if not (offloader := self._offloader):
            return 0
        return max(offloader.pool.size, sum(self._bytes_for(*each) for each in self.parameters(offloader.device)))

    @property
    def in_flight(self) -> int:
        """The most bytes of an offloaded state that are on the card: a piece arrives, one is updated and one leaves."""
        pieces = _pieces(self.optimizer.param_groups, lambda each: each.requires_grad)
        return sum(sorted(sum(self._bytes_for(piece, each) for each in piece["params"]) for piece in pieces)[-3:])

    def _bytes_for(self, group: dict[str, Any], parameter: Tensor) -> int:
        if nn.parameter.is_lazy(parameter) or not (parameter.requires_grad or self.optimizer.state.get(parameter)):
            return 0
        return allocated(parameter.nbytes) * ((self._copies or 0) + sum(bool(group.get(name)) for name in _OPTIONS))

    def offload(self, device: torch.device) -> None:
        """Keep the state of the parameters on `device` in RAM from now on, if the optimiser allows that."""
        if size := self.movable(device):
            self._offloader = offloader = Offloader(device)
            offloader.pool.limit = 0
            offloader.pool.reserve(size)
            for state, name in self._entries(self.optimizer.param_groups, device):
                if state[name].device == device:  # one that has just been loaded is in RAM already
                    state[name] = offloader.offload(state[name], overlap=False).finish()
            offloader.drain()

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

    def _entries(self, groups: Iterable[dict[str, Any]], device: torch.device) -> list[tuple[dict[str, Any], str]]:
        """Return each tensor of these groups' state that may move, as the dict that holds it and its name there."""
        parameters = dict.fromkeys(each for group in groups for each in group["params"] if each.device == device)
        states = (self.optimizer.state.get(each, {}) for each in parameters)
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
    def _in_pieces(self, groups: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        """Yield small groups, each while its state is on the card. That also keeps a step's temporaries small."""
        self.optimizer.param_groups = groups
        pieces, offloader = _pieces(groups, lambda each: each.grad is not None), self._offloader
        self._send(lambda each: None if offloader and each.device == offloader.device else each.device)
        if not offloader:
            yield from pieces
            return
        leaving: list[Transfer] = []

        def fetch(groups: list[dict[str, Any]]) -> list[Transfer]:
            return [offloader.fetch(state[name], True) for state, name in self._entries(groups, offloader.device)]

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
                    leaving.append(offloader.offload(state[name], True))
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
        if not self._offloader:
            return saved
        return saved | {"state": map_tensors(lambda x: x.clone() if x.is_cpu else x, saved["state"])}


class _StaysInRam(Tensor):
    """`load_state_dict` sends each tensor to its parameter's device by `to`. This one only takes the dtype."""

    def to(self, *_: Any, dtype: torch.dtype | None = None, **__: Any) -> Tensor:
        return self.as_subclass(Tensor).to(CPU, dtype)


def _loaded_into_ram(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """Leave a loaded state in RAM until the next step. Before a plan is made, nobody knows whether it has room."""
    marked = map_tensors(lambda x: x.as_subclass(_StaysInRam) if _may_move(x) else x, saved["state"])
    return saved | {"state": marked}


def _pieces(groups: Iterable[dict[str, Any]], is_wanted: Callable[[Tensor], bool]) -> list[dict[str, Any]]:
    """Cut parameter groups into small ones with the same settings. A parameter that is listed twice stays in one."""
    pieces = []
    for group in groups:
        parts, places, size = defaultdict(list), dict[Tensor, int](), 0
        for parameter in filter(is_wanted, group["params"]):
            size += parameter.nbytes
            parts[places.setdefault(parameter, size // _PIECE)].append(parameter)
        pieces += [group | {"params": part} for part in parts.values()]
    return pieces


def _may_move(value: Any) -> bool:
    """Step counters stay where the optimiser put them."""
    return torch.is_tensor(value) and value.layout is torch.strided and value.ndim > 0 and value.numel() > 0


def state_tensors(optimizer: Optimizer) -> list[Tensor]:
    """Return an optimiser's state without the step counters."""
    return list(filter(_may_move, tree_leaves(list(optimizer.state.values()))))


def pack(tensors: Sequence[Tensor]) -> None:
    """Take tensors off the card and put them back, so that they lie side by side."""
    devices = [each.device for each in tensors]
    for tensor in tensors:
        tensor.data = tensor.data.cpu()
    for tensor, device in zip(tensors, devices, strict=True):
        tensor.data = tensor.data.to(device)


def count_optimizers(optimizers: Sequence[Optimizer]) -> tuple[int, Count]:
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
                    for parameter in (each for group in twin.param_groups for each in group["params"]):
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
