"""A wrapped model is a guest in somebody else's loop. This runs its calls, and counts what waits for backward."""

import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual
from torch.optim import Optimizer

from onecard._torch import in_backward, in_func_transform, tree_leaves, when_backward_ends
from onecard.capture.graph import Call
from onecard.capture.modes import recording
from onecard.capture.placeholder import Placeholder, lacked_memory, placeholders_in, running_session
from onecard.capture.recorder import Session
from onecard.capture.specs import tensors_in
from onecard.capture.values import LOCK
from onecard.device.budgets import capped, card_budget, host_budget
from onecard.device.cards import card_for
from onecard.device.out_of_memory import is_out_of_memory
from onecard.device.reserving import reserve, start_cublas
from onecard.messages import UserError, log
from onecard.planner.allocator import allocated
from onecard.planner.plan import Strategy
from onecard.planner.rates import A_CPU
from onecard.planner.report import describe_call
from onecard.runtime.state import Pass, device_state
from onecard.step.driver import Driver
from onecard.step.explanations import Trace, tiled_layers
from onecard.step.gradients import as_real, await_gradients, leave_last_place_free, make_gradients_real
from onecard.step.optimizers import OptimizerState, state_of
from onecard.step.replicas import by_replica
from onecard.step.reports import CallReport
from onecard.step.self_check import unseen_by_the_caller
from onecard.step.settings import MemoryConfig
from onecard.step.sizes import shapes_of
from onecard.step.unused import stop_expecting

FOR_THE_OPTIMISER = 3  # times the trainable parameters: Adam's two moments, and gradients that are being accumulated
_MOST_TRACES = 1000  # of one call
_MOST_CALLS = 8  # before one backward. A loop with more is keeping graphs that it will never run.
NOT_SHARDED = (
    "wrap does not work with FSDP or DTensor weights, since a deferred operation needs the whole weight later. "
    "Use DistributedDataParallel on the wrapped model, or shard a model that is not wrapped."
)


class Guest:
    """One wrapped model's settings, and its driver on each device. A copy of the model starts with the settings alone.

    The arguments are those of `wrap`, with `reserve` in bytes, and `forced` is the driver's.

    Attributes:
        traces: The graphs that were planned in the latest call that needed any new plan, and in its backward pass.
        reports: By kind of call.
        texts: The latest plan of a large forward pass in words, without gradients and with them.
    """

    def __init__(
        self,
        memory: MemoryConfig,
        replicas: int = 1,
        reserve: int | None = None,
        calls: int = 1,
        forced: Strategy | None = None,
    ) -> None:
        self.memory = memory
        self.replicas = replicas
        self.reserve = reserve
        self.calls = calls
        self.forced = forced
        self.drivers: dict[torch.device, Driver] = {}
        self.traces: list[Trace] = []
        self.reports: dict[Hashable, CallReport] = {}
        self.texts, self._largest, self._is_new_call = ["", ""], [0, 0], False
        self.undo = ExitStack()  # what `unwrap` must take back, beside the hooks
        self._inputs = 0  # the bytes of the latest recorded call's
        self._weights: dict[torch.device, int] = {}  # in bytes, for each device on which the model has had any
        self._trainable: dict[torch.device, int] = {}
        self._learns = False  # whether it has been called with gradients. A moving average never is.
        self.optimizers = weakref.WeakSet[OptimizerState]()
        self._later: dict[Hashable, float] = {}  # by a call's place in the step: `GuestBackend.later` last time

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.memory, self.replicas, self.reserve, self.calls, self.forced)

    def open(
        self, module: nn.Module, arguments: Any, contexts: ExitStack, is_the_model: bool
    ) -> tuple[Session | None, Callable[[Any], None] | None]:
        """Begin an outermost call. Return its session if it is recorded, and what must be given its result."""
        tensors = _tensors_of(arguments)
        # A part without weights, such as an activation, may be running in another model that shares it.
        first = next(module.parameters(), tensors[0] if tensors and is_the_model else None)
        if first is not None:
            stop_expecting()
            _require_supported(first)
        overrides = by_replica(self.replicas, len(tensors[0]) if tensors and tensors[0].ndim else 0)
        if first is None or _is_traced(first) or in_backward():  # no call of its own, so not the driver's
            contexts.enter_context(recording(None, None if running_session() else overrides))
            return None, None
        device = first.device
        inputs = sum(
            x.nbytes
            for x in tensors
            if not isinstance(x, Placeholder) and (x.layout, x.device) == (torch.strided, device)
        )
        driver = self.drivers.get(device) or self.driver_for(device, module, inputs)
        waiting = len(driver.backend.state.passes)
        place, stated = (id(module), waiting), self.calls - 1 - waiting
        later = min(_MOST_CALLS - 1, max(stated, self._later.get(place, 0)))
        driver.backend.later = later if torch.is_grad_enabled() else 0
        kind: Any = id(module), module.training, torch.is_grad_enabled(), torch.is_autocast_enabled(device.type)
        if torch.is_grad_enabled() and not self._learns:
            self._learns = True
            self._claim_room()
        report = self.reports.get(kind) or self.reports.setdefault(kind, CallReport(_in_words(module, *kind[1:])))
        # A penalty on the input's gradient, or a backbone that has begun to learn, needs other memory.
        kind += any(x.requires_grad for x in tensors), sum(x.requires_grad for x in module.parameters())
        driver.backend.measure_the_loop()
        session, hooks, held = way = driver.start(kind, tensors, inputs)
        if session:
            session.model, driver.backend.reports[session] = module, report
            report.scheduled += 1
            if is_the_model:
                self.count_weights(module)
            leave_last_place_free()
            self._inputs, self._is_new_call = inputs, True
            (ahead := ExitStack()).enter_context(driver.backend.ahead_of(session, (kind, place), shapes_of(tensors)))
            end = partial(self._close, driver, place, kind, session, ahead)
        else:
            report.eager += not way.offloads
            report.offloading += way.offloads
            end = partial(self._await_backward, driver, place, None, inputs + held * (not way.offloads), held)
        contexts.enter_context(hooks)
        contexts.enter_context(recording(session, overrides))
        return session, end

    def _close(
        self, driver: Driver, place: Hashable, kind: Hashable, session: Session, ahead: ExitStack, result: Any
    ) -> None:
        """Compute a recorded forward pass. Small results that need no gradient become real. The others may wait."""
        session.model = None  # a result that the loop keeps must not keep the model
        if result is None and (error := sys.exception()):  # only the changes to real tensors are still wanted
            if lacked_memory(error):
                error.add_note("Under onecard.wrap, call `data_ptr()` on each tensor before a compiled kernel gets it.")
            ahead.close()
            session.commit()
            return driver.backend.give_back(session)
        finished = [each for each in placeholders_in(result) if not each.requires_grad]
        finished = [each for each in finished if not driver.backend.is_large(each.lazy_storage.nbytes)]
        with ahead:
            session.finish(finished)
        for tensor in finished:
            _make_real(tensor)
        make_gradients_real(session)  # if the call has run a backward pass itself
        driver.backend.give_back(session)
        if torch.is_grad_enabled():
            await_gradients(session)
            if driver.backend.reports[session].scheduled == 1:
                driver.backend.watch_the_loop()
        driver.remember(kind, session, learns=any(each.grad_fn for each in _tensors_of(result)))
        return self._await_backward(driver, place, session, session.fixed, session.live, result)

    def _await_backward(
        self, driver: Driver, place: Hashable, session: Session | None, real: int, held: int, result: Any
    ) -> None:
        """Count this pass until its backward pass has run, and tell those before it how much has followed them."""
        if result is None and (error := sys.exception()) and is_out_of_memory(error):  # so that the loop may try again
            driver.backend.plan_for_less("The card ran out of memory in an eager call, so later calls run")
        nodes = {each.grad_fn for each in _tensors_of(result) if each.grad_fn}
        passes = driver.backend.state.passes
        if not nodes:
            return
        with LOCK:
            for earlier in passes:
                earlier.followed_by(held)
            passes.add(own := Pass(session, real, partial(self._note_later, place, held)))
        self._later[place] = 0
        for node in nodes:
            node.register_prehook(partial(_end_with_backward, passes, own))
            if session is None:  # or its backward pass would be recorded, and hold all that it has saved
                node.register_prehook(as_real)

    def _note_later(self, place: Hashable, held: int, later: int) -> None:
        self._later[place] = round(later / max(1, held), 1)

    def take(self, optimizers: Iterable[Optimizer]) -> None:
        """Count these optimisers' state as it is, and let plans offload it."""
        for state in map(state_of, optimizers):
            state.users.add(self)
            self.optimizers.add(state)

    def count_weights(self, model: nn.Module) -> None:
        """Note what the model takes of each device."""
        self._weights = defaultdict(int, dict.fromkeys(self._weights, 0))
        self._trainable = defaultdict(int)
        for tensor in (*model.parameters(), *model.buffers()):
            _require_supported(tensor)
            if not nn.parameter.is_lazy(tensor):
                self._weights[tensor.device] += (size := allocated(tensor.nbytes))
                self._trainable[tensor.device] += size * tensor.requires_grad
        self._claim_room()

    def _claim_room(self) -> None:
        """Tell each device of the weights. If the model learns and no optimiser was given, leave room for Adam."""
        guessed = FOR_THE_OPTIMISER * (self._learns and not self.optimizers)
        for device, size in self._weights.items():
            room = guessed * self._trainable[device] if self.reserve is None else self.reserve
            device_state(device).models[self] = size and size + room

    def driver_for(self, device: torch.device, module: nn.Module, inputs: int) -> Driver:
        """Make a device's driver. The budget `auto` is what was free before the module and its inputs came."""
        memory, card = self.memory, card_for(self.memory.card, device)
        # Otherwise a CPU only stands in for a card. Whoever compiles for it wants it to be quick itself.
        rates = A_CPU if memory.compile is True and device.type == "cpu" and card.is_assumed else card.rates
        if device.type == "cuda":
            with unseen_by_the_caller():
                start_cublas(device)
            self.undo.enter_context(capped(device))  # not at a named size: the process may hold more than this model
        self.undo.callback(device_state(device).offloader.pool.release)
        resident = inputs + sum(each.nbytes for each in module.parameters() if not nn.parameter.is_lazy(each))
        budget = card_budget(memory.card, device, resident=resident)._replace(host=host_budget(memory.host))
        driver = self.drivers[device] = Driver(device, memory, budget, rates, is_guest=True, forced=self.forced)
        driver.backend.optimizers = device_state(device).optimizers
        driver.backend.optimizers.update(self.optimizers)
        driver.backend.look_at_the_card()
        driver.backend.on_new_plan = partial(
            _if_alive, weakref.WeakMethod(self._on_new_plan), weakref.ref(module), device
        )
        return driver

    def _on_new_plan(self, module: weakref.ref[nn.Module], device: torch.device, trace: Trace) -> None:
        """Keep a plan for `explain`. Reserve for and describe only a large forward pass: a call may have many plans."""
        self.traces = [*([] if self._is_new_call else self.traces[-_MOST_TRACES:]), trace]
        self._is_new_call = False
        learns = any(each.role.learns for each in trace.graph.entries if isinstance(each, Call))
        if not in_backward() and (peak := trace.plan.predicted.card) >= self._largest[learns] // 2:
            in_ram = trace.plan.idle.size + sum(each.in_ram for each in device_state(device).optimizers)
            self._largest[learns], self.texts[learns] = peak, describe_call(trace.plan, tiled_layers(trace), in_ram)
            log.info(self.texts[learns])
            if device.type == "cuda" and (model := module()):
                # The block serves one stream, and the loop may load its next batches on another.
                trained = (each for each in model.parameters() if each.requires_grad)
                reserve(device, trace.plan.reserved, trained, for_other_streams=2 * self._inputs)


def _if_alive(method: weakref.WeakMethod[Any], *args: Any) -> None:
    """A result may be computed after its model has gone."""
    if bound := method():
        bound(*args)


def _in_words(module: nn.Module, is_training: bool, learns: bool, is_cast: bool) -> str:
    mode = "training" if is_training else "eval mode"
    gradients = "with" if learns else "without"
    return f"{type(module).__name__} in {mode}, {gradients} gradients{', under autocast' * is_cast}"


def _tensors_of(tree: Any) -> list[Tensor]:
    """Return the tensors in a call's arguments or results, also those in an object such as a padded batch."""
    leaves = tree_leaves(tree)
    objects = [vars(each) for each in leaves if hasattr(each, "__dict__") and not isinstance(each, Tensor | nn.Module)]
    return [each for each in leaves if isinstance(each, Tensor)] + (
        tensors_in([dict(each) for each in objects]) if objects else []
    )


def _require_supported(tensor: Tensor) -> None:
    if type(tensor).__name__ == "DTensor":  # by name, since importing it is slow and not all builds have it
        raise UserError(NOT_SHARDED)
    if (kind := tensor.device.type) not in ("cuda", "cpu", "meta"):
        raise UserError(
            f"wrap works on cuda and cpu, and this model is on {kind}. Move it to one of those, or run it there "
            "without wrap: onecard.unwrap(model) undoes it."
        )


def _is_traced(tensor: Tensor) -> bool:
    """Whether an exporter or `torch.func` is running the model, or it has no data. They get the plain step."""
    is_plain = type(tensor) in (Tensor, nn.Parameter, Placeholder) or nn.parameter.is_lazy(tensor)
    return (
        not is_plain or tensor.is_meta or torch.jit.is_tracing() or in_func_transform() or running_session() is not None
    )


def _make_real(tensor: Placeholder) -> None:
    """Turn the very object into an ordinary tensor, wherever the result holds it."""
    real = tensor.lazy_storage.session.materialize(tensor) if isinstance(tensor, Placeholder) else None
    if type(tensor) is Placeholder and unpack_dual(tensor).tangent is None:  # a subclass or a tangent would be lost
        with suppress(RuntimeError):  # autograd refers to it too. It then stays a placeholder that has its memory.
            torch.utils.swap_tensors(tensor, real)


def _end_with_backward(passes: weakref.WeakSet[Pass], own: Pass, _: Any) -> None:
    if not torch.is_grad_enabled():  # under create_graph another backward pass is to come
        when_backward_ends(partial(_discard, passes, own))


def _discard(passes: weakref.WeakSet[Pass], own: Pass) -> None:
    with LOCK:
        passes.discard(own)
