"""One training step: each update in order, on the whole batch, across all processes."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from onecard.device.budgets import pinned_if_possible
from onecard.device.measuring import wait_for
from onecard.device.precision import Precision
from onecard.device.reserving import allocator_retries, reserve
from onecard.messages import notice
from onecard.models.weights import Weights
from onecard.step.buffers import norm_layers
from onecard.step.layout import lay_out
from onecard.step.optimizers import pack, state_of, state_tensors
from onecard.trainer.recipe import Average, updates_of
from onecard.trainer.replicas import global_norm_of
from onecard.trainer.runners import Runner
from onecard.trainer.savings import Savings
from onecard.trainer.signals import abandonable
from onecard.trainer.task import Task
from onecard.trainer.task.types import Batch, State, Totals, Update, freeze_other_params, map_tensors
from onecard.trainer.world import World

_MOST_UNSETTLED = 3


class NotFinite(Exception):
    """An update's loss or gradient was not finite. Nothing of the step was applied."""


def enter_training(task: Task[Any], model: nn.Module) -> None:
    """Put the network into the task's training mode, with BatchNorm frozen if the config says so."""
    task.train_mode(model)
    if task.config.batch.norm == "frozen":
        for layer in norm_layers(model):
            layer.eval()


def runner_for(
    task: Task[Any],
    model: nn.Module,
    precision: Precision,
    savings: Savings,
    optimizers: Sequence[Optimizer],
    processes: int = 1,
) -> Runner:
    """Give the model the rewrites and the layout that were chosen, and return what takes its passes."""
    task.apply_rewrites(model, savings.rewrites)
    if savings.channels_last:
        lay_out(model, channels_last=True)
    span = global_norm_of(task, processes)
    driver = savings.driver(next(model.parameters()).device, task.config.memory, len(optimizers), span is not None)
    driver.backend.optimizers.update(map(state_of, optimizers))
    if any(each and each.offload_idle for each in savings.schedules):
        driver.backend.offload_optimizers()
    return Runner(model, precision, driver, savings.recompute, span)


class Step:
    """Takes the training steps. It owns the optimisers and loss scalers. `model` is already on its device."""

    def __init__(self, task: Task[Any], model: nn.Module, precision: Precision, savings: Savings, world: World) -> None:
        self.task = task
        self.model = model
        self.precision = precision
        self.world = world
        self.device = next(model.parameters()).device
        self.updates = updates_of(task, model)
        train = task.config.train
        self.average = None if train.ema is None else Average(model, train.ema, train.ema_warmup)
        self._packed = 0  # tensors of the optimisers' state
        optimizers = [update.optimizer for update in self.updates]
        self.savings = savings
        self.runner = runner_for(task, model, precision, savings, optimizers, world.size)
        self.driver = self.runner.driver
        self._is_coupled = world.size > 1 and self.runner.span is not None  # processes meet at each BatchNorm layer
        self._retries: int | None = None  # the allocator's, when memory was last reserved
        self._unsettled = 0  # steps in a row in which it had to retry
        self._keep_allocator_settled(may_replan=False)
        self.scalers = [torch.amp.GradScaler(self.device.type, enabled=precision.name == "fp16") for _ in self.updates]
        for update in self.updates:
            for group in update.optimizer.param_groups:
                group["initial_lr"] = group["lr"]

    def __call__(self, batch: Batch, rate_factor: float = 1.0) -> dict[str, float]:
        """Take the step, and return its metrics. Those of a named update start with its name.

        If a gradient is not finite, or the run is interrupted, all is as it was before.
        """
        metrics: dict[str, float] = {}
        with ExitStack() as undo:
            undo.callback(self._restore, [buffer.clone() for buffer in self.model.buffers()])
            for update, scaler in zip(self.updates, self.scalers, strict=True):
                # With the scale too: if a batch is at fault, a scale so low would flush every later gradient.
                undo.callback(_load_scaler, scaler, scaler.state_dict())
                try:
                    terms = self.gradients(update, scaler, batch)
                    if update is not self.updates[-1]:
                        undo.callback(_undo_for(update))
                    terms["lr"] = self._apply(update, rate_factor, terms["gradient_norm"])
                finally:
                    update.optimizer.zero_grad()  # frees them, which validation's budget relies on
                metrics |= {f"{update.name}_{name}".lstrip("_"): value for name, value in terms.items()}
            undo.pop_all()
        if self.average:
            self.average.update()
        self._pack_state()
        return metrics

    def _pack_state(self) -> None:
        """Pack the optimisers' new state. It is made in the gaps between the gradients, and would split free memory."""
        state = [each for update in self.updates for each in state_tensors(update.optimizer) if each.is_cuda]
        if len(state) > self._packed:
            pack(state, self.device)
        self._packed = len(state)

    def _keep_allocator_settled(self, may_replan: bool) -> None:
        """Reserve the plan's memory again if the allocator has given it back. If that goes on, plan for less."""
        retries = allocator_retries(self.device)
        self._unsettled = self._unsettled + 1 if self._retries not in (None, retries) else 0
        if self._unsettled == _MOST_UNSETTLED and may_replan:
            self.driver.tighten("The card's allocator keeps emptying its cache, which is slow, so the run goes on")
            self._unsettled = 0
        if self._retries != retries and (planned := self.savings.budget):
            share = min(1, (self.driver.backend.budget.card or 0) / planned.floor)  # below 1 under a tighter plan
            need = self.savings.reserved._replace(total=int(share * self.savings.reserved.total))
            reserve(self.device, need, (each for update in self.updates for each in update.parameters))
        self._retries = allocator_retries(self.device)

    def _apply(self, update: Update, rate_factor: float, norm: float) -> float:
        """Clip the gradients and take the optimiser's step. Return the first group's learning rate."""
        for group in update.optimizer.param_groups:
            group["lr"] = group["initial_lr"] * rate_factor
        if (limit := self.task.config.optim.clip_norm) is not None:
            nn.utils.clip_grads_with_norm_(update.parameters, limit, self._scalar(norm))
        if (limit := self.task.config.optim.clip_value) is not None:
            nn.utils.clip_grad_value_(update.parameters, limit)
        self.driver.retried(update.optimizer.step, None)
        return update.optimizer.param_groups[0]["lr"]

    def gradients(self, update: Update, scaler: torch.amp.GradScaler, batch: Batch) -> dict[str, float]:
        """Leave the whole batch's gradient in `.grad`, and return the loss terms.

        When fp16 overflows, the batch is run again with a smaller scale instead of being skipped.
        """
        enter_training(self.task, self.model)
        totals = batch.totals_on(self.device, self.precision.dtype)
        before = [buffer.clone() for buffer in self.model.buffers()]
        # An NCCL sync point that a process has left would block the others' cards, and with them the save.
        syncs_on_cards = self.device.type == "cuda" and self._is_coupled
        while True:
            with nullcontext() if syncs_on_cards else abandonable():
                shares = self._shares(update, batch, totals, scaler.scale(self._scalar(1)), before)
            gradients = self._sum_gradients(update)
            scaler.unscale_(update.optimizer)
            norm = nn.utils.get_total_norm(gradients)  # before the first wait, so that the card is not left idle twice
            terms, scale = self._sum_terms(shares), scaler.get_scale()
            scaler.update()
            if not math.isfinite(terms["loss"]):
                raise NotFinite("loss")
            terms["gradient_norm"] = norm.item()
            if math.isfinite(terms["gradient_norm"]):
                return terms
            if not 2**-8 <= scaler.get_scale() < scale:
                raise NotFinite("gradient")
            self._restore(before)

    def _shares(
        self, update: Update, batch: Batch, totals: Totals, scale: Tensor, buffers: list[Tensor]
    ) -> dict[str, Tensor]:
        """Run this process's replicas; if the card runs out of memory, start them again with more savings."""
        index = self.updates.index(update)
        # The other processes may be waiting at a BatchNorm layer that this one would not come to.
        may_retry = not self._is_coupled

        def attempt() -> dict[str, Tensor]:
            update.optimizer.zero_grad()
            if self._retries is None:
                self._keep_allocator_settled(may_replan=False)
            with freeze_other_params(self.model, update):
                return self.runner(update.loss, batch.replicas, totals, scale, index)

        def undo() -> None:
            update.optimizer.zero_grad()
            self._restore(buffers)
            self._retries = None

        if index == 0:
            self._keep_allocator_settled(may_retry)
        return self.driver.retried(attempt, undo if may_retry else None)

    def _restore(self, buffers: list[Tensor]) -> None:
        for buffer, value in zip(self.model.buffers(), buffers, strict=True):
            buffer.copy_(value)

    def _scalar(self, value: float) -> Tensor:
        return torch.full((), value, dtype=self.precision.dtype, device=self.device)

    def _sum_gradients(self, update: Update) -> list[Tensor]:
        """Sum the gradients over the processes, and return them. A parameter that none of them used keeps None."""
        parameters, gradients = update.parameters, []
        used = {index for index, parameter in enumerate(parameters) if parameter.grad is not None}
        for index in sorted(set().union(*self.world.gather(used))):
            parameter = parameters[index]
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
        self.world.sum_(gradients)
        return gradients

    def _sum_terms(self, shares: dict[str, Tensor]) -> dict[str, float]:
        """Sum the loss's terms over the processes."""
        reports = self.world.gather({name: share.item() for name, share in shares.items()})
        return {name: sum(terms.get(name, 0.0) for terms in reports) for name in reports[0]}

    def state_dict(self) -> State:
        """Return the weights and all that the optimisers, the scalers and the average hold."""
        return {
            "model": self.model.state_dict(),
            "optimizers": [update.optimizer.state_dict() for update in self.updates],
            "scalers": [scaler.state_dict() for scaler in self.scalers],
        } | ({"ema": self.average.state, "ema_updates": self.average.updates} if self.average else {})

    def restore_optimizers(self, weights: Weights) -> None:
        """Load the optimisers' moments and counts, for a stage that goes on from another. The rates are not loaded."""
        shapes = [[each.shape for each in update.parameters] for update in self.updates]
        states = [each["state"] for each in weights.optimizers or ()]
        fits = len(states) == len(shapes) and all(
            index < len(own) and all(each.shape == own[index] for each in state.values() if each.ndim)
            for own, stored in zip(shapes, states, strict=True)
            for index, state in stored.items()
        )
        # These two keys decide what the states are, and their order.
        then, now = weights.settings or {}, self.task.config.optim
        made_with = then.get("optim.name"), then.get("optim.decay_norms_and_biases", True)
        if not fits or made_with != (now.name, now.decay_norms_and_biases):
            notice(f"{weights.path} has no state for this optimiser, so optim.restore starts it afresh.")
            return
        for update, state in zip(self.updates, states, strict=True):
            update.optimizer.load_state_dict(update.optimizer.state_dict() | {"state": state})

    def load_state_dict(self, state: State) -> None:
        """Load what `state_dict` returned."""
        self.model.load_state_dict(state["model"])
        if self.average:
            self.average.state = map_tensors(torch.clone, state["ema"])
            self.average.updates = state.get("ema_updates", 0)
        for update, scaler, optimizer, scaling in zip(
            self.updates, self.scalers, state["optimizers"], state["scalers"], strict=True
        ):
            update.optimizer.state.clear()  # first, so that the card never holds two sets
            update.optimizer.load_state_dict(optimizer)
            _load_scaler(scaler, scaling)


def _load_scaler(scaler: torch.amp.GradScaler, state: State) -> None:
    if state:  # empty unless it comes from an fp16 run
        scaler.load_state_dict(state)


def _undo_for(update: Update) -> Callable[[], None]:
    """Return a function that takes back the update which is about to be applied."""
    copied = partial(map_tensors, lambda tensor: pinned_if_possible(tensor) if tensor.is_cuda else tensor.clone())
    values = copied([parameter.detach() for parameter in update.parameters])
    state = update.optimizer.state_dict()
    if not state_of(update.optimizer).in_ram:  # or it is a copy already
        state = copied(state)

    def put_back() -> None:
        wait_for(update.parameters[0].device)
        for parameter, value in zip(update.parameters, values, strict=True):
            parameter.detach().copy_(value)
        update.optimizer.state.clear()
        update.optimizer.load_state_dict(state)

    return put_back
