"""Deciding how a call runs, and what to do when memory runs out.

Presets, tasks, `wrap`, `Backward`, inference and the benchmark all run their calls like this:

    session = driver.start("forward", inputs)     # None if the call runs eagerly
    with recording(session):
        outputs = model(*inputs)
    outputs = driver.finish(session, outputs)

A call runs eagerly if the settings allow that and it is known to fit. Otherwise it is recorded, and run as the
scheduled step. The driver knows either from earlier calls of the same kind, which `remember` notes, or from a
rehearsal, which `choose` weighs. After a rehearsal, a fused step that is clearly quicker also wins.
"""

import gc
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from onecard.capture.placeholder import Placeholder, placeholders_in
from onecard.capture.recorder import Session
from onecard.capture.specs import map_tensors
from onecard.device.out_of_memory import OutOfMemory, is_out_of_memory
from onecard.messages import gib, notice
from onecard.planner.budget import Budget
from onecard.planner.placement import Strategy
from onecard.planner.rates import A_CARD, Rates
from onecard.step.backend import ScheduledBackend
from onecard.step.estimates import Estimate, eager_estimate, scheduled_estimate
from onecard.step.fusing import Fusing
from onecard.step.gradients import make_gradients_real
from onecard.step.guest_backend import GuestBackend
from onecard.step.plans import Plans
from onecard.step.rehearsal import Rehearsal
from onecard.step.self_check import checked_kernels
from onecard.step.settings import MemoryConfig
from onecard.step.sizes import KnownSize

T = TypeVar("T")
_CLEARLY = 1.05  # a fused step must be this much quicker than the eager one, since the host's share is the least sure
_TIGHTER = 0.8  # of the peak that ran out of memory
_MOST_SIZES = 64  # that are remembered for a kind of call


class Driver:
    """Runs one model's calls on one device, each in the quickest way that fits.

    Args:
        fusing: By default, what the settings allow on this device.
        spans_replicas: Whether BatchNorm must see several replicas, which rules the eager step out.
        is_guest: Whether the model is wrapped, in somebody else's loop.
        forced: A strategy to use for every call in place of any search, for the checks.
    """

    def __init__(
        self,
        device: torch.device,
        memory: MemoryConfig,
        budget: Budget,
        rates: Rates = A_CARD,
        fusing: Fusing | None = None,
        *,
        spans_replicas: bool = False,
        is_guest: bool = False,
        forced: Strategy | None = None,
    ) -> None:
        fusing = fusing or Fusing.allowed_by(memory, device)
        options = replace(memory.search_options(spans_replicas), rates=rates, fused=fusing.is_on, forced=forced)
        self.device, self.memory = device, memory
        self.is_guest = is_guest
        backend: Any = (GuestBackend if is_guest else ScheduledBackend)(device, options, budget, fusing)
        self.backend, backend.tighten = backend, self.tighten
        self.backend.card_name, self.backend.must_fit = memory.card, True
        self._allows_eager = memory.allows_eager and not (spans_replicas or forced)
        self._is_always_eager = self._allows_eager and (memory.step == "eager" or memory.recompute == "none")
        self._needs_check = memory.self_check
        self._chosen: dict[Hashable, Strategy | None] = {}
        self._sizes: dict[Hashable, list[KnownSize]] = defaultdict(list)
        self._forces_chosen = self._is_tightened = False
        self.eager_size: KnownSize | None = None  # which showed that the latest call fits eagerly

    # While the program runs

    def start(self, kind: Hashable, inputs: Sequence[Tensor] = (), fixed: int = 0) -> Session | None:
        """Choose a call's way. Return the session that is to record it, or None if it is to run eagerly.

        Args:
            kind: Calls of one kind run the same Python, as far as the caller knows.
            inputs: Only their sizes are looked at. A wrong guess from those costs memory, and never the result.
            fixed: The bytes on the card that are this call's own, such as its inputs.
        """
        backend = self.backend
        if self._is_always_eager:
            return None
        if kind in self._chosen:
            backend.peak = max(backend.peak, backend.budget.floor)
            if self._chosen[kind] is None:
                return None
        self.eager_size = self._find_eager_size(kind, inputs, fixed)
        if self.eager_size:
            return None
        if self._needs_check and self.device.type == "cuda":
            self._needs_check, backend.options = False, replace(backend.options, **checked_kernels(self.device))
        backend.hint = self._chosen.get(kind)
        if self._forces_chosen:
            backend.options = replace(backend.options, forced=backend.hint)
        return Session(backend, fixed=fixed)

    def finish(self, session: Session | None, results: T) -> T:
        """Compute all that a call has recorded, and return its results as real tensors."""
        if session is None:
            return results
        session.finish(placeholders_in(results))
        make_gradients_real(session)
        return map_tensors(lambda each: session.read(each) if isinstance(each, Placeholder) else each, results)

    def remember(self, kind: Hashable, size: KnownSize) -> None:
        """Note what a recorded call has shown, so that later ones may run eagerly."""
        if self._allows_eager and size.peak is not None:
            others = [each for each in self._sizes[kind] if each.shapes != size.shapes]
            self._sizes[kind] = [size, *others][:_MOST_SIZES]

    def _find_eager_size(self, kind: Hashable, inputs: Sequence[Tensor], fixed: int) -> KnownSize | None:
        """Return an earlier call which shows that this one fits eagerly, beside all that is waiting on the card."""
        backend, sizes = self.backend, self._sizes[kind]
        if not sizes or backend.budget.card is None:
            return None
        budget = backend.budget_for(None)
        taken = budget.fixed + backend.state.idle()[1] + fixed
        for size in sizes:
            if (growth := size.growth_to(inputs)) and (peak := size.peak) is not None:
                tensors = taken + int(growth * peak) + backend.after(int(growth * size.held))
                if budget.holds(tensors, taken + int(growth * size.reserved)):
                    backend.peak = max(backend.peak, tensors)
                    return size
        return None

    # Ahead of time

    def rehearsal(self, repeats: float = 1, runs_ahead: bool = False) -> tuple[Rehearsal, Session]:
        """Begin a call that is recorded only to be counted. This driver then serves for nothing but `choose`."""
        self.backend.must_fit, self.backend.fusing = False, replace(self.backend.fusing, granted=None)
        return Rehearsal(self.backend, repeats, runs_ahead), Session(self.backend)

    def choose(self, rehearsal: Rehearsal) -> Estimate:
        """Return the eager step if it fits, unless a fused one is clearly quicker. Otherwise return the best plan."""
        backend, eager = self.backend, self.eager_if_it_fits(rehearsal)
        has_nothing_to_plan = not rehearsal.pending.graph.entries
        if self._is_always_eager or has_nothing_to_plan:
            return eager_estimate(rehearsal, backend.options.rates)
        if eager and (self.is_guest or not backend.options.fused):
            return eager
        scheduled = scheduled_estimate(rehearsal, backend.options, backend.budget, self.is_guest)
        if eager is None:
            return scheduled
        fits = backend.budget.holds(scheduled.peak, scheduled.reserved.total)
        return scheduled if fits and _CLEARLY * scheduled.seconds < eager.seconds else eager

    def eager_if_it_fits(self, rehearsal: Rehearsal) -> Estimate | None:
        """Return the estimate of the eager step, if the settings allow it and it is within the budget."""
        budget = self.backend.budget
        if not self._allows_eager or rehearsal.fixed + rehearsal.eager.peak > (budget.card or 0):
            return None
        eager = eager_estimate(rehearsal, self.backend.options.rates)
        return eager if budget.holds(eager.peak, eager.reserved.total) else None

    def adopt(self, chosen: Mapping[Hashable, Strategy | None], is_forced: bool = False) -> None:
        """Run these kinds of call as was chosen ahead of time. The caller has checked the strategies on the card.

        Args:
            chosen: For each kind its strategy, or None for the eager step.
            is_forced: Follow a strategy even if it does not fit, or if the call needs no saving.
        """
        self._chosen, self._forces_chosen = dict(chosen), is_forced
        for strategy in filter(None, chosen.values()):
            self.backend.options = replace(self.backend.options, overlap=strategy.overlap, cuda_norm=strategy.cuda_norm)
            self._needs_check = False

    # When memory runs out

    def retried(
        self, attempt: Callable[[], T], undo: Callable[[], Any] | None, last_resort: Callable[[], Any] | None = None
    ) -> T:
        """Call `attempt`, and again under an ever tighter plan for as long as the card runs out of memory.

        When no tighter plan is left there is one more try, since another program may have left the card meanwhile.

        Args:
            undo: Takes back what a failed attempt did. With None that is impossible, and the first failure stands.
            last_resort: Is called before that last try.

        Raises:
            OutOfMemory: Nothing helped.
        """
        is_last = False
        while True:
            if undo and self.backend.budget.card is not None:
                self.backend.peak = 0  # so that `tighten` starts from the peak of the attempt that has failed
            try:
                return attempt()
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                message = str(error)  # the error itself holds the failed attempt's tensors
            gc.collect()
            if is_last or undo is None:
                raise OutOfMemory(message)
            undo()
            is_last = not self.tighten("The card ran out of memory, so this is taken again")
            if is_last and last_resort:
                last_resort()
            torch.cuda.empty_cache()  # libraries that allocate by themselves cannot take from it

    def tighten(self, news: str) -> bool:
        """Plan for a fifth less than the latest peak, and tell the user. Return False if that cannot help."""
        backend, budget = self.backend, self.backend.budget
        # Without a peak, memory ran out before any plan had run. Only the first such failure may be the budget's fault.
        peak = backend.peak or (0 if self._is_tightened else budget.card)
        if self._is_always_eager or not peak or peak > (budget.card or 0):  # then its plan was the least already
            return False
        fixed = backend.fixed(None) - min(backend.idle().size, backend.host)
        card = max(int(_TIGHTER * peak), min(peak - 1, (peak + fixed) // 2))  # the weights cannot shrink
        backend.budget, backend.must_fit, backend.plans = budget._replace(card=card), False, Plans(self.device)
        self._chosen, self._is_tightened, self._needs_check = {}, True, self.memory.self_check
        notice(f"{news} within {gib(card)}, in smaller batches or in tiles if need be.")
        return True
