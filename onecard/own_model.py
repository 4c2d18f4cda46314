"""The savings for a model and a training loop of the user's own."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from onecard.config.schema import Config
from onecard.config.typed import build, parse_overrides
from onecard.engine.device import choose_precision
from onecard.engine.world import World
from onecard.memory.call import Settings
from onecard.memory.call_plan import DoesNotFit
from onecard.planner.counter import Counter
from onecard.bench.fakes import CPU, FakeMode, fake_inputs, fake_model
from onecard.runtime.out_of_memory import OutOfMemory
from onecard.runtime.patching import replaced_forwards
from onecard.engine.recovery import retried
from onecard.memory.scheduled.refusal import Unschedulable
from onecard.memory.wrapped import Wrapped
from onecard.messages import UserError
from onecard.step_types import map_tensors


class Backward:
    """Stands for `loss(model, *batch).mean().backward()`, within a memory budget and with the same result.

    Unlike `wrap` it sees the loss, so the batch may stay on the host and the model's outputs are never whole on the
    card. A loss that spans the batch gets them whole, as under `wrap`.

    Args:
        model: On its device, and with each module in the mode in which it will train.
        loss: `loss(model, *batch)` gives each sample's loss, with shape [N], or the batch's as one number.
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
        first = next(model.parameters())
        self._model, self._user_loss, self._device = model, loss, first.device
        wanted = "fp64" if first.dtype == torch.float64 else memory.precision
        self._precision = choose_precision(wanted, self._device, World())

        shared = Settings(memory, reserve=self._room_for(optimizer), cuda_rules=True)
        self._wrapped = Wrapped(model, replace(shared, with_loss=True), self._loss)
        try:
            self._plan_for(example, {})
        except (Unschedulable, DoesNotFit):
            if not (calls := self._calls_of_the_model(example)):
                raise
            self._wrapped = Wrapped(model, replace(shared, calls=len(calls)))
            self._plan_for(*calls[0])

    @property
    def plan(self) -> str:
        return str(self._wrapped)

    def __call__(self, *batch: Tensor, scale: float | Tensor = 1.0) -> Tensor:
        """Add the gradient of `scale` times the mean loss to `.grad`, and return that mean.

        The batch may be on the host. In fp16, pass `scale=scaler.scale(torch.ones((), device=...))`. If the card runs
        out of memory the step is taken again under a tighter plan, unless `.grad` already held earlier gradients.
        """
        model, precision, wrapped = self._model, self._precision, self._wrapped
        is_fresh = all(each.grad is None for each in model.parameters())
        buffers = [each.clone() for each in model.buffers()] if is_fresh else []
        sees_the_loss = wrapped.settings.with_loss

        def attempt() -> Tensor:
            with precision.rules(self._device), torch.enable_grad():
                with precision.autocast(self._device), self._in_place():
                    each = wrapped(*batch) if sees_the_loss else self._loss(model, *map_tensors(self._sent, batch))
                mean = each.mean(dtype=precision.dtype)
                (mean * scale).backward()
            return mean.detach()

        def tighten() -> bool:
            model.zero_grad()
            for buffer, value in zip(model.buffers(), buffers, strict=True):
                buffer.copy_(value)
            return wrapped.tighten()

        try:
            return retried(attempt, tighten if is_fresh else None)
        except OutOfMemory as error:
            raise torch.OutOfMemoryError(str(error)) from error  # which is what a training loop catches

    def _in_place(self) -> AbstractContextManager[None]:
        """Where the model alone is planned, the loss's calls of it must find that plan."""
        return replaced_forwards({} if self._wrapped.settings.with_loss else {self._model: self._wrapped})

    def _sent(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device, non_blocking=True)

    def _loss(self, model: nn.Module, *batch: Tensor) -> Tensor:
        each = self._user_loss(model, *map_tensors(lambda each: each.to(self._precision.dtype_for(each)), batch))
        if each.shape not in ((), batch[0].shape[:1]):
            raise UserError(f"The loss has shape {list(each.shape)}. Return one value a sample, or one in all.")
        return each

    def _plan_for(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        with self._precision.autocast(self._device), torch.enable_grad(), self._in_place():
            self._wrapped.planned(self._wrapped.call(args, kwargs))

    def _calls_of_the_model(self, example: Sequence[Tensor]) -> list[Any]:
        """Their arguments, without values, as far as the loss runs without data."""
        mode, calls = FakeMode(), []
        twin = fake_model(self._model, self._precision, mode)
        twin.register_forward_pre_hook(lambda _, *arguments: calls.append(arguments), with_kwargs=True)
        with mode, self._precision.autocast(CPU), torch.no_grad(), suppress(Exception):
            self._loss(twin, *fake_inputs({"batch": list(example)}, self._precision)["batch"])
        return map_tensors(lambda each: torch.zeros(each.shape, dtype=each.dtype, device=self._device), calls)

    def _room_for(self, optimizer: torch.optim.Optimizer) -> int:
        """Its state, counted; and as much again as the gradients, for its temporaries and for accumulation."""
        mode = FakeMode()
        twin = fake_model(self._model, self._precision, mode)
        with mode:
            like = _optimizer_like(optimizer, self._model, twin)
            learning = [each for each in twin.parameters() if each.requires_grad]
            for each in learning:
                each.grad = torch.empty_like(each)
            with Counter() as counter:
                like.step()
        return max(counter.peak, counter.live + sum(each.nbytes for each in learning))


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
