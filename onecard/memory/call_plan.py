"""Planning a call of somebody else's model, with the planner that the presets use."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist

from onecard.memory.auto_blocks import blocks_in
from onecard.memory.budgets import Budget, cap_allocator, card_budget, host_budget
from onecard.memory.call import Call
from onecard.memory.cards import card_for
from onecard.memory.counter import Counter
from onecard.memory.dry_run import Workload
from onecard.memory.eager import EagerRunner
from onecard.memory.fakes import CPU, FakeMode, fake_inputs, fake_model, private_copy
from onecard.memory.inference import weight_bytes
from onecard.memory.layout import lay_out
from onecard.memory.nests import Nest
from onecard.memory.plan import Plan, make_plan
from onecard.memory.report import as_json, describe, remedy
from onecard.memory.rewriting import set_rewrites
from onecard.memory.savings import Savings
from onecard.memory.scheduled.calls import CallRunner, Lots
from onecard.memory.scheduled.capture import total_key
from onecard.memory.scheduled.reads import Reads
from onecard.memory.scheduled.refusal import Unschedulable
from onecard.memory.scheduled.sync_points import ProcessGroup
from onecard.memory.scheduled.tracer import Tracer, resized
from onecard.memory.self_check import Trial, checked, is_due
from onecard.memory.statistics import buffers_that_are_read, held_buffers
from onecard.messages import UserError, gib
from onecard.step_types import Forward, Replica, Update

_FOR_THE_OPTIMISER = 3  # times the weights that learn: Adam's two moments, and gradients that are being accumulated
_FOR_THE_LOSS = 4  # times the outputs: they, their gradients, and two temporaries
_TRIAL_SAMPLES = 4


class DoesNotFit(UserError):
    pass


class CallPlan:
    """`plan` is None for a model that cannot be counted without data."""

    def __init__(self, call: Call, calls: int, savings: Savings, plan: Plan | None, text: str) -> None:
        self.kind, self.shapes, self.calls = call.kind, [each.shape for each in call.tensors], calls
        self.savings, self.plan, self.text = savings, plan, text
        self.is_traced = bool(savings.schedules)
        self.is_checked = not is_due(savings, call.settings.memory, call.device)
        self.reads = Reads()  # of its traces
        self.depends_on: object = None
        self.scheduled: CallRunner | None = None
        self.results: dict[int, Nest] = {}
        self.eager = EagerRunner(call.model, call.precision, savings.recompute, savings.compile)

    def as_json(self) -> dict[str, Any]:
        unplanned = {"fits": True, "precision": self.eager.precision.name, "step": "eager", "refusal": self.text}
        return as_json(self.plan) if self.plan else unplanned

    def check(self, call: Call) -> None:
        """On the card, with the first few samples of the first real batch."""
        assert self.scheduled
        few = {key: each[:_TRIAL_SAMPLES].detach().cpu() for key, each in call.inputs.items()}
        replica, forward = Replica(0, few, list(range(min(_TRIAL_SAMPLES, call.samples)))), call.as_forward(1)[0]

        def trial() -> Trial:
            return Trial(private_copy(call.model), partial(_only_update, forward), [replica], {})

        with torch.inference_mode(False), torch.autocast(call.device.type, enabled=False):
            self.savings = checked(self.savings, trial, repr(call.model), call.precision, call.device)
        self.scheduled, self.is_checked = self.scheduled.with_strategy(self.savings.schedules[0]), True

    def covers(self, call: Call, calls: int) -> bool:
        """Whether this is the plain step, found to fit for a call that is no smaller."""
        if self.is_traced or self.savings.recompute or (call.kind, calls) != (self.kind, self.calls):
            return False
        pairs = zip(call.tensors, self.shapes, strict=True)
        return all(side <= most for each, shape in pairs for side, most in zip(each.shape, shape, strict=True))

    def run(self, call: Call) -> tuple[Any, list[Tensor]]:
        """The result, and the tensors in it."""
        replicas, outputs = call.replicas(), list[list[Tensor]]()
        if not self.is_checked:
            self.check(call)
        if self.scheduled:
            shared = {total_key(key): each for key, each in call.shared.items()}
            with torch.set_grad_enabled(call.needs_backward):
                found = self.scheduled(replicas, shared)
            outputs = [[each[str(index)] for index in range(len(each))] for each in found]
            nest = self.results[len(next(iter(replicas[0].values())))]
        else:
            before = buffers_that_are_read(call.model) if len(replicas) > 1 else None
            for index, inputs in enumerate(replicas):  # as DataParallel has it, only the first changes the buffers
                with held_buffers(call.model, before) if index else nullcontext(), self.eager.savings():
                    result = call.run(inputs)
                outputs.append([])
                nest = Nest(result, outputs[-1])
            if len(replicas) == 1:
                return result, outputs[0]
        joined = [parts[0] if len(parts) == 1 else _gathered(parts) for parts in zip(*outputs, strict=True)]
        return nest.around(joined), joined


def _only_update(forward: Forward, model: nn.Module) -> list[Update]:
    return [Update(torch.optim.SGD(model.parameters(), foreach=False), forward)]


def _gathered(parts: Sequence[Tensor]) -> Tensor:
    """As DataParallel gathers them."""
    return torch.cat(list(parts)) if parts[0].ndim else torch.stack(list(parts))


def plan_call(call: Call, calls: int, lots: Lots, first_budget: list[Budget]) -> CallPlan:
    """`calls` wait for one backward. `first_budget` remembers what was free before the run took its share."""
    settings, model = call.settings, call.model
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise UserError("This model has lazy layers whose sizes are not known yet. Call it once before wrapping it.")
    memory = replace(settings.memory, channels_last=settings.memory.channels_last is True)  # the layout is the caller's
    if memory.channels_last:
        lay_out(model, channels_last=True)
    set_rewrites(model, memory.rewrites)
    if memory.cudnn_benchmark:
        torch.backends.cudnn.benchmark = True
    card = card_for(memory.card, call.device)
    if not first_budget:
        cap_allocator(call.device, choose=min)  # not at a named size: the process may hold more than this model
        resident = weight_bytes(model) + sum(each.nbytes for each in call.tensors if each.device == call.device)
        budget = card_budget(memory.card, call.device, resident=resident)
        first_budget.append(settings.budget or replace(budget, host=host_budget(memory.host)))
    budget, replicas = first_budget[0], call.replicas()
    passes, samples = calls * len(replicas), len(next(iter(replicas[0].values())))
    forward, results = call.as_forward(passes if call.needs_backward else 1)
    peers = _peers_of(model)
    if peers:  # all must synchronise in the same way, whatever fits in each
        memory = replace(memory, step="scheduled")

    shapes = {key: resized(each, 1) for key, each in call.inputs.items()}
    tracer = Tracer(model, forward, [], call.precision)
    try:
        outputs = _output_bytes(call, forward, {key: resized(each, call.samples) for key, each in shapes.items()})
    except UserError:
        raise
    except Exception:
        return _without_counting(call, calls, forward, tracer, budget)
    held = _held_bytes(call, outputs * calls)
    if not budget.holds(*[sum(each.nbytes for each in call.tensors if each.device == call.device) + outputs] * 2):
        raise DoesNotFit(f"This call does not fit memory.card={memory.card}: its inputs and outputs alone are larger.")
    workload = Workload(
        model,
        partial(_only_update, forward),
        inputs=lambda size: {key: resized(each, size) for key, each in shapes.items()},
        totals=[],
        batch_size=call.samples,
        largest_replica=samples,
        shares=[samples],
        spans_replicas=False,
        may_split=True,
        infer=lambda model, inputs: None,
        eval_inputs={},
        owns_the_loop=False,
        held=held,
        tracer=tracer,
    )
    if savings := settings.savings:
        plan, text = None, ""
    else:
        plan = make_plan(workload, memory, call.precision, replace(budget, host=_host_share(budget, forward)), card)
        savings, text = plan.savings, describe(plan, for_a_task=False)
        if settings.must_fit and not plan.fits:
            raise DoesNotFit(f"This call does not fit memory.card={memory.card}. {remedy(plan, for_a_task=False)}")
    planned = CallPlan(call, calls, savings, plan, text)
    if savings.schedules:
        planned.scheduled, planned.results = CallRunner(tracer, savings.schedules[0], lots, peers), results
        for inputs in replicas:
            planned.scheduled.prepare(inputs)
    return planned


def _host_share(budget: Budget, forward: Forward) -> int:
    """Each pass that waits has its own buffer, and what it has on the card waits there too while another runs."""
    evicted = (forward.passes - 1) * min(budget.card or 0, budget.host // (2 * forward.passes))
    return (budget.host - evicted) // forward.passes


def _peers_of(model: nn.Module) -> ProcessGroup | None:
    groups = {each.process_group for each in model.modules() if isinstance(each, nn.SyncBatchNorm) and each.training}
    if not (groups and dist.is_available() and dist.is_initialized()):
        return None
    if len(groups) > 1:
        raise Unschedulable("SyncBatchNorm layers with several process groups", "Give them all the same one.")
    peers = ProcessGroup(groups.pop())
    return peers if peers.size > 1 else None


def _output_bytes(call: Call, forward: Forward, inputs: dict[str, Tensor]) -> int:
    """Also shows whether the model runs on fake tensors at all."""
    mode = FakeMode()
    model = fake_model(call.model, call.precision, mode)
    with mode, torch.no_grad(), call.precision.autocast(CPU):
        outputs = forward(model, fake_inputs(inputs, call.precision), fake_inputs(dict(forward.shared), call.precision))
    return sum(each.nbytes for each in outputs.values())


def _held_bytes(call: Call, outputs: int) -> int:
    """What is on the card beside the model and its step."""
    on_card = [each for each in call.tensors if each.device == call.device]
    inputs = sum(each.nbytes * (1 + (each.requires_grad and call.needs_backward)) for each in on_card)
    learning = sum(each.nbytes for each in call.model.parameters() if each.requires_grad)
    # Validation, without gradients, still runs beside the optimiser's state.
    estimate = _FOR_THE_OPTIMISER * learning + (_FOR_THE_LOSS - 1) * outputs * call.needs_backward
    return inputs + outputs + (estimate if call.settings.reserve is None else call.settings.reserve)


def _without_counting(call: Call, calls: int, forward: Forward, tracer: Tracer, budget: Budget) -> CallPlan:
    """For a model that needs data to run. Its eager step is counted on two real samples, and scaled up."""
    memory = call.settings.memory
    try:
        tracer.capture(call.inputs, call.samples)
        reason = "It does not run on tensors without data."
    except Unschedulable as error:
        if memory.needs_schedule or call.settings.with_loss or call.settings.savings:
            raise
        reason = str(error)
    few = {key: each[:2].detach() for key, each in call.inputs.items()}
    replica = Replica(0, few, list(range(min(2, call.samples))))
    gradients = sum(each.nbytes for each in call.model.parameters() if each.requires_grad and call.needs_backward)
    for blocks in ((), tuple(blocks_in(call.model))):
        runner = EagerRunner(private_copy(call.model), call.precision, blocks)
        with Counter() as counter:
            runner(replace(forward, passes=1), [replica], {}, torch.ones((), device=call.device))
        activations = max(0, counter.peak - gradients) * calls * call.samples // len(replica.seeds)
        needed = weight_bytes(call.model) + gradients + _held_bytes(call, 0) + activations
        if needed <= (budget.card or 0) or (budget.card is None and blocks):
            how = ", with every block recomputed" * bool(blocks)
            text = f"The eager step{how}: about {gib(needed)}, scaled up from two samples. {reason}"
            return CallPlan(call, calls, Savings(recompute=blocks, compile=memory.compile), None, text)
    raise DoesNotFit(
        f"This call does not fit memory.card={memory.card}: the eager step needs about {gib(needed)}. {reason}"
    )
