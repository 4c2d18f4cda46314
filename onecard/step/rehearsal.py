"""Recording a call without computing it, to count what it would need.

No tensor is fake: whatever the code asks the value of is computed then. Only what is pending at the end is left undone.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch import nn

from onecard.capture.builder import unrecorded
from onecard.capture.graph import Recording, extract
from onecard.capture.placeholder import placeholders_in, running_session
from onecard.capture.recorder import Session
from onecard.planner.counter import CountedRun, Counter
from onecard.planner.search import Planner
from onecard.planner.work import Work
from onecard.runtime.executor import store
from onecard.step.backend import ScheduledBackend
from onecard.step.blocks import blocks_in, enter_module, leave_module
from onecard.step.explanations import Trace
from onecard.step.patching import replaced_forwards
from onecard.step.plans import planned


class Rehearsal:
    """What one call has shown. Record the call inside `watching`, and then `end` it.

    Attributes:
        repeats: How often a step makes the call. Unequal replicas make a fraction.
        runs_ahead: Whether the card may start on the last step's plan while the call is recorded.
        by_block: The bytes of activations that each block of the model holds in the eager step.
        earlier_plans: Those that had to run, because the code needed a value.
        pending: The work that was left undone at the end.
        fixed: The bytes that were on the card before.
        kept: Those of its inputs and gradients, which the eager step cannot offload.
    """

    def __init__(self, backend: ScheduledBackend, repeats: float = 1, runs_ahead: bool = False) -> None:
        self.backend, self.repeats, self.runs_ahead = backend, repeats, runs_ahead
        self.counter = Counter()
        self.by_block = defaultdict[str, int](int)
        self.earlier_traces = list[Trace]()
        backend.on_new_plan = self.earlier_traces.append

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        """Count the operations, and label each with its module. Enter this inside `recording`."""

        def watched(name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            before, session = self.counter.live, running_session()
            enter_module(session, name, is_block=False)
            try:
                return forward(*args, **kwargs)
            finally:
                leave_module(session)
                if name in blocks:
                    self.by_block[name] += self.counter.live - before

        blocks = blocks_in(model)
        named = ((name, each) for name, each in model.named_modules() if not isinstance(each, torch.jit.ScriptModule))
        watchers = {each: partial(watched, name, each.forward) for name, each in named if name}
        with replaced_forwards(watchers), self.counter:
            yield

    def end(self, session: Session, results: Any, inputs: Sequence[int] = ()) -> None:
        """Note what is left to compute for `results`. The eager step would first send `inputs` of these sizes."""
        self.pending = _pending(session, results) or extract([], [], [], None)
        (peak, work, events), sent = self.counter.count(), sum(inputs)
        sending = [(("input", place), size) for place, size in enumerate(inputs) if size]
        self.eager = CountedRun(peak + sent, work + Work(copied=sent), [*sending, *events])
        self.kept, self.may_offload = sent + session.gradient_bytes(), not session.refuses_hooks
        self.earlier_plans, self.operations, self.fixed = session.plans, session.recorded, self.backend.fixed(session)


def end_forward_pass(session: Session) -> None:
    """Do what the return of a wrapped call does, but only plan what is pending and mark what that would keep."""
    backend = cast(ScheduledBackend, session.backend)
    with unrecorded():
        if recording := _pending(session, ()):
            session.plans.append(
                plan := planned(Planner(recording.graph, backend.options), backend.budget_for(session))
            )
            backend.on_new_plan(Trace.of(recording, plan))
            store(plan, recording, lambda piece, on_host: (piece[0].spec.meta, on_host))


def _pending(session: Session, results: Any) -> Recording | None:
    """Describe what `session.finish` would compute, and leave it undone."""
    values = [value for each in placeholders_in(results) if (value := each.lazy_storage.value)]
    writes, session.writes = list(session.writes.values()), {}
    return cast(ScheduledBackend, session.backend).describe(session, values, writes, everything=True)[0]
