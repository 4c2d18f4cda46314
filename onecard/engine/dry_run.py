"""Recording a workload's step without computing it, to count what it needs.

It runs on a task and a network of its own, so the run's objects see none of it. No tensor is fake: whatever the code
keeps, or asks the value of, is computed then.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from onecard.capture.graph import Recording, extract
from onecard.capture.placeholder import Placeholder, placeholders_in, running_session
from onecard.capture.recorder import Session, unrecorded
from onecard.capture.specs import tensors_in
from onecard.engine.runners import ScheduledRunner, Span
from onecard.planner.allocator import Event, allocated
from onecard.planner.counter import Counter
from onecard.planner.search import Plan, Planner
from onecard.planner.work import Work
from onecard.runtime.backend import Backend
from onecard.runtime.blocks import blocks_in, enter_module, leave_module
from onecard.runtime.executor import store
from onecard.runtime.explanations import tiled_layers
from onecard.runtime.idle import state_tensors
from onecard.runtime.patching import replaced_forwards
from onecard.runtime.plans import planned
from onecard.seeds import kept_generators
from onecard.step_types import Inputs, Replica, Update, freeze_other_params


@dataclass(frozen=True)
class Workload:
    """A run, as far as memory and time are concerned."""

    model: nn.Module  # in training mode. Planning uses it up.
    updates: Callable[[nn.Module], list[Update]]
    inputs: Callable[[int], Inputs]  # of a replica with that many samples
    totals: dict[str, float]
    batch_size: int
    largest_replica: int
    shares: Sequence[int]  # the replica sizes of the busiest process in a full step
    span: Span | None
    infer: Callable[[nn.Module, Inputs], Any]
    eval_inputs: Inputs
    reserve: int | None = None  # in place of the optimisers, and with the inputs, as for a wrapped model
    fused_steps: float = 0  # that the run takes, if `memory.compile=auto` may fuse them

    @property
    def group(self) -> Sequence[int]:
        """The replicas that are recorded together."""
        return self.shares if self.span else [self.largest_replica]


class Count(NamedTuple):
    """What some code would need if it ran eagerly, beside what was there before."""

    peak: int
    work: Work
    events: list[Event]


@dataclass(frozen=True)
class Recorded:
    """One group's forward and backward pass."""

    eager: Count
    recording: Recording  # of the work that was left at the end
    earlier: list[Plan]  # that had to run, because the code needed a value
    tiled: list[str]  # the modules that those ran in tiles
    operations: int
    gradients: int  # the bytes that were there before
    by_block: dict[str, int]  # the activations that each block holds


@dataclass(frozen=True)
class Optimizers:
    state_sizes: list[int]
    step: Count  # with their state and the gradients


def count_optimizers(optimizers: Sequence[torch.optim.Optimizer], **settings: Any) -> Optimizers:
    """Step twins of these on fake tensors. `settings` replace those of their parameter groups."""
    with FakeTensorMode(allow_non_fake_inputs=True):
        twins = [_twin_of(optimizer, settings) for optimizer in optimizers]
        with Counter() as counter:
            for _ in range(2):  # the first step makes the state
                counter.restart()
                for twin in twins:
                    for parameter in (each for group in twin.param_groups for each in group["params"]):
                        parameter.grad = torch.empty_like(parameter) if parameter.requires_grad else None
                    twin.step()
                    twin.zero_grad()
    sizes = [allocated(each.nbytes) for twin in twins for each in state_tensors(twin)]
    return Optimizers(sizes, Count(counter.peak, counter.work, list(counter.events)))


def _twin_of(optimizer: torch.optim.Optimizer, settings: dict[str, Any]) -> torch.optim.Optimizer:
    def fake(real: torch.Tensor) -> nn.Parameter:
        return nn.Parameter(torch.empty_strided(real.shape, real.stride(), dtype=real.dtype), real.requires_grad)

    groups = [group | settings | {"params": list(map(fake, group["params"]))} for group in optimizer.param_groups]
    twin = object.__new__(type(optimizer))
    twin.__setstate__(vars(optimizer) | {"state": defaultdict(dict), "param_groups": groups})
    vars(twin).pop("step", None)  # a scheduler's wrapper, which would step the original
    twin._optimizer_step_pre_hooks, twin._optimizer_step_post_hooks = {}, {}
    return twin


def record_update(workload: Workload, update: Update, runner: ScheduledRunner, has_gradients: bool) -> Recorded:
    """With `has_gradients` it is a later replica, which adds to those of the earlier ones."""
    model, device, precision = workload.model, runner.device, runner.precision
    for parameter in update.parameters if has_gradients else ():
        parameter.grad = torch.empty_like(parameter) if parameter.requires_grad else None
    group = [Replica(index, workload.inputs(size), [0] * size) for index, size in enumerate(workload.group)]
    one, counter, by_block = torch.ones((), dtype=precision.dtype, device=device), Counter(), defaultdict[str, int](int)
    totals = {name: one * value for name, value in workload.totals.items()}

    def watched(name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        before, session = counter.live, running_session()
        enter_module(session, name, is_block=False)
        try:
            result = forward(*args, **kwargs)
        finally:
            leave_module(session)
        if name in blocks:
            by_block[name] += counter.live - before
        return result

    blocks, tiled = blocks_in(model), list[str]()
    modules = ((name, each) for name, each in model.named_modules() if not isinstance(each, torch.jit.ScriptModule))
    watchers = {module: partial(watched, name, module.forward) for name, module in modules if name}
    runner.backend.on_new_plan = lambda plan, recording: tiled.extend(tiled_layers(plan, recording))
    with kept_generators(), precision.rules(device), freeze_other_params(model, update), replaced_forwards(watchers):
        session, terms = runner.record(update.loss, group, totals, one, counter)
    left = pending(session, placeholders_in(terms)) or extract([], [], [], None)
    model.zero_grad()
    sent = sum(each.nbytes for replica in group for each in tensors_in(replica.inputs))
    eager = Count(counter.peak + sent, counter.work + Work(copied=sent), [("inputs", max(1, sent)), *counter.events])
    return Recorded(
        eager,
        left,
        session.plans,
        tiled,
        session.recorded,
        session.fixed - runner.resting,
        dict(by_block),
    )


def pending(session: Session, wanted: Sequence[Placeholder]) -> Recording | None:
    """Describe what `session.finish` would compute, and leave it undone."""
    assert isinstance(session.backend, Backend)
    values = [each.lazy_storage.value for each in wanted if each.lazy_storage.value is not None]
    recording, _ = session.backend.recording(session, values, list(session.updates.values()), everything=True)
    session.updates.clear()
    return recording


def pretend_to_finish(session: Session) -> None:
    """Plan what is pending, as the end of a wrapped call does, and mark what that keeps without computing it."""
    backend = session.backend
    assert isinstance(backend, Backend)
    with unrecorded():
        if recording := pending(session, []):
            session.plans.append(plan := planned(Planner(recording.graph, backend.options), backend.limits(session)))
            backend.on_new_plan(plan, recording)
            store(plan, recording, lambda piece, on_host: piece[0].spec.meta)


def weight_bytes(model: nn.Module) -> int:
    return sum(allocated(tensor.nbytes) for tensor in [*model.parameters(), *model.buffers()])
