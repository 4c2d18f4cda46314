"""The scheduled step in somebody else's loop, where the allocator has the last word.

A plan is made for what is really free: the card, less the wrapped models, their passes that wait for backward, and
whatever else the allocator has handed out. If memory runs out all the same, none of the user's Python is run again:

1. All that waits on the card goes to RAM, the operation is called again, and the run goes on.
2. If that was not enough, the graph is planned for less and starts again.

Later calls then have the smaller budget.
"""

import gc
import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

import torch

from onecard._torch import dispatch_modes, in_backward, kernels_only
from onecard.capture.builder import PendingWrite, unrecorded
from onecard.capture.graph import Recording, extract_again
from onecard.capture.recorder import Session
from onecard.capture.values import LOCK, Value
from onecard.device.budgets import USABLE
from onecard.device.out_of_memory import is_out_of_memory
from onecard.device.reserving import PeakMeter, allocator_retries, in_use, within_cap
from onecard.messages import UserError, gib
from onecard.planner.allocator import allocated
from onecard.planner.budget import WITHOUT_GAPS, Budget
from onecard.planner.plan import Plan
from onecard.planner.report import savings_in_words
from onecard.runtime.executor import Executable
from onecard.step.backend import ScheduledBackend
from onecard.step.reports import CallReport

_STEPS = 64  # in which other people's memory is counted, as parts of the card, so that a plan serves again
_FINE_STEPS = 512  # likewise for the inputs and the weights, as parts of their own size
_MOST_UNSETTLED = 3  # runs in a row of one plan, in which the allocator had to empty its cache


class GuestBackend(ScheduledBackend):
    """Runs a wrapped model's sessions on one device, and leaves the user's tensors as they came.

    Attributes:
        later: What the calls that follow the running one will hold, over what it holds.
        for_the_loop: The bytes that the loop itself has needed after a call, before its backward pass.
        reports: Where each session's figures go.
        reach: The most that the allocator can have. None on a CPU, which only stands in for a card.
        tighten: Lowers the budget, given the news for the user. It returns False if that cannot help.
    """

    later, for_the_loop, _unseen, _was_short, _has_vacated = 0.0, 0, 0, False, False
    reach: int | None = None
    tighten: Callable[[str], bool]

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.reports = weakref.WeakKeyDictionary[Session, CallReport]()
        # For each plan that has run, in how many runs in a row the allocator had to empty its cache.
        self._unsettled = weakref.WeakKeyDictionary[Executable, int]()
        self._report = CallReport("")  # of the latest run

    def look_at_the_card(self) -> None:
        """Note how much the allocator can have, under its cap and beside other programs."""
        if self.device.type == "cuda":
            self.reach = within_cap(self.device)

    def watch_the_loop(self) -> None:
        """Leave the card to the loop after a first call, and measure what that needs until the next plan runs.

        The loop's own code, such as a teacher's forward pass, could not go on if it ran out of memory.
        """
        if self.reach and self.options.offload != "none" and self.is_large(self.state.idle()[1]):
            self.vacate()
        if self.reach:
            self.state.watched = self, PeakMeter(self.device)

    def measure_the_loop(self) -> None:
        """End what `watch_the_loop` began, for whichever model that was."""
        watched, self.state.watched = self.state.watched, None
        # If no pass waits, the call was only a probe, and what the loop has done since is no part of its step.
        if watched and (needed := watched[1].stop()) > (self.reach or 0) // _STEPS and self.state.passes:
            watched[0].for_the_loop = max(watched[0].for_the_loop, needed)

    def fixed(self, session: Session | None) -> int:
        with LOCK:
            passes = (each.real for each in self.state.passes if each.session is not session or session is None)
            return super().fixed(session) + sum(self.state.models.values()) + sum(passes) + self._gradients()

    def _gradients(self) -> int:
        """Return the bytes of the gradients that the optimisers which wrap was given have now."""
        return sum(each.gradients(self.device) for each in self.optimizers)

    def unseen(self, session: Session | None) -> int:
        """Return the bytes that the allocator has handed out beyond all that we count."""
        if not self.reach or self._ahead:  # what runs ahead is in no count yet
            return self._unseen
        beyond = in_use(self.device) - self.fixed(session) - self.state.idle()[1]
        step = 1 + self.reach // _STEPS
        self._unseen = max(0, round(beyond / step)) * step
        return self._unseen

    def budget_for(self, session: Session | None) -> Budget:
        budget = super().budget_for(session).without_gaps()
        if self.reach and budget.card is not None:
            unseen = self.unseen(session)
            card, reserved = int(USABLE * self.reach) - unseen, self.reach - unseen
            budget = budget._replace(card=min(budget.card, card), reserved=min(budget.reserved or reserved, reserved))
        if budget.card is None:
            return budget
        fixed = budget.fixed + -budget.fixed % 2 ** (budget.fixed // _FINE_STEPS).bit_length()
        if in_backward():
            return budget._replace(fixed=fixed)
        for_later = int(max(0, budget.card - fixed) * self.later / (1 + self.later))
        # Many loops drop the last step's gradients only just before backward, which then gets a plan of its own.
        old = self._gradients() * torch.is_grad_enabled()
        return budget._replace(fixed=fixed - old, between=for_later + self.for_the_loop + old)

    def after(self, held: int) -> int:
        return int(self.later * held) + self.for_the_loop + self._gradients() * torch.is_grad_enabled()

    def holders(self) -> str:
        models = sum(self.state.models.values()) + sum(each.on_card(self.device) for each in self.optimizers)
        unseen = self.unseen(None)
        others = f", and other tensors of this program hold {gib(unseen)} of {gib(self.reach or 0)}" * bool(unseen)
        advice = "" if self.optimizers else " With wrap(optimizer=), their state can wait in RAM."
        if gradients := self._gradients():
            advice = f" Gradients that were not set to None take {gib(gradients)}."
        return f" Wrapped models take {gib(models)} with the room for their optimisers{others}.{advice}"

    def ahead_of(self, session: Session, call: Hashable, inputs: object) -> AbstractContextManager[None]:
        """Keep the card busy while a call is recorded, if it has the room that the same call had last time."""
        if self.device.type != "cuda" or dispatch_modes():  # somebody else's mode would not see those kernels
            return nullcontext()
        self._stream = torch.accelerator.current_stream(self.device)
        return self.running_ahead(session, call, (inputs, self.budget_for(session), self.state.idle()[1:]))

    def run_ahead(self) -> None:
        if self._ahead and torch.accelerator.current_stream(self.device) == self._stream:
            with suppress(RuntimeError, IndexError):  # the real run meets the same error, and knows what to do
                super().run_ahead()

    def compute(
        self, session: Session, wanted: Sequence[Value], writes: Sequence[PendingWrite] = (), everything: bool = False
    ) -> None:
        try:
            super().compute(session, wanted, writes, everything)
        except Exception as error:
            if not (isinstance(error, UserError) or is_out_of_memory(error)):
                with suppress(Exception):  # the plain step would have made the writes before the line that fails
                    for write in writes:
                        super().compute(session, (), [write])
            raise

    def run(self, session: Session, recording: Recording, targets: list[torch.Tensor]) -> None:
        self.measure_the_loop()
        self._report = report = self.reports.get(session, self._report)
        retries = allocator_retries(self.device)
        peak = in_use(self.device, "peak")
        unseen = self.unseen(session)
        while True:
            try:
                super().run(session, recording, targets)
                break
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                is_least = bool(self.latest and self.latest.plan.excess()[1])
                if is_least or not (self.plan_for_less() and (again := extract_again(recording))):
                    error.add_note(f"onecard has no smaller plan to go on with.{self.holders()}")
                    raise
            recording = again
            gc.collect()  # the failed run's tensors
        assert self.latest is not None
        plan = self.latest.plan
        counted = plan.fixed + plan.now.card
        report.note_run(counted, peak if self.reach else None, in_use(self.device, "peak"), unseen)
        self._unsettled[self.latest] = (self._unsettled[self.latest] + 1) * (allocator_retries(self.device) > retries)
        if self._was_short:
            self.plan_for_less()
        elif self._unsettled[self.latest] == _MOST_UNSETTLED:
            self.plan_for_less("The card's allocator keeps emptying its cache, which is slow, so the run goes on")

    def _planned(self, session: Session, recording: Recording) -> Executable:
        started = time.perf_counter()
        if (executable := super()._planned(session, recording)) not in self._unsettled:
            self._unsettled[executable] = 0
            if not (in_backward() or (executable.plan.saves_nothing and self._report.savings)):
                self._report.savings = savings_in_words(executable.plan)
            self._report.plans += 1
            self._report.planning_seconds += time.perf_counter() - started
        return executable

    def _require_fit(self, plan: Plan, budget: Budget, recording: Recording) -> None:
        """Where it is the real card that is short, try even a plan that leaves nothing to spare."""
        if self.reach and self.budget.card and budget.reserved is not None:
            budget = budget._replace(card=min(self.budget.card, budget.reserved))
        super()._require_fit(plan, budget, recording)

    def plan_for_less(self, news: str = "The card ran out of memory, so the run goes on") -> bool:
        """Lower the budget, and tell the user. Return False if that cannot help."""
        self.look_at_the_card()
        self._was_short, self.peak = False, min(self.peak, self.budget.card or 0)
        return self.tighten(news)

    def with_room(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a function. If memory runs out, move all that waits to RAM and call it again."""
        try:
            return function(*args)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        self._was_short = True
        self._report.shortages += 1
        if self.options.offload != "none":
            self.vacate()
            if self.running:
                self.running.spill(self.host - self.state.offloader.pool.used)
        return function(*args)

    def vacate(self) -> None:
        """Move the values that no running graph needs to RAM, as far as there is room."""
        self._has_vacated = True
        with LOCK, unrecorded():
            self.state.saved.free(self.state.saved.on_card)
            idle, _, on_host = self.state.idle(set(self.running.recording.values) if self.running else ())
            chosen, total = [], 0
            for value in idle:
                pieces = zip(value.pieces or (), value.stored.on_host, strict=True)
                size = sum(allocated(piece.nbytes) for piece, is_away in pieces if not is_away)
                if on_host + total + size <= WITHOUT_GAPS * self.host:
                    chosen.append(value)
                    total += size
            self.state.offloader.pool.reserve(total)  # at once, or its gaps would go beyond memory.host
            self.state.evict(chosen, total)

    def borrow(self, tensor: torch.Tensor, value: Value) -> None:
        self.state.loans.note(tensor, value)

    def give_back(self, session: Session) -> None:
        with LOCK, unrecorded(), kernels_only():
            session.fixed += self.state.loans.give_back(partial(self.keep, is_idle=True))

    def _end_backward(self, session: Session) -> None:
        super()._end_backward(session)
        self.give_back(session)
        if self._has_vacated:  # which took more RAM than the plans need
            self._has_vacated = False
            self.state.offloader.pool.release()
