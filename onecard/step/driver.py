"""Deciding how a call runs, and what to do when memory runs out.

Presets, tasks, `wrap`, `Backward`, inference and the benchmark all run their calls like this:

    session, hooks, _ = driver.start("forward", inputs)
    with hooks, recording(session):
        outputs = model(*inputs)
    outputs = driver.finish(session, outputs)

A call runs in one of three ways:

| Way               | `start` gives | Serves                                               |
|-------------------|---------------|------------------------------------------------------|
| Eager             | neither       | what is known to fit                                 |
| Eager, offloading | hooks         | a moderate excess, and sizes that have not been seen |
| Scheduled         | a session     | a first call, a large excess, a large operation      |

The driver takes the quickest that fits, with the host's time counted. It knows that either from the earlier calls of
the same kind, in `sizes.py`, or from a rehearsal, which `choose` weighs. After a rehearsal, a fused step that is
clearly quicker also wins over an eager one that fits. Settings such as `chunk` and `tile`, and a BatchNorm over several
replicas, rule the eager ways out.
"""

import gc
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from onecard._torch import has_saved_tensors_hooks
from onecard.capture.placeholder import Placeholder, placeholders_in
from onecard.capture.recorder import Session
from onecard.capture.specs import map_tensors
from onecard.capture.values import LOCK
from onecard.device.out_of_memory import OutOfMemory, is_out_of_memory
from onecard.messages import gib, notice
from onecard.planner.budget import Budget
from onecard.planner.eager import Offloading
from onecard.planner.plan import Strategy
from onecard.planner.rates import A_CARD, Rates
from onecard.step.backend import ScheduledBackend
from onecard.step.estimates import Estimate, eager_estimate, offloading_estimate, scheduled_estimate
from onecard.step.fusing import USUAL_GAIN, Fusing
from onecard.step.gradients import make_gradients_real
from onecard.step.guest_backend import GuestBackend
from onecard.step.plans import Plans
from onecard.step.rehearsal import Rehearsal
from onecard.step.self_check import checked_kernels
from onecard.step.settings import MemoryConfig
from onecard.step.sizes import KnownSize, KnownSizes, Shapes, shapes_of

T = TypeVar("T")
_CLEARLY = 1.05  # a scheduled step must be this much quicker than an eager one, since the host's share is less sure
_TIGHTER = 0.8  # of the peak that ran out of memory


class Way(NamedTuple):
    """How a call is to run.

    Attributes:
        session: Which is to record it, if it is scheduled.
        hooks: To enter round its forward pass. They do something only if it is to offload.
        held: The bytes that it is expected to save for backward, if it is not scheduled.
    """

    session: Session | None = None
    hooks: AbstractContextManager[Any] = nullcontext()
    held: int = 0

    @property
    def offloads(self) -> bool:
        """Whether it is the eager step with offloading."""
        return not isinstance(self.hooks, nullcontext)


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
        self._allows_offloading = options.offload == memory.step == "auto" and not (
            memory.needs_schedule or spans_replicas or forced
        )
        self._needs_check = memory.self_check
        self._chosen: dict[Hashable, Strategy | Offloading | None] = {}  # by `adopt`; others are decided per call
        self._sizes: dict[Hashable, KnownSizes] = defaultdict(KnownSizes)
        self._forces_chosen = self._is_tightened = False

    # While the program runs

    def start(self, kind: Hashable, inputs: Sequence[Tensor] = (), fixed: int = 0) -> Way:
        """Return a call's way: the one that `adopt` was given for its kind, or else the quickest that is known to fit.

        Args:
            kind: Calls of one kind run the same Python, as far as the caller knows.
            inputs: Only their sizes are looked at. A wrong guess from those costs memory, and never the result.
            fixed: The bytes on the card that are this call's own, such as its inputs.
        """
        backend, chosen = self.backend, self._chosen.get(kind)
        sizes, shapes = self._sizes[kind], shapes_of(inputs)
        if kind in self._chosen:
            backend.peak = max(backend.peak, backend.budget.floor)
            if not isinstance(chosen, Strategy):
                return self._offloading(chosen, 0 if self._forces_chosen else self._room(fixed)) if chosen else Way()
        if self._is_always_eager:
            return Way()
        is_lazy = any(isinstance(each, Placeholder) and each.lazy_storage.value for each in inputs)
        if way := self._eager_way(sizes, shapes, fixed, may_hook=not (is_lazy or has_saved_tensors_hooks())):
            return way
        if self._needs_check and self.device.type == "cuda":
            self._needs_check, backend.options = False, replace(backend.options, **checked_kernels(self.device))
        backend.hints = dict.fromkeys((False, True), chosen) if chosen else sizes.hints(shapes)
        if self._forces_chosen:
            backend.options = replace(backend.options, forced=chosen)
        with LOCK:
            backend.state.saved.free(backend.state.saved.on_card)  # a plan cannot move those
        session = Session(backend, fixed=fixed)
        if inputs:
            backend.sizes[session] = sizes.begin(shapes)
        return Way(session)

    def finish(self, session: Session | None, results: T) -> T:
        """Compute all that a call has recorded, and return its results as real tensors."""
        if session is None:
            return results
        session.finish(placeholders_in(results))
        make_gradients_real(session)
        return map_tensors(lambda each: session.read(each) if isinstance(each, Placeholder) else each, results)

    def remember(self, kind: Hashable, session: Session, learns: bool) -> KnownSize | None:
        """Note what a recorded call has shown as it returns, so that later ones need not be recorded.

        Args:
            learns: Whether a backward pass is to follow.
        """
        if size := self.backend.sizes.get(session):
            size.note_return(session, learns)
            self._sizes[kind].remember(size)
        return size

    def _room(self, fixed: int) -> int:
        """Return the bytes of the card that are left for a call, beside its own `fixed` ones."""
        budget = self.backend.budget_for(None)
        return (budget.card or 0) - budget.fixed - self.backend.state.idle()[1] - fixed

    def _eager_way(self, sizes: KnownSizes, shapes: Shapes, fixed: int, may_hook: bool) -> Way | None:
        """Return an eager way, if earlier calls show that it fits and that no plan would be quicker.

        Each earlier call is a `KnownSize`. This one is likely `scale` times as large, and at most `bound` times.

        Args:
            may_hook: False if others have hooks on the saved tensors, or if all that follows from an input is recorded.
        """
        backend, rates = self.backend, self.backend.options.rates
        if not sizes.sizes or backend.budget.card is None:
            return None
        budget = backend.budget_for(None)
        room = self._room(fixed)
        likely = sizes.by_likeness(shapes)
        taken = budget.card - room
        may_hook = may_hook and self._allows_offloading
        for size, scale, bound in likely:
            # A guess at a larger size is left to the hooks where they can serve, since they see how much is saved.
            is_for_the_hooks = bound > 1 and may_hook and size.may_offload and size.held
            if self._allows_eager and size.is_plain and bound < math.inf and not is_for_the_hooks:
                tensors = taken + int(bound * size.peak) + backend.after(int(bound * size.held))
                if budget.holds(tensors, taken + int(bound * size.reserved)):
                    backend.peak = max(backend.peak, tensors)
                    return Way(held=int(min(scale, bound) * size.held))
        if not (may_hook and torch.is_grad_enabled() and all(size.may_offload for size, _, _ in likely)):
            return None
        if backend.is_large(backend.for_the_loop):  # it may need one gap, and what stays on the card is scattered
            return None
        room, host = room - backend.after(0), budget.host - backend.state.offloader.pool.used
        for size, scale, bound in (each for each in likely if each[0].is_complete):
            held, earlier = int(scale * size.held), backend.state.saved.on_card  # which can make way
            others = earlier + backend.after(held) - backend.after(0)
            if offloading := size.offloading(room + earlier, host, rates, scale, bound, others):
                gain = USUAL_GAIN * (backend.fusing.is_on and not size.is_fused)
                scheduled = _CLEARLY * (1 - gain) * size.scheduled_seconds(rates, scale)
                if not offloading.excess and not self._allows_eager:  # fusing was asked for, and nothing is short
                    return None
                if sizes.pays_to_plan(shapes, size, offloading, scheduled, rates):
                    return None
                return self._offloading(offloading, room)._replace(held=held)
            if size.shapes == shapes:  # no guess from another size overrules what this one has shown
                break
        return None

    def _offloading(self, offloading: Offloading, room: int) -> Way:
        backend = self.backend
        backend.peak = max(backend.peak, backend.budget.card)
        return Way(hooks=backend.state.saved.offloading(offloading, room, backend.host, backend.options.overlap))

    # Ahead of time

    def rehearsal(self, repeats: float = 1, runs_ahead: bool = False) -> tuple[Rehearsal, Session]:
        """Begin a call that is recorded only to be counted. This driver then serves for nothing but `choose`."""
        self.backend.must_fit, self.backend.fusing = False, replace(self.backend.fusing, granted=None)
        return Rehearsal(self.backend, repeats, runs_ahead), Session(self.backend)

    def choose(self, rehearsal: Rehearsal) -> Estimate:
        """Return the quickest way that fits, or else the plan that comes nearest."""
        backend, rates, budget = self.backend, self.backend.options.rates, self.backend.budget
        eager = self.eager_if_it_fits(rehearsal)
        if eager and (self.is_guest or not backend.options.fused):
            return eager
        if not eager and self._allows_offloading:
            eager = offloading_estimate(rehearsal, rates, budget)
        if self._is_always_eager or not rehearsal.pending.graph.entries:
            return eager or eager_estimate(rehearsal, rates)
        if eager and eager.seconds < rehearsal.operations * rates.recording * rehearsal.repeats:  # so spare the search
            return eager
        scheduled = scheduled_estimate(rehearsal, backend.options, budget, self.is_guest)
        fits = budget.holds(scheduled.peak, scheduled.reserved.total)
        return scheduled if not eager or (fits and _CLEARLY * scheduled.seconds < eager.seconds) else eager

    def eager_if_it_fits(self, rehearsal: Rehearsal) -> Estimate | None:
        """Return the estimate of the eager step, if the settings allow it and it is within the budget."""
        budget = self.backend.budget
        if not self._allows_eager or rehearsal.fixed + rehearsal.eager.peak > (budget.card or 0):
            return None
        eager = eager_estimate(rehearsal, self.backend.options.rates)
        return eager if budget.holds(eager.peak, eager.reserved.total) else None

    def adopt(self, chosen: Mapping[Hashable, Strategy | Offloading | None], is_forced: bool = False) -> None:
        """Run these kinds of call as was chosen ahead of time. The caller has checked the strategies on the card.

        Args:
            chosen: For each kind its strategy or its offloading, or None for the eager step.
            is_forced: Follow a strategy even if it does not fit, or if the call needs no saving.
        """
        self._chosen, self._forces_chosen = dict(chosen), is_forced
        for strategy in (each for each in chosen.values() if isinstance(each, Strategy)):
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
        # Offloading gets one more try, since it follows any budget.
        chosen = () if self._is_tightened else self._chosen.items()
        self._chosen = {kind: way for kind, way in chosen if isinstance(way, Offloading)}
        self._is_tightened, self._needs_check = True, self.memory.self_check
        self._sizes.clear()  # they may have misled, so the next call is recorded
        notice(f"{news} within {gib(card)}, in smaller batches or in tiles if need be.")
        return True
