"""The savings for a model and a training loop of the user's own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from onecard.capture.placeholder import running_session
from onecard.capture.specs import map_tensors, tensors_in
from onecard.device.budgets import card_budget
from onecard.device.cards import native_precision, precision_for
from onecard.device.out_of_memory import OutOfMemory
from onecard.device.precision import Precision
from onecard.messages import UserError, gib
from onecard.runtime.inputs import deferred_copy
from onecard.step.backend import DoesNotFit
from onecard.step.blocks import labelled
from onecard.step.guest import Guest
from onecard.step.hooks import add_hooks
from onecard.step.optimizers import weight_bytes
from onecard.step.settings import MemoryConfig
from onecard.step.wrapping import apply_settings


class _BothPasses(nn.Module):
    """The loss and its backward pass as one call, so that one plan covers both."""

    def __init__(self, model: nn.Module, loss: Callable[..., Tensor], precision: Precision, blocks: list[str]) -> None:
        super().__init__()
        self.model, self.loss, self.precision, self.blocks = model, loss, precision, blocks

    def forward(self, batch: Sequence[Any], scale: float | Tensor) -> Tensor:
        session = running_session()
        device = next(self.parameters()).device
        precision = self.precision
        if session:
            session.fixed += sum(each.nbytes for each in self.parameters() if each.grad is not None)
            batch = map_tensors(lambda each: deferred_copy(session, [each]), batch)
        with labelled(session, self.model, self.blocks), precision.autocast(device):
            losses = self.loss(self.model, *precision.send(batch, device))
        if losses.ndim > 1 or (losses.ndim and not any(each.shape[:1] == losses.shape for each in tensors_in(batch))):
            raise UserError(f"The loss has shape {list(losses.shape)}. Return one value a sample, or one in all.")
        mean = losses.mean(dtype=precision.dtype)
        (mean * scale).backward()
        return mean.detach()


class Backward:
    """Stands for `loss(model, *batch).mean().backward()`, within a memory budget and with the same result.

    Unlike `wrap` it sees the loss, so the batch may stay on the host and one plan covers the forward and the
    backward pass.

    Args:
        model: On its device, and with each module in the mode in which it will train.
        loss: `loss(model, *batch)` gives each sample's loss, with shape [N], or the batch's as one number.
        example: A batch of the largest shapes. Only its size is looked at, to refuse early what cannot fit.
        optimizer: Its state is counted, and waits in RAM where the card has no room for it. You step it yourself.
        settings: The `memory` keys, as on the command line: `["memory.card=4GB"]`.

    Raises:
        UserError: A setting is not valid, or nothing fits. A call raises that too.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[..., Tensor],
        example: Sequence[Tensor],
        optimizer: torch.optim.Optimizer,
        settings: Sequence[str] = (),
    ) -> None:
        given = {key: text for key, _, text in (word.partition("=") for word in settings)}
        if others := [key for key in given if not key.startswith("memory.")]:
            raise UserError(f"Backward takes memory.* settings only. Leave out {others[0]}.")
        memory = MemoryConfig.from_keywords({key.removeprefix("memory."): given[key] for key in given}, "Backward")
        first = next(model.parameters())
        self._model, self._device = model, first.device
        wanted = "fp64" if first.dtype == torch.float64 else memory.precision
        self._precision = precision_for(wanted, self._device, native_precision(self._device))

        least = (
            weight_bytes(model)
            + sum(each.nbytes for each in model.parameters() if each.requires_grad)
            + sum(each.nbytes // max(1, len(each)) for each in tensors_in(example) if each.ndim)
        )
        if not card_budget(memory.card, self._device, resident=least).holds(least, least):
            raise DoesNotFit(
                f"This step does not fit memory.card={memory.card}: the weights, their gradients and one sample alone "
                f"take {gib(least)}. Name a larger card."
            )
        self._step = _BothPasses(model, loss, self._precision, apply_settings(model, memory))
        self._guest = Guest(memory, reserve=0)
        self._guest.take([optimizer])
        self._driver = self._guest.driver_for(self._device, model, 0)
        add_hooks(self._guest, {"": self._step})

    @property
    def plan(self) -> str:
        """The latest, in words. Each size of batch is planned at its first call."""
        return self._guest.texts[True] or "The first call will be planned when it is made."

    def __call__(self, *batch: Tensor, scale: float | Tensor = 1.0) -> Tensor:
        """Add the gradient of `scale` times the mean loss to `.grad`, and return that mean.

        The batch may be on the host. In fp16, pass `scale=scaler.scale(torch.ones((), device=...))`. If the card runs
        out of memory the step is taken again under a tighter plan, unless `.grad` already held earlier gradients.
        """
        model = self._model
        is_fresh = all(each.grad is None for each in model.parameters())
        buffers = [each.clone() for each in model.buffers()] if is_fresh else []

        def attempt() -> Tensor:
            with self._precision.rules(self._device), torch.enable_grad():
                return self._step(batch, scale)

        def undo() -> None:
            model.zero_grad()
            for buffer, value in zip(model.buffers(), buffers, strict=True):
                buffer.copy_(value)

        try:
            return self._driver.retried(attempt, undo if is_fresh else None)
        except OutOfMemory as error:
            raise torch.OutOfMemoryError(str(error)) from error  # which is what a training loop catches
