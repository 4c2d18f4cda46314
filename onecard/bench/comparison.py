"""Comparing a step with the plain step, for `verify`, `bench`, `gpu-check` and the check before training.

In float64 the tolerances are fixed. A card computes in float32 at best, where rounding alone can move a gradient by
percents. So there the plain step is also run on slightly changed inputs and weights, and how far that moves it sets
the tolerance.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from onecard.bench.trial import random_batch, random_model, samples_at_once
from onecard.bench.trick import KeyedPlain, SubBatch, Trick, TrickStep
from onecard.device.precision import Precision
from onecard.device.reserving import reserve
from onecard.step.buffers import norm_layers
from onecard.step.self_check import LEAST_TOLERANCE
from onecard.trainer.buffers import copy_to_host
from onecard.trainer.dropout import KeyedDropout
from onecard.trainer.runners import Runner
from onecard.trainer.savings import Savings
from onecard.trainer.setup import Setup
from onecard.trainer.step import runner_for
from onecard.trainer.task.types import Batch, Loss, map_tensors

FP64, TOLERANCE = Precision("fp64"), 1e-9
# Adam divides by the gradient's size, and so magnifies the rounding of one that should be 0.
TOLERANCES = {"gradient_error": TOLERANCE, "buffer_error": TOLERANCE, "update_error": 1e-6}
_NUDGE = {"fp64": 1e-13, "fp32": 1e-5, "fp16": 1e-3, "bf16": 8e-3}  # the relative change of inputs and weights
_TIMES_THE_NOISE = 4


@dataclass(frozen=True)
class Result:
    """What one step computed, copied to the host."""

    loss: float
    gradients: dict[str, Tensor]  # as the optimisers are given them
    buffers: dict[str, Tensor]
    updates: dict[str, Tensor] = field(default_factory=dict)  # over two steps, so that an optimiser's state shows


class Error(NamedTuple):
    """A relative error, and the largest one that rounding explains."""

    size: float  # relative
    tolerance: float


def relative_error(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> float:
    """Return the L2 norm of the difference over that of `expected`, for all tensors together.

    A tensor that is missing on one side counts as zeros.
    """
    zero = torch.zeros(())
    gap = sum(
        (actual.get(key, zero).double() - expected.get(key, zero).double()).square().sum().item()
        for key in actual | expected
    )
    norm = sum(tensor.double().square().sum().item() for tensor in expected.values())
    return (gap / norm if norm else gap) ** 0.5


def errors_of(actual: Result, expected: Result) -> dict[str, float]:
    """Return the relative errors of the loss, the gradients, the gradients' norms and the buffers.

    The norms are for half precision, where rounding can change the direction of a deep network's gradient completely.
    """
    norms = (map_tensors(torch.linalg.vector_norm, each.gradients) for each in (actual, expected))
    # A buffer may hold an infinite bound, whose difference from itself would be NaN.
    buffers = (map_tensors(lambda x: x.nan_to_num(math.nan, 1, -1), each.buffers) for each in (actual, expected))
    return {
        "loss_error": abs(actual.loss - expected.loss) / abs(expected.loss or 1),
        "gradient_error": relative_error(actual.gradients, expected.gradients),
        "gradient_norm_error": relative_error(*norms),
        "buffer_error": relative_error(*buffers),
    }


def result_of(step: TrickStep, batch: Batch, applies: bool = True, with_updates: bool = False) -> Result:
    """Take a step, and return what it computed.

    Args:
        applies: Whether the optimisers update the weights.
        with_updates: Take a second step too, and fill in how far the weights have moved.
    """
    parameters, gradients = dict(step.network.named_parameters()), {}
    start = copy_to_host(parameters if with_updates else {})
    loss = step(batch, lambda: gradients.update(gradients_of(parameters)), applies)
    buffers = copy_to_host({name: each for name, each in step.network.named_buffers() if each.is_floating_point()})
    if with_updates:
        step(batch)
    return Result(loss, gradients, buffers, {name: parameters[name].detach().cpu() - start[name] for name in start})


def gradients_of(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a copy, on the host, of the gradient of each tensor that has one."""
    return copy_to_host({name: each.grad for name, each in tensors.items() if each.grad is not None})


class Comparison:
    """Takes a small step on random data with a trick, and compares it with the plain step."""

    def __init__(self, small: Setup, device: torch.device) -> None:
        self.setup, self.device, self.batch = small, device, random_batch(small.task)
        self._plain: dict[object, Result] = {}
        self._noise: dict[Precision, dict[str, float]] = {}
        self._errors: dict[tuple[Savings, Precision], dict[str, float]] = {}

    def scaled_down(self, savings: Savings, precision: Precision) -> Savings:
        """Return savings that do in this small step, in float64, what `savings` do at full size in `precision`.

        If those offload anything, these offload all that can be offloaded.
        """
        return savings.scaled_down(samples_at_once(self.setup.task), 0, FP64.width / precision.width)

    def result(
        self, trick: Trick, precision: Precision | None = None, change: float = 0, with_updates: bool = False
    ) -> Result:
        """Build the network anew, take one step with `trick`, and return what it computed.

        Args:
            precision: A card's precision. The weights are then not updated. None means float64.
            change: The relative size of the noise that is added to the inputs and the weights.
            with_updates: As in `result_of`.
        """
        model, generator = random_model(self.setup), torch.Generator().manual_seed(0)
        is_exact, precision = precision is None, precision or FP64

        def nudged(tensor: Tensor) -> Tensor:
            if change and tensor.is_floating_point():
                tensor = tensor * (1 + change * torch.randn(tensor.shape, generator=generator, dtype=torch.float64))
            return tensor.to(precision.dtype_for(tensor))

        for layer in norm_layers(model) if not is_exact else ():
            if layer.bias is not None:  # with fewer ReLUs near their kink, a deep network amplifies rounding less
                nn.init.constant_(layer.bias, 0.5)
        for parameter in model.parameters():  # which also reaches a network whose inputs are integers
            parameter.data = nudged(parameter.data)
        replicas = [replace(each, inputs=map_tensors(nudged, each.inputs)) for each in self.batch.replicas]
        step = TrickStep(self.setup.task, model.to(self.device, precision.dtype), precision, trick)
        return result_of(step, replace(self.batch, replicas=replicas), is_exact, with_updates)

    def sizes(self, trick: Trick, with_updates: bool = False) -> dict[str, float | None]:
        """Return a trick's gradient, buffer and update errors in float64. None means that it was not compared.

        A trick that updates the weights during backward leaves no gradient to compare.
        """
        is_keyed = trick.keyed_dropout and bool(KeyedDropout(random_model(self.setup).train(), torch.empty(0)).layers)
        if (key := (is_keyed, with_updates)) not in self._plain:
            self._plain = {key: self.result(KeyedPlain() if is_keyed else Trick(), with_updates=with_updates)}
        plain = self._plain[key]
        own = plain if type(trick) is Trick else self.result(trick, with_updates=with_updates)
        errors = errors_of(own, plain)
        return {
            "gradient_error": errors["gradient_error"] if own.gradients or not with_updates else None,
            "buffer_error": errors["buffer_error"],
            "update_error": relative_error(own.updates, plain.updates) if with_updates else None,
        }

    def errors(self, planned: "Planned", precision: Precision) -> dict[str, Error]:
        """Return a plan's errors in a card's precision, without those for which the plain step itself overflows.

        No step is taken twice: the results are kept for each precision and plan.
        """
        if precision not in self._plain:
            self._plain[precision] = plain = self.result(KeyedPlain(), precision)
            noise = errors_of(self.result(KeyedPlain(), precision, _NUDGE[precision.name]), plain)
            self._noise[precision] = {name: size for name, size in noise.items() if math.isfinite(size)}
        if (key := (planned.savings, precision)) not in self._errors:
            self._errors[key] = errors_of(self.result(planned, precision), self._plain[precision])
        return {
            name: Error(self._errors[key][name], LEAST_TOLERANCE[precision.name] + _TIMES_THE_NOISE * noise)
            for name, noise in self._noise[precision].items()
        }


class Planned(Trick):
    """A trick that takes the step with one of our plans, through the same runner as training."""

    keyed_dropout = True

    def __init__(self, savings: Savings) -> None:
        self.savings = savings
        self.optimizers: list[Optimizer] = []
        self.runner: Runner | None = None
        self.losses: dict[Loss, int] = {}

    def optimizer(self, optimizer: Optimizer) -> Optimizer:
        """Remember the optimiser, whose state a plan may offload."""
        self.optimizers.append(optimizer)
        return optimizer

    def step(self, batch: SubBatch) -> None:
        """Leave the batch's gradient in `.grad`. The first call makes the runner."""
        if not self.runner:
            self.runner = runner_for(batch.task, batch.model, batch.precision, self.savings, self.optimizers)
            if self.savings.budget:
                reserve(batch.device, self.savings.reserved, batch.model.parameters())
        update = self.losses.setdefault(batch.function, len(self.losses))
        one = torch.ones_like(batch.totals["samples"])
        batch.losses.append(self.runner(batch.function, batch.replicas, batch.totals, one, update)["loss"])
