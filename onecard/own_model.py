"""The savings for a model and a training loop of the user's own."""

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from onecard.config.schema import Config
from onecard.config.typed import build, parse_overrides
from onecard.engine.device import choose_precision
from onecard.engine.world import World
from onecard.memory.budgets import cap_allocator, card_budget, host_budget
from onecard.memory.cards import card_for
from onecard.memory.idle import state_tensors
from onecard.memory.inference import weight_bytes
from onecard.memory.out_of_memory import OutOfMemory
from onecard.memory.plan import make_plan
from onecard.memory.recovery import retried, tighter_plans
from onecard.memory.rehearsal import Workload
from onecard.memory.report import describe, remedy
from onecard.memory.savings import Savings, runners_for
from onecard.memory.self_check import Trial, checked, is_due
from onecard.messages import UserError
from onecard.step_types import Inputs, Replica, Totals, Update

_TRIAL_SAMPLES = 4  # of the example, for the check on the card


class Backward:
    """Stands for `loss(model, *batch).mean().backward()`, within a memory budget and with the same result.

    Args:
        model: On its device, and with each module in the mode in which it will train.
        loss: `loss(model, *batch)` gives each sample's loss, with shape [N].
        example: A batch of the largest shapes: tensors whose first axis is the sample.
        optimizer: Only looked at, to count its state. You step it yourself.
        settings: The `memory` keys, as on the command line: `["memory.card=4GB"]`.

    Raises:
        UserError: Nothing fits, or a setting cannot be applied to this model. The message says why.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[..., Tensor],
        example: Sequence[Tensor],
        optimizer: torch.optim.Optimizer,
        settings: Sequence[str] = (),
    ) -> None:
        given = parse_overrides(Config, settings)
        if others := [key for key in given if not key.startswith("memory.")]:
            raise UserError(f"Backward takes memory.* settings only. Leave out {others[0]}.")
        memory = build(Config, given).memory
        memory.check()
        if memory.channels_last == "auto":  # the layout of the caller's parameters is theirs to choose
            memory.channels_last = False
        self._user_loss = loss
        first = next(model.parameters())
        self._device = first.device
        wanted = "fp64" if first.dtype == torch.float64 else memory.precision
        self._precision = choose_precision(wanted, self._device, World())

        samples = len(example[0])
        workload = Workload(
            model,
            lambda twin: [Update(_optimizer_like(optimizer, model, twin), self._loss)],
            inputs=lambda size: _inputs(
                [torch.empty(size, *each.shape[1:], dtype=each.dtype, device="meta") for each in example]
            ),
            totals=["samples"],
            batch_size=samples,
            largest_replica=samples,
            shares=[samples],
            spans_replicas=False,
            may_split=True,
            infer=lambda model, inputs: None,
            eval_inputs={},
            owns_the_loop=False,
        )
        if memory.cudnn_benchmark:
            torch.backends.cudnn.benchmark = True
        card = card_for(memory.card, self._device)
        cap_allocator(self._device, only_lower=True)  # not at a named size: the process may hold more than this step
        state = sum(each.nbytes for each in state_tensors(optimizer))
        budget = card_budget(memory.card, self._device, resident=weight_bytes(model) + state)
        plan = make_plan(workload, memory, self._precision, replace(budget, host=host_budget(memory.host)), card)
        if not plan.fits:
            raise UserError(f"This step does not fit memory.card={memory.card}. {remedy(plan)}")
        self.plan: str = describe(plan, validation=False)
        self._model, self._workload, self._memory = model, workload, memory
        self._few = [each[:_TRIAL_SAMPLES].detach().to("cpu", copy=True) for each in example]
        self._tighter = tighter_plans(lambda: workload, memory, plan)
        self._adopt(plan.savings)

    def __call__(self, *batch: Tensor, scale: float | Tensor = 1.0) -> Tensor:
        """Add the gradient of `scale` times the mean loss to `.grad`, and return that mean.

        The batch may be on the host. In fp16, pass `scale=scaler.scale(torch.ones((), device=...))`. If the card runs
        out of memory the step is taken again under a tighter plan, unless `.grad` already held earlier gradients.
        """
        samples, dtype, model = len(batch[0]), self._precision.dtype, self._model
        replica = Replica(0, _inputs(batch), torch.randint(2**62, (samples,)).tolist())
        totals = {"samples": torch.full((), samples, dtype=dtype, device=self._device)}
        factor = torch.as_tensor(scale, dtype=dtype, device=self._device)
        is_fresh = all(each.grad is None for each in model.parameters())
        buffers = [each.clone() for each in model.buffers()] if is_fresh else []

        def tighten() -> bool:
            model.zero_grad()
            for buffer, value in zip(model.buffers(), buffers, strict=True):
                buffer.copy_(value)
            if plan := next(self._tighter, None):
                self.plan = describe(plan, validation=False)
                self._adopt(plan.savings)
            return plan is not None

        try:
            terms = retried(lambda: self._runner(self._loss, [replica], totals, factor), tighten if is_fresh else None)
        except OutOfMemory as error:
            raise torch.OutOfMemoryError(str(error)) from error  # which is what a training loop catches
        return terms["loss"]

    def _adopt(self, savings: Savings) -> None:
        def trial() -> Trial:
            samples = len(self._few[0])
            replica = Replica(0, _inputs(self._few), list(range(samples)))
            return Trial(copy.deepcopy(self._model), self._workload.updates, [replica], {"samples": samples})

        if is_due(savings, self._memory, self._device):
            savings = checked(savings, trial, repr(self._model), self._precision, self._device)
        (self._runner,) = runners_for(self._model, self._precision, savings, updates=1)

    def _loss(self, model: nn.Module, inputs: Inputs, totals: Totals) -> dict[str, Tensor]:
        batch = list(inputs.values())
        each = self._user_loss(model, *batch)
        if each.shape != batch[0].shape[:1]:
            raise UserError(f"The loss has shape {list(each.shape)}. Return one value a sample: reduction='none'.")
        return {"loss": each.sum(dtype=totals["samples"].dtype) / totals["samples"]}


def _inputs(batch: Sequence[Tensor]) -> Inputs:
    return {str(index): tensor for index, tensor in enumerate(batch)}


def _optimizer_like(optimizer: torch.optim.Optimizer, model: nn.Module, other: nn.Module) -> torch.optim.Optimizer:
    """The same optimiser, without its state, on the parameters of a copy of the model."""
    counterpart = dict(zip(model.parameters(), other.parameters(), strict=True))
    # foreach is what a card does by default, and needs the most memory.
    kernel = {"foreach": True, "fused": None, "capturable": False}
    groups = [
        group | kernel | {"params": [counterpart[each] for each in group["params"] if each in counterpart]}
        for group in optimizer.param_groups
    ]
    twin = object.__new__(type(optimizer))
    twin.__setstate__({"defaults": dict(optimizer.defaults), "state": defaultdict(dict), "param_groups": groups})
    return twin
