"""Computing what sessions have recorded: the graph's plan is looked up or made, checked against the budget, and run."""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch

from onecard.capture.graph import Recording, extract
from onecard.capture.recorder import Session, Update, unrecorded
from onecard.capture.specs import SMALL
from onecard.capture.values import LOCK, Value, end_sharing
from onecard.messages import UserError, gib
from onecard.planner.budgets import Budget
from onecard.planner.placement import Strategy
from onecard.planner.search import Limits, Options, Plan, Planner
from onecard.runtime.ahead import RunAhead
from onecard.runtime.compilation import CannotCompile, say_unfused
from onecard.runtime.device import device_state
from onecard.runtime.executor import Executable, Run, kernels_only
from onecard.runtime.explanations import why_it_does_not_fit
from onecard.runtime.gradients import make_gradients_real
from onecard.runtime.inductor import why_not
from onecard.runtime.plans import GraphPlans, Plans

_RUNS_BEFORE_FUSING = 2  # of one graph, before a fused plan is even made for it
_LARGE_SAMPLE = 1 / 32  # of the card. A map with less than this for each sample can run whole.


class DoesNotFit(UserError):
    pass


class Backend:
    """Runs one model's sessions on one device.

    Attributes:
        hint: A strategy to try before searching.
        compile_seconds: The time that may be spent on compiling before fusing has earned it. Infinity demands that
            every fused plan is compiled. With None none is, and fused steps run as their parts.
        on_new_plan: Is told of each plan before it first runs.
    """

    def __init__(
        self,
        device: torch.device,
        options: Options,
        budget: Budget,
        card: str = "",
        must_fit: bool = True,
        compile_seconds: float | None = math.inf,
    ) -> None:
        """`card` is the setting that the budget comes from, for messages. Without `must_fit` the nearest plan runs."""
        self.must_fit, self.compile_seconds = must_fit, compile_seconds
        self.device, self.options, self.budget, self.card = device, options, budget, card
        self.state = device_state(device)
        self.pending = self.state.pending
        self.hint: Strategy | None = None
        self.on_new_plan: Callable[[Plan, Recording], None] = lambda plan, recording: None
        self.floor = 0  # the highest peak so far
        self._plans = Plans(device)
        self.latest: Executable | None = None
        self._ahead: RunAhead | None = None

    def fixed(self, session: Session) -> int:
        """Return the bytes on the card that no plan can move."""
        return session.fixed

    def between(self, session: Session) -> int:
        """Return the share of the room, in bytes, that later calls will need before this one's backward pass."""
        return 0

    def compute(
        self, session: Session, wanted: Sequence[Value], updates: Sequence[Update] = (), everything: bool = False
    ) -> None:
        recording, targets = self.recording(session, wanted, updates, everything)
        if recording is not None:
            self.run(session, recording, targets)
        results = [(each.storage.real, each.storage.value.pieces if each.storage.value else None) for each in updates]
        copies: list[Any] = [(real, pieces[0]) for real, pieces in results if pieces and pieces[0] is not real]
        del recording  # and with it the snapshots of the old values, which a write would have to copy
        if copies:
            with kernels_only():  # the version counters have moved already
                end_sharing(reals := [real for real, _ in copies])
                torch._foreach_copy_(reals, [new for _, new in copies])

    def recording(
        self, session: Session, wanted: Sequence[Value], updates: Sequence[Update], everything: bool
    ) -> tuple[Recording | None, list[torch.Tensor]]:
        """Describe the work, if there is any. Also return the real tensors that it may add to in place."""
        wanted, roots = [*wanted, *(each.storage.value for each in updates if each.storage.value)], []
        if everything:
            nodes = [node for each in self.pending if (node := each()) and not node.role.is_replayed]
            self.pending.clear()
            roots = [value for node in nodes for each in node.outputs if each and (value := each())]
            if not any(node.role.is_backward and node.role.learns for node in nodes):  # these are the gradients
                wanted += [value for value in roots if value.holders and value.node and value.node.role.is_backward]
        if not roots and all(each.pieces and each.stored.is_whole_on_card for each in wanted):
            return None, []
        old = {each.storage.value: (each.old(), each.storage.real) for each in updates}
        pairs = [(new, first) for new, (first, _) in old.items() if new and first and not first.stored.is_owned]
        recording = extract(roots, wanted, pairs, session.samples)
        return recording, [old[recording.values[new]][1] for new, _ in recording.graph.in_place]  # type: ignore[misc]

    def run(self, session: Session, recording: Recording, targets: list[torch.Tensor]) -> None:
        ahead, self._ahead = self._ahead, None
        executable = self.latest = self._executable_for(session, recording)
        plan, run = executable.plan, ahead and ahead.confirmed(executable, recording)
        if ahead and not run:
            self.state.offloader.drain()  # before the memory of its copies is freed
        del ahead
        session.plans.append(plan)
        session.samples = session.samples or (plan.samples if plan.samples > 1 else None)
        self.floor = max(self.floor, plan.peak)
        for value in (run or Run(executable, recording, self.state.offloader, targets)).finish():
            self.state.values[value] = None

    @contextmanager
    def expecting(self, executable: Executable | None) -> Iterator[None]:
        """Run ahead with this plan, as far as what is recorded meanwhile bears it out."""
        self._ahead = RunAhead(executable, self.state.offloader, self.pending) if executable else None
        try:
            yield
        finally:
            if self._ahead:
                self.state.offloader.drain()
            self._ahead = None

    def keep_up(self) -> None:
        if self._ahead:
            with LOCK, unrecorded():
                self._ahead.advance()

    def limits(self, session: Session, on_card: int = 0, on_host: int = 0) -> Limits:
        """Those for a graph, beside so many bytes of other values."""
        budget, fixed = self.budget, self.fixed(session) + on_card
        floor = self.floor if budget.card is None else 0
        return Limits(budget.card, budget.reserved, budget.host - on_host, fixed, self.between(session), floor=floor)

    def _executable_for(self, session: Session, recording: Recording) -> Executable:
        """Values that other passes keep on the card go to the host, if this one gains more than that costs."""
        idle, on_card, on_host = self.state.idle(set(recording.values))
        limits, plans = self.limits(session, on_card, on_host), self._plans.of(recording.graph)
        find = partial(plans.find, self.options, self.hint, lambda plan: self.on_new_plan(plan, recording))
        find = partial(find, self._is_fused(plans, partial(find, limits=limits), recording))
        executable = find(limits)
        plan, movable = executable.plan, min(on_card, limits.host) * (self.options.offload != "none")
        if movable > SMALL and (plan.excess() > (0, 0) or plan.strategy.rule.reads or plan.placement.predicted.moved):
            roomier = self.limits(session, on_card - movable, on_host + movable)
            other = find(roomier)
            needed = (
                movable if limits.card is None else other.plan.placement.predicted.card + limits.fixed - limits.card
            )
            seconds = other.plan.seconds + 2 * needed / self.options.rates.link
            if (*other.plan.excess(), seconds) < (*plan.excess(), plan.seconds):
                self.state.evict(idle, movable if other.plan.limits.reserved and needed > movable // 2 else needed)
                executable, limits = other, roomier
        plans.forget_planner()
        if varying := executable.varying_entries(recording):
            plans.leave_unfused(varying)
            return self._executable_for(session, recording)
        if self.must_fit:
            self._require_fit(executable.plan, limits, recording)
        return executable if self._compiled(executable, recording) else self._executable_for(session, recording)

    def _is_fused(self, plans: GraphPlans, find: Callable[[bool], Executable], recording: Recording) -> bool:
        """Beyond what was granted ahead, a graph is compiled once fusing it would have saved as long as that takes.

        So a run of unknown length loses at most that time, and shapes that come only once are never compiled.
        """
        granted = self.compile_seconds
        if not self.options.fused or granted is None or granted == math.inf or plans.is_fused:
            return self.options.fused
        plans.runs += 1
        if not granted and plans.runs <= _RUNS_BEFORE_FUSING:
            return False
        if reason := why_not(self.device):
            return self._stop_fusing(reason)
        fused = find(True)
        if (seconds := fused.compilation(recording).seconds) <= granted:
            self.compile_seconds, plans.is_fused = granted - seconds, True
        else:
            unfused = find(False).plan
            plans.saved += unfused.seconds - fused.plan.seconds
            plans.is_fused = (fused.plan.excess(), seconds) < (unfused.excess(), plans.saved)
        return plans.is_fused

    def _compiled(self, executable: Executable, recording: Recording) -> bool:
        """Return whether it can run."""
        if not executable.is_compiled and self.compile_seconds is not None:
            try:
                if reason := why_not(self.device):
                    raise CannotCompile(reason)
                executable.compilation(recording).run()
            except CannotCompile as error:
                if self.compile_seconds == math.inf:
                    raise
                return self._stop_fusing(error.reason)
            executable.is_compiled = True
        return True

    def _stop_fusing(self, reason: str) -> Literal[False]:
        say_unfused(reason)
        self.options = replace(self.options, fused=False)
        return False

    def _require_fit(self, plan: Plan, limits: Limits, recording: Recording) -> None:
        if plan.placement.now.host > max(0, limits.host):
            raise DoesNotFit(f"memory.offload=all needs more than the {gib(self.budget.host)} that memory.host allows.")
        if limits.card is not None and (needed := limits.fixed + plan.placement.now.card) > limits.card:
            other = f"more RAM for offloading than the {gib(self.budget.host)} that memory.host allows"
            if self.options.offload == "none":
                other = "the defaults of memory.offload and memory.step, which allow offloading"
            why = why_it_does_not_fit(plan, recording, Planner(recording.graph, self.options).plan)
            raise DoesNotFit(
                f"This call does not fit memory.card={self.card}: it needs {gib(needed)}, of which {gib(limits.fixed)} "
                f"are weights, inputs, the reserve and other passes, and {gib(limits.card)} are allowed. "
                f"{why} Try a larger card, half precision, or {other}."
            )

    def may_tile(self, tensor: torch.Tensor) -> bool:
        options, card = self.options, self.budget.card
        if options.forced:
            return bool(options.forced.grid)
        if options.tile != "auto":
            return options.tile != "none"
        return options.may_cut and tensor.nbytes > len(tensor) * (_LARGE_SAMPLE * card if card else 2**20)

    def keep(self, value: Value, is_idle: bool = False) -> Value:
        self.state.values[value] = None
        _, _, on_host = self.state.idle() if is_idle and value.spec.nbytes > SMALL else (0, 0, self.budget.host)
        if self.options.offload != "none" and on_host + value.spec.nbytes <= self.budget.host:
            self.state.evict([value], value.spec.nbytes)
        return value

    def borrow(self, tensor: torch.Tensor, value: Value) -> None:
        """A task's tensors are the trainer's own, and may stay copy-on-write."""

    def give_back(self, session: Session) -> None:
        """Leave the tensors that were borrowed as they came."""
        with LOCK, unrecorded(), kernels_only():
            session.fixed += self.state.loans.give_back(partial(self.keep, is_idle=True))

    def make_room(self, session: Session, size: int) -> None:
        if size > SMALL and self.budget.card is not None and self.options.offload != "none":
            idle, on_card, on_host = self.state.idle()
            self.state.evict(
                idle, min(self.fixed(session) + on_card + size - self.budget.card, self.budget.host - on_host)
            )

    def join_backward(self, session: Session) -> None:
        if (task := torch._C._current_graph_task_id()) not in self.state.backward_passes:
            self.state.backward_passes.add(task)
            callback = partial(_end_backward, session)
            weakref.finalize(callback, self.state.backward_passes.discard, task)
            torch.autograd.Variable._execution_engine.queue_callback(callback)


def _end_backward(session: Session) -> None:
    session.finish()
    make_gradients_real(session)
    assert isinstance(session.backend, Backend)
    session.backend.give_back(session)
