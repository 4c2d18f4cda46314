"""The hooks of a wrapped model. The outermost call of any of its modules opens a session, and closes it on return."""

import math
import sys
import threading
import traceback
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from onecard.capture.graph import Recording
from onecard.capture.modes import Functions, recording
from onecard.capture.placeholder import Placeholder, never_compiled, placeholders_in, running_session
from onecard.capture.recorder import Session
from onecard.capture.specs import tensors_in
from onecard.capture.values import Value
from onecard.messages import UserError, log
from onecard.planner.allocator import allocated
from onecard.planner.budgets import cap_allocator, card_budget, host_budget
from onecard.planner.cards import card_for
from onecard.planner.rates import A_CPU
from onecard.planner.report import describe_call
from onecard.planner.search import Options, Plan
from onecard.runtime.backend import Backend
from onecard.runtime.blocks import enter_module, leave_module
from onecard.runtime.device import Pass, device_state
from onecard.runtime.explanations import tiled_layers
from onecard.runtime.gradients import await_gradients, leave_last_place_free, make_gradients_real
from onecard.runtime.replicas import by_replica
from onecard.runtime.reserving import reserve, start_cublas

FOR_THE_OPTIMISER = 3  # times the weights that learn: Adam's two moments, and gradients that are being accumulated
_MOST_CALLS = 8  # before one backward. A loop with more is keeping graphs that it will never run.
_KEY = -1  # of our hooks in every module. With a key for each, `torch.compile` would compile alike blocks one by one.
_thread = threading.local()
NOT_DATA_PARALLEL = (
    "wrap does not work with nn.DataParallel on several cards. Show the process one card (CUDA_VISIBLE_DEVICES=0), "
    "where wrap(model, replicas=N) gives BatchNorm the statistics of N, or use torchrun and DistributedDataParallel."
)
_NOT_SHARDED = (
    "wrap does not work with FSDP or DTensor weights, since a deferred operation needs the whole weight later. "
    "Use DistributedDataParallel on the wrapped model, or shard a model that is not wrapped."
)


@dataclass(frozen=True)
class Settings:
    options: Options
    card: str = "auto"
    host: str = "auto"
    may_run_plainly: bool = True
    compile: bool | None = False  # None leaves it to the runs, on a card
    check: Callable[[Options, torch.device], Options] | None = None  # returns the options that work on a card
    replicas: int = 1
    reserve: int | None = None  # bytes for the optimiser and all else that is not recorded. None estimates them.
    calls: int = 1  # before one backward


@dataclass
class _Size:
    """What recording a call on inputs of these shapes has shown."""

    shapes: list[torch.Size]
    session: Session
    held: int  # the bytes that it would hold for backward, if it ran eagerly

    @property
    def peak(self) -> int | None:
        """What it would need, with its backward pass, or None if a plan has had to save memory."""
        plans = self.session.plans
        if not all(plan.saves_nothing for plan in plans):
            return None
        return max([self.session.peak, *(plan.placement.predicted.card - plan.limits.between for plan in plans)])

    def covers(self, shapes: list[torch.Size]) -> bool:
        pairs = list(zip(shapes, self.shapes, strict=False))
        return len(shapes) == len(self.shapes) > 0 and all(
            len(own) == len(most) and all(a <= b for a, b in zip(own, most, strict=True)) for own, most in pairs
        )


class SharingBackend(Backend):
    """Leaves room for every wrapped model on the device, and for all their passes that wait for backward."""

    later = 0.0  # what the calls that follow the running one will hold, over what it holds

    def fixed(self, session: Session | None) -> int:
        passes = sum(each.real for each in self.state.passes if each.session is not session or session is None)
        return sum(self.state.models.values()) + passes + (session.fixed if session else 0)

    def borrow(self, tensor: Tensor, value: Value) -> None:
        self.state.loans.note(tensor, value)

    def between(self, session: Session) -> int:
        room = (self.budget.card or 0) - self.fixed(session)
        return int(max(0, room) * self.later / (1 + self.later)) if torch._C._current_graph_task_id() == -1 else 0


@dataclass
class _Call:
    """The outermost call on this thread."""

    frame: FrameType
    modules: list[nn.Module]  # that are running
    contexts: ExitStack = field(default_factory=ExitStack)
    session: Session | None = None
    end: Callable[[Any], None] = lambda result: None


class Wrapped:
    """One model's settings, and all that its calls have shown. A copy of the model starts with the settings alone."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.text, self.largest = settings, "", 0
        self.inputs = 0  # the bytes of the latest recorded call's
        self.backends: dict[torch.device, SharingBackend] = {}
        self._sizes: dict[Hashable, list[_Size]] = defaultdict(list)
        self._later: dict[Hashable, float] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.settings,)

    def attach(self, model: nn.Module, modules: Mapping[str, nn.Module], blocks: Sequence[str]) -> None:
        """Hook every module, so that any method of the model is recorded, and its class and `forward` stay."""
        self._count_weights(model)
        for name, module in modules.items():
            if not isinstance(module, torch.jit.ScriptModule):
                enter = self.enter_model if module is model else self.enter
                module._forward_pre_hooks[_KEY] = Hook(enter, name, name in blocks)
                module._forward_pre_hooks.move_to_end(_KEY, last=False)  # type: ignore[attr-defined]
                module._forward_hooks[_KEY] = Hook(self.leave)
                module._forward_pre_hooks_with_kwargs[_KEY] = module._forward_hooks_always_called[_KEY] = True

    def enter_model(self, *args: Any) -> None:
        """`torch.compile` does look at this one, and so gives our reason if it may not break its graph."""
        if not _is_exporting():
            _outside_the_graph(self.enter, *args)

    @never_compiled
    def enter(self, name: str, is_block: bool, module: nn.Module, args: Any, kwargs: Any) -> None:
        call: _Call | None = None if _is_exporting() else getattr(_thread, "call", None)
        if torch.compiler.is_compiling():  # inlined with the module. Within a call, the step should stay one graph.
            if call is None and torch.compiler.is_dynamo_compiling():
                self.enter_model(name, is_block, module, args, kwargs)
            return
        if "_is_replica" in vars(module):
            raise UserError(NOT_DATA_PARALLEL)
        if "_is_fsdp_managed_module" in vars(module):  # whose weights look ordinary while it runs
            raise UserError(_NOT_SHARDED)
        if call and call.modules[0] is module and all(each is not call.frame for each, _ in traceback.walk_stack(None)):
            call.contexts.close()  # Ctrl-C ends a call without running its hooks
            call = _thread.call = None
        if call:
            call.modules.append(module)
        else:
            frame = next(
                each
                for each, _ in traceback.walk_stack(sys._getframe())
                if "forward_call" in each.f_code.co_freevars or each.f_back is None
            )
            call = _thread.call = _Call(frame, [module])
            self._open(call, module, (args, kwargs), is_the_model=not name)
        enter_module(call.session, name, is_block)

    @never_compiled
    def leave(self, module: nn.Module, args: Any, result: Any) -> None:
        call: _Call | None = None if torch.compiler.is_compiling() else getattr(_thread, "call", None)
        if call and call.modules[-1] is module:
            call.modules.pop()
            leave_module(call.session)
            if not call.modules:
                _thread.call = None
                call.contexts.close()
                call.end(result)

    def _open(self, call: _Call, module: nn.Module, arguments: Any, is_the_model: bool) -> None:
        """The arguments' shapes only say whether the plain step is known to fit. They never affect a result."""
        tensors = _tensors_of(arguments)
        first = next(module.parameters(), tensors[0] if tensors else None)
        if first is not None:
            _require_supported(first)
        overrides = by_replica(self.settings.replicas, len(tensors[0]) if tensors and tensors[0].ndim else 0)
        if first is None or _is_traced(first) or torch._C._current_graph_task_id() != -1:
            if overrides and not running_session():
                call.contexts.enter_context(Functions(None, overrides))
            return
        device, shapes = first.device, [each.shape for each in tensors]
        inputs = sum(
            x.nbytes for x in tensors if type(x) is not Placeholder and (x.layout, x.device) == (torch.strided, device)
        )
        backend = self._backend_for(device, module, inputs)
        place = id(module), len(backend.state.passes)
        kind = id(module), module.training, torch.is_grad_enabled(), torch.is_autocast_enabled(device.type)
        stated = self.settings.calls - 1 - len(backend.state.passes)
        backend.later = min(_MOST_CALLS - 1, max(stated, self._later.get(place, 0))) * torch.is_grad_enabled()
        if size := self._that_fits(self._sizes[kind], shapes, backend, inputs):
            if overrides:
                call.contexts.enter_context(Functions(None, overrides))
            call.end = partial(self._await_backward, backend, place, None, inputs + size.held, size.held)
            return
        if is_the_model:
            self._count_weights(module)
        leave_last_place_free()
        self.inputs = inputs
        call.session = Session(backend, fixed=inputs)
        call.contexts.enter_context(recording(call.session, overrides))
        call.end = partial(self._close, call.session, backend, place, kind, shapes)

    def _that_fits(
        self, sizes: list[_Size], shapes: list[torch.Size], backend: SharingBackend, inputs: int
    ) -> _Size | None:
        """Return a known size that is no smaller, and whose plain step fits beside all that is waiting."""
        if not (sizes and self.settings.may_run_plainly) or backend.budget.card is None:
            return None
        room = backend.budget.card - backend.fixed(None) - backend.state.idle()[1] - inputs
        known = ((each, each.peak) for each in sizes if each.covers(shapes))
        return next(
            (each for each, peak in known if peak is not None and peak + backend.later * each.held <= room), None
        )

    def _close(
        self, session: Session, backend: SharingBackend, place: Any, kind: Any, shapes: list[torch.Size], result: Any
    ) -> None:
        if result is None and sys.exc_info()[0] is not None:  # only the changes to real tensors are still wanted
            session.commit()
            return backend.give_back(session)
        finished = [each for each in placeholders_in(result) if not each.requires_grad]
        session.finish(finished)
        for tensor in finished:
            _make_real(tensor)
        make_gradients_real(session)  # if the call has run a backward pass itself
        backend.give_back(session)
        if torch.is_grad_enabled():
            await_gradients(session)
        self._note_size(self._sizes[kind], _Size(shapes, session, session.live))
        return self._await_backward(backend, place, session, session.fixed, session.live, result)

    def _note_size(self, sizes: list[_Size], size: _Size) -> None:
        if self.settings.may_run_plainly and size.peak is not None:
            sizes[:] = [size, *(each for each in sizes if each.shapes != size.shapes)][:64]

    def _await_backward(
        self, backend: SharingBackend, place: Any, session: Session | None, real: int, held: int, result: Any
    ) -> None:
        """Count this pass until its backward pass has run, and tell those before it how much has followed them."""
        nodes = {each.grad_fn for each in _tensors_of(result) if each.grad_fn is not None}
        if not nodes:
            return
        for earlier in backend.state.passes:
            earlier.followed_by(held)
        own = Pass(session, real, partial(self._note_later, place, held))
        self._later[place] = 0
        backend.state.passes.add(own)
        for node in nodes:
            node.register_prehook(partial(_end_with_backward, backend.state.passes, own))

    def _note_later(self, place: Any, held: int, later: int) -> None:
        self._later[place] = round(later / max(1, held), 1)

    def tighten(self, device: torch.device) -> bool:
        """After running out of memory, plan for a fifth less from now on. Return False once that no longer helps."""
        backend = self.backends[device]
        if backend.budget.card is None or backend.floor > backend.budget.card:
            return False
        budget = backend.budget.tighter(backend.floor, backend.budget.reserved or 0)
        self._sizes.clear()
        self.backends[device] = SharingBackend(device, backend.options, budget, "", False, backend.compile_seconds)
        self.backends[device].on_new_plan = backend.on_new_plan
        return True

    def _count_weights(self, model: nn.Module) -> None:
        sizes: dict[torch.device, int] = defaultdict(int)
        for tensor in (*model.parameters(), *model.buffers()):
            _require_supported(tensor)
            if not nn.parameter.is_lazy(tensor):
                has_state = tensor.requires_grad and self.settings.reserve is None
                sizes[tensor.device] += allocated(tensor.nbytes) * (1 + FOR_THE_OPTIMISER * has_state)
        for device in {*sizes, *self._devices}:
            device_state(device).models[self] = sizes[device] + (self.settings.reserve or 0) * (device in sizes)
        self._devices = list(sizes)

    _devices: Sequence[torch.device] = ()

    def _backend_for(self, device: torch.device, module: nn.Module, inputs: int) -> SharingBackend:
        """`auto` is what was free before the run took its share."""
        if device not in self.backends:
            settings = self.settings
            fused = device.type == "cuda" if settings.compile is None else settings.compile
            card = card_for(settings.card, device)
            # Otherwise a CPU only stands in for a card. Whoever compiles for it wants it to be quick itself.
            rates = A_CPU if fused and device.type == "cpu" and card.is_assumed else card.rates
            options = replace(settings.options, rates=rates, fused=fused)
            if device.type == "cuda":
                with _unseen_by_the_caller():
                    options = settings.check(options, device) if settings.check else options
                    start_cublas(device)
            cap_allocator(device, choose=min)  # not at a named size: the process may hold more than wrapped models
            resident = inputs + sum(each.nbytes for each in module.parameters() if not nn.parameter.is_lazy(each))
            budget = replace(card_budget(settings.card, device, resident=resident), host=host_budget(settings.host))
            backend = self.backends[device] = SharingBackend(device, options, budget, settings.card)
            backend.compile_seconds = 0 if settings.compile is None else math.inf
            backend.on_new_plan = partial(_on_new_plan, weakref.proxy(self), weakref.ref(module), device)
        return self.backends[device]


@partial(torch.compiler.disable, reason="onecard.wrap needs a graph break here. Leave out fullgraph=True.")
def _outside_the_graph(function: Callable[..., None], *args: Any) -> None:
    function(*args)


@contextmanager
def _unseen_by_the_caller() -> Iterator[None]:
    """For steps of our own inside the user's call, which may be under a mode or under `torch.utils.checkpoint`."""
    own_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    with own_hooks, _disable_current_modes():
        yield


def _on_new_plan(
    wrapped: Wrapped, module: weakref.ref[nn.Module], device: torch.device, plan: Plan, recorded: Recording
) -> None:
    """Reserve for and describe the forward pass that needs the most. A call may have hundreds of small plans."""
    if torch._C._current_graph_task_id() == -1 and plan.placement.predicted.card >= wrapped.largest // 2:
        wrapped.largest, wrapped.text = plan.placement.predicted.card, describe_call(plan, tiled_layers(plan, recorded))
        log.info(wrapped.text)
        if device.type == "cuda" and (model := module()):
            # The block serves one stream, and the loop may load its next batches on another.
            trained = (each for each in model.parameters() if each.requires_grad)
            reserve(device, plan.reserved, trained, for_other_streams=2 * wrapped.inputs)


class Hook(partial[Any]):
    """One of ours, which `unwrap` removes and which does not count as watching a layer."""


def _tensors_of(tree: Any) -> list[Tensor]:
    """Also those that are attributes of an object, such as a padded batch."""
    leaves = tree_leaves(tree)
    objects = [vars(each) for each in leaves if hasattr(each, "__dict__") and not isinstance(each, Tensor | nn.Module)]
    return [each for each in leaves if isinstance(each, Tensor)] + (
        tensors_in([dict(each) for each in objects]) if objects else []
    )


def _require_supported(tensor: Tensor) -> None:
    if type(tensor).__name__ == "DTensor":  # by name, since importing it is slow and not all builds have it
        raise UserError(_NOT_SHARDED)
    if (kind := tensor.device.type) not in ("cuda", "cpu", "meta"):
        raise UserError(
            f"wrap works on cuda and cpu, and this model is on {kind}. Move it to one of those, or run it there "
            "without wrap: onecard.unwrap(model) undoes it."
        )


def _is_exporting() -> bool:
    """Dynamo in torch 2.11 takes `torch.compiler.is_exporting()` to be true whenever it compiles."""
    return torch.compiler._is_exporting_flag


def _is_traced(tensor: Tensor) -> bool:
    """Whether an exporter or `torch.func` is running the model, or it has no data. They get the plain step."""
    is_plain = type(tensor) in (Tensor, nn.Parameter, Placeholder) or nn.parameter.is_lazy(tensor)
    is_transformed = torch._C._functorch.peek_interpreter_stack() is not None
    return not is_plain or tensor.is_meta or torch.jit.is_tracing() or is_transformed or running_session() is not None


def _make_real(tensor: Placeholder) -> None:
    """Turn the very object into an ordinary tensor, wherever the result holds it."""
    if type(tensor) is Placeholder:
        with suppress(RuntimeError):  # autograd refers to it too. It then stays a placeholder that has its memory.
            torch.utils.swap_tensors(tensor, tensor.lazy_storage.session.materialize(tensor))


def _end_with_backward(passes: weakref.WeakSet[Pass], own: Pass, _: Any) -> None:
    if not torch.is_grad_enabled():  # under create_graph another backward pass is to come
        torch.autograd.Variable._execution_engine.queue_callback(partial(passes.discard, own))
