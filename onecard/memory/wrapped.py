"""What stands in for a wrapped model's `forward`: it plans each new kind of call, and runs it as planned."""

import inspect
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake

from onecard.memory.call import Call, Settings
from onecard.memory.call_plan import CallPlan, plan_call
from onecard.memory.scheduled.calls import Lots
from onecard.memory.scheduled.reads import fingerprint, reads_noted
from onecard.messages import log, notice
from onecard.seeds import kept_generators

_MOST_PLANS = 16
_STALE_IN_A_ROW = 3
_MOST_CALLS = 8  # that are learnt. A loop with more is keeping graphs that it will never run.


class _Token:
    """Lives from a forward pass until its backward begins, or its graph is freed."""


@dataclass
class _Known:
    """All that is found out while running. A copy of the model starts without it."""

    plans: OrderedDict[Hashable, CallPlan] = field(default_factory=OrderedDict)
    latest: CallPlan | None = None
    lots: Lots = field(default_factory=Lots)
    waiting: weakref.WeakSet[_Token] = field(default_factory=weakref.WeakSet)
    calls: int = 1  # the most that have waited for backward at once
    stale: int = 0  # calls in a row that found their plan so
    first_budget: list[Any] = field(default_factory=list)


class Wrapped:
    """`function(model, *args, **kwargs)` is what runs, and by default the model's own forward."""

    def __init__(self, model: nn.Module, settings: Settings, function: Callable[..., Any] | None = None) -> None:
        self.model, self.settings, self.function = model, settings, function
        self.earlier = vars(model).get("forward")  # a forward of the instance's own
        self._known = _Known()

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_known"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _known=_Known())

    def __str__(self) -> str:
        return self._known.latest.text if self._known.latest else "No call has been planned yet."

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The forward that this stands in for, where `inspect.signature` looks for it."""
        return self.earlier or inspect.getattr_static(type(self.model), "forward").__get__(self.model)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        first = next(self.model.parameters(), None)
        if first is None or is_fake(first):  # a copy, inside a plan
            return self.__wrapped__(*args, **kwargs)
        call = self.call(args, kwargs)
        if not call.samples:
            return (self.function or unwrapped_forward)(self.model, *args, **kwargs)
        result, outputs = self.planned(call).run(call)
        self._await_backward(outputs)
        return result

    def call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        return Call(self.model, self.function or unwrapped_forward, args, kwargs, self.settings)

    def planned(self, call: Call) -> CallPlan:
        """A plan that runs the model's own code holds whatever changes. A trace holds only while nothing does."""
        known = self._known
        if call.needs_backward:
            known.calls = min(_MOST_CALLS, max(known.calls, len(known.waiting) + 1))
        calls = max(known.calls, self.settings.calls) if call.needs_backward else 1
        key = call.kind, call.shapes, calls
        plan = known.plans.get(key) or next((each for each in known.plans.values() if each.covers(call, calls)), None)
        if plan is None or (plan.is_traced and plan.depends_on != self._state(call, plan)):
            known.stale = known.stale + 1 if plan else 0
            if known.stale == _STALE_IN_A_ROW:
                notice("A wrapped model or a constant argument changes at every call, so each is planned anew, slowly.")
            with (
                torch.inference_mode(False),
                torch.autocast(call.device.type, enabled=False),
                reads_noted() as reads,
                kept_generators(),
            ):
                plan = plan_call(call, calls, known.lots, known.first_budget)
            if self.settings.must_fit:
                log.info(plan.text)
            plan.reads = reads
            plan.depends_on = self._state(call, plan)
        else:
            known.stale = 0
        known.plans[key] = known.latest = plan
        known.plans.move_to_end(key)
        if len(known.plans) > _MOST_PLANS:
            known.plans.popitem(last=False)
        return plan

    def tighten(self) -> bool:
        """After running out of memory, plan for a fifth less from now on. Return False once that no longer helps."""
        plan, budget = self._known.latest.plan if self._known.latest else None, self.settings.budget
        if plan is None or (budget is not None and not plan.fits):
            return False
        budget = replace(
            plan.budget.tighter(plan.train_peak, plan.train_reserved), host=self._known.first_budget[0].host
        )
        self.settings, self._known = replace(self.settings, budget=budget, must_fit=False), _Known()
        return True

    def _state(self, call: Call, plan: CallPlan) -> object:
        return plan.is_traced and (fingerprint(self.model, self.function, plan.reads), repr(call.arguments.constants))

    def _await_backward(self, outputs: Sequence[Tensor]) -> None:
        token, waiting = _Token(), self._known.waiting
        for node in {each.grad_fn for each in outputs if each.grad_fn is not None}:
            waiting.add(token)
            node.register_prehook(partial(_begun, waiting, token))


def _begun(waiting: weakref.WeakSet[_Token], token: _Token, _: Any) -> None:
    waiting.discard(token)


def unwrapped_forward(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    forward = getattr(model.forward, "func", model.forward)  # `Backward` puts it there for a while
    return (forward.__wrapped__ if isinstance(forward, Wrapped) else model.forward)(*args, **kwargs)
