"""Computing what sessions have recorded: the graph's plan is looked up or made, checked against the budget, and run."""

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from onecard._torch import backward_pass_id, foreach_copy_, in_backward, kernels_only, when_backward_ends
from onecard.capture.builder import Backend, PendingWrite, unrecorded
from onecard.capture.graph import Recording, borders, extract
from onecard.capture.recorder import Session
from onecard.capture.specs import SMALL
from onecard.capture.values import LOCK, Value, break_copy_on_write
from onecard.messages import UserError, gib
from onecard.planner.budget import Budget, Idle
from onecard.planner.plan import Plan, Strategy
from onecard.planner.search import Options, Planner
from onecard.runtime.ahead import RunAhead
from onecard.runtime.executor import Executable, Execution
from onecard.runtime.loans import guard_snapshots
from onecard.runtime.state import device_state
from onecard.step.explanations import Trace, why_it_does_not_fit
from onecard.step.fusing import Fusing
from onecard.step.gradients import make_gradients_real
from onecard.step.optimizers import OptimizerState
from onecard.step.plans import WORTH_KEEPING, GraphPlans, Plans
from onecard.step.sizes import KnownSize

_LARGE = 1 / 4  # of the card
_LARGE_SAMPLE = 1 / 32  # of the card. A map with less than this for each sample can run whole.


class DoesNotFit(UserError):
    """No plan is within the budget."""


class ScheduledBackend(Backend):
    """Runs one model's sessions on one device, as the scheduled step.

    Attributes:
        optimizers: Those whose state is counted as it is, and may be offloaded.
        must_fit: If no plan fits, raise `DoesNotFit`. Otherwise the one that comes nearest runs.
        card_name: The setting that the budget comes from, for that message.
        hints: The strategies to try before searching, by whether a backward pass is running.
        sizes: Where each session's figures go, for the calls that follow it.
        peak: The highest of all plans since the driver last reset it, in bytes.
        on_new_plan: Is called with each plan before it first runs.
    """

    def __init__(self, device: torch.device, options: Options, budget: Budget, fusing: Fusing) -> None:
        self.device, self.options, self.budget, self.fusing = device, options, budget, fusing
        self.state, self.plans = device_state(device), Plans(device)
        self.pending = self.state.pending
        self.optimizers = weakref.WeakSet[OptimizerState]()
        self.must_fit, self.card_name = False, ""
        self.hints: dict[bool, Strategy] = {}
        self.sizes = weakref.WeakKeyDictionary[Session, KnownSize]()
        self.peak = 0
        self.on_new_plan: Callable[[Trace], None] = lambda trace: None
        self.latest: Executable | None = None
        self.running: Execution | None = None
        self._ahead: RunAhead | None = None
        self._last_plans: dict[Hashable, tuple[object, Executable | None]] = {}
        guard_snapshots(self, device)

    def fixed(self, session: Session | None) -> int:
        """Return the bytes on the card that no plan can move, with the session's own."""
        state = sum(each.on_card(self.device) for each in self.optimizers)
        return self.budget.fixed + state + self.state.saved.on_card + (session.fixed if session else 0)

    def budget_for(self, session: Session | None) -> Budget:
        """Return the budget of a session's next graph, without what other graphs' values take."""
        floor = self.peak if self.budget.card is None else 0
        return self.budget._replace(host=self.host, fixed=self.fixed(session), floor=floor, idle=self.idle())

    @property
    def host(self) -> int:
        """The bytes of RAM that the optimisers' state leaves for offloading."""
        return self.budget.host - sum(each.in_ram for each in self.optimizers)

    def idle(self) -> Idle:
        """Return the optimisers' state that is on the card, and that the settings allow to wait in RAM."""
        size = sum(each.movable(self.device) for each in self.optimizers if self.options.offload != "none")
        return Idle(size, 2 * size / self.options.rates.link)

    def offload_optimizers(self) -> None:
        """Keep the optimisers' state in RAM from now on."""
        for each in self.optimizers:
            each.offload(self.device, self.options.overlap)

    def after(self, held: int) -> int:
        """Return the bytes that others will need between a call that holds so many and its backward pass."""
        return 0

    def compute(
        self, session: Session, wanted: Sequence[Value], writes: Sequence[PendingWrite] = (), everything: bool = False
    ) -> None:
        recording, targets = self.describe(session, wanted, writes, everything)
        if parts := recording and self._parts_of(session, recording):
            self.pending += map(weakref.ref, filter(None, recording.nodes if recording else ()))
            del recording  # whose nodes would count as readers
            while parts:
                self.compute(session, parts.pop(0))
            recording, targets = self.describe(session, wanted, writes, everything)
        if recording is not None:
            self.run(session, recording, targets)
        results = [(each.storage.real, each.storage.value.pieces if each.storage.value else None) for each in writes]
        copies: list[Any] = [(real, pieces[0]) for real, pieces in results if pieces and pieces[0] is not real]
        del recording  # and with it the snapshots of the old values, which a write would have to copy
        if copies:
            with kernels_only():  # the version counters have moved already
                break_copy_on_write(reals := [real for real, _ in copies])
                foreach_copy_(reals, [new for _, new in copies])

    def _parts_of(self, session: Session, recording: Recording) -> list[list[Value]]:
        """Return what to compute first, so that the parts of a new graph that have not changed keep their plans."""
        size = self.sizes.get(session)
        if not (size and size.steady) or len(recording.nodes) < WORTH_KEEPING or recording.graph in self.plans:
            return []
        parts = borders(recording, size.steady, WORTH_KEEPING // 2)
        return [part for part in parts if part and not self.is_large(sum(each.spec.nbytes for each in part))]

    def describe(
        self, session: Session, wanted: Sequence[Value], writes: Sequence[PendingWrite], everything: bool
    ) -> tuple[Recording | None, list[torch.Tensor]]:
        """Describe the work, if there is any. Also return the real tensors that it may add to in place."""
        wanted = [*wanted, *(each.storage.value for each in writes if each.storage.value)]
        roots = []
        if everything:
            nodes = [node for each in self.pending if (node := each()) and not node.role.is_replayed]
            self.pending.clear()
            roots = [value for node in nodes for each in node.outputs if each and (value := each())]
            gradients = {each: each.node for each in roots if each.holders and each.node and each.node.role.is_backward}
            if not any(node.role.learns for node in gradients.values()):  # under `create_graph` they may wait
                wanted += gradients
        if not roots and all(each.pieces and each.stored.is_whole_on_card for each in wanted):
            return None, []
        old = {each.storage.value: (each.old(), each.storage.real) for each in writes}
        # Only gradients gain from that, and a graph that has written in place cannot start again.
        sums = [(new, first) for new, (first, _) in old.items() if new and new.node and new.node.role.is_backward]
        pairs = [(new, first) for new, first in sums if first and not first.stored.is_owned]
        recording = extract(roots, wanted, pairs, session.samples)
        return recording, [old[recording.values[new]][1] for new, _ in recording.graph.in_place]  # type: ignore[misc]

    def run(self, session: Session, recording: Recording, targets: list[torch.Tensor]) -> None:
        """Compute a recording by its plan. `targets` are the real tensors that it may add to."""
        graphs = self.plans.made
        executable = self.latest = self._planned(session, recording)
        ahead, self._ahead = self._ahead, None
        plan = executable.plan
        run = ahead and ahead.confirmed(executable, recording)
        if ahead and not run:
            self.state.offloader.drain()  # before the memory of its copies is freed
        del ahead
        session.plans.append(plan)
        session.samples = session.samples or (plan.program.samples if plan.program.samples > 1 else None)
        self.peak, self.state.offloader.pool.limit = max(self.peak, plan.peak), self.host
        self.running = run or Execution(executable, recording, self.state.offloader, targets, self.with_room)
        try:
            self.state.values.update(dict.fromkeys(self.running.finish()))
        finally:
            self.running = None
        if size := self.sizes.get(session):
            size.note_run(executable, in_backward(), self.plans.made > graphs)

    @contextmanager
    def running_ahead(self, session: Session, call: Hashable, situation: object = None) -> Iterator[None]:
        """Start on the plan that this call had last time, as far as what is recorded meanwhile bears it out.

        Args:
            situation: If it is not what it was then, the card waits for the recording.
        """
        then, executable = self._last_plans.pop(call, (None, None))
        if executable and then == situation:
            self._ahead = RunAhead(executable, self.state.offloader, self.pending)
        try:
            yield
        finally:
            if self._ahead:
                self.state.offloader.drain()
            self._ahead = None
        if len(session.plans) == 1:
            self._last_plans[call] = situation, self.latest

    def run_ahead(self) -> None:
        if self._ahead:
            with LOCK, unrecorded():
                self._ahead.advance()

    def _planned(self, session: Session, recording: Recording) -> Executable:
        """Return the plan to run, with its kernels compiled. It is chosen again if its fused kernels cannot be used."""
        while True:
            executable, budget, plans = self._choose(session, recording)
            recording = recording._replace(graph=executable.graph)  # whose sources may have been moved
            plans.forget_planner()
            if varying := executable.varying_entries(recording):
                plans.leave_unfused(varying)
                continue
            idle = budget.idle.size * executable.plan.strategy.offload_idle
            self._require_fit(executable.plan, budget.less(-idle, idle), recording)
            if idle:
                self.offload_optimizers()
            if self.fusing.compile(executable, recording):
                return executable

    def _choose(self, session: Session, recording: Recording) -> tuple[Executable, Budget, GraphPlans]:
        """Return the best plan, its budget, and all plans of its graph.

        What other passes keep on the card goes to the host, if the plan gains enough by that.
        """
        idle, on_card, on_host = self.state.idle(set(recording.values))
        budget = self.budget_for(session).less(on_card, on_host)
        plans = self.plans.of(recording.graph)
        hint = self.hints.get(in_backward())
        find = partial(plans.find, self.options, hint, lambda plan: self.on_new_plan(Trace.of(recording, plan)))
        is_fused = self.fusing.pays_for(plans, lambda fused: find(fused, budget), recording)
        plan = (executable := find(is_fused, budget)).plan
        if self.options.offload == "none":
            return executable, budget, plans
        if budget.card and plan.peak > budget.card and 0 < plan.program.unmoved <= (spare := budget.host - plan.host):
            # No plan can move a value that it reads in other pieces than those in which it is stored.
            self.state.evict([each for each in recording.values if each and each.stored.is_owned], spare)
            return self._choose(session, recording.as_stored_now())
        if (movable := min(on_card, budget.host)) > SMALL and not (plan.fits and plan.keeps_all):
            other = find(is_fused, roomier := budget.less(-movable, movable))
            needed = movable if budget.card is None else other.plan.predicted.card + budget.fixed - budget.card
            seconds = other.plan.seconds + 2 * needed / self.options.rates.link
            if (other.plan.excess(), seconds) < (plan.excess(), plan.seconds):
                self.state.evict(idle, movable if other.plan.budget.reserved and needed > movable // 2 else needed)
                return other, roomier, plans
        return executable, budget, plans

    def _require_fit(self, plan: Plan, budget: Budget, recording: Recording) -> None:
        if not self.must_fit:
            return
        if plan.now.host > max(0, budget.host):
            raise DoesNotFit(f"memory.offload=all needs more than the {gib(self.budget.host)} that memory.host allows.")
        if budget.card is not None and (needed := budget.fixed + plan.now.card) > budget.card:
            other = f"more RAM for offloading than the {gib(self.budget.host)} that memory.host allows"
            if self.options.offload == "none":
                other = "the defaults of memory.offload and memory.recompute, which allow offloading"
            why = ""
            if budget.fixed - budget.idle.size < budget.card:  # or no search could help
                why = why_it_does_not_fit(Trace.of(recording, plan), Planner(recording.graph, self.options).plan)
            raise DoesNotFit(
                f"This call does not fit memory.card={self.card_name}: it needs {gib(needed)}, of which "
                f"{gib(budget.fixed)} are weights, inputs, the reserve and other passes, and {gib(budget.card)} "
                f"are allowed. {why}{self.holders()} Try a larger card, half precision, or {other}."
            )

    def holders(self) -> str:
        """Say who else holds the card's memory, as a sentence of a message."""
        return ""

    def may_tile(self, tensor: torch.Tensor) -> bool:
        options, card = self.options, self.budget.card
        if options.forced:
            return bool(options.forced.grid)
        if options.tile != "auto":
            return options.tile != "none"
        return options.may_cut and tensor.nbytes > len(tensor) * (_LARGE_SAMPLE * card if card else 2**20)

    def is_large(self, size: int) -> bool:
        return self.budget.card is not None and size > _LARGE * self.budget.card

    def keep(self, value: Value, is_idle: bool = False) -> Value:
        self.state.values[value] = None
        _, _, on_host = self.state.idle() if is_idle and value.spec.nbytes > SMALL else (0, 0, self.host)
        if self.options.offload != "none" and on_host + value.spec.nbytes <= self.host:
            self.state.evict([value], value.spec.nbytes)
        return value

    def make_room(self, session: Session, size: int) -> None:
        if size > SMALL and self.budget.card is not None and self.options.offload != "none":
            idle, on_card, on_host = self.state.idle()
            self.state.evict(idle, min(self.fixed(session) + on_card + size - self.budget.card, self.host - on_host))

    def join_backward(self, session: Session) -> None:
        if (task := backward_pass_id()) not in self.state.backward_passes:
            self.state.backward_passes.add(task)
            callback = partial(self._end_backward, session)
            weakref.finalize(callback, self.state.backward_passes.discard, task)
            when_backward_ends(callback)

    def _end_backward(self, session: Session) -> None:
        session.finish()
        make_gradients_real(session)
        if size := self.sizes.get(session):
            size.note_end(session)
